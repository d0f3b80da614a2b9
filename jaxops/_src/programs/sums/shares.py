"""How much of a sum one device of a mesh has."""

import math
from typing import NamedTuple

from jaxops._src.core import auto_axes
from jaxops._src.core.graph import Value
from jaxops._src.core.sharding import device_count, listed, merged
from jaxops._src.programs.sums.accesses import Access, Axes


class Shares(NamedTuple):
    """Among how many devices each of these is divided."""

    ids: int = 1  # of all examples together
    examples: int = 1
    outer: int = 1
    rows: int = 1
    width: int = 1
    is_assumed: bool = False  # as on Auto axes, where the mesh may divide less
    has_kernels: bool = True

    @property
    def values(self) -> int:
        return self.ids * self.outer * self.width

    @property
    def table(self) -> int:
        return self.examples * self.outer * self.rows * self.width

    @property
    def divides_entries(self) -> bool:
        """Then each device has a part of the sum, and the parts are added up."""
        return self.ids > self.examples


def shares_of(access: Access, table: Value, ids: Value) -> Shares:
    """Explicit axes are in the types. Auto axes are taken to divide the batch, and nothing else."""
    avals = [table.aval, ids.aval]
    if (devices := device_count(avals)) == 1:
        return Shares()

    def along(value: Value, axes: Axes) -> int:
        if (aval := value.explicit) is None:
            return 1
        spec = listed(aval.sharding.spec, aval.ndim)
        return math.prod(aval.sharding.mesh.shape[name] for name in merged(spec[i] for i in axes))

    automatic = devices
    if ids.explicit is not None:
        mesh = ids.explicit.sharding.mesh
        automatic = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    groups = access.table
    of_examples = math.gcd(groups.size(groups.examples), automatic)
    of_outer = math.gcd(groups.size(groups.outer), automatic // of_examples)
    of_entries = math.gcd(access.entries, automatic // of_examples // of_outer)
    examples = along(table, groups.examples) * of_examples
    return Shares(
        ids=max(along(ids, tuple(range(ids.aval.ndim))) * of_examples * of_entries, examples),
        examples=examples,
        outer=along(table, groups.outer) * of_outer,
        rows=along(table, groups.rows),
        width=along(table, groups.width),
        is_assumed=automatic > 1,
        has_kernels=not auto_axes.is_out_of_reach(avals),
    )
