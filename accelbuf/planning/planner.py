"""Turns a graph into a program that fits a budget.

The passes are pure, and need no compiler. Only lowering, here, asks the compiler how much memory a
step takes, and plans the step again if the estimate was low.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from accelbuf.planning.fitting import as_one_step
from accelbuf.planning.ir import nodes
from accelbuf.planning.ir.graph import Graph, Op, Value, identity, operands
from accelbuf.planning.ir.nodes import LoopNode, Node, Unfit
from accelbuf.planning.ir.primitives import LIGHT, LIMITS, REDUCTIONS
from accelbuf.planning.ir.program import (
    Branch,
    Compute,
    Cost,
    DeviceLoop,
    Join,
    Loop,
    Program,
    Put,
    Refuse,
    Reshape,
    Select,
    Step,
    Take,
    TensorId,
    While,
)
from accelbuf.planning.passes.cutting import cut, halves
from accelbuf.planning.passes.driver import Passes
from accelbuf.planning.passes.parts import has_parts
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.estimate import footprint, whole_peak, with_stored_casts
from accelbuf.planning.rules.updates import applied
from accelbuf.planning.rules.wrappers import unwrapped

Measure = Callable[[Graph, tuple[int, ...]], Cost]
"""Gives the memory cost of a graph as one step, given which of its inputs may be donated."""

S = TypeVar("S", bound=Step)


@dataclass(frozen=True)
class Planner:
    passes: Passes
    measure: Measure
    # Writes the error for a `cond` branch that does not fit. If None, such a branch fails the plan.
    refusal: Callable[[Unfit], str] | None = None
    ceiling: int = 0  # the real budget in bytes, if the passes plan for a smaller one

    @property
    def limit(self) -> int:
        """The real budget. A step that overruns a smaller, planned one is kept if it fits this."""
        return max(self.passes.costs.budget, self.ceiling)

    def program(
        self, graph: Graph, consumed: Collection[Value], *, try_whole: bool = True
    ) -> Program:
        """Plans a graph whose calls are inlined. The program may donate the `consumed` inputs."""
        lowering, passes = _Lowering(self, graph, consumed), self.passes
        graph = passes.prepared(graph)
        uncut = [op for op in graph.ops if op.has_opaque]
        whole = lowering.whole(graph) if try_whole or uncut else None
        if whole is not None and whole.peak_bytes <= passes.costs.budget:
            return lowering.program([whole], graph)
        if uncut:
            need = whole_peak(graph) if whole is None else whole.peak_bytes
            raise Unfit(uncut[0], need, *LIMITS["get"])
        if (blocks := passes.blocks(graph)) is not None:
            return lowering.program(lowering.blocks(blocks), graph)
        return lowering.program(lowering.steps(passes.split(graph)), graph)

    def block(self, body: Graph, consumed: Collection[Value]) -> Program:
        """Plans one block of a graph that is already prepared. The output values stay the same."""
        planner = replace(self, passes=self.passes.in_block())
        lowering = _Lowering(planner, body, consumed)
        return lowering.program(lowering.steps(planner.passes.split(body)), body)


class _Lowering:
    """Makes the steps of one program. Loops and branches are programs of their own."""

    def __init__(self, planner: Planner, graph: Graph, consumed: Collection[Value]) -> None:
        self._passes, self._costs = replace(planner.passes, is_inner=True), planner.passes.costs
        self._planner = replace(planner, passes=self._passes)
        self._ids: dict[Value, TensorId] = {}
        self._inputs, self._consumed = self._name(graph.inputs), frozenset(self._name([*consumed]))
        self._kept = set(graph.inputs).difference(consumed)

    def program(self, steps: Sequence[Step], graph: Graph) -> Program:
        outputs = self._name(graph.outputs)
        return Program(self._inputs, steps, outputs, [v.type for v in self._ids], self._consumed)

    def refusal(self, graph: Graph, message: str) -> Program:
        results = [value.fresh() for value in graph.outputs]
        step = Refuse((), self._name(results), "a refusal", message)
        return self.program([step], Graph(graph.inputs, [], results))

    def whole(self, graph: Graph) -> Compute | None:
        """The graph as one step, unless the estimate is far over the budget."""
        if any(isinstance(op, Node) for op in graph.ops):
            return None
        inputs, made = operands(graph.ops), graph.producers()
        given = sum(value.nbytes for value in inputs if value not in self._kept)
        if not graph.ops or whole_peak(graph) - given > 2 * self._costs.budget:
            return None
        outputs = [value for value in dict.fromkeys(graph.outputs) if value in made]
        least = sum(value.nbytes for value in inputs) + max(
            sum(v.nbytes for v in outputs) - given, 0
        )
        if least > self._costs.budget:
            return None
        return self._compute(Graph(inputs, graph.ops, outputs), set(graph.outputs))

    def steps(self, graph: Graph) -> list[Step]:
        """Groups a split graph's operations into steps. The graph's outputs are never donated."""
        parts = self._passes.once("cut", graph, lambda: cut(graph, self._costs, self._kept))
        return self._lowered(parts, graph.outputs)

    def blocks(self, graph: Graph) -> list[Step]:
        """Plans each distinct block once, and reuses its steps for the repeats, with other ids."""
        last = {value: node for node in graph.ops for value in node.inputs}
        lasting = self._kept.union(graph.outputs)
        programs: dict[tuple[Graph, tuple[Value, ...]], Program] = {}
        steps: list[Step] = []
        for node in graph.ops:
            assert isinstance(node, nodes.BlockNode)
            pairs = zip(node.body.inputs, node.inputs, strict=True)
            key = node.body, tuple(own for own, v in pairs if last[v] is node and v not in lasting)
            if key not in programs:
                programs[key] = self._planner.block(*key)
            steps += self._inlined(programs[key], node)
        return steps

    def _inlined(self, program: Program, node: Node) -> list[Step]:
        own, values = program.inputs + program.outputs, node.inputs + node.outputs
        given = dict(zip(own, values, strict=True))
        names = [given.get(TensorId(at)) or Value(type) for at, type in enumerate(program.types)]

        def renamed(step: S) -> S:
            inputs, outputs = ([names[id] for id in ids] for ids in (step.inputs, step.outputs))
            if isinstance(step, Put) and step.kernel:
                step = replace(step, kernel=renamed(step.kernel))
            return replace(step, inputs=self._name(inputs), outputs=self._name(outputs))

        return list(map(renamed, program.work))

    def _lowered(self, parts: Sequence[Graph], outputs: Collection[Value]) -> list[Step]:
        last = {value: at for at, part in enumerate(parts) for value in part.inputs}
        last.update(dict.fromkeys(outputs, len(parts)))
        needed = {
            part: [*part.outputs, *(value for value in part.inputs if last[value] > at)]
            for at, part in enumerate(parts)
        }
        steps: list[Step] = []
        for part, later in needed.items():
            op = part.ops[-1]
            if isinstance(op, Node):
                steps.append(self._device_loop(part, set(later)) or self._node(op, set(later)))
            elif (step := self._compute(part, set(later))).peak_bytes <= self._costs.budget:
                steps.append(step)
            elif smaller := halves(part):
                steps += self._lowered(smaller, later)
            elif step.peak_bytes <= self._planner.limit:
                steps.append(step)
            elif (step := self._compute(part, part.inputs)).peak_bytes <= self._planner.limit:
                steps.append(step)  # it fits only without donation, which makes XLA copy an operand
            elif inside := unwrapped(op):
                graph = Graph(part.inputs, [*part.ops[:-1], *inside], later)
                graph = _giving(self._passes.prepared(graph), later)
                steps += self.steps(self._passes.split(graph))
            else:
                graph = Graph(part.inputs, part.ops, later)
                steps += self.steps(self._passes.split(graph, {op: step.peak_bytes}))
        return steps

    def _dying(self, graph: Graph, later: Collection[Value]) -> tuple[int, ...]:
        return tuple(
            i for i, v in enumerate(graph.inputs) if v not in later and v not in self._kept
        )

    def _compute(self, graph: Graph, later: Collection[Value]) -> Compute:
        if (need := with_stored_casts(graph)) > self._planner.limit:  # too large even to compile
            cost = Cost(max(need - sum(value.nbytes for value in graph.inputs), 0), ())
        else:
            cost = self._planner.measure(graph, self._dying(graph, later))
        ops = [op for op in graph.ops if not op.remat] or list(graph.ops)
        main = _main(ops, self._costs)
        names = self._name(graph.inputs), self._name(graph.outputs)
        return Compute(*names, _label(main, len(graph.ops)), graph, cost, **_about(main, ops))

    def _name(self, values: Sequence[Value]) -> tuple[TensorId, ...]:
        return tuple(self._ids.setdefault(value, TensorId(len(self._ids))) for value in values)

    def _device_loop(self, part: Graph, later: Collection[Value]) -> DeviceLoop | None:
        """Compiles a tile loop as one step, to save a dispatch for each tile. None if it cannot."""
        planner, node = self._planner, part.ops[-1]
        held = sum(value.nbytes for value in (*part.inputs, *part.outputs))
        if not isinstance(node, LoopNode) or held > self._costs.dominant:
            return None
        if self._costs.in_parts and has_parts(node.body, self._costs):
            return None
        graph = self._passes.once("emit", part, lambda: as_one_step(part, self._costs))
        if graph is None:
            return None
        cost = planner.measure(graph, self._dying(graph, later))
        main = _main([node], self._costs)
        names = self._name(graph.inputs), self._name(graph.outputs)
        step = DeviceLoop(
            *names,
            _label(main, 1),
            graph,
            cost,
            node.count + bool(node.last),
            **_about(main, [node]),
        )
        return step if step.peak_bytes <= self._costs.budget else None

    def _node(self, node: Node, later: Collection[Value]) -> Step:
        if isinstance(node, LoopNode):
            return self._loop(node)
        head = self._name(node.inputs), self._name(node.outputs), _label(node.origin, 1)
        about, planner = _about(node.origin, [node.origin]), self._planner
        if isinstance(node, nodes.WhileNode):
            carried = node.body.inputs[len(node.body.inputs) - len(node.outputs) :]
            programs = planner.program(node.test, []), planner.program(node.body, carried)
            return While(*head, *programs, node.origin.iterations, **about)
        if isinstance(node, nodes.BranchNode):
            return Branch(*head, self._branches(node), node.origin.odds, **about)
        if isinstance(node, nodes.SelectNode):
            return Select(*head, node.index, **about)
        if isinstance(node, nodes.PutNode):
            return Put(*head, node.axes, node.combine, self._kernel(node, later), **about)
        if isinstance(node, nodes.JoinNode):
            return Join(*head, node.axis, **about)
        return (Take if isinstance(node, nodes.TakeNode) else Reshape)(*head, **about)

    def _kernel(self, node: nodes.PutNode, later: Collection[Value]) -> Compute | None:
        def update(*arrays: Any) -> list[Any]:
            return [applied(node.axes, node.combine, *arrays)]

        if node.inputs[0].nbytes > self._costs.usable:
            return None
        ops = spliced(update, node.inputs, node.outputs, node.origin)
        step = self._compute(Graph(node.inputs, ops, node.outputs), later)
        return step if step.peak_bytes <= self._planner.limit else None

    def _branches(self, node: nodes.BranchNode) -> tuple[Program, ...]:
        """Plans each branch. One that cannot fit, such as an error check, fails only if taken."""
        planner = replace(self._planner, passes=self._passes.in_branch(node))
        graphs, programs = node.branches, list[Program]()
        for graph in graphs:
            try:
                programs.append(planner.program(graph, graph.inputs))
            except Unfit as unfit:
                is_last = len(programs) == len(graphs) - 1 and all(p.refuses for p in programs)
                if planner.refusal is None or not unfit.remedy or is_last:
                    raise
                lowering = _Lowering(planner, graph, graph.inputs)
                programs.append(lowering.refusal(graph, planner.refusal(unfit)))
        return tuple(programs)

    def _loop(self, node: LoopNode) -> Loop:
        planner = replace(self._planner, passes=self._passes.in_loop(node))
        node = self._resized(node, planner)
        main = _main([node], self._costs)
        return Loop(
            self._name(node.inputs),
            self._name(node.outputs),
            _label(main, 1),
            body=planner.program(node.body, node.consumed(node.body)),
            last=planner.program(node.last, node.consumed(node.last)) if node.last else None,
            count=node.count,
            carried=node.carried,
            reads=node.reads,
            writes=node.writes,
            reverse=node.reverse,
            **_about(main, [node]),
        )

    def _resized(self, node: LoopNode, planner: Planner) -> LoopNode:
        """Shrinks a loop's tiles until the compiled body leaves room to upload the next tile."""
        costs, best, before = replace(self._costs, budget=planner.limit), node, None
        room, trial = costs.tile_room(node.fixed_bytes), node
        while not costs.is_tight(node.fixed_bytes):
            lowering = _Lowering(planner, trial.body, trial.consumed(trial.body))
            whole = lowering.whole(planner.passes.prepared(trial.body))
            if whole is None:
                break
            used = whole.peak_bytes - node.fixed_bytes
            if before is not None and used > before * 0.8:
                break  # smaller tiles hardly save memory, so it is better to cut the body
            best, before = trial, used
            # Only one tile's temporaries are live at a time, so they may exceed a tile's share.
            if (
                used <= 2 * room
                or (smaller := trial.scaled(max(1.75 * room / used, 1 / 8))) is None
            ):
                break
            trial = smaller
        return best


def _giving(graph: Graph, outputs: Sequence[Value]) -> Graph:
    """Adds copies so that a simplified graph produces its original output values, `outputs`."""
    copies = [
        identity(new, old)
        for new, old in zip(graph.outputs, outputs, strict=True)
        if new is not old
    ]
    return Graph(graph.inputs, [*graph.ops, *copies], outputs)


def _main(ops: Sequence[Op], costs: Costs) -> Op:
    """The operation that labels a step: the slowest, preferring heavy ones such as products."""
    inside = (op.body.ops if isinstance(op, LoopNode) else [op] for op in ops)
    working = [op for each in inside for op in each if not op.remat] or list(ops)

    def weight(op: Op) -> tuple[bool, bool, float]:
        is_heavy = op.name not in LIGHT and op.name not in REDUCTIONS
        return bool(op.source), is_heavy, costs.running(op) + costs.moving(footprint(op, {}))

    return max(working, key=weight)


def _label(main: Op, count: int) -> str:
    more = f" and {count - 1} more" if count > 1 else ""
    return f"{main.name}{more}" + (f" at {main.place}" if main.place else "")


def _about(main: Op, ops: Sequence[Op]) -> dict[str, Any]:
    return {"line": main.place, "recomputes": tuple(each for op in ops for each in op.recomputes)}
