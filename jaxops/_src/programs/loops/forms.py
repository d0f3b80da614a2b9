"""The ways to run a scheduled loop, and the choice among them once it is known how it is used."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import jaxpr_as_fun

from jaxops._src.core import jaxprs
from jaxops._src.core.graph import Equation, bind
from jaxops._src.core.primitive import varying_as
from jaxops._src.programs.loops import chunks, memory
from jaxops._src.programs.loops.mapped_forms import Function
from jaxops._src.programs.loops.schedule import Schedule
from jaxops._src.programs.rule import Rewrite


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LoopForms:
    """Each form takes the scan's operands, and gives its results."""

    schedule: Schedule
    rewrite: Rewrite

    def original(self, *operands: Array) -> list[Array]:
        scan = self.schedule.loop.scan
        params = scan.params | {"jaxpr": self.rewrite(scan.params["jaxpr"])}
        return bind(Equation(scan.replace(params=params), [], []), operands)

    def without_derivative(self, copies: int) -> Function:
        time = self.schedule.loop.time
        steps = memory.steps_without_gradient(time, self._step_bytes, copies)
        if not self.schedule.has_kernel(copies, trains=False):
            return self.original
        return self._whole if steps == time else self._chunked(steps, recomputes=False)

    def for_gradient(self, copies: int, moving: Sequence[bool]) -> Function:
        loop = self.schedule.loop
        has_kernel = self.schedule.has_kernel(copies, trains=True)
        if not has_kernel and not self.schedule.trains_faster_without_kernel:
            return self.original
        whole = jax.jit(self._whole)  # so that JAX traces it once
        sizes = {
            "saved": memory.saved_bytes(whole, loop.operand_types, moving),
            "original": memory.saved_bytes(self.original, loop.operand_types, moving),
        }
        fits = memory.fits_whole(loop.time, self._step_bytes, copies, **sizes)
        if fits and not loop.has_checkpoint:
            return whole
        if not has_kernel:
            return self.original
        steps = memory.steps_to_recompute(loop.time, self._step_bytes, copies, **sizes)
        has_room = memory.fits_two_chunks(loop.time, steps, self._step_bytes, copies, **sizes)
        return self._chunked(
            steps, recomputes=True, saves_last=has_room and not loop.has_checkpoint
        )

    @functools.cached_property
    def _step_bytes(self) -> memory.StepBytes:
        return memory.step_bytes(self.schedule)

    def _chunked(self, most: int, *, recomputes: bool, saves_last: bool = False) -> Function:
        loop = self.schedule.loop
        if most < min(memory.FEWEST_STEPS, loop.time):
            return self.original
        steps = chunks.even_chunk(loop.time, most)

        def in_chunks(
            run: chunks.Run, carries: Sequence[Array], slices: Sequence[Array]
        ) -> tuple[Sequence[Array], Sequence[Array]]:
            outputs = [_zeros(loop.result_types[place]) for place in loop.output_places]
            return chunks.in_chunks(
                run,
                carries,
                slices,
                outputs,
                time=loop.time,
                steps=steps,
                is_reversed=loop.is_reversed,
                recomputes=recomputes,
                saves_last=saves_last and steps < loop.time,
            )

        return functools.partial(self._as_scan, in_chunks)

    def _whole(self, *operands: Array) -> list[Array]:
        time = self.schedule.loop.time
        return self._as_scan(lambda run, *arrays: run(time, *arrays), *operands)

    def _as_scan(
        self, drive: Callable[..., tuple[Sequence[Array], Sequence[Array]]], *operands: Array
    ) -> list[Array]:
        """`drive(run, carries, slices)` takes all steps, by calls of a `chunks.Run`."""
        loop = self.schedule.loop
        given = dict(zip(loop.step.arguments, operands, strict=True))
        constants = [given[value] for value in loop.constants]
        carries = self.schedule.carried([given[value] for value in loop.carries])
        run = functools.partial(self._run, constants)
        last, outputs = drive(run, carries, [given[value] for value in loop.slices])

        # A carry that is not among them never changes, or is not used. Nor is any other output.
        first, count = jaxprs.scan_counts(loop.scan)
        results = dict(enumerate(operands[first : first + count]))
        results |= zip([*loop.carry_places, *loop.output_places], [*last, *outputs], strict=True)
        return [
            _as(results[i], aval) if i in results else _zeros(aval)
            for i, aval in enumerate(loop.result_types)
        ]

    def _run(
        self,
        constants: Sequence[Array],
        time: int,
        carries: Sequence[Array],
        slices: Sequence[Array],
    ) -> tuple[Sequence[Array], Sequence[Array]]:
        """It may have sites of its own: a hoisted lookup, or a part that stays a loop."""
        run = functools.partial(self.schedule.run, time)
        traced = self.rewrite(jax.make_jaxpr(run)(constants, carries, slices))
        results = jaxpr_as_fun(traced)(*constants, *carries, *slices)
        return results[: len(carries)], results[len(carries) :]


def _as(array: Array, aval: ShapedArray) -> Array:
    return varying_as(aval, array if array.dtype == aval.dtype else array.astype(aval.dtype))


def _zeros(aval: ShapedArray) -> Array:
    return _as(jnp.zeros(aval.shape, aval.dtype), aval)
