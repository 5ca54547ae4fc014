"""Decompositions of loops: a batched `while`, and a `map` that is better vectorised."""

import jax

from accelbuf.planning.ir.control import Scan, While, graphs_in, with_graphs
from accelbuf.planning.ir.graph import Function, Op
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.decompositions.table import decomposition
from accelbuf.planning.rules.splits import RULES, is_repeatable
from accelbuf.planning.rules.splits.batches import is_default_key


@decomposition("while", params=" ".join(RULES["while"].params))
def _batched_while(op: Op, costs: Costs) -> Function | None:
    """Rewrites a `while` with a batched predicate as one that runs until all examples stop."""
    return with_graphs(op, graphs_in(op)) if While.of(op).test.outputs[0].shape else None


@decomposition("scan", params=" ".join(RULES["scan"].params))
def _map(op: Op, costs: Costs) -> Function | None:
    """Turns a `lax.map` whose constants do not fit into a `vmap` over its iterations.

    A weight that has been uploaded then serves many iterations, rather than one.
    """
    scan = Scan.of(op)
    constants, carry, stacked = scan.parts(op.inputs)
    body = without_calls(scan.body)
    keys = (v for each in body.ops for v in each.inputs if v.type.element.is_key)
    # `vmap` changes the bits that non-default generators draw, and runs both sides of a `cond`.
    is_plain = all(map(is_repeatable, body.ops)) and all(is_default_key(v.dtype) for v in keys)
    if carry or not stacked or scan.length < 2 or not is_plain or op.inputs[0].type.is_sharded:
        return None
    if not costs.is_tight(sum(value.nbytes for value in constants)):
        return None
    return jax.vmap(body.evaluate, (None,) * len(constants) + (0,) * len(stacked))
