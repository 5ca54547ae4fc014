"""The splitting pass: replaces whatever does not fit by loops, views and smaller operations."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter

from accelbuf.compat import jaxprs
from accelbuf.planning.ir import primitives
from accelbuf.planning.ir.graph import Graph, Op, Value, sources, with_remat
from accelbuf.planning.ir.nodes import LoopNode, Node, Unfit
from accelbuf.planning.passes.branches import followed
from accelbuf.planning.passes.splicing import decomposed, stored
from accelbuf.planning.passes.splitting import lookups
from accelbuf.planning.passes.splitting.agenda import Agenda
from accelbuf.planning.passes.splitting.choices import Choice, choices, leaves, weighed, work_of
from accelbuf.planning.passes.splitting.fusing import fusion_groups
from accelbuf.planning.passes.splitting.loops import loop_of
from accelbuf.planning.rules.costs import Costs, Microbatches
from accelbuf.planning.rules.decompositions.random import DRAWS
from accelbuf.planning.rules.estimate import Lifetimes, footprint
from accelbuf.planning.rules.splits.batches import is_default_key

_MOST_PARTS = 16  # most operands of a concatenation that is tiled, since every tile reads them all
_ATTEMPTS = 4  # failed attempts to grow an optional fusion group that each operation allows
_NEAR = 16  # most operations searched downstream of a large result for one that does not fit


def split(
    graph: Graph,
    costs: Costs,
    *,
    in_tile: bool = False,
    measured: Mapping[Op, int] | None = None,
    eager: bool = False,
) -> Graph:
    """Splits the graph until each operation fits, by its estimate or its `measured` bytes.

    Where live values pile up it also makes a loop, if what every tile reads can stay resident. An
    `eager` split makes any loop that avoids most of the excess, whatever that costs.
    """
    return _Splitter(graph, costs, in_tile, measured or {}, eager).run()


class _Splitter:
    def __init__(
        self, graph: Graph, costs: Costs, in_tile: bool, measured: Mapping[Op, int], eager: bool
    ) -> None:
        self._graph, self._costs, self._in_tile, self._measured = graph, costs, in_tile, measured
        self._excess, crowded = crowding(graph, costs)
        self._agenda, self._eager = Agenda(graph, crowded, skips=costs.skips), eager
        self._tried: set[Op] = set()  # operations that `_for_crowding` has already tried in a group
        self._allowance = _ATTEMPTS * len(graph.ops)

    def run(self) -> Graph:
        agenda, placed = self._agenda, []
        stack = list(reversed(self._graph.ops))
        while stack:
            op = stack[-1]
            if op not in agenda.pending or agenda.is_remade(op):
                stack.pop()
            elif waiting := [maker for maker in agenda.makers(op) if maker not in agenda.deferred]:
                stack += reversed(waiting)
            elif (new := self._replacement(op)) is not None:
                position, _ = agenda.pending[op]
                if op not in agenda.deferred:
                    agenda.remove(op)
                agenda.add(new, position)
                stack += reversed(new)
            elif deferred := agenda.makers(op):
                for maker in deferred:
                    agenda.force(maker)
            else:
                agenda.remove(op)
                placed.append(op)
        ops = with_remat(placed, agenda.producer)
        return Graph(self._graph.inputs, ops, self._graph.outputs).pruned()

    def _replacement(self, op: Op) -> list[Op] | None:
        """What runs in place of `op`, or None if it can run as it is."""
        agenda, costs = self._agenda, self._costs
        if isinstance(op, Node):
            return None
        estimate = footprint(op, agenda.producer)
        need = max(estimate, self._measured.get(op, 0))
        if (lookup := self._plain_lookup(op, need)) is not None:
            return lookup
        if need <= costs.budget:
            if agenda.makers(op):
                return self._by_choice(op)
            return self._optional_loop(op)
        least = costs.least_to_split(estimate)
        if costs.budget < least and op.name not in primitives.CONTROL and not self._in_tile:
            raise Unfit(op, least, "it would take too many tiles")
        best = min(choices(op, agenda, costs, self._measured.get(op, 0)), key=_rate, default=None)
        has_table = lookups.takes_rows(op) and op.inputs[0].nbytes > costs.large
        if has_table and (best is None or self._lookup_rate(op) < best.rate):
            return lookups.row_lookup(op, agenda.producer)
        held = math.inf if best is None else best.group.seed_fixed  # bytes that every tile needs
        is_heavy = costs.is_tight(held) if op.name in primitives.CONTROL else held > costs.segment
        if is_heavy and (smaller := decomposed(op, costs)) is not None:
            return smaller
        if op.name in ("cond", "while") and is_heavy:
            return followed(op, agenda.producer)
        if op.name == "concatenate" and best is not None and self._only_copies(best):
            return lookups.join(op, agenda.producer) or self._loop(best)
        if best is not None:
            return self._loop(best)
        return lookups.view(op, agenda.producer) or self._without_remat(op, need)

    def _only_copies(self, choice: Choice) -> bool:
        """Whether the loop would bring stored operands to the device only to send them back."""
        small = self._costs.large
        members = {
            op
            for op, _ in choice.group.members
            if not (op.remat and (op.name in lookups.VIEWS or op.outputs[0].nbytes <= small))
        }
        return len(members) == 1 and bool(choice.stored) and not choice.assembled

    def _plain_lookup(self, op: Op, need: int) -> list[Op] | None:
        """Replaces a slice, gather or join by a node, where a loop could not move fewer bytes."""
        agenda, costs = self._agenda, self._costs
        if not op.inputs or not op.outputs:
            return None
        if op.name == "concatenate" and need > costs.budget:
            is_unread = not any(True for _ in agenda.readers(op.outputs[0]))
            is_plain = is_unread and all(map(self._is_at_hand, op.inputs))
            return (
                lookups.join(op, agenda.producer)
                if is_plain or len(op.inputs) > _MOST_PARTS
                else None
            )
        table, result = op.inputs[0], op.outputs[0]
        maker, is_at_hand = agenda.maker(table), self._is_at_hand(table)
        if op.name not in lookups.SELECTIONS or result.nbytes * 2 > table.nbytes:
            return lookups.view(op, agenda.producer) if need > costs.budget and is_at_hand else None
        held = sources(maker, agenda.producer) if maker and maker.remat else [table]
        if sum(value.nbytes for value in held) <= costs.segment:
            return None
        if op.name == "slice" and not is_at_hand and (loop := self._by_choice(op)) is not None:
            return loop  # the loop computes only the sliced part of the operand
        if lookups.takes_rows(op):
            return lookups.row_lookup(op, agenda.producer)
        return lookups.view(op, agenda.producer)

    def _is_at_hand(self, value: Value) -> bool:
        """Whether `value` is already stored, or is a view of a stored array."""
        maker = self._agenda.maker(value)
        return not maker or (
            maker.remat and maker.name in lookups.VIEWS and self._is_at_hand(maker.inputs[0])
        )

    def _lookup_rate(self, op: Op) -> float:
        rows = op.inputs[1].type.size
        return self._costs.moving_rows(op.outputs[0].nbytes, rows) / work_of(
            op, self._agenda, self._costs
        )

    def _without_remat(self, op: Op, need: int) -> list[Op]:
        """A last resort: stores `op`'s rematerialised operands, whose sources may be the excess."""
        ops: list[Op] = []
        producer = self._agenda.producer
        names = {v: stored(v, producer, ops) for v in op.inputs if v in producer}
        if ops and footprint(op, {}) <= self._costs.budget:
            return [*ops, op.reading(names)]
        raise Unfit(op, need, *_limit(op))

    def _by_choice(self, op: Op) -> list[Op] | None:
        """The cheapest loop around an operation that fits, as when it reads a deferred value."""
        best = min(choices(op, self._agenda, self._costs), key=_rate, default=None)
        return None if best is None else self._loop(best)

    def _optional_loop(self, op: Op) -> list[Op] | None:
        """A loop around an operation that fits the budget, if a loop is quicker all the same.

        A search that fails would fail again in every layer, so failures use up an allowance.
        """
        self._allowance += _ATTEMPTS
        if self._allowance < 0:
            return None
        before = self._agenda.attempts
        found = self._for_readers(op)
        found = self._for_crowding(op) if found is None else found
        self._allowance -= self._agenda.attempts - before if found is None else 0
        return found

    def _for_readers(self, op: Op) -> list[Op] | None:
        """A loop from `op`, which fits, if an operation that does not fit reads its result.

        Made whole, a large result would have to leave the device to make room for those tiles.
        """
        costs = self._costs
        found = choices(op, self._agenda, costs) if self._leads_to_tiles(op) else []

        def pays(choice: Choice) -> bool:
            if any(value.nbytes > costs.segment for value, _ in choice.stored):
                return False
            spared = {value for member in (op, *choice.deferred) for value in member.outputs}
            return choice.seconds < costs.spilling(sum(value.nbytes for value in spared))

        best = min(filter(pays, found), key=_rate, default=None)
        return None if best is None else self._loop(best)

    def _leads_to_tiles(self, op: Op) -> bool:
        """Whether a short chain of large values leads from `op` to an operation over budget."""
        agenda, costs = self._agenda, self._costs
        near = [op]
        for each in itertools.islice(near, _NEAR):  # `near` grows during the loop
            large = (value for value in each.outputs if value.nbytes > costs.segment)
            for reader in (r for value in large for r in agenda.readers(value) if r not in near):
                if footprint(reader, agenda.producer) > costs.budget:
                    return True
                near.append(reader)
        return False

    def _for_crowding(self, op: Op) -> list[Op] | None:
        """A loop around operations that each fit, if it keeps their results from piling up."""
        if self._costs.microbatches is Microbatches.NEVER:
            return None
        if op in self._tried or self._agenda.crowded.isdisjoint(op.outputs):
            return None
        agenda, costs, best, most = self._agenda, self._costs, None, 0.0
        most_fixed = math.inf if self._eager else costs.roomy
        grown = [
            c
            for tiling in agenda.tilings(op)
            for c in fusion_groups(op, tiling, agenda, costs, most_fixed)
        ]
        for group in grown:
            self._tried.update(group.owned)
            made = (v for member in group.owned for v in member.outputs if v in agenda.crowded)
            spared = sum(value.nbytes for value in made if not leaves(value, group, agenda))
            if spared <= costs.negligible:
                continue
            choice, gain = weighed(group, agenda, costs), costs.spilling(min(spared, self._excess))
            if self._overrules(choice):
                self._tried.difference_update(group.owned)
                continue
            if not (self._eager and 2 * spared > self._excess):
                gain = 0 if costs.is_tight(choice.fixed) else gain - choice.seconds
            if gain > most:
                best, most = choice, gain
        if best is None:
            return None
        return [
            replace(x, is_microbatched=True) if isinstance(x, LoopNode) else x
            for x in self._loop(best)
        ]

    def _overrules(self, choice: Choice) -> bool:
        """Whether a slow loop would absorb attention, which would pick a better tiling alone."""
        owned, costs = choice.group.owned, self._costs
        is_large = any(self._agenda.has_scores(op, costs) for op in owned)
        return is_large and 4 * choice.seconds > sum(map(costs.running, owned))

    def _loop(self, choice: Choice) -> list[Op]:
        agenda = self._agenda
        ops = loop_of(choice, agenda.producer)
        agenda.deferred.update(choice.deferred)
        for op in choice.group.owned:
            if op not in agenda.deferred and op is not choice.group.seed:
                agenda.remove(op)
        return ops


_rate = attrgetter("rate")


def _limit(op: Op) -> tuple[str, str]:
    """Why `op` cannot be split, and what the user can do about that, for the error message."""
    is_draw = op.name in DRAWS and is_default_key(op.inputs[0].dtype)
    if is_draw and not jaxprs.is_partitionable(op.context):
        return primitives.NOT_PARTITIONABLE
    return primitives.LIMITS.get(op.name, primitives.UNKNOWN_LIMIT)


def crowding(graph: Graph, costs: Costs) -> tuple[int, set[Value]]:
    """The peak excess of live intermediates over their room, and the values live in any excess."""
    lifetimes, outputs = Lifetimes(graph.ops, graph.outputs), set(graph.outputs)
    alive = lifetimes.alive(lambda value: value not in outputs)
    room = costs.roomy
    overflows = [0, *itertools.accumulate(nbytes > room for nbytes in alive)]
    made = {value: at for at, op in enumerate(lifetimes.ops) for value in op.outputs}
    crowded = {
        value
        for at, op in enumerate(lifetimes.ops)
        for value in lifetimes.reads[op]
        if value in made and overflows[at] > overflows[made[value] + 1]
    }
    return max(alive, default=0) - room, crowded
