"""A `scan`'s body, sorted into what is constant, what follows the inputs, and what recurs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxops._src.core import flat as jaxprs
from jaxops._src.core.flat import Atom, Flat, Step
from jaxops._src.primitives.recurrence.translation.expressions import ELEMENTWISE
from jaxops._src.primitives.recurrence.user_cell.units import rule_of
from jaxops._src.programs.sites import LeftAloneError

# What is known to run for all steps at once as it does for one.
_HOISTED = (
    ELEMENTWISE
    | jaxprs.CUSTOM_CALLS
    | {
        *("dot_general", "reshape", "broadcast_in_dim", "squeeze", "transpose", "pvary", "name"),
        *(
            "concatenate",
            "split",
            "stack",
            "unstack",
            "slice",
            "dynamic_slice",
            "gather",
            "iota",
            "pad",
        ),
        *("reduce_sum", "reduce_max", "reduce_min", "reduce_or", "reduce_and", "argmax", "argmin"),
    }
)


def traced_rule(step: Step) -> Flat:
    try:
        return rule_of(step)
    except Exception as error:  # It is the user's code, which the program itself may never run.
        raise LeftAloneError("a custom derivative in its step cannot be traced") from error


def _check_operation(step: Step, *, with_rule: bool = True) -> None:
    if step.name not in _HOISTED:
        raise LeftAloneError(f"its step has the operation {step.name}")
    if step.name in jaxprs.CUSTOM_CALLS:
        body = jaxprs.flatten(jaxprs.body_of(step.equation)).steps
        for inner in body + (traced_rule(step).steps if with_rule else []):
            _check_operation(inner, with_rule=False)


def counts_of(scan: Step) -> tuple[int, int]:
    """Of its constants and its carries. JAX's versions differ in the parameters that say so."""
    body = scan.params["jaxpr"]
    carries = sum(a.aval.ndim == b.ndim for a, b in zip(scan.results, body.out_avals, strict=True))
    whole = sum(a.aval.ndim == b.ndim for a, b in zip(scan.operands, body.in_avals, strict=True))
    return whole - carries, carries


class Reset(NamedTuple):
    flag: Atom
    when: bool  # the flag's value that resets


class Loop:
    """`carries` and `next` leave out what a step passes on unchanged, which is constant."""

    def __init__(self, scan: Step, needed: set[Atom]) -> None:
        (constants, carries), self.time = counts_of(scan), scan.params["length"]
        arguments, steps, results = jaxprs.flatten(scan.params["jaxpr"])
        self.used = [i for i in range(carries, len(results)) if scan.results[i] in needed]
        wanted = results[:carries] + [results[i] for i in self.used]
        _, self.steps, results = jaxprs.without_repeats(Flat(arguments, steps, wanted))
        self.arguments, self.outputs = arguments, results[carries:]
        self.moving = [i for i in range(carries) if results[i] is not arguments[constants + i]]
        self.carries = [arguments[constants + i] for i in self.moving]
        self.next = [results[i] for i in self.moving]
        self.slices = arguments[constants + carries :]
        self.constants = [a for a in arguments[: constants + carries] if a not in self.carries]
        self._outer = dict(
            zip(
                self.constants,
                (scan.operands[arguments.index(a)] for a in self.constants),
                strict=True,
            )
        )
        self.recurring = jaxprs.reached_from(self.carries, self.steps)
        self.varying = jaxprs.reached_from(self.slices, self.steps) - self.recurring

    def number_of(self, atom: Atom) -> Any:
        source, _ = jaxprs.source_of(atom)
        return jaxprs.number_of(self._outer.get(source, atom))

    def reset_of(self, step: Step | None, axis: int) -> tuple[Reset, Atom] | None:
        """If it chooses between zeros and a value, by a flag for each sequence: also that value."""
        if step is None or step.name != "select_n" or len(step.operands) != 3:
            return None
        flag, *cases = step.operands
        if flag not in self.varying or flag.aval.dtype != bool or axis in jaxprs.varying_axes(flag):
            return None
        zeros = [when for when in (False, True) if self.number_of(cases[when]) == 0]
        return (Reset(flag, zeros[0]), cases[not zeros[0]]) if zeros else None

    def first_value(self, carry: Atom, values: dict[Atom, Any], first: int) -> Any:
        """Without what the step at `first` discards: a weight's gradient would meet a NaN in it."""
        users = [step for step in self.steps if carry in step.operands]
        if len(users) != 1 or users[0].name != "select_n" or carry in self.next + self.outputs:
            return values[carry]
        if self.recurring.intersection(users[0].operands) != {carry}:
            return values[carry]
        now = values | {atom: values[atom][first] for atom in self.slices}
        return self.evaluate(users[0].results, now)[0]

    def check_hoisting(self, results: Sequence[Atom], given: Sequence[Atom], most: int) -> None:
        """`most` is the size of the largest array that may be held for every step."""
        for step in jaxprs.between(self.steps, given, results).steps:
            if step.results[0] in self.varying or step.results[0] in self.recurring:
                _check_operation(step)
                if max(atom.aval.size for atom in step.results) > most:
                    raise LeftAloneError("an array in its step is too large to hold for all steps")

    def evaluate(self, atoms: Sequence[Atom], values: dict[Atom, Any]) -> list[Any]:
        return jaxprs.run(jaxprs.between(self.steps, values, atoms), values.values())

    def over_time(
        self,
        function: Callable[[dict[Atom, Any]], Any],
        values: dict[Atom, Any],
        moving: dict[Atom, Any],
    ) -> Any:
        """`function` gets the constants' values, and one step of those that are `moving`."""

        def one(*arrays: Any) -> Any:
            return function(values | dict(zip(moving, arrays, strict=True)))

        return jax.vmap(one)(*moving.values())
