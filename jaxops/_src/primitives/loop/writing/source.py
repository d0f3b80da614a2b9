"""Prints a kernel. Only numbers and our own identifiers reach the text."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxops._src.primitives.loop.writing import numbers, scalars
from jaxops._src.primitives.loop.writing.kernel import Kernel
from jaxops._src.primitives.loop.writing.scalars import Body, Kind, Scalar
from jaxops._src.primitives.loop.writing.schedule import Schedule, schedule_of

BUFFER_ALIGNMENT = 16


class Launch(NamedTuple):
    threads: int  # of a block
    chunk: int  # the steps whose slices are fetched together, one chunk ahead of their use
    chunks_to_cache: int = 0  # how far ahead slices are also called into the L2 cache


def _indented(lines: Iterator[str] | Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class _Printer:
    def __init__(self, kernel: Kernel, launch: Launch) -> None:
        self.outermost = kernel.body
        self.launch = launch
        self.barrier = ["Lanes::Sync();"] if kernel.code.team_size > 1 else []
        self.names = dict[Scalar, str]()
        self.buffers = list[str]()
        self.numbers = itertools.count()

    def name_of(self, scalar: Scalar) -> str:
        return scalar.text if scalar.kind is Kind.LITERAL else self.names[scalar]

    def new_name(self, scalar: Scalar, prefix: str = "v") -> str:
        self.names[scalar] = f"{prefix}{next(self.numbers)}"
        return self.names[scalar]

    def text_of(self, scalar: Scalar) -> str:
        return scalar.text.format(*map(self.name_of, scalar.operands))

    def lines(self, schedule: Schedule) -> Iterator[str]:
        for number, phase in enumerate(schedule.phases):
            yield from self.barrier if number else ()
            for scalar in phase:
                yield from self.statement(scalar)

    def statement(self, scalar: Scalar) -> Iterator[str]:
        match scalar.kind:
            case Kind.VALUE:
                yield f"const {scalar.type} {self.new_name(scalar)} = {self.text_of(scalar)};"
            case Kind.EFFECT:
                yield f"{self.text_of(scalar)};"
            case Kind.BUFFER:
                yield from self.buffer(scalar)
            case Kind.LOOP:
                assert scalar.body is not None
                yield from self.loop(scalar.body)
            case Kind.LAST:
                assert scalar.carry is not None
                self.names[scalar] = f"carried_{self.names[scalar.carry]}"

    def buffer(self, buffer: Scalar) -> Iterator[str]:
        member = self.new_name(buffer, "buffer")
        self.buffers.append(f"alignas({BUFFER_ALIGNMENT}) {buffer.type} {member}[{buffer.length}];")
        self.names[buffer] = f"shared.{member}"
        for start in range(0, len(buffer.operands), 3):
            is_writer, place, register = buffer.operands[start : start + 3]
            guard = "" if is_writer.number == 1 else f"if ({self.name_of(is_writer)}) "
            yield f"{guard}shared.{member}[{self.name_of(place)}] = {self.name_of(register)};"

    def loop(self, body: Body) -> Iterator[str]:
        for carry, first in zip(body.carries, body.first, strict=True):
            yield f"{carry.type} carried_{self.new_name(carry)} = {self.name_of(first)};"
        inside, outside = scalars.divided(body)
        time = self.new_name(body.time, "time")
        fetches = [scalar for scalar in inside if scalar.kind is Kind.FETCH]
        addresses = [self.text_of(fetch) for fetch in fetches]
        names = [self.new_name(fetch, "slice") for fetch in fetches]
        self.names |= {fetch: f"{self.names[fetch]}[i]" for fetch in fetches}
        step = list(self.step(body, outside))
        if body.steps is None:
            yield f"while (carried_{self.names[body.carries[0]]}) {{"
            yield from (*_indented(step), "}")
        elif body is not self.outermost:
            yield f"for (int {time} = 0; {time} < {body.steps}; ++{time}) {{"
            yield from (*_indented(step), "}")
        else:
            slices = list(zip(fetches, names, addresses, strict=True))
            yield from _in_chunks(body, time, self.launch, slices, step)

    def step(self, body: Body, outside: Sequence[Scalar]) -> Iterator[str]:
        for carry in body.carries:
            yield f"const {carry.type} {self.names[carry]} = carried_{self.names[carry]};"
        schedule = schedule_of([*body.next, *body.effects], outside)
        yield from self.lines(schedule)
        for carry, following in zip(body.carries, body.next, strict=True):
            yield f"carried_{self.names[carry]} = {self.name_of(following)};"
        yield from self.barrier if schedule.needs_last_barrier else ()


def _in_chunks(
    body: Body,
    time: str,
    launch: Launch,
    slices: Sequence[tuple[Scalar, str, str]],
    step: list[str],
) -> Iterator[str]:
    """The last chunk starts early enough to be whole, and skips the steps that are done."""
    assert body.steps is not None
    chunk = launch.chunk
    last_step = body.steps - 1
    last_start = body.steps - chunk

    def for_each_step(start: str, lines: Sequence[str]) -> list[str]:
        number = f"{last_step} - ({start} + i)" if body.is_reversed else f"{start} + i"
        header = ["#pragma unroll", f"for (int i = 0; i < {chunk}; ++i) {{"]
        return [*header, *_indented([f"const int {time} = {number};", *lines]), "}"]

    fetch = [f"next_{name}[i] = {address};" for _, name, address in slices]
    take = [f"{name}[i] = next_{name}[i];" for _, name, _ in slices]
    skip = ["if (start + i < done) continue;"] if body.steps % chunk else []
    lines = [f"const int start = min(done, {last_start});"]
    if slices:
        for scalar, name, _ in slices:
            yield f"{scalar.type} {name}[{chunk}], next_{name}[{chunk}];"
        yield from for_each_step("0", fetch)
        lines += for_each_step("start", take)
        # The branch also keeps the compiler from moving these reads to the end of the chunk.
        lines += [f"if (done + {chunk} < {body.steps}) {{"]
        ahead = f"const int ahead = min(done + {chunk}, {last_start});"
        lines += [*_indented([ahead, *for_each_step("ahead", fetch)]), "}"]
    if slices and launch.chunks_to_cache:
        lines += [f"const int far = min(done + {launch.chunks_to_cache * chunk}, {last_start});"]
        lines += for_each_step("far", [f"Prefetch(&{address});" for _, _, address in slices])
    lines += for_each_step("start", skip + step)
    yield "#pragma unroll 1"
    yield f"for (int done = 0; done < {body.steps}; done += {chunk}) {{"
    yield from (*_indented(lines), "}")


def source_of(kernel: Kernel, launch: Launch) -> str:
    team_size = kernel.code.team_size
    printer = _Printer(kernel, launch)
    statements = list(printer.lines(schedule_of([kernel.loop, *kernel.last_writes])))
    parameters = [
        f"{qualifier}{numbers.type_in_memory(pointer.type.dtype)}* __restrict__ {pointer.name}"
        for qualifier, pointers in (("const ", kernel.arguments), ("", kernel.results))
        for pointer in pointers
    ]
    tables = [
        f"__device__ const int {name}[] = {{{', '.join(map(str, entries))}}};"
        for entries, name in kernel.code.tables.items()
    ]
    teams = launch.threads // team_size
    shared = (
        f"Shared& shared = reinterpret_cast<Shared*>(shared_memory)[threadIdx.x / {team_size}];"
    )
    start = [
        "const Functions f = {};",
        f"const int lane = threadIdx.x % {team_size};",
        # Teams past the end repeat the last example, so that all threads meet at each barrier.
        f"const int example = min(int(blockIdx.x * {teams} + threadIdx.x / {team_size}), "
        f"{kernel.example_count - 1});",
        "Shared shared;" if team_size == 1 else shared,
    ]
    return "\n".join(
        [
            '#include "loop/cuda/functions.cuh"',
            "namespace jaxops::loop {",
            f"using Lanes = Team<{team_size}>;",
            *tables,
            "struct Shared {",
            *_indented(printer.buffers),
            "};",
            f'extern "C" __global__ void __launch_bounds__({launch.threads}, 1) jaxops_main(',
            f"    {', '.join(parameters)}) {{",
            *_indented(start + statements),
            "}",
            "}",
        ]
    )
