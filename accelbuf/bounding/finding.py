"""Finds a plan that XLA confirms is within the budget, or else names a budget that would work."""

import contextlib
import functools
from dataclasses import replace

import jax
from jax.sharding import Sharding

from accelbuf.bounding.judging import ByDeviceTime, Plans
from accelbuf.compat import backend, caching, meshes
from accelbuf.compat.lowering import Target
from accelbuf.errors import OutOfBudgetError
from accelbuf.memory.interrupts import interruptible
from accelbuf.planning import search
from accelbuf.planning.fitting import Fitted, as_it_is
from accelbuf.planning.ir.graph import Function, Graph
from accelbuf.planning.ir.nodes import Unfit
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.passes.emitting import apart, emitted
from accelbuf.planning.passes.simplifying import simplified
from accelbuf.planning.rules.costs import OnDevice
from accelbuf.planning.rules.estimate import whole_peak
from accelbuf.render.progress import waiting
from accelbuf.run import collector
from accelbuf.sizes import format_size, suggest_size

_SURELY = 16  # a function estimated at under 1/16 of the budget runs as it is, with no check
_MARGINS = 3, 2  # safety factors on estimates if no compiler can check them: usual, then least


def typed(function: Function, graph: Graph) -> Function:
    return meshes.with_types(function, [value.type.sharding for value in graph.outputs])


class Finder:
    def __init__(self, graph: Graph, costs: OnDevice, target: Target, name: str) -> None:
        self._graph, self._costs, self._target, self._name = graph, costs, target, name
        self._plans: Plans = {}
        self._checked = functools.cache(lambda graph: self._temporaries(self._function(graph)))

    def run(self, plain: Function) -> Function | None:
        """Returns the function rewritten to fit the budget, or None if `plain` already fits."""
        try:
            with collector.paused(), waiting(f"Planning {self._name}"):
                return self._found(plain)
        except _NoCompiler:
            self._target = self._target._replace(device=None)
            return self.run(plain)

    def _found(self, plain: Function) -> Function | None:
        graph, budget = without_calls(self._graph), self._costs.budget
        whole = as_it_is(simple := simplified(graph)).need
        if whole_peak(simple) * _SURELY <= budget:
            return None
        if whole <= 2 * budget and (self._temporaries(plain) or whole * _MARGINS[1]) <= budget:
            return None
        found, judge = self._searched(graph, budget, skips=True)
        if found is None and judge.candidates.has_masks:  # skipping takes memory of its own
            found, judge = self._searched(graph, budget, skips=False)
        if found is None:
            raise OutOfBudgetError(self._refusal(graph, judge))
        return self._function(found.graph)

    def _function(self, graph: Graph) -> Function:
        """Emits the graph as a function, inside an always-taken branch if its results are small.

        The branch stops XLA interleaving two calls, which would need two budgets. But XLA may copy
        a branch's results.
        """
        is_small = sum(value.type.nbytes for value in graph.outputs) <= self._costs.large
        return typed((apart if is_small else emitted)(graph, self._costs.shards), graph)

    def _searched(
        self, graph: Graph, budget: int, *, skips: bool
    ) -> tuple[Fitted | None, ByDeviceTime]:
        has_compiler = self._target.device is not None
        for margin in (1,) if has_compiler else _MARGINS:
            costs = replace(self._costs, budget=budget // margin)
            checked = self._checked if has_compiler else None
            judge = ByDeviceTime(graph, costs, checked, self._plans, skips=skips)
            if found := search.chosen(judge, (self._target, skips)):
                break
        return found and found[1], judge

    def _temporaries(self, function: Function) -> int:
        """Compiles `function` for its bytes of temporaries, at least 1. With no compiler, 0."""
        if (device := self._target.device) is None:
            return 0
        single: Sharding = backend.single_device(device)
        types = [value.type for value in self._graph.inputs]
        structs = [
            t.struct() if t.is_sharded else t.struct().update(sharding=single) for t in types
        ]
        is_sharded = any(type.is_sharded for type in types)
        try:
            with contextlib.nullcontext() if is_sharded else backend.no_ambient_mesh(single):
                lowered = jax.jit(function).lower(*structs)
            return max(interruptible(lambda: caching.temporaries(lowered)), 1)
        except Exception as error:  # a GPU's autotuner may run out of memory
            raise _NoCompiler from error

    def _refusal(self, graph: Graph, judge: ByDeviceTime) -> str:
        refusals = (x for x in judge.tried.values() if isinstance(x, Unfit) and x.remedy)
        unfit = next((x for x in refusals if x.need > self._costs.budget), None)
        budget, found = self._least(graph, judge)
        cause = (
            f"{unfit.op} needs {format_size(unfit.need)}, and {unfit.reason}. To run it in this "
            f"budget, {unfit.remedy}. Otherwise use budget={suggest_size(budget)}"
            if unfit
            else f"It needs most at {found.culprit}. Use budget={suggest_size(budget)}, or use "
            "ab.jit, which can move values to the host"
        )
        return (
            f"{self._name} cannot keep its temporaries within {format_size(self._costs.budget)} "
            f"on the device. {cause}."
        )

    def _least(self, graph: Graph, judge: ByDeviceTime) -> tuple[int, Fitted]:
        """The smallest round budget that has a plan, and that plan. Estimates rule some out."""
        budget, found = self._costs.budget, None
        while found is None:
            needs = (plan.need for plan in judge.tried.values())
            budget = _round_above(max(budget, min(needs) * 3 // 4))
            found, judge = self._searched(graph, budget, skips=not judge.candidates.has_masks)
        return budget, found


class _NoCompiler(Exception):  # noqa: N818 (never seen by users)
    """Compiling a plan to check its memory failed, so the search must rely on estimates."""


def _round_above(nbytes: int) -> int:
    """The smallest number above `nbytes` in the series 2, 3, 4, 6, 8, 12 and so on."""
    step = 1 << max(nbytes.bit_length() - 2, 0)
    return (nbytes // step + 1) * step
