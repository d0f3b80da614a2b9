"""Meshes of four host devices, and what a program on them communicates."""

import dataclasses
import math
import re

import jax
import numpy as np
from jax.sharding import AxisType

DATA, WHOLE = jax.P("data"), jax.P()
_COLLECTIVE = r"= (\(.*?\)|\S+) (all-\S+?|reduce-scatter|collective-\S+?)(?:-start)?\("


def make_mesh(kind, **sizes):
    """`kind` is "auto", "explicit" or "shard_map"."""
    sizes = sizes or {"data": 4}
    types = (AxisType.Auto if kind == "auto" else AxisType.Explicit,) * len(sizes)
    devices = np.reshape(jax.devices("cpu")[:4], tuple(sizes.values()))
    return jax.sharding.Mesh(devices, tuple(sizes), axis_types=types)


@dataclasses.dataclass
class Program:
    """A function that is compiled for its arguments, and has run."""

    result: object
    text: str

    @classmethod
    def of(cls, function, *arguments, **options):
        compiled = jax.jit(function, **options).lower(*arguments).compile()
        return cls(jax.block_until_ready(compiled(*arguments)), compiled.as_text())

    def moved(self):
        """(collective, dtype, elements) for each array. XLA may put several in one collective."""
        return [
            (name, dtype, math.prod(map(int, re.findall(r"\d+", shape))))
            for arrays, name in re.findall(_COLLECTIVE, self.text)
            if not name.endswith("-done")
            for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", arrays)
        ]

    def all_reduces(self):
        """The sizes of the arrays, sorted. It fails if there is any other collective."""
        assert {name for name, *_ in self.moved()} <= {"all-reduce"}, self.moved()
        return sorted(size for *_, size in self.moved())

    def holds(self, rows, width):
        """The instructions that make a whole table of this shape, axes of size 1 aside."""
        return re.findall(rf"(?m)^.*= \w+\[(?:1,)*{rows},(?:1,)*{width}\].{{0,99}}", self.text)

    def kernels(self):
        return set(re.findall(r'custom_call_target="(jaxops_\w+)"', self.text))

    def is_native(self):
        return bool(self.kernels())
