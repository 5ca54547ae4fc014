"""Orders a graph's operations so that each large value visits the device as seldom as it can.

Heavy operations and those with effects keep the order that the user wrote. Around them:

- what is free to make (constants, broadcasts, transposes) is made anew by each user of it;
- what shrinks (reductions, sums of two intermediates) runs as soon as it can;
- other light work waits until its result is needed;
- light work that leads only to outputs, such as an optimiser's, runs a parameter at a time.
"""

from collections import Counter
from dataclasses import replace

from accelbuf.planning.graph import Graph, Op, Value, identity
from accelbuf.planning.splitting.axes import ELEMENTWISE, REDUCTIONS

CONTROL = frozenset({"scan", "while", "cond"})
_FREE = frozenset({"broadcast_in_dim", "iota", "transpose", "reshape", "squeeze", "decode_blocks"})
_LIGHT = ELEMENTWISE | _FREE | {"slice", "rev"}
_MOST_REMADE = 16  # operations behind one free value
_DEEPEST = 8

Rank = tuple[int, ...]


def ordered(graph: Graph) -> Graph:
    """An equal graph in which glued operations come just before their one user."""
    graph = _glued(graph)
    producer = {value: op for op in graph.ops for value in op.outputs}
    depth: dict[Op, int] = {}
    for op in graph.ops:
        depth[op] = 1 + max((depth[producer[v]] for v in op.inputs if v in producer), default=0)

    done: dict[Op, None] = {}
    for root in _roots(graph, producer):
        stack = [root]
        while stack:
            group = bundle(stack[-1], producer)
            needs = {producer[v]: None for op in group for v in op.inputs if v in producer}
            waiting = [op for op in needs if not op.glued and op not in done]
            if waiting:  # the longest history first, so that short ones are not held meanwhile
                waiting.sort(key=lambda op: -depth[op])
                stack += reversed(waiting)
            else:
                stack.pop()
                done.update(dict.fromkeys(group))
    return Graph(graph.inputs, list(done), graph.outputs)


def bundle(op: Op, producer: dict[Value, Op]) -> list[Op]:
    """`op`, after the operations that are glued to it."""
    makers = [producer[v] for v in dict.fromkeys(op.inputs) if v in producer]
    return [member for maker in makers if maker.glued for member in bundle(maker, producer)] + [op]


def _glued(graph: Graph) -> Graph:
    free: dict[Value, Op] = {}
    size: Counter[Value] = Counter()
    constant: set[Value] = set()
    ops: list[Op] = []

    def remade(value: Value, *, glued: bool = True) -> Value:
        if value not in free:
            return value
        copy = replace(
            free[value], inputs=operands(free[value]), outputs=[replace(value)], glued=glued
        )
        ops.append(copy)
        return copy.outputs[0]

    def operands(op: Op) -> list[Value]:
        made = {v: remade(v, glued=op.name not in CONTROL) for v in dict.fromkeys(op.inputs)}
        return [made[value] for value in op.inputs]

    for op in graph.ops:
        is_constant = all(v.literal is not None or v in constant for v in op.inputs)
        history = 1 + sum(size[value] for value in op.inputs)
        cheap = op.name in _FREE or (is_constant and op.name in _LIGHT) or _widens(op)
        if cheap and history <= _MOST_REMADE and len(op.outputs) == 1:
            free[op.outputs[0]], size[op.outputs[0]] = op, history
            constant.update(op.outputs if is_constant else ())
        else:
            ops.append(replace(op, inputs=operands(op)))
    outputs = []
    for value in graph.outputs:
        if value.literal is not None:
            ops.append(identity(value))
        outputs.append(remade(value, glued=False) if value.literal is None else ops[-1].outputs[0])
    return Graph(graph.inputs, ops, outputs)


def _widens(op: Op) -> bool:
    return op.name == "convert_element_type" and op.outputs[0].nbytes >= op.inputs[0].nbytes


def _roots(graph: Graph, producer: dict[Value, Op]) -> list[Op]:
    """The operations that are asked for, in order. Each pulls in whatever it still needs."""
    uses = Counter(value for op in graph.ops for value in set(op.inputs))
    uses.update(graph.outputs)
    start: Rank = (-1,)
    rank: dict[Op, Rank] = {}  # sorts just after the last root that the operation waits for
    roots: dict[Op, Rank] = {}
    for at, op in enumerate(graph.ops):
        rank[op] = max((rank[producer[v]] for v in op.inputs if v in producer), default=start)
        makers = [producer[v] for v in set(op.inputs) if v in producer and uses[v] == 1 and v.shape]
        merges = op.name in ELEMENTWISE and sum(m.name not in _LIGHT for m in makers) > 0
        merges &= sum(not maker.glued for maker in makers) > 1
        if op.glued:
            continue
        if op.effectful or op.recomputed or (op.name not in _LIGHT and op.name not in REDUCTIONS):
            roots[op] = rank[op] = (at,)
        elif (op.name in REDUCTIONS or merges) and rank[op] != start:
            roots[op] = rank[op] = (*rank[op][:_DEEPEST], at)

    # The tail is what no root needs. Its parts that share arrays are one parameter's update.
    needed = set(roots)
    for op in reversed(graph.ops):
        if op in needed:
            needed.update(producer[value] for value in op.inputs if value in producer)
    group = {op: op for op in graph.ops if op not in needed}

    def find(op: Op) -> Op:
        while group[op] is not op:
            group[op] = group[group[op]]
            op = group[op]
        return op

    for op in group:
        for value in op.inputs:
            if value.type.size > 1 and producer.get(value) in group:
                group[find(producer[value])] = find(op)
    ready: dict[Op, Rank] = {}
    first: dict[Op, int] = {}
    for at, op in enumerate(group):
        ready[find(op)] = max(ready.get(find(op), start), rank[op])
        first.setdefault(find(op), at)
    outputs, count = set(graph.outputs), len(graph.ops)
    for op in graph.ops:
        if op not in roots and not outputs.isdisjoint(op.outputs):
            after = ready[find(op)] if op in group else rank[op]
            # An output that waits for nothing is made last: making it early only takes room.
            after = (count,) if after == start else after
            roots[op] = (*after, count, first[find(op)] if op in group else 0)
    return sorted(roots, key=roots.__getitem__)
