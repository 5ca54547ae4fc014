"""Prices a candidate plan for `ab.bounded` by its device time. No value may leave the device."""

import functools
import math
from collections.abc import Callable

from accelbuf.planning.candidates import Candidate, Candidates
from accelbuf.planning.fitting import Fitted, device_seconds, fitted
from accelbuf.planning.ir.graph import Graph
from accelbuf.planning.ir.nodes import Unfit
from accelbuf.planning.passes.blocks import has_batch_axis
from accelbuf.planning.passes.driver import Passes
from accelbuf.planning.rules.costs import Costs, Microbatches, compute_seconds
from accelbuf.planning.search import Trial

_DOUBT = 1.5  # a plan estimated at more than this many budgets is rejected without compiling
_OVERRUN = 100  # penalty factor in the price of a plan that is likely to exceed the budget
_MOST_SKIPPING = 2  # plans that skip masks compile slowly, so only this many may prove too large

Plans = dict[Candidate, Fitted | Unfit]


class ByDeviceTime:
    def __init__(
        self,
        graph: Graph,
        costs: Costs,
        temporaries: Callable[[Graph], int] | None,
        plans: Plans,
        *,
        skips: bool,
    ) -> None:
        """`temporaries` gives a graph's compiled bytes. `plans` is a cache that judges share."""
        self.candidates = Candidates(graph, costs)
        self.least = compute_seconds(graph, costs.hardware) + costs.hardware.call_seconds
        self.tried: Plans = {}
        self._costs, self._temporaries, self._plans = costs, temporaries, plans
        self._seconds = functools.cache(functools.partial(device_seconds, costs=costs))
        self._has_batch_axis = functools.cache(has_batch_axis)
        self._refuted: list[int] = []  # estimates of plans that compiled to over the budget
        self._excess = 0  # bytes by which the last compiled plan exceeded its estimate
        self._skips = skips

    def first(self) -> list[Candidate]:
        return [self.candidates.plain._replace(skips=self._skips)]

    def trial(self, candidate: Candidate) -> Trial:
        found, budget, price = self._fitted(candidate), self._costs.budget, math.inf
        may_be_less = self._temporaries is not None and not self._excess
        if self._skips and len(self._refuted) >= _MOST_SKIPPING and self.candidates.has_masks:
            found = None
        if found is not None and found.need <= budget * (_DOUBT if may_be_less else 1):
            price, overrun = self.price(found), (found.need + self._excess) / budget
            price = price if overrun <= 1 else price + self.least * overrun * _OVERRUN
        size = len(self.candidates.form(candidate).graph.ops)
        effort = size if found is None or found.blocks else 4 * size
        return Trial(price, effort, functools.partial(self._near, candidate))

    def compiled(self, candidate: Candidate) -> Fitted | None:
        if (found := self._fitted(candidate)) is None or self._temporaries is None:
            return found
        need = self._temporaries(found.graph)
        self._excess = min(max(need - found.need, 0), self._costs.budget // 2)
        self._refuted += [found.need] * (need > self._costs.budget)
        return found if need <= self._costs.budget else None

    def price(self, found: Fitted) -> float:
        return self._seconds(found.graph) + self._costs.hardware.call_seconds

    def _fitted(self, candidate: Candidate) -> Fitted | None:
        if candidate not in self._plans:
            graph, costs = self.candidates.form(candidate).graph, self.candidates.costs(candidate)
            try:
                self._plans[candidate] = fitted(graph, Passes(costs))
            except Unfit as unfit:
                self._plans[candidate] = unfit.with_traceback(None)
        found = self.tried[candidate] = self._plans[candidate]
        return found if isinstance(found, Fitted) else None

    def _near(self, candidate: Candidate) -> list[Candidate]:
        found, budget = self._fitted(candidate), self._costs.budget
        may_span = self._has_batch_axis(found.blocks) if found and found.blocks else bool(found)
        others = set(Microbatches) if may_span or not self.candidates.is_deep else ()
        near = list(self.candidates.near(candidate, others))
        if found is None or not self._may_gain_by_less(candidate, found):
            return [x for x in near if x.budget == candidate.budget]
        overrun = found.need + self._excess - budget
        aim = (min(budget, found.need) - overrun) * 31 // 32
        just_less = [candidate._replace(budget=aim)] * (candidate.budget == budget < 2 * aim)
        return [*just_less, candidate._replace(wary=True), *near]

    def _may_gain_by_less(self, candidate: Candidate, found: Fitted) -> bool:
        """Whether to try a smaller budget or a `wary` plan. They only help to fit, never speed."""
        budget = self._costs.budget
        if (found.blocks or candidate.budget < budget) and found.need > budget * _DOUBT:
            return False
        alike = (
            x for other, x in self.tried.items() if other.microbatches == candidate.microbatches
        )
        needs = {x.need for x in alike if isinstance(x, Fitted)} - set(self._refuted)
        return all(need + self._excess > budget for need in needs)
