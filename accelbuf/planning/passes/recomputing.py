"""Recomputes values where that is quicker than keeping them until they are needed.

This is what `jax.checkpoint` does by hand. The *peak* is the point at which most is alive: the end
of a forward pass. What comes before it is divided into segments, and each is run again just before
its values are wanted.
"""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from accelbuf.planning.ir.graph import Graph, Op, Value, with_remat
from accelbuf.planning.ir.primitives import PRODUCTS
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.estimate import Lifetimes
from accelbuf.planning.rules.splits import is_repeatable

_PASSES = 16  # remaking an oversized product's result is taken to cost this many products


def recomputed(graph: Graph, costs: Costs) -> Graph:
    lifetimes, outputs = Lifetimes(graph.ops, graph.outputs), set(graph.outputs)
    alive = lifetimes.alive(lambda value: value not in outputs)
    most = max(alive, default=0)
    excess = most + sum(v.nbytes for v in graph.inputs if lifetimes.uses[v]) - costs.usable
    if excess <= 0 or most <= costs.large:
        return graph
    peak = alive.index(most) + 1
    early, late = lifetimes.ops[:peak], lifetimes.ops[peak:]
    wanted = {value for op in late for value in lifetimes.reads[op]}
    segments = _segments(with_remat(early, lifetimes.producer), wanted, costs)
    kept = (
        outputs | _handed_on(segments, lifetimes) | _read_at_once(segments, late, lifetimes, costs)
    )
    return _with_segments_again(graph, lifetimes, peak, segments[:-1], kept, excess, costs)


def recomputed_by_blocks(
    graph: Graph, lifetimes: Lifetimes, seams: Sequence[int], costs: Costs
) -> Graph:
    """Adds recomputation in segments that end at `seams`, leaving half the budget for a block."""
    outputs = set(graph.outputs)
    alive = lifetimes.alive(lambda value: value not in outputs)
    peak = max(seams, key=lambda seam: alive[seam - 1])
    most = alive[peak - 1]
    room = costs.dominant - sum(v.nbytes for v in graph.inputs if lifetimes.uses[v])
    if (excess := most - room) <= 0 or most <= costs.large:
        return graph
    ends = [0, *seams[: seams.index(peak) + 1]]
    forward = sum(map(costs.running, lifetimes.ops[:peak]))
    most_kept = max(costs.dominant, costs.host_room + costs.disk_room(forward))
    # Several blocks make one segment if their inputs alone would be too much to keep.
    for count in (1 << power for power in itertools.count()):
        bounds = itertools.pairwise([*ends[:-1:count], peak])
        segments = [lifetimes.ops[start:end] for start, end in bounds]
        kept = _handed_on(segments, lifetimes).intersection(lifetimes.producer) - outputs
        if sum(value.nbytes for value in kept) <= most_kept or 2 * count > len(segments):
            break
    spare = room * 2 // 3 - sum(value.nbytes for value in kept)
    # Keep results of products too large to fit, as in long attention: remaking takes a loop.
    tiled = {
        op.outputs[0]
        for op in lifetimes.ops[:peak]
        if op.name in PRODUCTS and max(value.nbytes for value in op.inputs) > costs.budget
        if costs.running(op) * _PASSES > costs.by_disk().spilling(op.outputs[0].nbytes)
    }
    kept |= tiled if sum(value.nbytes for value in kept | tiled) <= most_kept else set()
    kept |= outputs
    return _with_segments_again(graph, lifetimes, peak, segments, kept, excess, costs, spare)


def _with_segments_again(
    graph: Graph,
    lifetimes: Lifetimes,
    peak: int,
    segments: Sequence[list[Op]],
    kept: set[Value],
    excess: int,
    costs: Costs,
    spare: int = 0,
) -> Graph:
    """Reruns segments after the peak. Up to `spare` extra bytes keep costly products' results."""
    early, late = lifetimes.ops[:peak], lifetimes.ops[peak:]
    wanted = {value for op in late for value in lifetimes.reads[op]}
    replays, overflow = _replays(segments, lifetimes, wanted, kept, excess, costs, spare)
    if overflow > costs.host_room:
        replays, _ = _replays(segments, lifetimes, wanted, kept, excess, costs.by_disk(), spare)
    if not replays:
        return graph
    producer = dict(lifetimes.producer)
    ops = [*early, *_with_replays(late, replays, lifetimes, producer)]
    return Graph(graph.inputs, with_remat(ops, producer), graph.outputs).pruned()


def _handed_on(segments: Sequence[list[Op]], lifetimes: Lifetimes) -> set[Value]:
    """The values that cross between segments. Storing them lets each segment be rerun alone."""
    kept: set[Value] = set()
    for segment in segments:
        made = {value for op in segment for value in op.outputs}
        kept.update(v for op in segment for v in lifetimes.reads[op] if v not in made)
    return kept


def _read_at_once(
    segments: Sequence[list[Op]], late: Sequence[Op], lifetimes: Lifetimes, costs: Costs
) -> set[Value]:
    """Small values from earlier segments that the first operations after the peak read.

    The peak can fall inside the last layer, whose remainder reads a few values of the layer before.
    Those are kept, or that whole layer would be run again while the last is alive.
    """
    earlier = {value for segment in segments[:-1] for op in segment for value in op.outputs}
    earlier -= _handed_on(segments, lifetimes)
    kept, room = set[Value](), costs.negligible
    for value in (value for op in late for value in lifetimes.reads[op]):
        if value in earlier and value not in kept:
            if (room := room - value.nbytes) < 0:
                break
            kept.add(value)
    return kept


def _replays(
    segments: Sequence[list[Op]],
    lifetimes: Lifetimes,
    wanted: set[Value],
    kept: set[Value],
    excess: int,
    costs: Costs,
    spare: int,
) -> tuple[dict[Value, Sequence[Op]], int]:
    """For each dropped value, the operations that remake it; and the bytes that still spill."""
    replays: dict[Value, Sequence[Op]] = {}
    waiting = 0
    for segment in segments:
        if excess > 0:
            ops, dropped = _replayed(segment, lifetimes, wanted, kept, costs)
            if (dear := _dearest(ops, costs)) and (spare := spare - dear.nbytes) >= 0:
                ops, dropped = _replayed(segment, lifetimes, wanted, kept | {dear}, costs)
            sizes = (sum(v.nbytes for v in op.outputs if v in wanted) for op in ops)
            marked = zip(ops, map(costs.recomputing, ops, sizes), strict=True)
            again = [replace(op, recomputed=True, recomputes=(note,)) for op, note in marked]
            replays.update(dict.fromkeys(dropped, again))
            excess -= sum(value.nbytes for value in dropped & wanted)
            results = (value for op in segment for value in op.outputs)
            waiting += sum(v.nbytes for v in results if v in wanted and v not in dropped)
    return replays, min(waiting, excess)


def _dearest(ops: Sequence[Op], costs: Costs) -> Value | None:
    """The result of the matrix product in `ops` that takes longest per byte, if there is one."""
    products = [op for op in ops if op.name in PRODUCTS and op.outputs[0].nbytes]
    best = max(products, key=lambda op: costs.running(op) / op.outputs[0].nbytes, default=None)
    return best.outputs[0] if best else None


def _segments(ops: Sequence[Op], wanted: set[Value], costs: Costs) -> list[list[Op]]:
    """Divides the forward pass into segments to rerun, which end where few bytes are live."""
    lifetimes = Lifetimes(ops, ())
    crossing = lifetimes.alive()
    weights = [sum(v.nbytes for v in op.outputs if v in wanted) for op in lifetimes.ops]

    def ends(most: float) -> list[int]:
        """The segments' boundaries, if each makes at most about `most` bytes needed later."""
        found, total = [0], 0
        for at, weight in enumerate(weights):
            total += weight
            if total > most and at > found[-1]:
                late = reversed(range((found[-1] + at) // 2, at))
                found.append(1 + min(late, key=crossing.__getitem__))
                total = sum(weights[found[-1] : at + 1])
        return [*found, len(weights)]

    def held(ends: list[int]) -> int:
        largest = max(sum(weights[start:end]) for start, end in itertools.pairwise(ends))
        return largest + sum(crossing[end - 1] for end in ends[1:-1])

    # This segment size minimises the bytes kept between segments plus those of one segment. But
    # longer segments are better than any that end amid a layer's largest values.
    best = math.sqrt(sum(weights) * max(statistics.median(crossing), 1))
    usual, longer = ends(min(costs.segment, 2 * best)), ends(costs.dominant)
    chosen = longer if 2 * held(longer) < held(usual) else usual
    return [lifetimes.ops[start:end] for start, end in itertools.pairwise(chosen)]


def _replayed(
    segment: Sequence[Op], lifetimes: Lifetimes, wanted: set[Value], kept: set[Value], costs: Costs
) -> tuple[list[Op], set[Value]]:
    """The operations of a segment to run again, and the values that then need not be kept.

    A value's price is the seconds to have it after the peak, by recomputing or by spilling. Once a
    wanted value relies on it, it is paid for, and costs other values nothing.
    """
    prices: dict[Value, float] = {}
    cheap: set[Value] = set()
    paid: set[Value] = set()

    def price(value: Value) -> float:
        if value in paid or value in wanted:
            return 0
        return prices.get(value, costs.spilling(value.nbytes))

    for op in segment:
        again = costs.running(op) + sum(map(price, lifetimes.reads[op]))
        again /= max(sum(lifetimes.uses[value] > 0 for value in op.outputs), 1)  # per used result
        for value in op.outputs:
            is_kept = value in kept or (value in wanted and value.nbytes <= costs.tiny)
            if is_repeatable(op) and not is_kept and again < costs.spilling(value.nbytes):
                prices[value] = again
                cheap.add(value)
        stack = [value for value in op.outputs if value in wanted]
        while stack:
            if (value := stack.pop()) not in paid:
                paid.add(value)
                stack += lifetimes.reads[lifetimes.producer[value]] if value in cheap else ()
    dropped = paid & cheap
    return [op for op in segment if not dropped.isdisjoint(op.outputs)], dropped


def _with_replays(
    late: Sequence[Op],
    replays: dict[Value, Sequence[Op]],
    lifetimes: Lifetimes,
    producer: dict[Value, Op],
) -> Iterator[Op]:
    """The operations after the peak, each preceded by its recomputations. Extends `producer`."""
    names: dict[Value, Value] = {}

    def copied(op: Op) -> Op:
        copy = replace(op.reading(names), outputs=tuple(value.fresh() for value in op.outputs))
        pairs = zip(op.outputs, copy.outputs, strict=True)
        names.update(pair for pair in pairs if op.remat or pair[0] in replays)
        producer.update(dict.fromkeys(copy.outputs, copy))
        return copy

    def rename_remat(op: Op) -> None:
        for remat in with_remat([op], lifetimes.producer)[:-1]:
            if remat.outputs[0] not in names and any(value in names for value in remat.inputs):
                copied(remat)

    for op in late:
        for value in lifetimes.reads[op]:
            for again in replays.get(value, ()) if value not in names else ():
                rename_remat(again)
                yield copied(again)
        rename_remat(op)
        yield op.reading(names)
