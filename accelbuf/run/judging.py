"""Prices a candidate plan for `ab.jit`: schedules its program, and times a repeated call."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace

from accelbuf.planning.candidates import Candidate, Candidates
from accelbuf.planning.ir.graph import Graph
from accelbuf.planning.ir.nodes import Unfit
from accelbuf.planning.ir.program import Cost, Program
from accelbuf.planning.passes.driver import Passes
from accelbuf.planning.planner import Measure, Planner
from accelbuf.planning.rules.costs import Costs, Microbatches, compute_seconds
from accelbuf.planning.rules.estimate import estimated_cost
from accelbuf.planning.search import Trial
from accelbuf.run.compiler import Compiler, cost_of, step_request
from accelbuf.scheduling.clock import Clock

# Real links and disks are slower than modelled, so doubling the traffic adds 3% to a price.
_TRAFFIC_POWER = 0.04
_FAR_LESS = 1.5  # moving only parts of arrays is chosen outright if it cuts traffic by this factor


class ByScheduling:
    def __init__(
        self,
        graph: Graph,
        given: tuple[int, ...],
        costs: Costs,
        host_room: int,
        clock: Callable[[Program], Clock],
        compiler: Compiler | None,
        *,
        refusal: Callable[[Unfit], str] | None = None,
        try_whole: bool = False,
    ) -> None:
        """Inputs at `given` may be overwritten. With no `compiler`, step sizes are estimated."""
        self.candidates = Candidates(graph, costs)
        self._graph, self._given, self._costs, self._host_room = graph, given, costs, host_room
        self._clock, self._compiler = functools.cache(clock), compiler
        self._refusal, self._try_whole = refusal, try_whole
        self._planners: dict[Candidate, Planner] = {}
        self._trials: dict[Candidate, Trial] = {}
        self._traffic: dict[Candidate, int] = {}
        self._inputs = sum(value.nbytes for value in graph.inputs)

    @functools.cached_property
    def least(self) -> float:
        """A lower bound on the price, from the arithmetic and the unavoidable link and disk use."""
        costs, hardware = self._costs, self._costs.hardware
        outputs = sum(value.nbytes for value in self._graph.outputs)
        up, down = (max(nbytes - costs.budget, 0) for nbytes in (self._inputs, outputs))
        by_disk = sum(max(nbytes - self._host_room, 0) for nbytes in (up, down))
        seconds = max(
            compute_seconds(self._graph, hardware) + hardware.call_seconds,
            costs.moving(max(up, down)),
            by_disk / (hardware.disk_bandwidth or math.inf),
        )
        return self._price(seconds, up + down)

    def first(self) -> list[Candidate]:
        """The candidates to start from: the plain one, one that moves only parts, or both.

        Moving parts can beat the lower bound, so it is always tried. If it moves far fewer bytes it
        wins outright: the clock knows neither indices nor every trip count, so cannot compare
        times.
        """
        plain = self.candidates.plain
        if not self.candidates.has_parts:
            return [plain]
        both = [plain, plain._replace(in_parts=True)]
        if max(self.trial(each).price for each in both) == math.inf:
            return both
        return both[self._traffic[both[1]] * _FAR_LESS < self._traffic[plain] :]

    def trial(self, candidate: Candidate) -> Trial:
        if candidate not in self._trials:
            self._trials[candidate] = self._tried(candidate)
        return self._trials[candidate]

    def compiled(self, candidate: Candidate) -> Program | None:
        with contextlib.suppress(Unfit):
            return self.program(candidate)
        return None

    def price(self, program: Program) -> float:
        return self._price(self.seconds(program), self._moved(program))

    def seconds(self, program: Program) -> float:
        return self._clock(program).streams.seconds

    def program(self, candidate: Candidate) -> Program:
        """Plans with estimated sizes, which starts every step compiling, then with real sizes."""
        if self._compiler is None:
            return self._planned(candidate, estimated_cost)
        request = functools.cache(step_request)

        def guess(graph: Graph, donatable: tuple[int, ...]) -> Cost:
            start(request(graph, donatable))
            return estimated_cost(graph, donatable)

        def measure(graph: Graph, donatable: tuple[int, ...]) -> Cost:
            return cost_of(finish(request(graph, donatable)))

        with self._compiler.side_by_side() as (start, finish):
            with contextlib.suppress(Unfit):  # the compiler may find that it fits after all
                self._planned(candidate, guess)
            return self._planned(candidate, measure)

    def _moved(self, program: Program) -> int:
        clock = self._clock(program)
        return clock.to_device.total() + clock.from_device.total()

    def _price(self, seconds: float, moved: int) -> float:
        return float(seconds * (1 + 16 * moved / max(self._inputs, 1)) ** _TRAFFIC_POWER)

    def _tried(self, candidate: Candidate) -> Trial:
        graph, passes = self.candidates.form(candidate).graph, self._planner(candidate).passes
        try:
            price = self.price(program := self._planned(candidate, estimated_cost))
            self._traffic[candidate] = self._moved(program)
            scheduled = 2 * self._clock(program).schedule.registers  # effort, for two calls
        except Unfit:
            price, scheduled = math.inf, 0

        @functools.cache
        def alternatives() -> list[Candidate]:
            if price == math.inf:
                found = self.candidates.near(candidate, {Microbatches.WHERE_CHEAP})
                return [other for other in found if other.budget == self._costs.budget]
            either = [candidate._replace(in_parts=first.in_parts) for first in self.first()]
            either += [candidate._replace(assembles=True)] * passes.could_assemble
            return [*either, *self.candidates.near(candidate, passes.other_microbatches(graph))]

        return Trial(price, len(graph.ops) // 2 + passes.effort + scheduled, alternatives)

    def _planner(self, candidate: Candidate) -> Planner:
        """Gives a cached planner. Only at the user's own budget may a rare branch fail to fit."""
        if candidate not in self._planners:
            costs, budget = self.candidates.costs(candidate), self._costs.budget
            refusal = self._refusal if candidate.budget == budget else None
            self._planners[candidate] = Planner(Passes(costs), estimated_cost, refusal, budget)
        return self._planners[candidate]

    def _planned(self, candidate: Candidate, measure: Measure) -> Program:
        """Lowers a candidate, sizing steps by `measure`. The passes' results are reused."""
        graph, rows = self.candidates.form(candidate)
        planner = replace(self._planner(candidate), measure=measure)
        consumed = [graph.inputs[at] for at in self._given]
        program = planner.program(graph, consumed, try_whole=self._try_whole)
        program.rows = rows
        return program
