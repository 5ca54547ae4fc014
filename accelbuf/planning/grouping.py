"""Chooses where to cut a run of operations that each fit."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from accelbuf.planning.estimate import Lifetimes, Tally, footprint, operands
from accelbuf.planning.graph import Op, Value

# A step uploads at most this share of the budget. The next step's share is then uploaded while
# it runs, and most of the budget is left to data that stays resident from call to call.
_STREAMED_SHARE = 8


class StepSize(NamedTuple):
    """What a step should stay within, unless a single operation is larger."""

    need: int
    streamed: int


def step_size(bundles: Sequence[Sequence[Op]], kept: Collection[Value], budget: int) -> StepSize:
    """Half the budget; or less, if that lets a dominant input of those `kept` stay resident.

    Otherwise a table that fills most of the budget would be evicted by the steps that do not read
    it, and uploaded again on every call.
    """
    usual = StepSize(budget // 2, budget // _STREAMED_SHARE)
    compiled = {tuple(bundle): operands(bundle) for bundle in bundles if _compiled(bundle)}
    inputs = (value for values in compiled.values() for value in values if value in kept)
    largest = max(inputs, key=attrgetter("nbytes"), default=None)
    if largest is None or not budget // 2 < largest.nbytes <= budget * 7 // 8:
        return usual
    room = budget - largest.nbytes
    others = (footprint(bundle) for bundle, values in compiled.items() if largest not in values)
    spare = room - max(others, default=0)  # for the uploads of this step and the next
    if spare < 0:
        return usual
    return StepSize(room * 7 // 8, min(usual.streamed, max(spare // 2, room // 3)))


def groups(
    bundles: Sequence[Sequence[Op]], keep: Collection[Value], size: StepSize, budget: int
) -> Iterator[list[Op]]:
    """Divides the bundles into steps of about `size` at most. Python's ops stand alone."""
    lifetimes = Lifetimes([op for bundle in bundles for op in bundle], keep)
    crossing = _crossing(bundles, lifetimes)
    (limit, slack), start = size, 0
    while start < len(bundles):
        tally, end = Tally(lifetimes), start
        most_need, most_streamed = limit, slack
        fullness: list[float] = []
        while end < len(bundles) and (end == start or _compiled(bundles[start], bundles[end])):
            for op in bundles[end]:
                tally.add(op)
            if end == start:  # a large operation may take small neighbours along
                most_need = max(limit, min(budget, tally.need + limit // 4))
                most_streamed = max(slack, tally.streamed + slack // 16)
            elif tally.need > most_need or tally.streamed > most_streamed:
                # Cut where least is handed over. That is a matter of structure, not of position,
                # so the steps of a repeated layer soon repeat too.
                late = range((start + end + 1) // 2, end)
                full = [at for at in late if fullness[at - start] * 2 >= fullness[-1]] or [end - 1]
                end = 1 + min(reversed(full), key=crossing.__getitem__)
                break
            fullness.append(
                max(tally.need / max(most_need, 1), tally.streamed / max(most_streamed, 1))
            )
            end += 1
        yield [op for bundle in bundles[start:end] for op in bundle]
        start = end


def _compiled(*bundles: Sequence[Op]) -> bool:
    return all(bundle[-1].step is None for bundle in bundles)


def _crossing(bundles: Sequence[Sequence[Op]], lifetimes: Lifetimes) -> list[int]:
    """The bytes that are alive after each bundle, of values that the operations make."""
    seen: Counter[Value] = Counter()
    live, crossing = 0, []
    for bundle in bundles:
        for op in bundle:
            live += sum(value.nbytes for value in op.outputs if lifetimes.uses[value])
            for value in set(op.inputs) & lifetimes.made:
                seen[value] += 1
                live -= value.nbytes if seen[value] == lifetimes.uses[value] else 0
        crossing.append(live)
    return crossing
