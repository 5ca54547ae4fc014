"""Rewrites a `scan` that makes a small update to each layer of a stack to carry that stack.

That is how a key-value cache goes through scanned layers. As written, every layer is read and
written whole. With the stack as a carry, each iteration updates its entry, and the rest is never
written.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.planning.ir.control import Scan
from accelbuf.planning.ir.graph import Graph, Op, Value, read
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.passes.simplifying import simplified
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.updates import applied, update_of


def with_stacks_carried(graph: Graph, costs: Costs) -> Graph:
    found = {op: new for op in graph.ops if op.name == "scan" and (new := _carrying(op, costs))}
    return graph.rewritten(found.get) if found else graph


def _carrying(op: Op, costs: Costs) -> list[Op] | None:
    scan, values = Scan.of(op), op.inputs + op.outputs
    results = op.outputs[scan.carried :]
    if op.effectful or any(value.opaque or value.type.is_sharded for value in values):
        return None
    if not any(value.nbytes > costs.table for value in results):
        return None
    body = simplified(without_calls(scan.body))
    layers, producer = scan.parts(body.inputs)[2], body.producers()
    stacks: dict[int, int] = {}  # from each updated stacked result to its stacked operand
    updates: dict[Op, int] = {}
    for at, value in enumerate(body.outputs[scan.carried :]):
        source, path = _origin(value, producer)
        is_new = source in layers and layers.index(source) not in stacks.values()
        if path and is_new and results[at].nbytes > costs.table:
            stacks[at] = layers.index(source)
            updates.update(dict.fromkeys(path, stacks[at]))
    if not stacks:
        return None

    def run(*arrays: Any) -> list[Any]:
        constants, carry, stacked = scan.parts(arrays)

        def iteration(state: Any, items: Any) -> tuple[Any, list[Any]]:
            (carry, held), (number, others) = state, items
            own = {at: _layer(stack, number) for at, stack in held.items()} | others
            rows = [own[at] for at in range(len(stacked))]
            known = dict(zip(body.inputs, [*constants, *carry, *rows], strict=True))
            for each in body.ops:
                operands = read(known, each.inputs)
                if (at := updates.get(each)) is None:
                    known.update(zip(each.outputs, each.apply(operands), strict=True))
                else:
                    held = {**held, at: _in_layer(each, held[at], number, operands[1:])}
                    known[each.outputs[0]] = _layer(held[at], number)
            made = read(known, body.outputs)
            rest = [x for at, x in enumerate(made[scan.carried :]) if at not in stacks]
            return (made[: scan.carried], held), rest

        held = {at: stacked[at] for at in stacks.values()}
        others = {at: x for at, x in enumerate(stacked) if at not in held}
        numbers = lax.iota(np.int32, scan.length)
        (carry, held), rest = lax.scan(
            iteration, (carry, held), (numbers, others), reverse=scan.reverse
        )
        made = iter(rest)
        return [
            *carry,
            *(held[stacks[at]] if at in stacks else next(made) for at in range(len(results))),
        ]

    return spliced(run, op.inputs, op.outputs, op)


def _origin(value: Value, producer: Mapping[Value, Op]) -> tuple[Value, list[Op]]:
    """Follows `value` back through small updates. Gives the original array and those updates."""
    path = []
    while (op := producer.get(value)) is not None and (update := update_of(op)) is not None:
        if 4 * update.count * int(np.prod(update.window)) > value.type.size:
            break
        path.append(op)
        value = op.inputs[0]
    return value, path


def _layer(stack: Any, number: Any) -> Any:
    return lax.dynamic_index_in_dim(stack, number, keepdims=False, allow_negative_indices=False)


def _in_layer(op: Op, stack: Any, number: Any, operands: list[Any]) -> Any:
    update = update_of(op)
    assert update is not None
    starts, windows = update.parts(*operands)
    starts = jnp.concatenate([jnp.full((update.count, 1), number), starts], 1)
    axes = (0, *(axis + 1 for axis in update.axes))
    return applied(axes, update.combine, stack, starts, windows[:, None])
