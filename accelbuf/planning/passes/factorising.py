"""Rewrites QR and least-squares solves of a tall matrix that does not fit the budget.

A least-squares solve only applies Q to its right-hand side B. The triangle from a QR of `[A B]`
holds that product, so the solve takes one pass, and Q is never made.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.lax import linalg

from accelbuf.planning.ir.graph import Graph, Op, Value
from accelbuf.planning.ir.patterns import behind, made_by, named
from accelbuf.planning.passes.rewriting import Match, Replacements, Rewrites
from accelbuf.planning.passes.splicing import decomposed, spliced
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.estimate import footprint

_SOLVES, _IN_BLOCKS = Rewrites(), Rewrites()


def factorised(graph: Graph, costs: Costs) -> Graph:
    """Rewrites oversized solves and QRs. This precedes splitting, so unused factors are pruned."""
    if found := _SOLVES.found(graph, costs):
        graph = graph.rewritten(found.get).in_dependency_order().pruned()
    return _IN_BLOCKS(graph, costs)


@_IN_BLOCKS.of(made_by(("geqrf", "qr")))
def _in_blocks(match: Match) -> list[Op] | None:
    op, costs = match.op, match.around.costs
    return decomposed(op, costs) if _is_too_large(op, costs) else None


def _is_too_large(op: Op, costs: Costs) -> bool:
    return footprint(op, {}) > costs.budget


def _is_thin(op: Op) -> bool:
    """Whether `op` is a plain reduced factorisation of one real, unsharded matrix."""
    a = op.inputs[0]
    is_plain = not (op.params.get("pivoting") or op.params.get("subset_by_index"))
    is_real = len(a.shape) == 2 and a.dtype.kind == "f" and not a.type.is_sharded
    return is_plain and is_real and any(value.shape == a.shape for value in op.outputs)


_FACTOR = made_by(("qr", "svd"), label="q", through={"transpose"}, where=_is_thin)


@_SOLVES.of(made_by("dot_general", _FACTOR, named("b"), commutes=True))
def _projected(match: Match) -> Replacements | None:
    """Takes `q.T @ b` from a QR of `[a b]`, if nothing else reads the QR or SVD factor `q`."""
    op, q, b, factoring = match.op, match.values["q"], match.values["b"], match.maker("q")
    (a,), is_left = factoring.inputs, op.inputs[1] is b
    contracted, batch = op.params["dimension_numbers"]
    own, other = contracted if is_left else contracted[::-1]
    seen = op.inputs[not is_left]
    if q.shape != a.shape or batch[0] or [seen.shape[axis] for axis in own] != [a.shape[0]]:
        return None
    if _last_readers(q, match) != {op} or op.outputs[0].dtype != a.dtype:
        return None

    def solve(a: Any, b: Any) -> list[Any]:
        b, columns = jnp.moveaxis(b, other[0], 0), a.shape[1]
        both, spoilt = _beside(a, b)
        top = linalg.qr(both, full_matrices=False)[1][:columns]
        results, projected = [top[:, :columns]], top[:, columns:] + spoilt
        if factoring.name == "svd":
            values, u, vh = factoring.apply(results)
            results, projected = [values, vh], jnp.matmul(u.T, projected, precision="highest")
        projected = projected.reshape(columns, *b.shape[1:])
        return [*results, projected if is_left else jnp.moveaxis(projected, 0, -1)]

    outputs = [*(value for value in factoring.outputs if value is not q), *op.outputs]
    return _in_one_pass(match, factoring, b, solve, outputs, [op])


_REFLECTORS = made_by("geqrf", label="raw", through={"transpose"}, where=_is_thin)
_REFLECTED = made_by(
    "ormqr",
    _REFLECTORS,
    made_by("geqrf", label="scales"),
    named("b"),
    label="reflected",
    where=lambda op: op.params["left"] and op.params["transpose"],
)


@_SOLVES.of(made_by("slice", _REFLECTED))
def _reflected(match: Match) -> Replacements | None:
    """Factors `[a b]` in place of `geqrf` and `ormqr`, if only their top rows are read."""
    factoring, reflecting = match.maker("raw"), match.maker("reflected")
    (a,), (raw, scales) = factoring.inputs, factoring.outputs
    columns = a.shape[1]
    slices = _last_readers(raw, match) - {reflecting} | _last_readers(reflecting.outputs[0], match)
    is_top = all(
        op is not None
        and op.name == "slice"
        and op.inputs[0].shape[0] == a.shape[0]
        and op.params["limit_indices"][0] <= columns
        for op in slices
    )
    if not is_top or match.values["scales"] is not scales or reflecting.inputs[0].shape != a.shape:
        return None
    ops = [op for op in slices if op is not None]

    def solve(a: Any, b: Any) -> list[Any]:
        both, spoilt = _beside(a, b)
        packed, scales = factoring.apply([both])
        top = lax.slice_in_dim(packed, 0, columns)
        parts = {raw: top[:, :columns], reflecting.outputs[0]: top[:, columns:] + spoilt}
        sources = (behind(op.inputs[0], {"transpose"}, match.around.producer) for op in ops)
        return [
            scales[:columns],
            *(op.apply([parts[v]])[0] for op, v in zip(ops, sources, strict=True)),
        ]

    outputs = [scales, *(op.outputs[0] for op in ops)]
    return _in_one_pass(match, factoring, match.values["b"], solve, outputs, ops)


def _beside(a: Any, b: Any) -> tuple[Any, Any]:
    """`[a b]`, and NaN for each column of `b` that is not finite and would spoil the others."""
    b, spoilt = b.reshape(len(a), -1), jnp.zeros((), b.dtype)
    if b.shape[1] > 1:
        is_finite = jnp.isfinite(b)
        b, spoilt = jnp.where(is_finite, b, 0), jnp.where(is_finite.all(0)[None], spoilt, jnp.nan)
    return jnp.concatenate([a, b], 1), spoilt


def _last_readers(value: Value, match: Match) -> set[Op | None]:
    """The operations that read `value`, looking through transposes. None marks a graph output."""
    found: set[Op | None] = {None} if value in match.around.outputs else set()
    for op in match.around.readers[value]:
        found |= _last_readers(op.outputs[0], match) if op.name == "transpose" else {op}
    return found


def _in_one_pass(
    match: Match,
    factoring: Op,
    b: Value,
    solve: Callable[[Any, Any], Sequence[Any]],
    outputs: Sequence[Value],
    replaced: Sequence[Op],
) -> Replacements | None:
    (a,), around = factoring.inputs, match.around
    is_narrow = 2 * (a.type.size + b.type.size) <= a.shape[0] ** 2 and b.type.size <= a.type.size
    if not (is_narrow and b.dtype == a.dtype and _is_too_large(factoring, around.costs)):
        return None
    if factoring in Graph((), around.graph.ops, [b]).pruned().ops:
        return None
    ops = spliced(solve, [a, b], outputs, factoring)
    return {**{op: [] for op in replaced}, factoring: ops}
