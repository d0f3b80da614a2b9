"""The rule for a `scan` whose step is products with fixed weights, and then elementwise work."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.core import flat as jaxprs
from jaxops._src.core.dtypes import NATIVE_DTYPES, accumulation_dtype
from jaxops._src.core.flat import Atom, Flat, Step
from jaxops._src.core.primitive import Caller, vary_together
from jaxops._src.ops.recurrent.unit_scan import unit_scan
from jaxops._src.primitives.recurrence import Options, forced_path
from jaxops._src.primitives.recurrence.user_cell.cell import MOST_GATES, MOST_STATES, translated
from jaxops._src.primitives.recurrence.user_cell.tracing import trace_cell
from jaxops._src.programs.fingerprints import fingerprint
from jaxops._src.programs.loop_cells import (
    LoopCell,
    Scope,
    Values,
    as_in_loop,
    by_sequence,
    without_conversions,
)
from jaxops._src.programs.loops import Loop, Reset, counts_of
from jaxops._src.programs.sites import LeftAloneError, Replacement

_OP = "scan_cell"
_MOST_STEPS = 150  # in a cell. Its translation recurses over them.


def shown(scan: Step) -> list[Any]:
    """Its first carries and inputs."""
    constants, carries = counts_of(scan)
    return [
        a.aval
        for a in scan.operands[constants:][:carries][:2] + scan.operands[constants + carries :][:1]
    ]


def _check(scan: Step, loop: Loop) -> None:
    avals = [atom.aval for atom in (*scan.operands, *scan.results)]
    if scan.equation.effects:
        raise LeftAloneError("its step has effects")
    if any(step.name.startswith(("random_", "threefry", "rng_")) for step in loop.steps):
        raise LeftAloneError("its step draws random numbers")
    # A custom VJP need not be linear, so it must run once a step, on its whole cotangent.
    for step in loop.steps:
        is_once = len(step.results) == 1 and step.results[0] in loop.recurring
        if step.name == "custom_vjp_call" and not is_once:
            raise LeftAloneError(
                "its step has a custom VJP on an input, a weight or several states"
            )
    if not all(isinstance(size, int) for aval in avals for size in aval.shape) or not isinstance(
        loop.time, int
    ):
        raise LeftAloneError("its sizes are symbolic")
    if any(aval.sharding.mesh.explicit_axes for aval in avals):
        raise LeftAloneError("it is on an Explicit mesh, and not in shard_map")
    if loop.time < 2 or not loop.slices or not loop.carries or not loop.carries[0].aval.size:
        raise LeftAloneError("it has no inputs, no state, or only one step")
    like = loop.carries[0].aval
    for aval in (atom.aval for atom in loop.carries):
        if aval.shape != like.shape or aval.dtype not in NATIVE_DTYPES or aval.dtype.kind == "i":
            raise LeftAloneError("it carries more than floats of one shape")


def _unit_axis(loop: Loop) -> int:
    """The one that the first product of a state sums over."""
    core = jaxprs.between(loop.steps, [], loop.next).steps
    if sum(step.results[0] in loop.recurring for step in core) > _MOST_STEPS:
        raise LeftAloneError("its step is too long")
    for step in core:
        for side, atom in enumerate(step.operands if step.name == "dot_general" else ()):
            axes = step.params["dimension_numbers"][0][side]
            like = loop.carries[0].aval
            is_state = atom in loop.recurring and atom.aval.ndim == like.ndim
            if is_state and len(axes) == 1 and like.shape[axes[0]] > 1:
                return axes[0]
    raise LeftAloneError("its step has no product of its state")


class _Recurrence:
    def __init__(self, scan: Step, loop: Loop) -> None:
        self.scan, self.loop, self.axis = scan, loop, _unit_axis(loop)
        states, self.before = self._without_first_reset()
        new, self.after = (loop.next, None) if self.before else self._without_last_reset()
        self.cell = cell = LoopCell(loop, states, self.axis)
        if not all(atom in loop.recurring for atom in new):
            raise LeftAloneError("a part of its state does not follow from the last state")
        for atom in new:
            self._add_state(atom)
        if cell.h is None or not cell.inputs:
            raise LeftAloneError("its step takes no input, or has no product of its state")
        emitted = self._emitted(states, new)
        # The state that is multiplied comes first, and then the others that are outputs.
        slots: dict[Any, Atom] = dict(enumerate(new))
        self.slot_of = {atom: self._slot(atom, slots) for atom in emitted}
        first = states.index(cell.h)
        self.order = [*dict.fromkeys([first, *self.slot_of.values(), *slots])]
        self.others, self.new = (
            len({first, *self.slot_of.values()}) - 1,
            [slots[key] for key in self.order],
        )
        if len(self.order) > MOST_STATES:
            raise LeftAloneError(
                "it has too many states and outputs. Under grad, put accelerate inside"
            )
        if (gates := max(cell.counts.values())) > MOST_GATES:
            raise LeftAloneError(f"its step has {gates} gates, and the kernels take {MOST_GATES}")
        self.gates, self.dtype, self.precision = gates, self._dtype(), self._precision()
        # Outputs have the products' dtype, to which the state that is multiplied is rounded anyway.
        if any(
            key != first and a.aval.dtype.itemsize > self.dtype.itemsize
            for a, key in self.slot_of.items()
        ):
            raise LeftAloneError("an output is wider than its products")
        resets = [reset.flag for reset in (self.before, self.after) if reset]
        largest = max(
            gates * cell.sequences * cell.hidden, *(a.aval.size for a in loop.slices + loop.outputs)
        )
        loop.check_hoisting([*cell.hoisted, *resets, *loop.outputs], emitted, 4 * largest)

    def _without_first_reset(self) -> tuple[list[Atom], Reset | None]:
        """If a step starts by making all of its state zero, what it has then."""
        loop, states, resets = self.loop, [], set()
        for carry in loop.carries:
            users = [step for step in loop.steps if carry in step.operands]
            found = len(users) == 1 and loop.reset_of(users[0], self.axis)
            if not found or found[1] is not carry or carry in loop.next + loop.outputs:
                return loop.carries, None
            states.append(users[0].results[0])
            resets.add(found[0])
        return (states, resets.pop()) if len(resets) == 1 else (loop.carries, None)

    def _without_last_reset(self) -> tuple[list[Atom], Reset | None]:
        found = [self.loop.reset_of(atom.step, self.axis) for atom in self.loop.next]
        if len(resets := {own and own[0] for own in found}) > 1 or None in resets:
            return self.loop.next, None
        return [own[1] for own in found if own], resets.pop()

    def _add_state(self, atom: Atom) -> None:
        is_float = jnp.issubdtype(atom.aval.dtype, jnp.floating)
        if (
            self.cell.add(atom) != self.axis
            or atom.aval.shape != self.loop.carries[0].aval.shape
            or not is_float
        ):
            raise LeftAloneError(
                "an output is no array like its state. Under grad, put accelerate inside"
            )

    def _emitted(self, states: list[Atom], new: list[Atom]) -> list[Atom]:
        """What the cell must give at every step, for the loop's outputs to follow afterwards."""
        loop = self.loop
        core = jaxprs.reached_from(states, jaxprs.between(loop.steps, states, new).steps)
        later = jaxprs.between(loop.steps, core, loop.outputs)
        used = [*(atom for step in later.steps for atom in step.operands), *loop.outputs]
        emitted = [*dict.fromkeys(atom for atom in used if atom in core)]
        for atom in emitted:
            self._add_state(atom)
        return emitted

    @staticmethod
    def _slot(atom: Atom, slots: dict[Any, Atom]) -> Any:
        same = (
            key
            for key, own in slots.items()
            if without_conversions(own) is without_conversions(atom)
        )
        key = next(same, atom)
        slots.setdefault(key, atom)
        return key

    def _dtype(self) -> np.dtype:
        """Of the inputs and the weights. The state is at least as wide as any part of the step."""
        floats = {a.aval.dtype for a in self.cell.axes if jnp.issubdtype(a.aval.dtype, jnp.inexact)}
        dtypes = self.cell.dtypes | (floats & {np.dtype(np.float64)})
        if any(dtype not in NATIVE_DTYPES or dtype.kind == "i" for dtype in dtypes | floats):
            raise LeftAloneError("its step has a dtype without kernels")
        with jax.numpy_dtype_promotion("standard"):
            return jnp.result_type(*dtypes)

    def _precision(self) -> Any:
        precision, *others = self.cell.precisions
        if others or not isinstance(precision, tuple | None):
            raise LeftAloneError("its products name an algorithm, or differ in precision")
        return precision or (lax.Precision.DEFAULT,) * 2

    def _gates_of(self, functions: Sequence[Any], values: Values) -> Array:
        """Side by side, with zeros for those that only the other kind has."""
        array = jnp.concatenate([function(values).astype(self.dtype) for function in functions], 1)
        return jnp.pad(array, [(0, 0), (0, self.gates * self.cell.hidden - array.shape[1])])

    def _flags(self, reset: Reset, values: Values) -> Array:
        (flag,) = self.loop.evaluate([reset.flag], values)
        flags = by_sequence(jnp.broadcast_to(flag, self.loop.carries[0].aval.shape), self.axis)[
            :, 0
        ]
        return flags if reset.when else ~flags

    def _step(self, constants: Values, state: Any, inputs: Any, products: Any) -> Any:
        cell = self.cell
        old = {
            atom: state[self.order.index(i)].astype(atom.aval.dtype)
            for i, atom in enumerate(cell.states)
        }
        scope = Scope(constants, old, inputs, products)
        return tuple(cell.read(atom, scope).astype(state[0].dtype) for atom in self.new)

    def __call__(self, *operands: Array) -> list[Array]:
        loop, cell, axis = self.loop, self.cell, self.axis
        values = dict(zip(loop.arguments, operands, strict=True))
        constants, slices = ({a: values[a] for a in own} for own in (loop.constants, loop.slices))
        reset, reverse = self.before or self.after, self.scan.params["reverse"]
        # A reset of scan_cell lies before its step, whichever way the steps run.
        flip: Any = (
            functools.partial(jax.tree.map, lambda a: a[::-1]) if reverse and reset else lambda a: a
        )
        slices = dict(zip(slices, flip([*slices.values()]), strict=True))
        inputs = loop.over_time(functools.partial(self._gates_of, cell.inputs), constants, slices)
        flags: Any = reset and loop.over_time(
            functools.partial(self._flags, reset), constants, slices
        )
        resets = jnp.pad(flags[:-1], [(1, 0), (0, 0)]) if self.after else flags
        starts = (
            values[a] if self.before else loop.first_value(a, values, -reverse)
            for a in loop.carries
        )
        initial = {i: by_sequence(array, axis) for i, array in enumerate(starts)}
        wide = accumulation_dtype(self.dtype)
        state = [initial.get(key, jnp.zeros_like(initial[0])).astype(wide) for key in self.order]
        inputs, w_hh, *state = vary_together(
            [inputs, self._gates_of(cell.weights, constants), *state]
        )

        like = jax.typeof(state[0]).update(weak_type=False)
        traced, closure = trace_cell(
            _OP, functools.partial(self._step, constants), like, len(state), self.gates
        )
        by_unit = translated(traced._replace(others=self.others, widens=True))
        if isinstance(by_unit, str) or by_unit.has_sums:
            raise LeftAloneError(
                f"its step has {by_unit if isinstance(by_unit, str) else 'a sum over its units'}"
            )
        options = Options(
            by_unit, True, reverse and not reset, None, self.precision, forced_path.value
        )
        arrays = by_unit.parameters_from(closure), inputs, w_hh, tuple(state), None, resets
        y, final = unit_scan(*arrays, caller=Caller(_OP, None), options=options)

        outputs = jnp.split(y, 1 + self.others, 2)
        emitted = {
            atom: jax.vmap(functools.partial(as_in_loop, like=atom.aval, axis=axis))(
                outputs[self.order.index(key)]
            )
            for atom, key in self.slot_of.items()
        }
        ys = flip(
            loop.over_time(
                functools.partial(loop.evaluate, loop.outputs), constants, slices | emitted
            )
        )
        first, count = counts_of(self.scan)
        results = [
            *operands[first : first + count],
            *(_zeros(atom.aval) for atom in self.scan.results[count:]),
        ]
        for i, (place, carry) in enumerate(zip(loop.moving, loop.carries, strict=True)):
            own = final[self.order.index(i)]
            results[place] = as_in_loop(
                jnp.where(flags[-1, :, None], 0, own) if self.after else own, carry.aval, axis
            )
        for place, array in zip(loop.used, ys, strict=True):
            results[place] = array
        return results


def _zeros(aval: Any) -> Array:
    return lax.pcast(jnp.zeros(aval.shape, aval.dtype), tuple(aval.mat.varying), to="varying")


@dataclasses.dataclass(frozen=True)
class _Site:
    key: Hashable
    scan: Step = dataclasses.field(compare=False)
    loop: Loop = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=64)
def _replacement(site: _Site) -> tuple[Callable[..., Any], str]:
    recurrence = _Recurrence(site.scan, site.loop)
    reason = f"as scan_cell (gates: {recurrence.gates}, states: {len(recurrence.order)})"
    jitted = jax.jit(recurrence)
    return lambda *operands: jitted(*operands), reason + ", with resets" * bool(
        recurrence.before or recurrence.after
    )


def replace_scan(scan: Step, needed: set[Atom]) -> Replacement:
    _check(scan, loop := Loop(scan, needed))
    _unit_axis(loop)  # so that most other scans are left before their rules are traced
    body = fingerprint(Flat(loop.arguments, loop.steps, loop.next + loop.outputs))
    numbers = (repr(loop.number_of(atom)) for atom in loop.constants)
    types = (atom.aval for atom in (*scan.operands, *scan.results))
    key = body, scan.params["reverse"], tuple(loop.used), tuple(loop.moving), *numbers, *types
    function, reason = _replacement(_Site(key, scan, loop))
    return Replacement(function, scan.operands, reason)
