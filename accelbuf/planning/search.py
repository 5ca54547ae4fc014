"""Searches for the cheapest plan. `ab.jit` and `ab.bounded` each supply a judge that prices plans.

It tries the alternatives to the cheapest candidate so far, until that is near the lower bound or
searching on would not pay. It counts operations and reads no clock, so the choice is deterministic.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from accelbuf.planning import kept
from accelbuf.planning.candidates import Candidate, Candidates

Made = TypeVar("Made")

_NEAR_LEAST = 1.1  # the search stops once the best price is within this factor of the lower bound
_PROMISING = 1.3  # only candidates within this factor of the best price have alternatives tried
_CALLS_A_PLAN = 30  # the time saved over this many calls must repay the time spent searching
_PATIENCE = 8.0  # seconds of search allowed for each multiple of the lower bound that a plan costs
_UNNOTICED = 0.6  # seconds of search that are always allowed, as a first call hides them
_LONGEST = 40.0  # the most seconds of search that a slow call earns by its length alone
_SECONDS_AN_OPERATION = 2.5e-4  # the assumed time to plan one operation
_MOST_COMPILED = 3  # the search stops once this many compiled candidates fit
_MOST_REFUSED = 8  # the search stops once the compiler finds this many candidates too large


class Trial(NamedTuple):
    """The result of planning a candidate from estimates alone, without compiling."""

    price: float  # estimated seconds for a call; infinite if the plan does not fit
    effort: int  # the planning work, as a count of operations planned and arrays scheduled
    alternatives: Callable[[], Sequence[Candidate]]


class Judge(Protocol[Made]):
    candidates: Candidates

    @property
    def least(self) -> float:
        """A lower bound on the price of any plan, in seconds."""

    def first(self) -> list[Candidate]:
        """The candidates that the search starts from, which are always tried."""

    def trial(self, candidate: Candidate) -> Trial:
        """Prices a candidate by estimates, which may change after another has been compiled."""

    def compiled(self, candidate: Candidate) -> Made | None:
        """Compiles a candidate's plan. None if the compiler finds that it does not fit."""

    def price(self, made: Made, /) -> float: ...


def chosen(judge: Judge[Made], settings: Hashable) -> tuple[Candidate, Made] | None:
    """The best plan, or None if none fits. The judge's `settings` go into the cache key."""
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
    """Whether another trial would pay. `effort` is the work so far, plus the least for one more."""
    if best < least:  # the bound does not hold, as when only a part of the data is transferred
        least = 0.0
    saving = _CALLS_A_PLAN * (best - least)
    patience = min(saving, _PATIENCE * min(best / max(least, 1e-9), 4)) + _UNNOTICED
    if best < math.inf:  # beside a call that takes minutes, a longer search goes unnoticed too
        patience = max(patience, min(best / 10, _LONGEST))
    return best > _NEAR_LEAST * least and effort * _SECONDS_AN_OPERATION < patience
