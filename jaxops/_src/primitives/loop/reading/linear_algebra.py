"""Small factorizations and solves, as elementwise work on rows. Leading axes are a batch."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._src.primitives.loop.refusal import NoKernelError

_LARGEST = 8


def _numbers(matrix: Array) -> tuple[Array, Array]:
    """Each element's row and column."""
    rows, columns = matrix.shape[-2:]
    if max(rows, columns) > _LARGEST:
        raise NoKernelError(
            f"it factors or solves with a {rows} x {columns} matrix, "
            f"and a loop kernel takes up to {_LARGEST} x {_LARGEST}"
        )
    return lax.iota(np.int32, rows)[:, None], lax.iota(np.int32, columns)[None]


def _row(matrix: Array, index: int) -> Array:
    return lax.index_in_dim(matrix, index, matrix.ndim - 2)


def _column(matrix: Array, index: int) -> Array:
    return lax.index_in_dim(matrix, index, matrix.ndim - 1)


def cholesky(a: Array) -> Array:
    """As in JAX, all of it is NaN unless `a` is positive definite."""
    rows, _ = _numbers(a)
    columns = []
    is_definite = jnp.bool_(True)
    for j in range(a.shape[-1]):
        pivot = _row(_column(a, j), j).real
        is_definite &= pivot > 0
        root = jnp.sqrt(pivot)
        column = jnp.where(rows > j, _column(a, j) / root, jnp.where(rows == j, root, 0))
        columns.append(column)
        a = a - column * column.conj().mT
    return jnp.where(is_definite, jnp.concatenate(columns, -1), np.nan)


def lu(a: Array) -> tuple[Array, Array, Array]:
    """Both factors in one matrix, the row that each step swapped in, and the rows' order."""
    rows, columns = _numbers(a)
    order = jnp.broadcast_to(rows, (*a.shape[:-1], 1))
    swaps = []
    for j in range(min(a.shape[-2:])):
        column = _column(a, j)
        sizes = abs(column.real) + abs(column.imag) if jnp.iscomplexobj(a) else abs(column)
        best = lax.argmax(jnp.where(rows >= j, sizes, -1), a.ndim - 2, np.int32)
        swaps.append(best)
        is_best = (rows >= j) & (rows == best[..., None])
        a, order = (_swapped(matrix, rows == j, is_best, j) for matrix in (a, order))

        pivot = _row(_column(a, j), j)
        factors = _column(a, j) / jnp.where(pivot == 0, 1, pivot)
        below = jnp.where(columns == j, factors, a - factors * _row(a, j))
        a = jnp.where((rows > j) & (columns >= j), below, a)
    return a, jnp.concatenate(swaps, -1), lax.squeeze(order, [a.ndim - 1])


def permutation_of(swaps: Array, *, permutation_size: int) -> Array:
    """The order of the rows, from the row that each step of `lu` swapped in."""
    order = lax.broadcasted_iota(np.int32, (*swaps.shape[:-1], permutation_size, 1), swaps.ndim - 1)
    rows, _ = _numbers(order)
    for j in range(swaps.shape[-1]):
        order = _swapped(order, rows == j, rows == swaps[..., j, None, None], j)
    return lax.squeeze(order, [swaps.ndim])


def _swapped(matrix: Array, is_first: Array, is_second: Array, first: int) -> Array:
    second = jnp.where(is_second, matrix, 0).sum(-2, matrix.dtype, keepdims=True)
    return jnp.where(is_first, second, jnp.where(is_second, _row(matrix, first), matrix))


def qr(a: Array, *, pivoting: bool, full_matrices: bool, use_magma: object) -> list[Array]:
    """By Householder's reflections I - t v v^H, with LAPACK's signs."""
    if pivoting:
        raise NoKernelError("its QR factorization pivots")
    rows, columns = _numbers(a)
    height, rank = a.shape[-2], min(a.shape[-2:])
    adjoint = jnp.broadcast_to(rows == rows.T, (*a.shape[:-1], height)).astype(a.dtype)  # of Q
    for j in range(rank):
        column = jnp.where(rows >= j, _column(a, j), 0)
        top = _row(column, j)
        is_done = ((rows == j) | (column == 0)).all(-2, keepdims=True) & (top.imag == 0)
        largest = abs(column).max(-2, keepdims=True)  # so that no square overflows
        length = largest * jnp.linalg.norm(column / largest, axis=-2, keepdims=True)
        diagonal = jnp.where(is_done, top, -jnp.copysign(length, top.real))
        v = jnp.where(rows == j, 1, column / jnp.where(is_done, 1, top - diagonal))
        t = jnp.where(is_done, 0, (diagonal - top) / diagonal).conj()
        a, adjoint = (m - t * v * (v.conj() * m).sum(-2, keepdims=True) for m in (a, adjoint))
    kept = height if full_matrices else rank
    adjoint, r = adjoint[..., :kept, :], jnp.where(rows <= columns, a, 0)[..., :kept, :]
    return [adjoint.conj().mT, r]


def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    """`x @ a = b` is solved as `a.T @ x.T = b.T`."""
    rows, _ = _numbers(a)
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    a = a.conj() if conjugate_a else a
    x = b if left_side else b.mT
    size = a.shape[-1]
    for j in range(size) if lower else reversed(range(size)):
        solved = _row(x, j) if unit_diagonal else _row(x, j) / _row(_column(a, j), j)
        is_open = rows > j if lower else rows < j
        x = jnp.where(is_open, x - _column(a, j) * solved, jnp.where(rows == j, solved, x))
    return x if left_side else x.mT
