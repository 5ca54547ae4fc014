"""The one search for a plan. `ab.jit` and `ab.bounded` each bring a judge of their own.

It tries the alternatives to the cheapest candidate so far, until that is near the least possible
price or searching on would not pay. It counts operations and reads no clock, so it always chooses
alike.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from accelbuf.planning import kept
from accelbuf.planning.candidates import Candidate, Candidates

Made = TypeVar("Made")

_NEAR_LEAST = 1.1  # times the least possible price, within which nothing else is tried
_PROMISING = 1.3  # times the best price, within which a candidate's alternatives are tried
_CALLS_A_PLAN = 30  # the calls whose savings must repay the time spent on searching
_PATIENCE = 8.0  # seconds of searching, for each time the least possible that the best plan takes
_UNNOTICED = 0.6  # seconds of searching that any first call can spare
_LONGEST = 40.0  # seconds
_SECONDS_AN_OPERATION = 2.5e-4  # to plan one
_MOST_COMPILED = 3  # candidates that work
_MOST_REFUSED = 8  # candidates that the compiler finds too large


class Trial(NamedTuple):
    """What planning a candidate by estimates has shown."""

    price: float  # in seconds; infinite if it does not fit
    effort: int  # the operations that were planned, and the arrays that were scheduled
    alternatives: Callable[[], Sequence[Candidate]]


class Judge(Protocol[Made]):
    candidates: Candidates

    @property
    def least(self) -> float:
        """A price that no plan can beat."""

    def first(self) -> list[Candidate]:
        """Those to try whatever they cost."""

    def trial(self, candidate: Candidate) -> Trial:
        """It may change once the compiler has been asked about another candidate."""

    def compiled(self, candidate: Candidate) -> Made | None:
        """What runs. None if the compiler finds that it does not fit."""

    def price(self, made: Made, /) -> float: ...


def chosen(judge: Judge[Made], settings: Hashable) -> tuple[Candidate, Made] | None:
    """The best plan, or None if none fits. The `settings` are all else that the judge goes by."""
    name = kept.name_of(judge.candidates.key(settings))
    if (candidate := kept.read(name)) and (made := judge.compiled(candidate)) is not None:
        return candidate, made
    if (found := _best(judge)) is not None:
        kept.write(name, found[0])
    return found


def _best(judge: Judge[Made]) -> tuple[Candidate, Made] | None:
    tried, refused, found = [*judge.first()], set[Candidate](), dict[Candidate, Made]()

    def price(candidate: Candidate) -> float:
        if candidate in found:
            return judge.price(found[candidate])
        return math.inf if candidate in refused else judge.trial(candidate).price

    def untried(ranked: Sequence[Candidate]) -> Iterator[Candidate]:
        for each in ranked:
            if each in refused or price(each) <= _PROMISING * price(ranked[0]):
                worse = [x for x in tried if price(x) > _PROMISING * price(each)]
                for new in judge.trial(each).alternatives():
                    if new not in tried and not any(x.lies_between(new, each) for x in worse):
                        yield new

    while len(found) < _MOST_COMPILED and len(refused) < _MOST_REFUSED:
        ranked = sorted(tried, key=price)
        # Candidates with equal estimates give the same plan, so only one of them is compiled.
        known = {judge.trial(each).price for each in (*found, *refused)}
        new = next((each for each in ranked if judge.trial(each).price not in known), None)
        best = price(ranked[0]) if found or new else math.inf
        efforts = [judge.trial(each).effort for each in tried]
        is_open = _is_worth_more(best, judge.least, sum(efforts) + min(efforts))
        if is_open and (other := next(untried(ranked), None)):
            tried.append(other)
            continue
        if new is None or price(new) * _NEAR_LEAST >= min(map(price, found), default=math.inf):
            break
        if (made := judge.compiled(new)) is None:
            refused.add(new)
        else:
            found[new] = made
    winner = min(found, key=price, default=None)
    return winner and (winner, found[winner])


def _is_worth_more(best: float, least: float, effort: int) -> bool:
    """`effort` counts the next trial too, at the least that any has taken."""
    if best < least:  # as where only a part of the data moves
        least = 0.0
    saving = _CALLS_A_PLAN * (best - least)
    patience = min(saving, _PATIENCE * min(best / max(least, 1e-9), 4)) + _UNNOTICED
    if best < math.inf:  # beside a call that takes minutes, a longer search goes unnoticed too
        patience = max(patience, min(best / 10, _LONGEST))
    return best > _NEAR_LEAST * least and effort * _SECONDS_AN_OPERATION < patience
