"""From a trace to something that runs: one compiled call if that fits, else a cut program."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from accelbuf.compat import meshes
from accelbuf.errors import OutOfBudgetError
from accelbuf.execution import slicing
from accelbuf.hardware import Hardware
from accelbuf.layout.lowering import Lowering
from accelbuf.memory.budgets import Budgets
from accelbuf.memory.device import kernels
from accelbuf.memory.device.compiling import Executable, infer_shardings
from accelbuf.memory.limits import ENDLESS
from accelbuf.memory.transports.choice import transport_for
from accelbuf.places import call_site
from accelbuf.planning import search
from accelbuf.planning.candidates import Candidate
from accelbuf.planning.ir.graph import Graph
from accelbuf.planning.ir.indexing import shielded
from accelbuf.planning.ir.keys import graph_key
from accelbuf.planning.ir.nodes import Unfit
from accelbuf.planning.ir.opening import without_mesh
from accelbuf.planning.ir.program import Cost, Program, Row
from accelbuf.planning.passes.simplifying import simplified
from accelbuf.planning.passes.sparsity import filling
from accelbuf.planning.passes.splicing import subgraph
from accelbuf.planning.refusals import alone, enough_for
from accelbuf.planning.rules.costs import Costs, compute_seconds
from accelbuf.planning.rules.estimate import (
    half_products,
    largest_product,
    whole_peak,
    widening,
)
from accelbuf.render.progress import waiting
from accelbuf.run import collector
from accelbuf.run.arguments import Role
from accelbuf.run.compiler import Compiler, Request, cost_of, step_request
from accelbuf.run.judging import ByScheduling
from accelbuf.run.tracing import Trace
from accelbuf.scheduling.bands import bands_of
from accelbuf.scheduling.cells import Standing
from accelbuf.scheduling.clock import Clock, repeated
from accelbuf.scheduling.commands import Tier
from accelbuf.scheduling.device import SliceGrowth
from accelbuf.scheduling.scheduler import Scheduler, Start
from accelbuf.sizes import format_size, suggest_size
from accelbuf.tensor_type import TensorType, local_devices, tensor_type

_SLACK = 1.05  # factor on an estimated peak, for memory that the estimate misses


class Form(NamedTuple):
    """How a buffer is passed to a whole call: the array's type, and any view taken inside it."""

    type: TensorType
    view: Lowering | None = None


class Programs:
    """Builds the programs that can run one trace: a whole call, or a cut call."""

    def __init__(
        self,
        trace: Trace,
        donated: Sequence[int],
        compiler: Compiler,
        budgets: Budgets,
        *,
        atomic: bool,
        has_out: bool,
    ) -> None:
        self.budgets, self.atomic = budgets, atomic
        self.chosen: Candidate | None = None  # the candidate that `cut` last chose
        self.trace, self.donated, self._compiler = trace, donated, compiler
        leaves = trace.leaves
        # Writing to `out` may fail, so with `out` donated arguments are freed only after the call.
        reused = [] if has_out else [at for at in donated if leaves[at].role is Role.BUFFER]
        given = [*trace.updated, *reused]
        order = {at: position for position, at in enumerate(trace.stored)}
        self.given = tuple(order[at] for at in given if at in order)
        self._state = self.given[: len(trace.updated)]
        self.inputs = [value.type for value in trace.graph.inputs]
        self.plain_forms = tuple(map(Form, self.inputs[: len(trace.stored)]))
        self.has_views = any(leaves[at].role is Role.VIEW for at in trace.stored)

    @functools.cached_property
    def outputs(self) -> list[TensorType]:
        trace = self.trace
        types = [value.type for value in trace.graph.outputs]
        kept = [trace.leaves[at].type for at in trace.updated]
        kept += [None] * (len(types) - len(kept))
        shardings = [(old or new).sharding for old, new in zip(kept, types, strict=True)]
        if len(trace.base.device_set) > 1 and not all(kept):
            shardings = infer_shardings(trace.graph.evaluate_raw, self.inputs, kept)
        pairs = zip(types, shardings, strict=True)
        return [tensor_type(type.shape, type.element, sharding) for type, sharding in pairs]

    def least_whole(self, forms: Sequence[Form]) -> int:
        """The device bytes of a whole call's inputs and outputs, without any temporaries."""
        inputs = [form.type for form in forms] + self.inputs[len(forms) :]
        given = sum(inputs[position].device_bytes for position in self.given)
        made = sum(type.device_bytes for type in self.outputs)
        return sum(type.device_bytes for type in inputs) + max(made - given, 0)

    @property
    def estimated_whole(self) -> int:
        """Estimates, without compiling, the budget in which nothing has to leave the device."""
        return int(whole_peak(self._opened) * _SLACK)

    @property
    def resident_seconds(self) -> float:
        return self.seconds_on(self.budgets.hardware)

    def seconds_on(self, hardware: Hardware) -> float:
        """The call's time if everything fitted. Only the opened graph has each value's sharding."""
        is_sharded = len(self.trace.base.device_set) > 1
        graph = self._opened if is_sharded else self.trace.graph
        return hardware.call_seconds + compute_seconds(graph, hardware)

    def filling_lines(self) -> list[str]:
        """The source lines at which a sparse gradient becomes an update of every row."""
        costs = Costs(self.budgets.hardware, self.budgets.device)
        shapes, found = {x.shape for x in self.outputs}, filling(simplified(self._opened), costs)
        return list(dict.fromkeys(op.place for op in found if op.outputs[0].shape in shapes))

    def whole(self, forms: tuple[Form, ...]) -> Executable | None:
        """Compiles a whole call, or None if over budget. Views' offsets are its last arguments."""
        return self._whole(forms, self.budgets.device)

    def _whole(self, forms: tuple[Form, ...], budget: int) -> Executable | None:
        if self.least_whole(forms) > budget or self._largest_product > budget:
            return None
        trace, count = self.trace, len(self.inputs)
        moving = {at: (type, view) for at, (type, view) in enumerate(forms) if view and view.moves}

        def function(*arrays: Any) -> list[Any]:
            inputs, starts = list(arrays[:count]), iter(arrays[count:])
            for position, (_, view) in enumerate(forms):
                if view is not None:
                    inputs[position] = view.read(
                        inputs[position], next(starts) if view.moves else None
                    )
            return trace.graph.evaluate_raw(*shielded(trace.graph, inputs, list(moving)))

        plain = self.inputs[len(forms) :] + [kernels.starts_type(*pair) for pair in moving.values()]
        key, name = (self._key, trace.name, forms), f"the call of {trace.name}"
        types = [form.type for form in forms], self.outputs
        request = Request(
            key,
            name,
            function,
            *types,
            trace.base,
            plain,
            self.given,
            estimate=lambda: self.estimated_whole,
            half_products=functools.partial(half_products, trace.graph),
        )
        with waiting(f"Compiling {trace.name}"):
            executable = self._compiler.compile(request)
        return executable if executable and executable.peak_bytes <= budget else None

    @functools.cached_property
    def _largest_product(self) -> int:
        return largest_product(self.trace.graph) if len(self.trace.base.device_set) == 1 else 0

    @functools.cached_property
    def _key(self) -> Hashable:
        return graph_key(self.trace.graph)

    @collector.paused()
    def cut(self) -> Program:
        """Plans and compiles a cut call. Raises before anything runs if it cannot fit."""
        trace, compiler, budget = self.trace, self._compiler, self.budgets.device
        refusal = functools.partial(self._refusal, budget=budget, is_branch=True)
        state = len(trace.stored), self.given, tuple(trace.updated), self.atomic
        settings = state, self._host_room, self.has_views, compiler.may_estimate
        try:
            with waiting(f"Planning and compiling {trace.name}"):
                judge = self._judge(budget, compiler, refusal)
                plain = judge.candidates.plain
                self.chosen, program = search.chosen(judge, settings) or (
                    plain,
                    judge.program(plain),
                )
                return program
        except Unfit as unfit:
            raise OutOfBudgetError(self._refusal(unfit, budget)) from unfit.__cause__

    @collector.paused()
    def rough_seconds(self, like: Candidate | None) -> float:
        """The modelled time of a repeated call, without compiling or searching.

        It tries the plain candidate and `like`, which was chosen for a similar call.
        """
        if self.estimated_whole <= self.budgets.device:
            return self.resident_seconds
        with waiting(f"Planning {self.trace.name}"):
            judge, found = self._judge(self.budgets.device, None), math.inf
            for candidate in dict.fromkeys(filter(None, [judge.candidates.plain, like])):
                if (program := judge.compiled(candidate)) is not None:
                    found = min(found, judge.seconds(program))
        return found

    def imagined(self, host_room: int) -> list[Standing]:
        """Assumes a tier for each input before a first call, when its real tier is unknown.

        If the host cannot hold them all, state is taken to have spilled, and the rest to be files.
        """
        stored, hardware, state = len(self.trace.stored), self.budgets.hardware, self._state
        sizes = [type.nbytes for type in self.inputs[:stored]]
        is_crowded = (
            hardware.accelerator and sum(sizes) + sum(sizes[at] for at in state) > host_room
        )
        standings = [Standing(tier=Tier.LENT)] * len(self.inputs)
        for at in reversed(range(stored)):
            tier = Tier.DISK if at in self.given else Tier.FILE
            if sizes[at] <= host_room and (at in self.given or not is_crowded):
                tier, host_room = Tier.HOST, host_room - sizes[at]
            standings[at] = Standing(tier=tier, forfeited=at in state and not self.atomic)
        return standings

    @property
    def _host_room(self) -> int:
        """The host budget to plan for. It is unlimited unless the disk's bandwidth is known."""
        return self.budgets.host if self.budgets.hardware.disk_bandwidth else ENDLESS

    def _judge(
        self,
        budget: int,
        compiler: Compiler | None,
        refusal: Callable[[Unfit], str] | None = None,
    ) -> ByScheduling:
        costs = Costs(self.budgets.hardware, budget)
        clock = functools.partial(self._clock, budget)
        arguments = self._opened, self.given, costs, self._host_room, clock, compiler
        return ByScheduling(*arguments, refusal=refusal, try_whole=self.has_views)

    def _clock(self, budget: int, program: Program) -> Clock:
        """Schedules the program in `budget`, and returns the clock of its second call."""
        # Judging must not compile, so it assumes that slicing on the device needs no temporaries.
        scheduler = self.scheduler(program, lambda whole, part: part.type.device_bytes)
        standings, count = tuple(self.imagined(self._host_room)), len(self.inputs)
        arrays, layouts = tuple(range(count)), (None,) * count
        start = Start(budget, self._host_room, tuple(self.inputs), standings, arrays, layouts)
        return repeated(scheduler, Clock(scheduler, scheduler.schedule(start)))

    def scheduler(self, program: Program, slice_growth: SliceGrowth | None = None) -> Scheduler:
        trace, hardware = self.trace, self.budgets.hardware
        transport = transport_for(hardware, local_devices(trace.base)[0])
        slice_growth = slice_growth or functools.partial(slicing.slice_growth, transport)
        stored, bands = self.inputs[: len(trace.stored)], list[Row]()
        if transport.keeps_files and 0 < self.budgets.host < sum(type.nbytes for type in stored):
            bands = [
                x for at in range(len(stored)) for x in bands_of(program, at, self.budgets.device)
            ]
        return Scheduler(program, self._state, self.given, hardware, transport, slice_growth, bands)

    def min_budget(self, forms: tuple[Form, ...]) -> int:
        """Finds the smallest budget, by retrying with what each failed plan says that it needed."""
        with waiting(f"Finding the least budget for {self.trace.name}"):
            budget = self._climb(1)
            while (whole := self._whole(forms, budget)) is None:
                if (larger := self._larger(budget, self._compiler)) is None:
                    return budget
                budget = larger
        return whole.peak_bytes

    def _larger(self, budget: int, compiler: Compiler | None) -> int | None:
        """The next budget to try, or None if the plain candidate fits this one."""
        try:
            judge = self._judge(budget, compiler)
            judge.program(judge.candidates.plain)
        except Unfit as unfit:
            return _after(unfit, budget)
        return None

    @functools.cached_property
    def _opened(self) -> Graph:
        is_explicit = meshes.is_explicit(self.trace.base)
        graph = without_mesh(self.trace.graph) if is_explicit else self.trace.graph
        return subgraph(graph, self.inputs, self.outputs)

    def _measure(self, graph: Graph, donatable: tuple[int, ...]) -> Cost:
        return cost_of(self._compiler.compile(step_request(graph, donatable)))

    def _climb(self, budget: int) -> int:
        """Raises `budget` until the plain candidate fits, going by estimates alone."""
        while (larger := self._larger(budget, None)) is not None:
            budget = larger
        return budget

    def _refusal(self, unfit: Unfit, budget: int, *, is_branch: bool = False) -> str:
        """The `OutOfBudgetError` text, with a budget that works. Compiles only unsplittable ops."""
        need = alone(unfit.op, self._measure) if unfit.remedy else 0
        need = max(need if need < ENDLESS else 0, _after(unfit, budget))
        with waiting(f"Finding a budget for {self.trace.name}"):
            enough = need
            if not is_branch:
                enough = self._climb(enough_for(self._opened, need, self._measure))
        if unfit.op.has_opaque and not is_branch:
            # Only the compiler can say how much memory an opaque value takes.
            whole = self._whole(self.plain_forms, ENDLESS)
            enough = need = whole.peak_bytes if whole else enough
        remedy = (
            f"To run it in this budget, {unfit.remedy}. Otherwise use" if unfit.remedy else "Use"
        )
        culprit = f"{unfit.op}" if unfit.op.line else f"{unfit.op} at {call_site()}"
        state = "Its arguments are as they were" if is_branch else "Nothing has run"
        is_widened = self.budgets.hardware.widens and widening(half_products(self.trace.graph))
        advice = f" {self.budgets.hardware.name} has no bfloat16, so float16 may need less."
        return (
            f"{self.trace.name} {'took a branch that ' * is_branch}cannot run in a budget of "
            f"{format_size(budget)}: {culprit} needs {format_size(need)}, and "
            f"{unfit.reason}. {state}. {remedy} budget={suggest_size(enough)}."
            f"{advice if is_widened else ''}"
        )


def _after(unfit: Unfit, budget: int) -> int:
    """The next budget to try after `unfit`. Raises at `ENDLESS`, so every search terminates."""
    if budget >= ENDLESS:
        raise OutOfBudgetError(f"{unfit.op} cannot run in any budget: {unfit.reason}.")
    return unfit.need if budget < unfit.need < ENDLESS else budget * 2
