"""Merges or cancels pairs of reshapes, pairs of transposes, and a slice of a concatenation."""

from dataclasses import replace

import numpy as np

from accelbuf.planning.ir.graph import Op, identity
from accelbuf.planning.ir.patterns import made_by, named
from accelbuf.planning.passes.rewriting import Match, Rewrites
from accelbuf.planning.rules.tilings import changed

REARRANGEMENTS = Rewrites()


def _is_worth_it(match: Match) -> bool:
    type = match.op.inputs[0].type
    return type.device_bytes > match.around.costs.negligible and not type.is_sharded


@REARRANGEMENTS.of(made_by("reshape", made_by("reshape", named("x"))))
def _one_reshape(match: Match) -> list[Op] | None:
    x, (result,) = match.values["x"], match.op.outputs
    if not _is_worth_it(match) or x.type.is_sharded:
        return None
    return [identity(x, result) if x.type is result.type else replace(match.op, inputs=(x,))]


@REARRANGEMENTS.of(made_by("transpose", made_by("transpose", named("x"), label="first")))
def _one_transpose(match: Match) -> list[Op] | None:
    x, first = match.values["x"], match.maker("first").params["permutation"]
    order = tuple(first[axis] for axis in match.op.params["permutation"])
    if not _is_worth_it(match):
        return None
    if order == tuple(sorted(order)):
        return [identity(x, *match.op.outputs)]
    return [replace(match.op, inputs=(x,), params={"permutation": order})]


@REARRANGEMENTS.of(made_by("slice", made_by("concatenate", label="joined")))
def _slice_of_one_part(match: Match) -> list[Op] | None:
    """Slices the one concatenated operand that holds the slice, so the rest may be pruned."""
    joining, params = match.maker("joined"), dict(match.op.params)
    axis = joining.params["dimension"]
    edges = np.cumsum([0, *(part.shape[axis] for part in joining.inputs)]).tolist()
    for part, start, end in zip(joining.inputs, edges, edges[1:], strict=False):
        is_inside = start <= params["start_indices"][axis] < params["limit_indices"][axis] <= end
        if is_inside and _is_worth_it(match):
            for name in ("start_indices", "limit_indices"):
                params[name] = changed(params[name], axis, params[name][axis] - start)
            return [replace(match.op, inputs=(part,), params=params)]
    return None
