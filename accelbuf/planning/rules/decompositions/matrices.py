"""Block decompositions of the factorisations and solves of one large matrix."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import linalg

from accelbuf.planning.ir.graph import Function, Op
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.decompositions.table import decomposition
from accelbuf.planning.rules.tilings import positions

_product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def cholesky(a: Any) -> list[Any]:
    """Cholesky in 2x2 blocks. Like the primitive, reads the lower triangle and fails with NaN."""
    half = len(a) // 2
    top = linalg.cholesky(a[:half, :half], symmetrize_input=False)
    below = linalg.triangular_solve(
        top, a[half:, :half], lower=True, transpose_a=True, conjugate_a=True
    )
    rest = linalg.cholesky(
        a[half:, half:] - _product(below, below.T.conj()), symmetrize_input=False
    )
    upper = jnp.pad(top, ((0, 0), (0, len(a) - half)))
    factor = jnp.concatenate([upper, jnp.concatenate([below, rest], 1)])
    return [jnp.where(jnp.isnan(rest[-1:, -1:]), np.array(np.nan, a.dtype), factor)]


def triangular_solve(a: Any, b: Any, **params: Any) -> list[Any]:
    """Solves for half of the unknowns, substitutes them, and solves for the other half."""
    half, is_left = len(a) // 2, params["left_side"]
    corner = a[half:, :half] if params["lower"] else a[:half, half:]
    corner = corner.T if params["transpose_a"] else corner
    corner = corner.conj() if params["conjugate_a"] else corner
    parts = [slice(half), slice(half, None)]
    order = 1 if (params["lower"] != params["transpose_a"]) == is_left else -1
    first, second = parts[::order]
    early, late = (b[part] if is_left else b[:, part] for part in (first, second))
    known = linalg.triangular_solve(a[first, first], early, **params)
    late = late - (_product(corner, known) if is_left else _product(known, corner))
    rest = linalg.triangular_solve(a[second, second], late, **params)
    return [jnp.concatenate([known, rest][::order], 0 if is_left else 1)]


def lu(a: Any) -> list[Any]:
    """LU of the left half of the columns, then the rest. Pivots still come from whole columns."""
    rows, columns = a.shape
    half = rows if columns > rows else columns // 2
    left, pivots, order = linalg.lu(a[:, :half])
    right = _rows(a[:, half:], order)
    solve = functools.partial(
        linalg.triangular_solve, left_side=True, lower=True, unit_diagonal=True
    )
    top = jnp.concatenate([left[:half], upper := solve(left[:half], right[:half])], 1)
    if half == rows:
        return [top, pivots, order]
    rest, later, again = linalg.lu(right[half:] - _product(left[half:], upper))
    bottom = jnp.concatenate([_rows(left[half:], again), rest], 1)
    pivots = jnp.concatenate([pivots, later + half])
    return [
        jnp.concatenate([top, bottom]),
        pivots,
        jnp.concatenate([order[:half], _rows(order[half:], again)]),
    ]


def _rows(a: Any, order: Any) -> Any:
    return a.at[order].get(mode="promise_in_bounds")


def tall_qr(a: Any, height: int) -> list[Any]:
    """Tall-skinny QR: factors blocks of `height` rows, and then their stacked triangles.

    Returns Q, R and Q's top square. The last block is padded with zeros, and must have at least as
    many real rows as `a` has columns, or Q would extend into the padding.
    """
    rows, columns = a.shape
    blocks = jnp.pad(a, ((0, -rows % height), (0, 0))) if rows % height else a
    inner, triangles = linalg.qr(blocks.reshape(-1, height, columns), full_matrices=False)
    outer, r = linalg.qr(triangles.reshape(-1, columns), full_matrices=False)
    outer = outer.reshape(-1, columns, columns)
    # Slice each block's top inside the loop over blocks, so that R alone need not store the rest.
    top = _product(lax.optimization_barrier(inner[:, :columns])[0], outer[0])
    signs = _householder_signs(top)
    q = _product(inner, outer * signs[None, None]).reshape(-1, columns)[:rows]
    return [q, r * signs[:, None], top * signs[None]]


def _householder_signs(top: Any) -> Any:
    """The column signs that turn a Q, given its top square, into the Q of Householder's method.

    Each reflection maps its column to the side away from the diagonal element that elimination has
    left there (Ballard and others, 2015).
    """
    after = jnp.arange(len(top))

    def eliminate(rest: Any, at: Any) -> tuple[Any, Any]:
        sign = jnp.where(rest[at, at].real < 0, 1, -1).astype(top.dtype)
        factors = jnp.where(after > at, rest[:, at] / (rest[at, at] - sign), 0)
        return rest - factors[:, None] * rest[at][None], sign

    return lax.scan(eliminate, top, after)[1]


def tall_reflectors(a: Any, height: int) -> list[Any]:
    """A QR in LAPACK's raw form, rebuilt from Q and R (Ballard and others, 2015).

    The reflectors are the lower factor of `I - Q` by elimination with no pivoting, and their scales
    are the upper factor's diagonal.
    """
    q, r, square = tall_qr(a, height)
    after = jnp.arange(columns := len(r))

    def eliminate(rest: Any, at: Any) -> tuple[Any, Any]:
        factors = jnp.where(after > at, rest[:, at] / rest[at, at], 0)
        return rest - factors[:, None] * rest[at][None], factors

    upper, lower = lax.scan(eliminate, jnp.eye(columns, dtype=a.dtype) - square, after)
    top = jnp.where(after[:, None] > after[None], lower.T, r)
    below = linalg.triangular_solve(upper, -q[columns:])
    return [jnp.concatenate([top, below]), jnp.diagonal(upper)]


def reflected(a: Any, scales: Any, c: Any, *, left: bool, transpose: bool) -> list[Any]:
    """Multiplies `c` by the product of the Householder reflectors, written as `I - Y T Y*`."""
    y, t = _compact_form(a, scales)
    t = t.T.conj() if transpose else t
    if left:
        return [c - _product(y, _product(t, _product(y.T.conj(), c)))]
    return [c - _product(_product(_product(c, y), t), y.T.conj())]


def householder_product(a: Any, scales: Any) -> list[Any]:
    y, t = _compact_form(a, scales)
    return [
        jnp.eye(len(a), a.shape[1], dtype=a.dtype)
        - _product(y, _product(t, y[: a.shape[1]].T.conj()))
    ]


def _compact_form(a: Any, scales: Any) -> tuple[Any, Any]:
    """The compact WY form `(Y, T)` of Householder reflectors (Schreiber and Van Loan, 1989)."""
    a = a[:, : len(scales)]
    row, column = (positions(0, size, axis, 2) for axis, size in enumerate(a.shape))
    y = jnp.where(row > column, a, (row == column).astype(a.dtype))
    overlaps = scales[:, None] * _product(y.T.conj(), y)
    return y, linalg.triangular_solve(
        overlaps, jnp.diag(scales), left_side=True, unit_diagonal=True
    )


def tall_svd(a: Any, *, compute_uv: bool, algorithm: Any) -> list[Any]:
    """The SVD of a tall or wide matrix, from that of its R factor, in the primitive's order."""
    if a.shape[0] < a.shape[1]:
        values, *vectors = tall_svd(a.T.conj(), compute_uv=compute_uv, algorithm=algorithm)
        return [values, *(each.T.conj() for each in reversed(vectors))]
    q, r = linalg.qr(a, full_matrices=False)
    if not compute_uv:
        return [linalg.svd(r, compute_uv=False, algorithm=algorithm)]
    u, values, vh = linalg.svd(r, full_matrices=False, algorithm=algorithm)
    return [values, _product(q, u), vh]


def _for_one(op: Op, function: Callable[..., Sequence[Any]], least: int = 2) -> Function | None:
    """Adapts a function of one matrix to `op`. None for a batch, which is split first instead."""
    shape = op.inputs[0].shape
    if math.prod(shape[:-2]) != 1 or min(shape[-2:]) < least:
        return None

    def run(*matrices: Any) -> list[Any]:
        results = function(*(x.reshape(x.shape[len(shape) - 2 :]) for x in matrices))
        return [x.reshape(value.shape) for x, value in zip(results, op.outputs, strict=True)]

    return run


@decomposition("cholesky")
def _cholesky(op: Op, costs: Costs) -> Function | None:
    return _for_one(op, cholesky)


@decomposition("triangular_solve", params="left_side lower transpose_a conjugate_a unit_diagonal")
def _triangular_solve(op: Op, costs: Costs) -> Function | None:
    return _for_one(op, functools.partial(triangular_solve, **op.params))


@decomposition("lu")
def _lu(op: Op, costs: Costs) -> Function | None:
    return _for_one(op, lu)


def _block_height(op: Op, costs: Costs) -> int | None:
    """The rows in each block of a tall-skinny QR. None if the matrix is too square, or too wide."""
    width, length = sorted(op.inputs[0].shape[-2:])
    row = max(width, 1) * op.inputs[0].dtype.itemsize
    height = max(min(costs.large // 2 // row, length // 2), 2 * width)
    if 2 * height > length or height * row > costs.segment:
        return None
    heights = range(height, max(height // 2, 2 * width - 1), -1)
    dividing = (each for each in heights if length % each == 0)
    filled = (each for each in (*heights, *range(height, 2 * height)) if length % each >= width)
    return next(itertools.chain(dividing, filled), None)


@decomposition("qr", params="pivoting full_matrices use_magma")
def _qr(op: Op, costs: Costs) -> Function | None:
    if not _is_tall(op, costs) or op.params["full_matrices"] or op.params["pivoting"]:
        return None
    return _for_one(op, lambda a: tall_qr(a, _block_height(op, costs) or 0)[:2], 1)


def _is_tall(op: Op, costs: Costs) -> bool:
    rows, columns = op.inputs[0].shape[-2:]
    return rows > columns and _block_height(op, costs) is not None


@decomposition("geqrf")
def _raw_qr(op: Op, costs: Costs) -> Function | None:
    run = functools.partial(tall_reflectors, height=_block_height(op, costs) or 0)
    return _for_one(op, run, 1) if _is_tall(op, costs) else None


@decomposition("ormqr", params="left transpose")
def _reflected(op: Op, costs: Costs) -> Function | None:
    is_possible = _is_tall(op, costs) and op.inputs[1].type.size
    return _for_one(op, functools.partial(reflected, **op.params), 1) if is_possible else None


@decomposition("householder_product")
def _householder_product(op: Op, costs: Costs) -> Function | None:
    is_possible = _is_tall(op, costs) and op.inputs[1].type.size
    return _for_one(op, householder_product, 1) if is_possible else None


@decomposition("svd", params="full_matrices compute_uv subset_by_index algorithm")
def _svd(op: Op, costs: Costs) -> Function | None:
    vectors, subset = op.params["compute_uv"], op.params.get("subset_by_index")
    is_all = subset in (None, (0, min(op.inputs[0].shape[-2:])))
    if _block_height(op, costs) is None or (vectors and op.params["full_matrices"]) or not is_all:
        return None
    run = functools.partial(tall_svd, compute_uv=vectors, algorithm=op.params.get("algorithm"))
    return _for_one(op, run, 1)
