"""From a trace to something that runs: one compiled call if that fits, else a cut program."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from accelbuf.errors import OutOfBudgetError
from accelbuf.layout.lowering import Lowering
from accelbuf.memory.device import kernels
from accelbuf.memory.device.compiling import Executable, infer_shardings
from accelbuf.planning.estimate import footprint
from accelbuf.planning.graph import Graph, base_of
from accelbuf.planning.ordering import CONTROL, bundle, ordered
from accelbuf.planning.planner import Measure, Unfit, least_to_split, make_program
from accelbuf.planning.program import Cost, Program
from accelbuf.planning.shardings import placed
from accelbuf.render.progress import progress
from accelbuf.run.arguments import Role
from accelbuf.run.compiler import Compiler
from accelbuf.run.tracing import Trace
from accelbuf.sizes import format_size, suggest_size
from accelbuf.tensor_type import TensorType, tensor_type

_ENDLESS = 2**60


class Form(NamedTuple):
    """How a buffer reaches a compiled call: an array, and the view that is taken of it there."""

    type: TensorType
    view: Lowering | None = None


class Programs:
    """The ways to run one trace."""

    def __init__(self, trace: Trace, donated: Sequence[int], compiler: Compiler) -> None:
        self.trace, self.donated, self._compiler = trace, donated, compiler
        leaves = trace.leaves
        given = [*trace.updated, *(at for at in donated if leaves[at].role is Role.BUFFER)]
        order = {at: position for position, at in enumerate(trace.stored)}
        self._donatable = tuple(order[at] for at in given if at in order)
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
        """What the function needs as one call, before any temporaries."""
        inputs = [form.type for form in forms] + self.inputs[len(forms) :]
        given = sum(inputs[position].device_bytes for position in self._donatable)
        made = sum(type.device_bytes for type in self.outputs)
        return sum(type.device_bytes for type in inputs) + max(made - given, 0)

    def whole(self, forms: tuple[Form, ...], budget: int) -> Executable | None:
        """The function as one call, if it fits. Its last arguments are the views' positions."""
        if self.least_whole(forms) > budget:
            return None
        trace, count = self.trace, len(self.inputs)
        moving = [(form.type, form.view) for form in forms if form.view and form.view.moves]

        def function(*arrays: Any) -> list[Any]:
            inputs, starts = list(arrays[:count]), iter(arrays[count:])
            for position, (_, view) in enumerate(forms):
                if view is not None:
                    inputs[position] = view.read(
                        inputs[position], next(starts) if view.moves else None
                    )
            return trace.graph.evaluate_raw(*inputs)

        executable = self._compiler.compile(
            (trace.graph.key, trace.name, forms),
            f"the call of {trace.name}",
            function,
            [form.type for form in forms],
            self.outputs,
            base=trace.base,
            plain=self.inputs[len(forms) :] + [kernels.starts_type(*pair) for pair in moving],
            donatable=self._donatable,
        )
        return executable if executable and executable.peak_bytes <= budget else None

    def cut(self, budget: int) -> Program:
        """Raises, before anything runs, if the function cannot fit."""
        try:
            with progress(f"Compiling {self.trace.name}", unit=" steps") as bar:
                return self._cut(budget, lambda *step: (bar.update(), self._measure(*step))[1])
        except Unfit as unfit:
            raise self._refusal(unfit, budget) from None

    def _measure(self, graph: Graph, donatable: tuple[int, ...]) -> Cost:
        executable = self._compiler.compile(
            graph.key,
            f"a step with {max(graph.ops, key=lambda op: footprint([op])).name}",
            graph.evaluate_raw,
            [value.type for value in graph.inputs],
            [value.type for value in graph.outputs],
            base=base_of(graph.ops[-1]),
            donatable=donatable,
        )
        if executable is None:
            return Cost(_ENDLESS, ())
        return Cost(executable.growth, executable.needs.donated, executable)

    def _cut(self, budget: int, cost_of: Measure) -> Program:
        graph = self._opened
        room = budget - self._fixed_bytes
        if room < 0:
            culprit = (
                next(op for op in graph.ops if any(value.fixed for value in op.inputs))
                if graph.ops
                else None
            )
            raise Unfit(
                culprit, 0, "closed-over arrays stay on the device, so pass them as buffers"
            )
        consumed = [graph.inputs[position] for position in self._donatable]
        return make_program(graph, consumed, room, cost_of, try_whole=self.has_views)

    @functools.cached_property
    def _opened(self) -> Graph:
        return placed(self.trace.graph, self.inputs, self.outputs)

    @property
    def _fixed_bytes(self) -> int:
        return sum(value.type.device_bytes for value in self.trace.graph.inputs if value.fixed)

    def min_budget(self, forms: tuple[Form, ...]) -> int:
        """Each refusal says what it lacked, so the search climbs from refusal to refusal."""
        graph = ordered(self._opened)
        producer = {value: op for op in graph.ops for value in op.outputs}
        special = CONTROL | {"gather", "slice", "dynamic_slice"}  # they may touch far less
        plain = [op for op in graph.ops if not op.glued and op.name not in special]
        needs = (least_to_split(footprint(bundle(op, producer))) for op in plain)
        budget = self._fixed_bytes + max(needs, default=1)
        with progress(f"Finding the least budget for {self.trace.name}", unit=" steps") as bar:
            while (whole := self.whole(forms, budget)) is None:
                try:
                    self._cut(budget, lambda *step: (bar.update(), self._measure(*step))[1])
                except Unfit as unfit:
                    wanted = unfit.need + self._fixed_bytes
                    budget = wanted if budget < wanted < _ENDLESS else budget * 2
                else:
                    return budget
        return whole.peak_bytes

    def _refusal(self, unfit: Unfit, budget: int) -> OutOfBudgetError:
        op, least = unfit.op, self.min_budget(self.plain_forms)
        culprit = "it"
        if op is not None:
            arrays = ", ".join(str(value.type) for value in op.inputs[:4] if value.literal is None)
            results = ", ".join(str(value.type) for value in op.outputs[:4])
            culprit = f"{op.name}({arrays}) -> {results}" + (f" at {op.line}" if op.line else "")
        need = format_size(min(unfit.need + self._fixed_bytes, least))
        return OutOfBudgetError(
            f"{self.trace.name} cannot run in a budget of {format_size(budget)}: {culprit} needs "
            f"{need}, and {unfit.reason}. Nothing has run. The smallest that works is "
            f"budget={suggest_size(least)}."
        )
