"""A table whose rows are small matrices, of which each entry meets one through two vectors.

The short vector has K elements, and the long one C. To the engine, the table is `[rows, K, C]`, and
entry e becomes K entries: the k-th joins row e of the long vectors with row `(ids[e], k)`, and has
`short[e, k]` for its weight. So nothing holds the `[entries, K, C]` outer products.

On a mesh, the table is `[K, rows, C]` instead, and K is a batch axis. The long vectors are then
read by position, so they can be divided as the entries are.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._src.core.dtypes import INT32_MAX, accumulation_dtype
from jaxops._src.primitives.rows import BY_POSITION, Addressing, Entries, Side
from jaxops._src.programs.sums import entries, factors
from jaxops._src.programs.sums.accesses import Access, Axes, Shape
from jaxops._src.programs.sums.factors import Factor

# The sort of the longer list of entries costs as much as to add up rows of about 32 elements.
_LEAST_LONG = 64
_LEAST_SHORT = 3
LEAST_BYTES = 2**26  # Fewer outer products stay in the L2 cache.


class Vector(NamedTuple):
    """A product of arrays, for each entry."""

    factors: tuple[Axes, ...]  # the axes of the values that each runs over
    divisors: tuple[int, ...] = ()


def vector_of(found: Sequence[Factor]) -> Vector:
    return Vector(tuple(factor.axes for factor in found), factors.places_of_divisors(found))


class Matrices(NamedTuple):
    access: Access  # whose values have the axes of a `Product`
    long: Axes  # of its width
    dtype: np.dtype
    is_on_mesh: bool

    @property
    def short(self) -> Axes:
        return tuple(axis for axis in self.access.values.width if axis not in self.long)

    @property
    def sizes(self) -> Shape:
        """The rows, K and C."""
        size = self.access.values.size
        return *self.access.row_sizes, size(self.short), size(self.long)

    @property
    def shape(self) -> Shape:
        """Of the table, as the engine has it."""
        rows, short, long = self.sizes
        return (short, rows, 1, long) if self.is_on_mesh else (rows, short, 1, long)

    @property
    def long_shape(self) -> Shape:
        """Of the long vectors, as the engine has them."""
        return *[1] * self.is_on_mesh, self.access.entries, 1, self.sizes[2]

    def _swapped_on_mesh(self, array: Array) -> Array:
        return array.swapaxes(0, 1) if self.is_on_mesh else array

    @property
    def suit_kernels(self) -> bool:
        access = self.access
        if access.batch() or len(access.id_axes) != 1:
            return False
        rows, short, long = self.sizes
        is_large = access.entries * access.width * self.dtype.itemsize >= LEAST_BYTES
        fits = short * max(access.entries, rows) < INT32_MAX
        # The table is transposed, which must cost little beside the entries.
        has_few_rows = rows < access.entries
        is_oblong = short >= _LEAST_SHORT and long >= max(_LEAST_LONG, short)
        return is_large and fits and has_few_rows and is_oblong

    @property
    def added_bytes(self) -> int:
        """The long vectors, the table's copy, and a weight and three ids for each new entry."""
        rows, short, long = self.sizes
        arrays = (self.access.entries + rows * short) * long * self.dtype.itemsize
        return arrays + 16 * self.access.entries * short

    def as_table(self, table: Array) -> Array:
        values = self.access.values
        table = self.access.as_table(table).reshape(-1, *(values.shape[i] for i in values.width))
        order = [1 + values.width.index(axis) for axis in self.short + self.long]
        matrices = table.transpose(0, *order).reshape(self.sizes)
        return self._swapped_on_mesh(matrices).reshape(self.shape).astype(self.dtype)

    def restored(self, table: Array) -> Array:
        """The inverse of `as_table`."""
        values = self.access.values
        order = self.short + self.long
        table = self._swapped_on_mesh(table).reshape(-1, *(values.shape[axis] for axis in order))
        table = table.transpose(0, *(1 + order.index(axis) for axis in values.width))
        return self.access.table.restored(table)

    def _by_entry(self, vector: Vector, arrays: Sequence[Array], absent: Axes) -> Array:
        values = factors.summed_along(self.access.values, absent)
        pairs = zip(arrays, vector.factors, strict=True)
        parts = [entries.spread(array, axes, values.shape) for array, axes in pairs]
        return entries.product_of(parts, vector.divisors).transpose(values.order)

    def long_vectors(self, axes: Axes, array: Array) -> Array:
        """From an array that runs over `axes` of the values."""
        found = self._by_entry(Vector((axes,)), [array.astype(self.dtype)], self.short)
        return found.reshape(self.long_shape)

    def short_vectors(self, vector: Vector, arrays: Sequence[Array]) -> Array:
        """[entries * K, 1], or on a mesh [K, entries, 1]."""
        wide = [array.astype(accumulation_dtype(self.dtype)) for array in arrays]
        found = self._by_entry(vector, wide, self.long).reshape(self.access.entries, -1, 1)
        return found.swapaxes(0, 1) if self.is_on_mesh else found.reshape(-1, 1)

    def restored_short(self, vectors: Array) -> Array:
        """With the entries first, from the layout of `short_vectors`."""
        return self._swapped_on_mesh(vectors)

    def into_table(self, ids: Array, weights: Array | None = None) -> Entries:
        """From the long vectors."""
        given = self.access.side(entries.shown_to_checkify(self.access, ids))
        if self.is_on_mesh:
            return Entries(BY_POSITION, given.with_index(given.index[0][None]), weights)
        short = self.sizes[1]
        positions = jnp.arange(self.access.entries * short, dtype=np.int32)
        source = Side(Addressing.SORTED_INDICES, (positions // short,))
        index = jnp.repeat(given.index[0], short), positions % short
        return Entries(source, dataclasses.replace(given, index=index), weights)
