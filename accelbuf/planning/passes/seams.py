"""Finds where a flat list of operations repeats, as a model's layers do.

Only names and types are compared here. Whether two blocks really compute the same is decided later,
so a wrong seam can cost time, but never changes a result.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from accelbuf.dtypes import HostArray
from accelbuf.planning.ir.graph import Value
from accelbuf.planning.passes.ordering import LARGEST_SETTINGS
from accelbuf.planning.rules.estimate import Lifetimes

_SHORTEST = 16  # the fewest operations that a block may have


class _Run(NamedTuple):
    """From `start` to `end`, each operation looks like the one that is `period` later."""

    start: int
    end: int
    period: int


def seams(lifetimes: Lifetimes) -> list[int]:
    """The positions among `lifetimes.ops` at which one block ends and the next starts."""
    found: set[int] = set()
    for run in _runs(_tokens(lifetimes)):
        ops = lifetimes.ops[run.start : run.start + run.period]
        # Picking each layer's key or setting repeats too, but is too small to be a block.
        if any(value.type.nbytes > LARGEST_SETTINGS for op in ops for value in op.inputs):
            for first in _narrowest(run, lifetimes):
                found.update(range(first, run.end + 1, run.period))
    return sorted(found - {0, len(lifetimes.ops)})


def _tokens(lifetimes: Lifetimes) -> list[int]:
    numbers: dict[Hashable, int] = {}
    looks = (
        (op.name, op.recomputed, *(value.type for value in op.inputs + op.outputs))
        for op in lifetimes.ops
    )
    return [numbers.setdefault(look, len(numbers)) for look in looks]


def _periods(tokens: list[int]) -> list[int]:
    """Candidate layer lengths: the distances at which three operations in a row recur."""
    last: dict[Hashable, int] = {}
    gaps: Counter[int] = Counter()
    for at, three in enumerate(zip(tokens, tokens[1:], tokens[2:], strict=False)):
        gaps[at - last.get(three, at)] += 1
        last[three] = at
    return [gap for gap, count in gaps.items() if count > 1 and gap >= _SHORTEST]


def _runs(tokens: list[int]) -> Iterator[_Run]:
    """Disjoint stretches that repeat at least three times, preferring those that repeat most."""
    array, runs = np.array(tokens), list[_Run]()
    for period in _periods(tokens):
        stretches = _stretches(array[period:] == array[:-period], 2 * period)
        runs += [_Run(start, end + period, period) for start, end in stretches]
    is_left = np.ones(len(tokens), bool)
    for run in sorted(runs, key=lambda run: (run.start + run.period - run.end, run)):
        for start, end in _stretches(is_left[run.start : run.end], 3 * run.period):
            is_left[run.start + start : run.start + end] = False
            yield _Run(run.start + start, run.start + end, run.period)


def _stretches(flags: HostArray, least: int) -> list[list[int]]:
    """The start and end of each stretch of at least `least` true flags."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    found: list[list[int]] = edges[edges[:, 1] - edges[:, 0] >= least].tolist()
    return found


def _narrowest(run: _Run, lifetimes: Lifetimes) -> list[int]:
    """The seams in the run's first period: where fewest bytes are live, as between sublayers.

    A value that waits for longer than a period crosses every seam, so it does not count.
    """
    start, _, period = run
    made, last_read = dict[Value, int](), dict[Value, int]()
    for at, op in enumerate(lifetimes.ops[start : start + 2 * period]):
        for value in lifetimes.reads[op]:
            if value in made and made[value] < period and at - made[value] <= period:
                last_read[value] = at
        made.update(dict.fromkeys(op.outputs, at))
    crossing = np.zeros(2 * period, np.int64)
    for value, at in last_read.items():
        crossing[made[value] + 1 : at + 1] += value.type.nbytes
    crossing, found = crossing[:period] + crossing[period:], list[int]()
    for at in np.argsort(crossing, kind="stable").tolist():
        is_apart = all(_SHORTEST <= (at - other) % period <= period - _SHORTEST for other in found)
        if is_apart and crossing[at] < 1.5 * crossing.min() + 1:
            found.append(at)
    return [start + at for at in found]
