"""Works out, from a fusion group's results backwards, which elements of each value a tile needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from accelbuf.planning.ir.graph import Op
from accelbuf.planning.passes.splitting.choices import Choice
from accelbuf.planning.passes.splitting.fusing import Part
from accelbuf.planning.rules.tilings import Reach, Tiling


class Stretch(NamedTuple):
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size

    def joined(self, other: Stretch) -> Stretch:
        start = min(self.start, other.start)
        return Stretch(start, max(self.end, other.end) - start)

    def aligned(self, multiple: int) -> Stretch:
        start = self.start - self.start % multiple
        return Stretch(start, self.end + -self.end % multiple - start)


class Span(NamedTuple):
    """The indices of each tile: `usual` shifted by `i * step` for tile `i`, or an odd `last`."""

    step: int
    usual: Stretch
    last: Stretch

    def through(self, reach: Reach) -> Span:
        usual, last = (Stretch(*reach.of(*each)) for each in (self.usual, self.last))
        return Span(int(self.step * reach.stride), usual, last)

    def joined(self, other: Span) -> Span:
        return Span(self.step, self.usual.joined(other.usual), self.last.joined(other.last))

    def aligned(self, multiple: int) -> Span:
        return Span(self.step, self.usual.aligned(multiple), self.last.aligned(multiple))

    def holds(self, other: Span) -> bool:
        return self.joined(other) == self and self.step == other.step


def _merged(spans: Sequence[Span | None]) -> Sequence[Span | None]:
    """Merges spans that overlap, so that a stencil reads its neighbours once."""
    if None in spans:
        return [None]
    merged: list[Span] = []
    for span in sorted(set(filter(None, spans))):
        if merged and merged[-1].step == span.step and span.usual.start < merged[-1].usual.end:
            merged[-1] = merged[-1].joined(span)
        else:
            merged.append(span)
    return merged


@dataclass(frozen=True)
class Grid:
    """What a fusion group runs and reads at one tile size. A span of None is the whole array."""

    count: int  # the number of tiles, not counting an odd last one
    has_last: bool
    roots: dict[Op, Span]  # the span of each member whose results leave the loop
    runs: list[tuple[Op, Tiling | None, Span | None]]  # the members, in running order
    reads: list[tuple[Part, Span | None]]


def grid_of(choice: Choice, size: int) -> Grid:
    group = choice.group
    stored = {value for value, _ in choice.stored}
    leaving = {*choice.folded, *(op for op in group.owned if not stored.isdisjoint(op.outputs))}
    extents = {
        op: (tiling.length, int(group.members[op, tiling] * size))
        for op, tiling in group.owned.items()
        if op in leaving
    }
    divided = {divmod(length, step) for length, step in extents.values()}
    has_last = len(divided) > 1 or any(rest for _, rest in divided)
    count = min((length - has_last) // step for length, step in extents.values())
    roots = {}
    for op, (length, step) in extents.items():
        last = Stretch(count * step, length - count * step) if has_last else Stretch(0, step)
        roots[op] = Span(step, Stretch(0, step), last)

    wanted: defaultdict[Part, list[Span | None]] = defaultdict(list)
    runs = []
    for op, tiling in reversed(group.members):
        parts = zip(op.outputs, tiling.outputs if tiling else [None], strict=True)
        spans = [span for part in parts if part not in group.taken for span in wanted[part]]
        spans += [roots[op]] if op in roots else []
        for span in _merged([x.aligned(tiling.alignment) if x and tiling else x for x in spans]):
            runs.append((op, tiling, span))
            for at, value in enumerate(op.inputs):
                if tiling and span and (reach := tiling.inputs[at]):
                    wanted[value, reach.axis].append(span.through(reach))
                elif not (tiling and at in tiling.seeds):
                    wanted[value, None].append(None)
    reads = [(part, span) for part in group.taken for span in _merged(wanted[part])]
    return Grid(count, has_last, roots, runs[::-1], reads)
