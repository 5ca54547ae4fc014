"""Reorders the axes of a large intermediate whose own layout would make its tiles slow to read."""

from dataclasses import replace
from typing import Any

from jax import lax

from accelbuf.planning.ir.graph import Op, Value
from accelbuf.planning.ir.patterns import behind, made_by
from accelbuf.planning.passes.rewriting import Match, Rewrites
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.costs import OnDevice

with_batches_first = Rewrites()


@with_batches_first.of(made_by("dot_general"))
def _by_channel(match: Match) -> list[Op] | None:
    """Moves the channels first in a large product batched over the last axis, like `ikc,jkc->ijc`.

    Tiled along any other axis, each tile would read all of one operand. So both are stored with
    their channels first, by the loop that makes them.
    """
    op, costs = match.op, match.around.costs
    contracted, batch = op.params["dimension_numbers"]
    is_large = all(
        v.nbytes > costs.budget and not v.type.is_sharded for v in op.inputs + op.outputs
    )
    if isinstance(costs, OnDevice) or not is_large or not contracted[0]:
        return None
    if not all(len(v.shape) - 1 in axes for v, axes in zip(op.inputs, batch, strict=True)):
        return None
    if any(behind(v, {"transpose"}, match.around.producer) is not v for v in op.inputs):
        return None
    ops, operands, numbers = list[Op](), list[Value](), list[Any]()
    for value, summed, shared in zip(op.inputs, contracted, batch, strict=True):
        order = [*shared, *(axis for axis in range(len(value.shape)) if axis not in shared)]
        operands.append(Value(value.type.shaped(tuple(value.shape[axis] for axis in order))))
        numbers.append(tuple(tuple(map(order.index, axes)) for axes in (summed, shared)))
        *moving, storing = spliced(_stored_in(order), [value], operands[-1:], op)
        ops += [*moving, replace(storing, runs_once=True)]
    params = {**op.params, "dimension_numbers": tuple(zip(*numbers, strict=True))}
    return [*ops, replace(op, inputs=tuple(operands), params=params)]


def _stored_in(order: list[int]) -> Any:
    return lambda x: [lax.optimization_barrier(x.transpose(order))]
