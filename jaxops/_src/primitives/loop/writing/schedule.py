"""Orders a body's statements, with as few barriers as its exchanges need.

A buffer can be read one phase after its last input is ready, and a barrier ends each phase.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxops._src.primitives.loop.writing.scalars import Kind, Scalar, in_order


class Schedule(NamedTuple):
    phases: list[list[Scalar]]  # A buffer stands for the writes to it.
    # Whether a thread could start to write a buffer again while another still reads it.
    needs_last_barrier: bool


def schedule_of(roots: Sequence[Scalar], outside: Sequence[Scalar] = ()) -> Schedule:
    """`outside` has been computed before. Each statement comes as late as it can."""
    ready = dict[Scalar, int]()
    buffers = dict[int, list[Scalar]]()  # by the phase in which they are written
    for scalar in in_order(roots, set(outside)):
        phase = max((ready.get(operand, 0) for operand in scalar.operands), default=0)
        ready[scalar] = phase + (scalar.kind is Kind.BUFFER)
        if scalar.kind is Kind.BUFFER:
            buffers.setdefault(phase, []).append(scalar)

    done = set(outside)
    phases = [list(in_order(buffers[phase], done)) for phase in sorted(buffers)]
    phases.append(list(in_order(roots, done)))
    read_last = {operand for scalar in phases[-1] for operand in scalar.operands}
    return Schedule(phases, not read_last.isdisjoint(buffers.get(0, ())))
