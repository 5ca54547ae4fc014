"""Rewrites a `cond` that skips a large update on non-finite gradients as a `where` per array.

Loss scaling and `optax.apply_if_finite` write it as a `cond`. That branch is nearly always taken,
and outside a `cond` each parameter's update can be planned by itself.
"""

from typing import Any

from jax import lax

from accelbuf.planning.ir.control import graphs_in
from accelbuf.planning.ir.graph import Op, Value
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.ir.patterns import Producers, made_by
from accelbuf.planning.ir.primitives import PRODUCTS
from accelbuf.planning.passes.rewriting import Match, Rewrites
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.splits import is_repeatable

GUARDS = Rewrites()


@GUARDS.of(made_by("cond"))
def _as_selects(match: Match) -> list[Op] | None:
    op, around = match.op, match.around
    if sum(value.nbytes for value in op.outputs) <= around.costs.dominant or op.odds:
        return None
    if not (_is_harmless(op) and _tests_finiteness(op.inputs[0], around.producer)):
        return None
    return _selecting(op)


def _selecting(op: Op) -> list[Op] | None:
    """Runs all of a `cond`'s branches, nested ones too, and selects. Repeated work merges later."""

    def run(index: Any, *arrays: Any) -> list[Any]:
        branches = (without_calls(graph).rewritten(_selecting) for graph in graphs_in(op))
        cases = zip(*(branch.evaluate(*arrays) for branch in branches), strict=True)
        return [lax.select_n(index, *each) for each in cases]

    return spliced(run, op.inputs, op.outputs, op) if op.name == "cond" else None


def _is_harmless(op: Op) -> bool:
    """Whether `op` is pure and cheap enough to run even when its branch is not taken."""
    if op.name != "cond":
        return is_repeatable(op) and op.name not in PRODUCTS
    is_plain = not any(v.opaque or v.type.element.is_key for v in op.inputs + op.outputs)
    return is_plain and all(_is_harmless(x) for g in graphs_in(op) for x in without_calls(g).ops)


def _tests_finiteness(flag: Value, producer: Producers) -> bool:
    stack, seen = [flag], set[Op]()
    while stack:
        if (op := producer.get(stack.pop())) is not None and op not in seen:
            if op.name == "is_finite":
                return True
            seen.add(op)
            stack += (value for value in op.inputs if value.dtype == bool)
    return False
