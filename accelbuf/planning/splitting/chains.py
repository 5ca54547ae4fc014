"""Finds the run of operations around an oversized one that can share its pieces."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from accelbuf.planning.graph import Op, Value
from accelbuf.planning.splitting.axes import CARRY, Way, ways_of

_MOST_MEMBERS = 256
_MOST_HOISTED = 64
_MOST_USERS = 32  # of one value, that are tried as members
_EFFICIENT_RUN = 16 * 1024  # bytes; shorter runs of a file cost more in calls than in copying


class Agenda:
    """The operations that are still to be scheduled, and how they are connected."""

    def __init__(self, ops: Sequence[Op], keep: Collection[Value]) -> None:
        self.keep = keep
        self.pending: dict[Op, int] = {}
        self.producer: dict[Value, Op] = {}
        self.users: defaultdict[Value, dict[Op, None]] = defaultdict(dict)
        for position, op in enumerate(ops):
            self.add([op], position)

    def add(self, ops: Iterable[Op], position: int) -> None:
        for op in ops:
            self.pending[op] = position
            self.producer.update(dict.fromkeys(op.outputs, op))
            for value in op.inputs:
                self.users[value][op] = None

    def remove(self, ops: Iterable[Op]) -> None:
        for op in ops:
            del self.pending[op]
            for value in op.inputs:
                self.users[value].pop(op, None)

    def pending_producer(self, value: Value) -> Op | None:
        op = self.producer.get(value)
        return op if op in self.pending else None


@dataclass
class Chain:
    """Operations that run together on one piece after another."""

    members: dict[Op, Way] = field(default_factory=dict)  # in an order that can run
    made: dict[Value, int | str | None] = field(default_factory=dict)  # as `Way.output`
    taken: dict[tuple[Value, int | None], None] = field(default_factory=dict)
    hoisted: dict[Op, None] = field(default_factory=dict)  # what must run before the loop
    extent: int = 0  # the most pieces that every split axis divides into

    def copy(self) -> Chain:
        parts = {
            name: dict(getattr(self, name)) for name in ("members", "made", "taken", "hoisted")
        }
        return replace(self, **parts)  # type: ignore[arg-type]

    @property
    def fixed_bytes(self) -> int:
        """What each piece needs whatever its size: whole operands, and accumulators twice."""
        whole = sum(value.nbytes for value, axis in self.taken if axis is None)
        return whole + 2 * sum(v.nbytes for v, how in self.made.items() if isinstance(how, str))

    def kept(self, agenda: Agenda) -> list[Value]:
        """Results that are needed after the loop."""
        return [
            value
            for value in self.made
            if value in agenda.keep or any(op not in self.members for op in agenda.users[value])
        ]


def best_chain(seed: Op, agenda: Agenda, budget: int) -> Chain | None:
    grower = _Grower(agenda, budget)
    chains = [grower.grow(seed, way) for way in ways_of(seed)]
    return min((chain for chain in chains if chain), key=grower.cost, default=None)


class _Grower:
    def __init__(self, agenda: Agenda, budget: int) -> None:
        self._agenda, self._budget = agenda, budget

    def grow(self, seed: Op, way: Way) -> Chain | None:
        chain = self._joined(Chain(), seed, way)
        if chain is None:
            return None
        most_fixed = max(chain.fixed_bytes + self._budget // 16, self._budget // 3)
        widest = max(self._widest_unit(chain), self._budget // 8)
        seen: set[Op] = set()
        queue: list[tuple[int, int, Op]] = []
        while len(chain.members) < _MOST_MEMBERS:
            for op in self._neighbours(chain):
                if op not in seen:
                    seen.add(op)
                    heapq.heappush(queue, (self._agenda.pending[op], len(seen), op))
            grown = None
            while queue and grown is None:
                op = heapq.heappop(queue)[-1]
                options = (self._joined(chain, op, way) for way in ways_of(op))
                grown = next(
                    (
                        option
                        for option in options
                        if option
                        and self._shares(chain, option)
                        and option.fixed_bytes <= most_fixed
                        and self._widest_unit(option) <= widest
                    ),
                    None,
                )
            if grown is None:
                break
            chain = grown
        return chain

    def cost(self, chain: Chain) -> float:
        """Bytes moved for each byte that the chain's operations work on."""
        split = [(value, axis) for value, axis in chain.taken if axis is not None]
        stored = [
            (v, how) for v in chain.kept(self._agenda) if isinstance(how := chain.made[v], int)
        ]
        widest = self._widest_unit(chain) * chain.extent
        pieces = 2 + max(sum(v.nbytes for v, _ in split + stored), widest) * 3 // max(
            self._budget, 1
        )
        moved = 0.0
        for value, axis in split + stored + stored:
            run = value.type.nbytes / max(math.prod(value.shape[:axis]), 1) / pieces
            strided = math.prod(value.shape[:axis]) > 1
            moved += value.nbytes * (1 + min(pieces, _EFFICIENT_RUN / max(run, 1)) * strided)
        fixed = chain.fixed_bytes
        moved += fixed * (pieces if fixed > self._budget // 2 else 1)
        moved += 2 * sum(v.nbytes for op in chain.hoisted if op.glued for v in op.outputs)
        work = sum(v.nbytes for op in chain.members if not op.glued for v in op.inputs + op.outputs)
        too_coarse = self._widest_unit(chain) > self._budget // 2
        return moved / max(work, 1) * (4 if too_coarse else 1)

    def _is_large(self, value: Value) -> bool:
        return value.nbytes > self._budget // 8

    def _widest_unit(self, chain: Chain) -> int:
        split = [value for value, axis in chain.taken if axis is not None]
        split += [value for value, how in chain.made.items() if isinstance(how, int)]
        return max((value.nbytes for value in split), default=0) // chain.extent

    def _neighbours(self, chain: Chain) -> Iterable[Op]:
        """Operations that read a piece which the chain has in hand."""
        values = [value for value, how in chain.made.items() if isinstance(how, int)]
        values += [v for v, axis in chain.taken if axis is not None and self._is_large(v)]
        for value in values:
            for _, op in zip(range(_MOST_USERS), self._agenda.users[value], strict=False):
                while op.glued:
                    (op,) = self._agenda.users[op.outputs[0]]  # noqa: PLW2901
                if op not in chain.members:
                    yield op

    def _shares(self, chain: Chain, grown: Chain) -> bool:
        return any(
            value in chain.made or (axis is not None and (value, axis) in chain.taken)
            for op, way in grown.members.items()
            if op not in chain.members
            for value, axis in zip(op.inputs, way.inputs, strict=True)
        )

    def _joined(self, chain: Chain, op: Op, way: Way) -> Chain | None:
        """The chain with `op` in it, and whichever of its producers can come too."""
        if op in chain.hoisted or op in chain.members or len(chain.members) > _MOST_MEMBERS:
            return None
        chain = chain.copy()
        split = [
            (v, axis) for v, axis in zip(op.inputs, way.inputs, strict=True) if axis is not None
        ]
        split += [(value, way.output) for value in op.outputs if isinstance(way.output, int)]
        for value, axis in split:
            shards = value.type.shards(value.type.spec[axis])
            # A process has only its own shards, so it cannot regroup them into pieces.
            if value.literal is not None or (shards > 1 and not value.type.is_complete):
                return None
            chain.extent = math.gcd(chain.extent, value.shape[axis] // shards)
        if split and chain.extent < 2:
            return None
        for position, (value, wanted) in enumerate(zip(op.inputs, way.inputs, strict=True)):
            is_carry = position == 0 and way.output == CARRY
            supplied = self._supplied(chain, value, wanted, is_carry=is_carry)
            if supplied is None:
                return None
            chain = supplied
        if op in chain.hoisted:
            return None
        chain.members[op] = way
        chain.made.update(dict.fromkeys(op.outputs, way.output))
        return chain

    def _supplied(
        self, chain: Chain, value: Value, axis: int | None, *, is_carry: bool
    ) -> Chain | None:
        if value.literal is not None:
            return chain
        if value in chain.made:
            return chain if chain.made[value] == axis and not is_carry else None
        maker = self._agenda.pending_producer(value)
        if maker is not None:
            ways = []
            if axis is not None and (maker.glued or self._is_large(value)):
                ways = [way for way in ways_of(maker) if way.output == axis]
            elif maker.glued and not is_carry:
                ways = [Way((None,) * len(maker.inputs), None)]
            for way in ways if self._depth < _MOST_HOISTED else ():
                self._depth += 1
                joined = self._joined(chain, maker, way)
                self._depth -= 1
                if joined:
                    return joined
            if not self._hoist(chain, maker):
                return None
        if not is_carry:
            chain.taken[value, axis] = None
        return chain

    _depth = 0

    def _hoist(self, chain: Chain, op: Op) -> bool:
        """Moves `op` and what it needs ahead of the loop, unless any of it needs the loop."""
        stack, most = [op], len(chain.hoisted) + _MOST_HOISTED
        while stack:
            top = stack[-1]
            if (
                top in chain.members
                or top.effectful
                or top.step
                or len(chain.hoisted) + len(stack) > most
            ):
                return False
            makers = map(self._agenda.pending_producer, top.inputs)
            waiting = next((m for m in makers if m is not None and m not in chain.hoisted), None)
            if waiting is None:
                chain.hoisted[stack.pop()] = None
            else:
                stack.append(waiting)
        return True
