"""Orders a graph's operations so that each large value visits the device as seldom as it can.

Some operations are *roots*, with a rank. They run in that order, and each is preceded by whatever
it still needs. So cheap work that is not a root is delayed until its result is needed.
"""

from collections import Counter
from collections.abc import Mapping

from accelbuf.planning.ir.graph import Graph, Op, Value, sources, with_remat
from accelbuf.planning.ir.primitives import ELEMENTWISE, LIGHT, REDUCTIONS

Rank = tuple[int, ...]  # a root's sort key; a rank that extends another sorts just after it
_START: Rank = (-1,)
_DEEPEST = 8
LARGEST_SETTINGS = 2048  # most bytes in an array of per-layer settings, such as 256 PRNG keys


def ordered(graph: Graph) -> Graph:
    producer = graph.producers()
    ops = [op for op in graph.ops if not op.remat]
    needs = {
        op: list({producer[v]: None for v in sources(op, producer) if v in producer}) for op in ops
    }
    depth: dict[Op, int] = {}
    for op in ops:
        depth[op] = 1 + max((depth[maker] for maker in needs[op]), default=0)

    roots, ready = _working_roots(graph, needs)
    roots |= _output_roots(graph, needs, roots, ready)
    done: dict[Op, None] = {}
    for root in sorted(roots, key=roots.__getitem__):
        stack = [root]
        while stack:
            if waiting := [op for op in needs[stack[-1]] if op not in done]:
                # The deepest dependency runs first, so that shallow results are not held meanwhile.
                stack += sorted(waiting, key=depth.__getitem__, reverse=True)[::-1]
            else:
                done[stack.pop()] = None
    return Graph(graph.inputs, with_remat(done, producer), graph.outputs)


def _working_roots(
    graph: Graph, needs: Mapping[Op, list[Op]]
) -> tuple[dict[Op, Rank], dict[Op, Rank]]:
    """Ranks heavy operations in the user's order, and reductions as early as they can run.

    Also gives, for every operation, the rank of the last root that it waits for.
    """
    uses = Counter(value for op in graph.ops for value in set(op.inputs))
    uses.update(graph.outputs)
    roots: dict[Op, Rank] = {}
    ready: dict[Op, Rank] = {}
    for at, (op, makers) in enumerate(needs.items()):
        ready[op] = max((ready[maker] for maker in makers), default=_START)
        if tells_layers_apart(op):
            roots[op] = (*ready[op][:_DEEPEST], at)
        elif op.effectful or op.recomputed or not (op.name in LIGHT or op.name in REDUCTIONS):
            roots[op] = ready[op] = (at,)
        elif ready[op] != _START and (op.name in REDUCTIONS or _merges(op, makers, uses)):
            roots[op] = ready[op] = (*ready[op][:_DEEPEST], at)
    return roots, ready


def tells_layers_apart(op: Op) -> bool:
    """Whether `op` picks one layer's key or setting. Run early, it leaves layers' steps equal."""
    is_small = all(value.nbytes <= LARGEST_SETTINGS for value in op.inputs)
    return op.name in ("slice", "random_fold_in") and is_small and not op.recomputed


def _merges(op: Op, makers: list[Op], uses: Counter[Value]) -> bool:
    """Whether `op` combines two arrays that nothing else reads, as a sum of gradients does."""
    ending = [m for m in makers for v in m.outputs if v in op.inputs and uses[v] == 1 and v.shape]
    return op.name in ELEMENTWISE and len(ending) > 1 and any(m.name not in LIGHT for m in ending)


def _output_roots(
    graph: Graph,
    needs: Mapping[Op, list[Op]],
    roots: Mapping[Op, Rank],
    ready: Mapping[Op, Rank],
) -> dict[Op, Rank]:
    """Ranks the outputs' producers so that an optimiser's update runs a parameter at a time."""
    ranks: dict[Op, Rank] = {}
    for number, update in enumerate(_updates(needs, roots)):
        ranks.update(dict.fromkeys(update, (*max(ready[op] for op in update), len(needs), number)))
    outputs, found = set(graph.outputs), {}
    for op in needs:
        if op not in roots and not outputs.isdisjoint(op.outputs):
            rank = ranks.get(op, (*ready[op], len(needs), 0))
            # An output that depends on no root is made last: making it early only takes memory.
            found[op] = (len(needs), *rank) if rank[:1] == _START else rank
    return found


def _updates(needs: Mapping[Op, list[Op]], roots: Mapping[Op, Rank]) -> list[list[Op]]:
    """The operations that only outputs need, grouped so that each group updates one parameter."""
    needed = set(roots)
    for op in reversed(list(needs)):
        if op in needed:
            needed.update(needs[op])
    leader = {op: op for op in needs if op not in needed}

    def find(op: Op) -> Op:
        while leader[op] is not op:
            leader[op] = leader[leader[op]]
            op = leader[op]
        return op

    for op in leader:
        for maker in needs[op]:
            if maker in leader and maker.outputs[0].type.size > 1:
                leader[find(maker)] = find(op)
    groups: dict[Op, list[Op]] = {}
    for op in leader:
        groups.setdefault(find(op), []).append(op)
    return list(groups.values())
