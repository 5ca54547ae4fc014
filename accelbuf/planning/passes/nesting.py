"""Recomputation inside loops: of large loop constants, and of the residuals of a `scan`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from accelbuf.planning.ir.control import Scan, While, graphs_in, while_loop
from accelbuf.planning.ir.graph import Graph, Op, Recomputed, Value, identity, operands
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.ir.patterns import made_by
from accelbuf.planning.ir.primitives import CONTROL
from accelbuf.planning.passes.rewriting import Match, Rewrites, Surroundings
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.splits import is_repeatable, tilings_of

_MOST_SUNK = 64  # most operations that are moved into a loop to recompute one constant

with_constants_sunk = Rewrites()


@with_constants_sunk.of(made_by(("scan", "while")))
def _sunk(match: Match) -> list[Op] | None:
    """Recomputes a large loop constant in each iteration, where that beats uploading it."""
    op, producer, costs = match.op, match.around.producer, match.around.costs
    if op.has_opaque:
        return None
    loop = Scan.of(op) if op.name == "scan" else While.of(op)
    tested, constants, _ = loop.parts(op.inputs)
    constants = constants if isinstance(loop, While) else tested
    cones = {v: cone for v in constants if (cone := _making(v, producer, costs))}
    if not cones or _is_split_with(op, cones):
        return None
    ops = list({each: None for cone in cones.values() for each in cone})
    given = list(dict.fromkeys([*operands(ops), *(v for v in constants if v not in cones)]))
    given = [value for value in given if value.literal is None]
    own, rest = loop.body.inputs[: len(constants)], loop.body.inputs[len(constants) :]
    body = Graph(
        [*given, *rest], [*ops, *map(identity, constants, own), *loop.body.ops], loop.body.outputs
    )

    def scan(*arrays: Any) -> list[Any]:
        assert isinstance(loop, Scan)
        longer = loop._replace(body=body, shared=len(given))
        carry, made = longer.run(*longer.parts(arrays), loop.length)
        return carry + made

    def repeat(*arrays: Any) -> list[Any]:
        assert isinstance(loop, While)
        read, shared, carry = loop._replace(shared=len(given)).parts(arrays)
        return while_loop(
            lambda carry: loop.test.evaluate(*read, *carry)[0],
            lambda carry: body.evaluate(*shared, *carry),
            carry,
        )

    others = op.inputs[len(op.inputs) - len(rest) :]
    iterations = loop.length if isinstance(loop, Scan) else op.iterations or 1
    recomputes = [
        costs.recomputing(each, sum(v.nbytes for v in each.outputs if v in cones)) for each in ops
    ]
    recomputes = [
        each._replace(nbytes=each.nbytes * iterations, seconds=each.seconds * iterations)
        for each in recomputes
    ]
    if isinstance(loop, Scan):
        return _noting(spliced(scan, [*given, *others], op.outputs, op), recomputes)
    return _noting(spliced(repeat, [*tested, *given, *others], op.outputs, op), recomputes)


def _is_split_with(op: Op, constants: Collection[Value]) -> bool:
    """Whether a tiling of the loop splits all `constants`, so each tile is made only once."""
    return any(
        all(reach for v, reach in zip(op.inputs, tiling.inputs, strict=True) if v in constants)
        for tiling in tilings_of(op)
    )


def _noting(ops: list[Op], recomputes: Sequence[Recomputed]) -> list[Op]:
    """Records `recomputes` on the last loop in `ops`, for the printed plan."""
    loop = next((op for op in reversed(ops) if op.name in CONTROL), None)
    return [replace(op, recomputes=tuple(recomputes)) if op is loop else op for op in ops]


def _making(value: Value, producer: Mapping[Value, Op], costs: Costs) -> list[Op] | None:
    """The operations that make a huge value from far less data. None if uploading is quicker."""
    cone: dict[Op, None] = {}

    def add(value: Value, depth: int) -> None:
        op = producer.get(value)
        if op is None or op in cone or depth >= _MOST_SUNK or not is_repeatable(op):
            return
        if op.remat or (value.nbytes > costs.large and tilings_of(op)):
            for operand in op.inputs:
                add(operand, depth + 1)
            cone[op] = None

    if value.nbytes > costs.dominant:
        add(value, 0)
    loaded = sum(each.nbytes for each in operands(list(cone)))
    seconds = sum(map(costs.running, cone)) + costs.moving(loaded)
    is_cheap = loaded * 2 <= value.nbytes and seconds < costs.moving(value.nbytes)
    return list(cone) if is_cheap and 0 < len(cone) <= _MOST_SUNK else None


def with_scans_in_segments(graph: Graph, costs: Costs) -> Graph:
    """Checkpoints a `scan` for its gradient: keeps one carry per segment, and reruns segments."""
    around, found = Surroundings(graph, costs), dict[Op, list[Op]]()
    for op in (op for op in graph.ops if _is_pure_scan(op) and op.params["reverse"]):
        constants, carry, stacked = Scan.of(op).parts(op.inputs)
        private = [v for v in stacked if around.readers[v] == [op] and v not in constants + carry]
        for first in dict.fromkeys(filter(None, map(around.producer.get, private))):
            if _is_pure_scan(first) and not first.params["reverse"] and first not in found:
                stacks = first.outputs[Scan.of(first).carried :]
                saved = [v for v in stacks if v in private and v not in around.outputs]
                if op not in found and (size := _segment_size(first, saved, costs)):
                    found[first], again = _in_segments(first, op, saved, size)
                    found[op] = _noting(
                        again, [costs.recomputing(first, sum(v.nbytes for v in saved))]
                    )
    return graph.rewritten(found.get) if found else graph


def _is_pure_scan(op: Op) -> bool:
    is_plain = not op.has_opaque
    return op.name == "scan" and is_plain and _is_pure(op)


def _is_pure(op: Op) -> bool:
    """Whether `op`, with any bodies, has no effects and gives the same result when run again."""
    if op.effectful or "callback" in op.name or op.name == "rng_uniform":
        return False
    return all(_is_pure(each) for graph in graphs_in(op) for each in without_calls(graph).ops)


def _segment_size(op: Op, saved: Sequence[Value], costs: Costs) -> int | None:
    scan, nbytes = Scan.of(op), sum(value.nbytes for value in saved)
    if nbytes <= costs.dominant or scan.length < 2:
        return None
    most = max(min(costs.segment * scan.length // nbytes, scan.length // 2), 1)
    size = next((n for n in range(most, most // 2, -1) if scan.length % n == 0), most)
    _, carry, stacked = scan.parts([value.nbytes for value in op.inputs])
    seconds = costs.running(op) + costs.spilling(sum(carry) * scan.length / size)
    return size if seconds + costs.moving(sum(stacked)) < costs.spilling(nbytes) else None


def _in_segments(
    first: Op, second: Op, saved: Sequence[Value], size: int
) -> tuple[list[Op], list[Op]]:
    """Rewrites a forward and a backward scan to pass one carry per segment instead of `saved`."""
    forward, backward = Scan.of(first), Scan.of(second)
    count, rest = divmod(forward.length, size)
    stacks = first.outputs[forward.carried :]
    others = [value for value in stacks if value not in saved]

    def giving(values: Sequence[Value]) -> Scan:
        body = forward.body
        made = [body.outputs[forward.carried + stacks.index(value)] for value in values]
        pruned = Graph(body.inputs, body.ops, [*body.outputs[: forward.carried], *made]).pruned()
        return forward._replace(body=pruned)

    def divided(arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        whole = [x[: count * size].reshape(count, size, *x.shape[1:]) for x in arrays]
        return whole, [x[count * size :] for x in arrays]

    def joined(whole: Sequence[Any], tails: Sequence[Any]) -> list[Any]:
        flat = [x.reshape(count * size, *x.shape[2:]) for x in whole]
        return [jnp.concatenate(pair) for pair in zip(flat, tails, strict=True)] if rest else flat

    def run_forward(*arrays: Any) -> list[Any]:
        (constants, carry, stacked), scan = forward.parts(arrays), giving(others)
        whole, tails = divided(stacked)

        def segment(carry: list[Any], items: list[Any]) -> Any:
            after, made = scan.run(constants, carry, items, size)
            return after, (carry, made)

        middle, (kept, made) = lax.scan(segment, carry, whole, count)
        carry, tails = scan.run(constants, middle, tails, rest) if rest else (middle, [])
        return [*carry, *joined(made, tails), *kept, *middle]

    _, starts, _ = forward.parts(first.inputs)
    kept = [
        Value(value.type.shaped((count, *value.shape), (None, *value.type.spec)))
        for value in starts
    ]
    middle = [value.fresh() for value in starts]
    given = list(
        dict.fromkeys(v for v in (*first.inputs, *second.inputs, *kept, *middle) if v not in saved)
    )

    def run_backward(*arrays: Any) -> list[Any]:
        known = dict(zip(given, arrays, strict=True))
        shared, _, own = forward.parts(first.inputs)
        constants, carry, theirs = backward.parts(second.inputs)
        stacked = list(dict.fromkeys(value for value in (*own, *theirs) if value not in saved))

        def segment(carry: list[Any], items: Any, iterations: int = size) -> Any:
            start, parts = items[0], dict(zip(stacked, items[1], strict=True))
            _, made = giving(saved).run(
                [known[v] for v in shared], start, [parts[v] for v in own], iterations
            )
            parts.update(zip(saved, made, strict=True))
            return backward.run(
                [known[v] for v in constants], carry, [parts[v] for v in theirs], iterations
            )

        (whole, tails), state = divided([known[v] for v in stacked]), [known[v] for v in carry]
        if rest:
            state, tails = segment(state, ([known[v] for v in middle], tails), rest)
        state, made = lax.scan(
            segment, state, ([known[v] for v in kept], whole), count, reverse=True
        )
        return [*state, *joined(made, tails)]

    results = [*first.outputs[: forward.carried], *others, *kept, *middle]
    forth = spliced(run_forward, first.inputs, results, first)
    return forth, spliced(run_backward, given, second.outputs, second)
