"""Weighs the fusion groups that could hold an operation, by what each would store and cost."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from accelbuf.planning.ir.graph import Op, Recomputed, Value, sources
from accelbuf.planning.ir.primitives import PRODUCTS
from accelbuf.planning.passes.splitting.agenda import Agenda
from accelbuf.planning.passes.splitting.fusing import FusionGroup, fusion_groups
from accelbuf.planning.passes.splitting.lookups import CASTS
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.estimate import held_inside, peak
from accelbuf.planning.rules.splits import is_repeatable
from accelbuf.planning.rules.tilings import Reach

_MOST_DEFERRED = 64  # most operations that later loops may rerun to remake one value
_MOST_REREADS = 3  # most readers charged for remaking a value; more are likely to share a loop
_ALIKE = 8  # attention's keys, values and their gradients take this many times the keys' bytes
_HIDDEN = 0.4  # the share of the work that a mask is taken to save, as a causal one does
_SOFTMAX = "reduce_max", "shifted_dot", "shifted_sum"


@dataclass(frozen=True)
class Choice:
    group: FusionGroup
    stored: list[tuple[Value, int]]  # the results that are written tile by tile, with their axes
    assembled: frozenset[Value]  # the stored results that are put together on the device
    folded: list[Op]  # the members whose accumulated results, or effects, are needed
    deferred: list[Op]  # members that are cheaper to recompute in later loops than to store
    recomputes: tuple[Recomputed, ...]  # the work that this loop repeats, for the printed plan
    fixed: int
    tiles: float
    seconds: float  # the loop's overhead: its time beyond the arithmetic itself
    work: float  # seconds of transfers that the members would take if each ran by itself
    is_futile: bool  # whether the loop cannot help, because the oversized operand is not split

    @property
    def rate(self) -> float:
        return self.seconds / self.work


def choices(seed: Op, agenda: Agenda, costs: Costs, measured: int = 0) -> list[Choice]:
    """Prices each fusion group around `seed`. `measured` is its bytes by the compiler, if known."""
    found = []
    for tiling in agenda.tilings(seed):
        # The unsplit operands either stay resident, or are uploaded again for every tile.
        whole = sum(v.nbytes for v, r in zip(seed.inputs, tiling.inputs, strict=True) if not r)
        more = [_ALIKE * whole] * (whole > costs.dominant and seed.name in PRODUCTS)
        for most_fixed in (costs.roomy, 2 * costs.budget, *more):
            grown = list(fusion_groups(seed, tiling, agenda, costs, most_fixed))
            found += [weighed(group, agenda, costs, measured) for group in grown]
            if not any(group.is_cut_short for group in grown):
                break
    return [choice for choice in found if not choice.is_futile]


def weighed(group: FusionGroup, agenda: Agenda, costs: Costs, measured: int = 0) -> Choice:
    needed = {value for op in group.owned for value in op.outputs if leaves(value, group, agenda)}
    deferred, later = _deferred(group, needed, agenda, costs)
    results = [
        (op, value, axis)
        for op, tiling in group.owned.items()
        for value, axis in zip(op.outputs, tiling.outputs, strict=True)
        if value in needed and op not in deferred
    ]
    stored = [(value, axis) for _, value, axis in results if axis is not None]
    wanted = {op for op, _, axis in results if axis is None}
    folded = [op for op in group.owned if op in wanted or op.effectful]
    swept = _swept(group)
    fixed, working = _needs(group, needed, swept, measured)
    by_iterations = any(
        op.name == "scan" and tiling.run is None for op, tiling in group.owned.items()
    )
    room = costs.assembly(fixed)
    if by_iterations:  # one iteration must still fit beside the assembled results, or it is cut
        room = min(room, costs.usable - fixed - 3 * working // group.extent) * costs.assembles
    assembled = _assembled([value for value, _ in stored], room)
    held = sum(value.nbytes for value in assembled)
    moved = [(value, axis) for value, axis in group.taken if axis is not None]
    moved += [(value, axis) for value, axis in stored if value not in assembled]
    nbytes = sum(swept[value] for value, _ in moved)
    is_dominant = any(v.nbytes > costs.dominant for v, axis in group.taken if axis is None)
    if is_dominant and not any(op.name == "gather" for op in group.owned):
        working = min(working, 4 * nbytes)  # the huge unsplit operand is tiled by an inner loop
    tiles = costs.tiles(fixed, working, nbytes, held)
    whole = [value for value, axis in group.taken if axis is None]
    exchanging = costs.exchanging([*whole, *(v for _, v, axis in results if axis is None)])
    if exchanging and not by_iterations:
        running, largest = sum(map(costs.running, group.owned)), max(swept.values(), default=0)
        tiles = min(tiles, costs.most_exchanges(running, exchanging, largest))
    if by_iterations and (costs.is_tight(fixed) or not moved):
        tiles = group.extent  # the scan's body can be cut only if a tile is one iteration
    is_coarse = tiles * group.totals.smallest > 3 * group.extent
    # When a tile is split again, each inner tile rereads as much of it as stays resident.
    nested = min(nbytes * group.totals.smallest // group.extent, costs.large) if is_coarse else 0
    outside = [(v, axis) for v, axis in (*group.taken, *stored) if v.outside]
    reread = sum(value.type.device_bytes for value, axis in outside if axis is None)
    own = tiles if costs.is_tight(fixed) or not is_coarse else group.extent / group.totals.smallest
    seconds = later + costs.looping(own, fixed, nested + reread) + tiles * exchanging
    seconds += costs.looping(tiles - own, 0, nested + reread)
    sliced = sum(value.type.device_bytes for value, axis in outside if axis is not None)
    if sliced * group.totals.smallest > costs.segment * group.extent:
        seconds += costs.moving(sliced)  # even the smallest slice of these is a large temporary
    if is_coarse and any(op.name == "while" for op in group.owned):
        # If the smallest tile is still too large, its `while` spills on every iteration.
        seconds += 2 * costs.spilling(nbytes)
    seconds += sum(
        costs.moving_tiles(v, axis, tiles) * swept[v] / max(v.nbytes, 1) for v, axis in moved
    )
    if gates := [(op, x) for op, x in group.members if x and op in agenda.masked]:
        is_by_rows = is_coarse or all(_is_row(x.outputs[0], agenda.masked[op]) for op, x in gates)
        totals = sum(value.nbytes for _, value, axis in results if axis is None)
        seconds += _attending(group, costs, own * totals, is_by_rows)
        # Attention gradients that the group has no room to accumulate each take another pass.
        seconds += 2 * later * group.leaves_scores
    read = {value for op in group.owned for value in sources(op, agenda.producer)}
    again = (op for op, _ in group.members if op in agenda.deferred)
    recomputes = [
        costs.recomputing(op, sum(v.nbytes for v in op.outputs if v in read)) for op in again
    ]
    seconds += sum(each.seconds for each in recomputes)
    recomputes += [each for op in group.owned for each in op.recomputes]
    unstored = (value for value, _ in group.taken if agenda.is_remade(agenda.maker(value)))
    seconds += sum(costs.spilling(value.nbytes) for value in unstored)
    work = sum(work_of(op, agenda, costs) for op in group.owned)
    is_futile = group.seed_fixed > costs.budget and working <= costs.roomy and not by_iterations
    return Choice(
        group, stored, assembled, folded, deferred, tuple(recomputes), fixed + held, tiles, seconds,
        work, is_futile,
    )  # fmt: skip


def _is_row(axis: int | None, masked: set[int]) -> bool:
    """Whether tiling `axis` leaves a masked axis whole, and splits another if there is one."""
    return (axis in masked) == (len(masked) > 1)


def _attending(group: FusionGroup, costs: Costs, added: float, is_by_rows: bool) -> float:
    """Extra seconds for a masked loop: accumulating `added` bytes, and work it cannot skip.

    A mask saves work only in tiles of its rows, or in those that are split into rows in turn.
    """
    is_streamed = any(x.fold and op.name in _SOFTMAX for op, x in group.owned.items())
    running = sum(costs.running(op) for op, _ in group.members)
    lost = 0 if is_by_rows and not is_streamed else _HIDDEN * running
    return lost + 3 * added / costs.hardware.memory_bandwidth


def _assembled(results: list[Value], room: int) -> frozenset[Value]:
    """The results to put together on the device: the smallest unsharded ones that fit `room`."""
    plain = sorted((v for v in results if not v.type.is_sharded), key=attrgetter("nbytes"))
    totals = itertools.accumulate(value.nbytes for value in plain)
    return frozenset(v for v, total in zip(plain, totals, strict=True) if 0 < total <= room)


def leaves(value: Value, group: FusionGroup, agenda: Agenda) -> bool:
    """Whether a value that the fusion group makes is needed after it."""
    return value in agenda.keep or any(op not in group.owned for op in agenda.readers(value))


def work_of(op: Op, agenda: Agenda, costs: Costs) -> float:
    """The seconds that an operation's arrays would take to move, if it ran by itself."""
    if op in agenda.work:
        return agenda.work[op]
    nbytes = sum(value.nbytes for value in (*sources(op, agenda.producer), *op.outputs))
    tiles, gathering = costs.tiles(0, nbytes, nbytes), []
    for tiling in agenda.tilings(op):
        axes = [*(reach and reach.axis for reach in tiling.inputs), *tiling.outputs]
        split = [
            pair for pair in zip(op.inputs + op.outputs, axes, strict=True) if pair[1] is not None
        ]
        seconds = sum(
            costs.moving_tiles(v, axis or 0, tiles) - costs.moving(v.nbytes) for v, axis in split
        )
        gathering.append(seconds)
    agenda.work[op] = costs.moving(max(nbytes, 1)) + min(gathering, default=0)
    return agenda.work[op]


def _swept(group: FusionGroup) -> Counter[Value]:
    """The bytes of each tiled value that the loop covers, which under a slice is not all of it."""
    swept: Counter[Value] = Counter()
    for (op, tiling), scale in group.members.items():
        if tiling is not None:
            reaches = [
                *tiling.inputs,
                *(None if axis is None else Reach(axis) for axis in tiling.outputs),
            ]
            for value, reach in zip(op.inputs + op.outputs, reaches, strict=True):
                if reach is not None:
                    share = min(
                        float(group.extent * scale * reach.pace / value.shape[reach.axis]), 1
                    )
                    swept[value] = max(swept[value], int(value.nbytes * share))
    return swept


def _needs(
    group: FusionGroup, needed: set[Value], swept: Counter[Value], measured: int
) -> tuple[int, int]:
    """The loop's bytes that do not shrink with the tile, and those that do, before tiling."""
    ops = list({op: None for op, _ in group.members})
    fixed, working = group.totals.fixed, peak(ops, needed, swept.__getitem__)
    working += max((held_inside(op) for op, tiling in group.owned.items() if tiling.run), default=0)
    # XLA materialises a cast or a decoding that feeds a product, even though it is never stored.
    cast = (op for op in ops if op.remat and op.name in CASTS)
    working += max((swept[op.outputs[0]] for op in cast), default=0)
    if group.seed.name == "scan" and group.owned[group.seed].run is None:
        fixed = max(fixed, measured - working)
    return fixed, max(working, measured - fixed)


def _deferred(
    group: FusionGroup, needed: set[Value], agenda: Agenda, costs: Costs
) -> tuple[list[Op], float]:
    """The members to compute again rather than store, and the seconds that this will take."""
    again: dict[Op, None] = {}
    loaded: set[Value] = set()
    stored: set[Op] = set()

    def seconds(ops: Iterable[Op], values: Iterable[Value]) -> float:
        return sum(map(costs.running, ops)) + costs.moving(sum(v.nbytes for v in values))

    for op in group.owned:
        if results := [value for value in op.outputs if value in needed]:
            outside = (r for v in results for r in agenda.readers(v) if r not in group.owned)
            readers = list(itertools.islice(outside, _MOST_REREADS))
            nbytes = sum(value.nbytes for value in results)
            least = costs.segment if agenda.crowded.isdisjoint(results) else costs.assembled
            can_defer = nbytes > least and agenda.keep.isdisjoint(results)
            can_defer = can_defer and all(_can_remake(reader, agenda) for reader in readers)
            found = _remaking(op, group, needed, stored, agenda, costs) if can_defer else None
            if found and seconds(*found) * len(readers) < costs.moving(nbytes) * (1 + len(readers)):
                again.update(found[0])
                loaded.update(found[1])
            else:
                stored.add(op)
    return [op for op in again if op in group.owned], seconds(again, loaded)


def _can_remake(reader: Op, agenda: Agenda) -> bool:
    """Whether `reader` is likely to run in a loop of its own, which could recompute operands."""
    # A long sort counts as splittable, because it starts by sorting a tile at a time.
    can_split = reader.name == "sort" or bool(agenda.tilings(reader))
    return is_repeatable(reader) and reader.name != "gather" and can_split


def _remaking(
    op: Op, group: FusionGroup, needed: set[Value], stored: set[Op], agenda: Agenda, costs: Costs
) -> tuple[dict[Op, None], set[Value]] | None:
    """The operations that recompute `op`'s results, and what they read. None if unsuitable."""
    cone, loaded, stack = {op: None}, set(), [op]
    while stack:
        top = stack.pop()
        has_state = top in group.owned and group.owned[top].fold is not None
        if (
            has_state
            or top in agenda.forced
            or not is_repeatable(top)
            or len(cone) > _MOST_DEFERRED
        ):
            return None
        for value in sources(top, agenda.producer):
            maker = agenda.maker(value)
            if maker in stored and value not in needed:
                return None
            if (
                maker is None
                or maker in stored
                or not (maker in group.owned or maker in agenda.deferred)
            ):
                loaded.add(value)
            elif maker not in cone:
                cone[maker] = None
                stack.append(maker)
    if sum(value.nbytes for value in loaded if (value, None) in group.taken) > costs.dominant:
        return None
    return cone, loaded
