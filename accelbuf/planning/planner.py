"""Turns a graph into a program that fits a budget: order, split what is too large, then cut."""

import functools
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from accelbuf.planning.estimate import Lifetimes, footprint, operands
from accelbuf.planning.graph import Graph, Op, Value, base_of, graph_of
from accelbuf.planning.grouping import StepSize, groups, step_size
from accelbuf.planning.ordering import bundle, ordered
from accelbuf.planning.program import (
    Branch,
    Compute,
    Cost,
    Loop,
    Pieces,
    Program,
    Step,
    TensorId,
    While,
)
from accelbuf.planning.shardings import placed
from accelbuf.planning.splitting.chains import Agenda, best_chain
from accelbuf.planning.splitting.lookups import row_lookup, selection
from accelbuf.planning.splitting.pieces import Split, split_chain, split_scan, stored
from accelbuf.sizes import KiB, MiB
from accelbuf.tensor_type import TensorType

Measure = Callable[[Graph, tuple[int, ...]], Cost]
"""The cost of a graph as one step, given which of its inputs may be donated."""

_MOST_PIECES = 256  # for one operation, unless the budget is at least _AMPLE
_AMPLE = MiB
_LEAST_SPLIT = 4 * KiB


class Unfit(Exception):  # noqa: N818 (caught inside the package, never seen by users)
    """An operation needs `need` bytes, and cannot be made smaller."""

    def __init__(self, op: Op | None, need: int, reason: str) -> None:
        self.op, self.need, self.reason = op, need, reason


def least_to_split(need: int) -> int:
    """The smallest budget in which an operation is split. Below it, dispatch takes for ever."""
    return min(need, max(_LEAST_SPLIT, min(need // _MOST_PIECES, _AMPLE)))


def make_program(
    graph: Graph,
    consumed: Collection[Value],
    budget: int,
    measure: Measure,
    *,
    try_whole: bool = True,
    in_piece: bool = False,
) -> Program:
    """A program for an opened graph, which may donate the inputs in `consumed`."""
    return _Planner(budget, measure, in_piece).program(graph, consumed, try_whole=try_whole)


class _Planner:
    """Plans one program. Loops and branches get planners of their own."""

    def __init__(self, budget: int, measure: Measure, in_piece: bool) -> None:
        self._budget, self._measure, self._in_piece = budget, measure, in_piece
        self._ids: dict[Value, TensorId] = {}
        self._protected: set[Value] = set()

    def program(self, graph: Graph, consumed: Collection[Value], *, try_whole: bool) -> Program:
        inputs = self._name(graph.inputs)
        self._protected = set(graph.inputs).difference(consumed)
        graph = ordered(graph)
        keep = set(graph.outputs)
        whole = self._whole(graph) if try_whole else None
        if whole is not None and whole.peak_bytes <= self._budget:
            steps: list[Step] = [whole]
        else:
            for op in graph.ops:
                if any(value.opaque for value in op.inputs + op.outputs):
                    need = sum(value.nbytes for value in graph.inputs + graph.outputs)
                    raise Unfit(op, need, "it uses a token or a reference, which cannot be stored")
            steps = self._steps(self._rewritten(graph.ops, keep), keep)
        outputs = self._name(graph.outputs)
        types = [value.type for value in self._ids]
        return Program(inputs, steps, outputs, types, frozenset(self._name(list(consumed))))

    def _name(self, values: Sequence[Value]) -> tuple[TensorId, ...]:
        return tuple(self._ids.setdefault(value, TensorId(len(self._ids))) for value in values)

    def _whole(self, graph: Graph) -> Compute | None:
        """The graph as one step, unless its inputs and outputs alone show that it cannot fit."""
        inputs = operands(graph.ops)
        made = sum(value.nbytes for value in set(graph.outputs).difference(graph.inputs))
        given = sum(value.nbytes for value in inputs if value not in self._protected)
        if not graph.ops or sum(v.nbytes for v in inputs) + max(made - given, 0) > self._budget:
            return None
        return self._compute(graph.ops, set(graph.outputs))

    def _compute(self, ops: list[Op], keep: Collection[Value]) -> Compute:
        inputs = operands(ops)
        outputs = [value for op in ops for value in op.outputs if value in keep]
        graph = Graph(inputs, ops, outputs)
        dying = [i for i, v in enumerate(inputs) if v not in keep and v not in self._protected]
        cost = self._measure(graph, tuple(dying))
        return Compute(self._name(inputs), self._name(outputs), _label(ops), graph, cost)

    # Cutting between operations.

    def _steps(
        self, ops: list[Op], keep: Collection[Value], size: StepSize | None = None
    ) -> list[Step]:
        producer = {value: op for op in ops for value in op.outputs}
        bundles = [bundle(op, producer) for op in ops if not op.glued]
        size = size or step_size(bundles, self._protected, self._budget)
        uses = Lifetimes(ops, keep).uses
        steps: list[Step] = []
        for group in groups(bundles, keep, size, self._budget):
            for op in group:
                uses.subtract(set(op.inputs))
            later = {v for op in group for v in op.inputs + op.outputs if uses[v]}
            last = group[-1]
            if last.step is not None:
                steps.append(
                    last.step(self._name(last.inputs), self._name(last.outputs), _label([last]))
                )
            elif (step := self._compute(group, later)).peak_bytes <= self._budget:
                steps.append(step)
            elif (count := sum(not op.glued for op in group)) > 1:  # the estimate was low
                middle = [i for i, op in enumerate(group) if not op.glued][count // 2 - 1] + 1
                needed = later.union(operands(group[middle:]))
                steps += self._steps(group[:middle], needed, size)
                steps += self._steps(group[middle:], later, size)
            else:
                steps += self._steps(self._rewritten(group, later, step.peak_bytes), later, size)
        return steps

    # Rewriting the operations that do not fit by themselves.

    def _rewritten(self, ops: list[Op], keep: Collection[Value], measured: int = 0) -> list[Op]:
        """Operations that each fit. `measured` is the compiler's figure for the last one."""
        agenda, done = Agenda(ops, keep), []
        queue = deque(op for op in ops if not op.glued)
        while queue:
            op = queue.popleft()
            if op not in agenda.pending:
                continue
            group = bundle(op, agenda.producer)
            need = max(footprint(group), measured if op is ops[-1] else 0)
            position = agenda.pending[op]
            new = None if op.step else self._replacement(op, group, need, agenda)
            if new is None:
                agenda.remove(group)
                done += group
            else:
                agenda.add((made for made in new if made not in agenda.pending), position)
                queue.extendleft(made for made in reversed(new) if not made.glued)
        return done

    def _replacement(self, op: Op, group: list[Op], need: int, agenda: Agenda) -> list[Op] | None:
        """What runs in place of `op`, in order, or None if it can run as it is."""
        if lookup := self._lookup(op, group, need, agenda):
            return lookup
        if need <= self._budget:
            return None
        if op.name in ("scan", "while", "cond"):
            agenda.remove([op])
            if op.name == "scan":
                return self._loop(split_scan(op), in_piece=self._in_piece)
            return self._while(op) if op.name == "while" else self._branch(op)
        chain = best_chain(op, agenda, self._budget)
        if chain is None and len(group) > 1 and footprint([op]) <= self._budget:
            return [*_unglue(op, agenda), _afresh(agenda, op)]
        if chain is None:
            raise Unfit(op, need, "it cannot run in pieces")
        if not self._in_piece and self._budget < least_to_split(need):
            raise Unfit(op, least_to_split(need), "it would take too many pieces")
        split = split_chain(chain, op, chain.kept(agenda))
        for member in chain.members:
            for maker in filter(
                chain.hoisted.__contains__, map(agenda.producer.get, member.inputs)
            ):
                assert maker is not None
                maker.glued = False
        agenda.remove(chain.members)
        return [*chain.hoisted, *self._loop(split, in_piece=True)]

    def _lookup(self, op: Op, group: list[Op], need: int, agenda: Agenda) -> list[Op] | None:
        if op.name not in ("gather", "slice", "dynamic_slice"):
            return None
        table, (result,) = op.inputs[0], op.outputs
        maker = agenda.producer.get(table)
        maker = maker if maker is not None and maker.glued else None
        size = (
            sum(value.nbytes for value in operands(bundle(maker, agenda.producer)))
            if maker
            else table.nbytes
        )
        worthwhile = size > self._budget // 4 and result.nbytes * 2 <= table.nbytes
        if not (worthwhile or (need > self._budget and size > self._budget // 2)):
            return None
        if not (table.type.sharding.is_fully_addressable and table.type.size):
            return None
        new = row_lookup(op, maker) or selection(op)
        if new is None:
            return None
        agenda.remove([op])
        if maker is not None and not any(table in made.inputs for made in new):
            agenda.remove([maker])
        makers = [made for each in new for made in _unglue(each, agenda)]
        return makers + new

    def _loop(self, split: Split, *, in_piece: bool) -> list[Op]:
        size = self._piece_size(split, in_piece)
        count, rest = divmod(split.extent, size)

        def pieces(value: Value, axis: int) -> Pieces:
            length = value.shape[axis]
            return Pieces(axis, range(0, length, length // split.extent * size))

        step = functools.partial(
            Loop,
            body=self._body(split, size, in_piece),
            last=self._body(split, rest, in_piece) if rest else None,
            count=count,
            carried=len(split.carries),
            reads=tuple(None if axis is None else pieces(v, axis) for v, axis in split.inputs),
            writes=tuple(pieces(*item) for item in split.outputs),
            reverse=split.reverse,
        )
        inputs = split.carries + [value for value, _ in split.inputs]
        outputs = split.results + [value for value, _ in split.outputs]
        loop = replace(split.seed, inputs=inputs, outputs=outputs, step=step)
        return [*split.before, loop, *split.after]

    def _piece_size(self, split: Split, in_piece: bool) -> int:
        """Large enough to be efficient, and small enough that the next is uploaded meanwhile."""
        tight = split.fixed_bytes > self._budget * 3 // 4  # then the body is cut or split again
        share = (self._budget - (0 if tight else split.fixed_bytes)) // 3
        size = share * split.extent // split.split_bytes if split.split_bytes else 1
        size = 1 if tight and split.seed.name == "scan" else min(size, -(-split.extent // 2))
        while size > 1:
            size -= size % 128 if size > 1024 else size % 8 if size > 64 else 0  # whole tiles
            if tight:
                return size
            graph = split.body(size)
            planner = _Planner(self._budget, self._measure, in_piece)
            planner._protected = set(graph.inputs).difference(_consumed(split, graph))
            whole = planner._whole(ordered(graph))
            used = (whole.peak_bytes if whole else 2 * self._budget) - split.fixed_bytes
            if used <= 2 * share:
                return size
            size = max(size * share // used, size // 8)
        return 1

    def _body(self, split: Split, size: int, in_piece: bool) -> Program:
        graph = split.body(size)
        return make_program(
            graph, _consumed(split, graph), self._budget, self._measure, in_piece=in_piece
        )

    def _inner(
        self,
        op: Op,
        jaxpr: object,
        inputs: Sequence[Value],
        outputs: Sequence[TensorType],
        given: int,
    ) -> Program:
        """The program of a branch or a loop, which may donate its last `given` inputs."""
        graph = placed(graph_of(jaxpr, base_of(op)), [value.type for value in inputs], outputs)
        consumed = graph.inputs[len(inputs) - given :]
        return make_program(graph, consumed, self._budget, self._measure, in_piece=self._in_piece)

    def _branch(self, op: Op) -> list[Op]:
        ops: list[Op] = []
        inputs = stored(op.inputs, [value.type for value in op.inputs], ops)
        types = [value.type for value in op.outputs]
        given = len(inputs) - 1
        branches = tuple(
            self._inner(op, b, inputs[1:], types, given) for b in op.params["branches"]
        )
        return [*ops, replace(op, inputs=inputs, step=functools.partial(Branch, branches=branches))]

    def _while(self, op: Op) -> list[Op]:
        ops: list[Op] = []
        types = [value.type for value in op.outputs]
        tested, shared = op.params["cond_nconsts"], len(op.inputs) - len(types)
        inputs = stored(op.inputs, [value.type for value in op.inputs[:shared]] + types, ops)
        (flag,) = graph_of(op.params["cond_jaxpr"], base_of(op)).outputs
        if flag.shape:
            raise Unfit(op, footprint([op]), "a while_loop under vmap cannot be cut")
        test = self._inner(
            op, op.params["cond_jaxpr"], inputs[:tested] + inputs[shared:], [flag.type], 0
        )
        body = self._inner(op, op.params["body_jaxpr"], inputs[tested:], types, len(types))
        return [
            *ops,
            replace(op, inputs=inputs, step=functools.partial(While, test=test, body=body)),
        ]


def _consumed(split: Split, body: Graph) -> list[Value]:
    whole = [False] * len(split.carries) + [axis is None for _, axis in split.inputs]
    return [value for value, is_whole in zip(body.inputs, whole, strict=True) if not is_whole]


def _unglue(op: Op, agenda: Agenda) -> list[Op]:
    """Makes the operands of `op` stored values, and returns the operations that make them."""
    makers = [m for v in dict.fromkeys(op.inputs) if (m := agenda.pending_producer(v)) and m.glued]
    for maker in makers:
        maker.glued = False
    return makers


def _afresh(agenda: Agenda, op: Op) -> Op:
    """A copy of `op`, about which nothing has been measured."""
    agenda.remove([op])
    return replace(op)


def _label(ops: list[Op]) -> str:
    main = max(ops, key=lambda op: (not op.glued, bool(op.source), footprint([op])))
    more = f" and {len(ops) - 1} more" if len(ops) > 1 else ""
    return f"{main.name}{more}" + (f" at {main.line.rpartition('/')[2]}" if main.line else "")
