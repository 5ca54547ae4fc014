"""Grows a fusion group from one operation, the *seed*, by neighbours that can share its tiles."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from accelbuf.planning.ir.graph import Op, Value
from accelbuf.planning.ir.primitives import PRODUCTS
from accelbuf.planning.passes.splitting.agenda import Agenda
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.estimate import held_inside
from accelbuf.planning.rules.tilings import Ratio, Reach, Tiling, ratio

_MOST_MEMBERS = 8192
_MOST_USERS = 64  # most readers of one value that are tried as members of a fusion group
_DEEPEST = 128
_MOST_SPREAD = 2

Part = tuple[Value, int | None]  # a value's tiles along an axis, or the whole of it


class Made(NamedTuple):
    """What is known of a value whose tiles the fusion group makes."""

    rigid: bool = False  # whether an `exact` tiling made it, so its tiles cannot be read shifted
    spread: float = 0  # how many extra operand tiles one tile needs, because of shifted reads


class Totals(NamedTuple):
    whole: int = 0  # bytes of unsplit operands, accumulators and halos, which every tile needs
    largest_state: int = 0
    widest: float = 0  # the most bytes that any one value takes per index of the seed's tiled axis
    grain: int = 1
    least: int = 1
    order: int = 0

    @property
    def fixed(self) -> int:
        """The bytes needed at any tile size. One accumulator at a time has two copies."""
        return self.whole + self.largest_state

    @property
    def smallest(self) -> int:
        return -(-self.least // self.grain) * self.grain


@dataclass
class FusionGroup:
    """Operations that run together on one tile after another.

    Sizes count indices along the tiled axis of the *seed*, the operation that the group grew from.
    A member's *scale* is how many of its own indices correspond to one of the seed's.
    """

    seed: Op
    extent: int
    # Each member's scale, in running order.
    members: dict[tuple[Op, Tiling | None], Ratio] = field(default_factory=dict)
    owned: dict[Op, Tiling] = field(default_factory=dict)  # members that run only in this loop
    made: dict[Part, Made] = field(default_factory=dict)
    taken: dict[Part, None] = field(default_factory=dict)
    hoisted: dict[Op, None] = field(default_factory=dict)  # operations that must precede the loop
    totals: Totals = field(default_factory=Totals)
    seed_fixed: int = 0
    is_cut_short: bool = False  # an operation was left out because its unsplit operands are large
    leaves_scores: bool = False  # whether such a left-out operation touches attention scores
    is_narrowed: bool = False  # an operation was left out because its smallest tile is too large


def fusion_groups(
    seed: Op, tiling: Tiling, agenda: Agenda, costs: Costs, most_fixed: float
) -> Iterator[FusionGroup]:
    """Yields the largest group whose tiles fit, then any larger one whose tiles need splitting."""
    group = _Grower(agenda, costs, most_fixed).grow(seed, tiling, costs.large)
    if group is not None and group.leaves_scores and not agenda.has_scores(seed, costs):
        grower = _Grower(agenda, costs, most_fixed, takes_scores=False)
        yield from filter(None, [grower.grow(seed, tiling, costs.large)])
    elif group is not None:
        yield group
        if group.is_narrowed and (wide := _Grower(agenda, costs, most_fixed).grow(seed, tiling)):
            yield wide


class _Grower:
    """Grows one fusion group. Operations join while its untiled bytes stay within `most_fixed`."""

    def __init__(
        self, agenda: Agenda, costs: Costs, most_fixed: float, *, takes_scores: bool = True
    ) -> None:
        self._agenda, self._costs, self._most_fixed = agenda, costs, most_fixed
        self._takes_scores = takes_scores
        # Failures are cached, or each reader in a backward pass would search the network again.
        self._blocked: set[Op] = set()  # cannot be hoisted, as they need the loop's results
        self._refused: set[tuple[Op, int | None, bool]] = set()  # producers that failed to join
        self._pulled: list[tuple[Op, int | None, bool]] = []  # producers added for this reader
        self._queue: list[tuple[tuple[int, int], int, Op, Tiling, Ratio]] = []
        self._offered: set[tuple[Op, Tiling]] = set()
        self._fresh: list[tuple[Value, int, Ratio]] = []  # new tiles whose readers are not queued

    def grow(self, seed: Op, tiling: Tiling, widest: float = math.inf) -> FusionGroup | None:
        self._group = group = FusionGroup(seed, tiling.length)
        if tiling.length >= 2 * self._costs.shards:
            group.totals = Totals(grain=math.gcd(self._costs.shards, tiling.length))
        if not self._try(seed, tiling, 1, shifted=False, depth=0):
            return None
        group.seed_fixed = group.totals.fixed
        most_fixed = max(self._most_fixed, group.seed_fixed + self._costs.negligible)
        widest = max(group.totals.widest * group.totals.smallest, widest)
        while len(group.members) < _MOST_MEMBERS:
            while self._fresh:
                self._offer_readers(*self._fresh.pop())
            if not self._queue:
                break
            *_, op, tiling, scale = heapq.heappop(self._queue)
            if op in group.owned:
                continue
            mark, self._pulled = self._mark(), []
            if self._try(op, tiling, scale, shifted=False, depth=0):
                is_crowded = group.totals.fixed > most_fixed or self._is_burdened(mark[2])
                group.leaves_scores |= is_crowded and self._agenda.has_scores(op, self._costs)
                is_wide = group.totals.widest * group.totals.smallest > widest
                if not (is_crowded or is_wide):
                    continue
                group.is_cut_short |= is_crowded
                group.is_narrowed |= not is_crowded
                self._undo(mark)
            # Refuse a long chain of producers: the next reader would add it too, and also fail.
            self._refused.update(self._pulled if len(self._pulled) > _MOST_USERS // 4 else ())
        return group

    def _is_burdened(self, before: Totals) -> bool:
        """Whether the last member added a large untiled array to a loop over attention scores."""
        group, costs = self._group, self._costs
        is_more = group.totals.whole - before.whole > costs.large
        is_more &= group.seed_fixed <= costs.dominant  # otherwise tiles are split again anyway
        return is_more and any(self._agenda.has_scores(op, costs) for op in group.owned)

    def _offer_readers(self, value: Value, axis: int, scale: Ratio) -> None:
        """Queues, as candidate members, the readers of a tile that the group makes or reads."""
        agenda = self._agenda
        for op in itertools.islice(agenda.users[value], _MOST_USERS):
            for tiling in agenda.tilings(op):
                pairs = zip(op.inputs, tiling.inputs, strict=True)
                reach = next((r for v, r in pairs if v is value and r and r.axis == axis), None)
                if reach is None or (op, tiling) in self._offered:
                    continue
                self._offered.add((op, tiling))
                own = ratio(scale, reach.pace)
                if not agenda.is_remade(op):
                    heapq.heappush(
                        self._queue, (agenda.pending[op], len(self._offered), op, tiling, own)
                    )
                else:
                    made = zip(op.outputs, tiling.outputs, strict=True)
                    self._fresh += [(v, at, own) for v, at in made if at is not None]

    def _try(
        self, op: Op, tiling: Tiling | None, scale: Ratio, *, shifted: bool, depth: int
    ) -> bool:
        """Adds `op` and any producers that can join too. On failure, undoes it and gives False."""
        self._agenda.attempts += 1
        mark = self._mark()
        if self._may_join(op, tiling, scale, shifted) and self._join(
            op, tiling, scale, shifted, depth
        ):
            return True
        self._undo(mark)
        return False

    def _may_join(self, op: Op, tiling: Tiling | None, scale: Ratio, shifted: bool) -> bool:
        group = self._group
        if tiling is not None and (
            (tiling.exact and shifted) or tiling.order * group.totals.order < 0
        ):
            return False
        if not self._takes_scores and self._agenda.has_scores(op, self._costs):
            return False
        if self._agenda.is_remade(op):
            return tiling is None or tiling.fold is None
        if tiling is None or op in group.hoisted or op in group.owned:
            return False
        # The results of `op` are stored, so its axis must be about as long as the seed's. The last
        # tile takes up the difference.
        excess = abs(float(ratio(tiling.length, scale) - group.extent))
        is_near = excess * group.totals.widest <= self._costs.negligible
        return is_near and excess <= group.extent // 4 and (op is group.seed or not op.effectful)

    def _join(self, op: Op, tiling: Tiling | None, scale: Ratio, shifted: bool, depth: int) -> bool:
        group, rigid, spread = self._group, tiling is not None and tiling.exact, 0.0
        reaches = tiling.inputs if tiling else (None,) * len(op.inputs)
        # Unsplit operands go first, since an operation that has joined cannot move out again.
        for at in sorted(range(len(reaches)), key=lambda at: reaches[at] is not None):
            value, reach = op.inputs[at], reaches[at]
            if tiling is not None and at in tiling.seeds:
                made = Made() if self._hoist(value) else None
            elif tiling is None or reach is None:
                made = self._supply(value, None, scale, False, depth)
            else:
                own = scale * reach.pace
                made = self._supply(value, reach.axis, own, shifted or tiling.shifts, depth)
                if made and tiling.shifts:
                    made = made._replace(spread=made.spread + self._spread(value, reach))
            if made is None or (made.spread > _MOST_SPREAD and op is not group.seed):
                return False
            rigid, spread = rigid or made.rigid, max(spread, made.spread)
        if op in group.hoisted and not self._agenda.is_remade(op):
            return False
        group.members[op, tiling] = scale
        if tiling is None:
            group.made.update({(value, None): Made() for value in op.outputs})
            return True
        if not self._agenda.is_remade(op):
            group.owned[op] = tiling
        for value, axis in zip(op.outputs, tiling.outputs, strict=True):
            if axis is not None:
                group.made[value, axis] = Made(rigid, spread)
                self._fresh.append((value, axis, scale))
        return self._count(op, tiling, scale)

    def _spread(self, value: Value, reach: Reach) -> float:
        """The extra tiles, from 0 to 1, that a shifted read of `value` makes its producer run."""
        maker = self._agenda.maker(value)
        if maker is None:
            return 0
        halo = value.nbytes / value.shape[reach.axis] * float(abs(reach.offset) + reach.window - 1)
        return min(halo / max(self._costs.large, 1), 1)

    def _count(self, op: Op, tiling: Tiling, scale: Ratio) -> bool:
        """Adds a new member to the group's totals. Gives whether two tiles are still possible."""
        group, totals, known = self._group, self._group.totals, self._agenda.totals
        if (own := known.get((tiling, scale))) is None:
            own = known[tiling, scale] = self._totals_of(op, tiling, scale)
        group.totals = Totals(
            totals.whole + own.whole,
            max(totals.largest_state, own.largest_state),
            max(totals.widest, own.widest),
            math.lcm(totals.grain, own.grain),
            max(totals.least, own.least),
            totals.order or own.order,
        )
        return 2 * group.totals.smallest <= group.extent

    def _totals_of(self, op: Op, tiling: Tiling, scale: Ratio) -> Totals:
        inputs = [(v, r) for v, r in zip(op.inputs, tiling.inputs, strict=True) if r]
        outputs = list(zip(op.outputs, tiling.outputs, strict=True))
        split = [(v, r.axis, scale * r.pace) for v, r in inputs]
        split += [(v, axis, scale) for v, axis in outputs if axis is not None]
        grain, widest = ratio(scale, tiling.grain).denominator, 0.0
        for value, axis, each in split:
            shards = value.type.shards(value.type.spec[axis])
            grain = math.lcm(grain, ratio(each, shards).denominator)
            if not self._is_unstored(value):
                widest = max(widest, value.nbytes / value.shape[axis] * float(each))
        is_summed = op.name in PRODUCTS and op.outputs[0].dtype.itemsize == 2  # summed as float32
        states = [value.nbytes * (1 + is_summed) for value, axis in outputs if axis is None]
        halos = sum(v.nbytes * max(int(r.window - r.pace), 0) // v.shape[r.axis] for v, r in inputs)
        # A loop that is tiled by its iterations also needs one iteration's temporaries.
        inside = held_inside(op) if tiling.run is None else 0
        largest, least = max(states, default=0) + inside, math.ceil(ratio(tiling.least, scale))
        return Totals(sum(states) + int(halos), largest, widest, grain, least, tiling.order)

    def _is_unstored(self, value: Value) -> bool:
        maker = self._agenda.maker(value)
        return maker is not None and maker.remat

    def _supply(
        self, value: Value, axis: int | None, scale: Ratio, shifted: bool, depth: int
    ) -> Made | None:
        """Makes an operand available to each tile: from a member, or from before the loop."""
        group = self._group
        if (value, axis) in group.taken or (value.literal is not None and axis is None):
            return Made()
        made, maker = group.made.get((value, axis)), self._agenda.maker(value)
        if made is not None and not (made.rigid and shifted):
            return made
        is_small = value.type.device_bytes <= self._costs.negligible
        is_small = is_small and not self._agenda.is_remade(maker)
        if not (is_small and self._hoist(value, self._costs.dominant)):
            if made is None and maker and self._pull(maker, value, axis, scale, shifted, depth):
                return group.made[value, axis]
            if not self._hoist(value):
                return None
        group.taken[value, axis] = None
        if axis is None:
            group.totals = group.totals._replace(whole=group.totals.whole + value.nbytes)
        elif value.nbytes > self._costs.negligible:
            self._fresh.append((value, axis, scale))
        return Made()

    def _pull(
        self, op: Op, value: Value, axis: int | None, scale: Ratio, shifted: bool, depth: int
    ) -> bool:
        tilings: list[Tiling | None] = [None] if op.remat else []
        if axis is not None:
            at = op.outputs.index(value)
            tilings = [tiling for tiling in self._agenda.tilings(op) if tiling.outputs[at] == axis]
        if depth >= _DEEPEST or (op, axis, shifted) in self._refused:
            return False
        if any(
            self._try(op, tiling, scale, shifted=shifted, depth=depth + 1) for tiling in tilings
        ):
            self._pulled += [] if self._agenda.is_remade(op) else [(op, axis, shifted)]
            return True
        if not self._agenda.is_remade(op):  # `op` may still join later, as a tile's reader
            self._refused.add((op, axis, shifted))
        return False

    def _hoist(self, value: Value, largest: float = math.inf) -> bool:
        """Moves the producers of `value` ahead of the loop. False if any of them needs the loop.

        Also false if any makes a value of over `largest` bytes, which is better made in tiles.
        """
        group, agenda = self._group, self._agenda
        first = agenda.maker(value)
        stack, found = [first] if first and first not in group.hoisted else [], dict[Op, None]()
        while stack:
            op = stack[-1]
            if op in group.owned or op in self._blocked or op is group.seed or op.effectful:
                self._blocked.update(each for each in stack if each not in group.owned)
                return False
            if not op.remat and any(result.nbytes > largest for result in op.outputs):
                return False
            makers = filter(None, map(agenda.maker, op.inputs))
            if waiting := next(
                (m for m in makers if m not in group.hoisted and m not in found), None
            ):
                stack.append(waiting)
            else:
                found[stack.pop()] = None
        group.hoisted.update(found)
        return True

    # A failed attempt is undone by dropping what each table gained since it began.

    def _tables(self) -> list[dict]:  # type: ignore[type-arg]
        group = self._group
        return [group.members, group.owned, group.made, group.taken, group.hoisted]

    def _mark(self) -> tuple[list[int], int, Totals]:
        return list(map(len, self._tables())), len(self._fresh), self._group.totals

    def _undo(self, mark: tuple[list[int], int, Totals]) -> None:
        lengths, fresh, self._group.totals = mark
        for table, length in zip(self._tables(), lengths, strict=True):
            while len(table) > length:
                table.popitem()
        del self._fresh[fresh:]
