"""Makes one node of each block of a deep graph. Equal blocks share a body, which is planned once.

What is worth recomputing is first moved into the block that reads it. So a block of the backward
pass holds its layer's forward pass too, and its largest values never leave it.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable

from accelbuf.hardware import CPU
from accelbuf.planning.ir.graph import Graph
from accelbuf.planning.ir.keys import graph_key
from accelbuf.planning.ir.nodes import BlockNode
from accelbuf.planning.passes.cutting import as_graphs
from accelbuf.planning.passes.recomputing import recomputed_by_blocks
from accelbuf.planning.passes.seams import seams
from accelbuf.planning.passes.splitting.agenda import Agenda
from accelbuf.planning.passes.splitting.fusing import fusion_groups
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.estimate import Lifetimes

_NO_ROOM = Costs(CPU, 0)  # so that no value counts as small enough to be made whole


def in_blocks(graph: Graph, costs: Costs) -> Graph | None:
    """Turns a prepared graph into one node for each block. None if nothing in it repeats."""
    lifetimes = Lifetimes(graph.ops, graph.outputs)
    if not (ends := seams(lifetimes)) or any(value.opaque for value in lifetimes.uses):
        return None
    if (again := recomputed_by_blocks(graph, lifetimes, ends, costs)) is not graph:
        before, graph, lifetimes = graph, again, Lifetimes(again.ops, again.outputs)
        repeated = {value for op in lifetimes.ops if op.recomputes for value in op.outputs}
        repeated -= {value for op in before.ops for value in op.outputs}
        waiting = lifetimes.alive(repeated.__contains__)
        if not (ends := [end for end in seams(lifetimes) if not waiting[end - 1]]):
            return None
    runs = [lifetimes.ops[start:end] for start, end in itertools.pairwise([0, *ends, None])]
    bodies: dict[Hashable, Graph] = {}
    nodes = []
    for block in as_graphs(graph, runs):
        marks = tuple((op.remat, op.recomputed, op.runs_once, op.iterations) for op in block.ops)
        nodes.append(
            BlockNode(
                "block",
                tuple(block.inputs),
                tuple(block.outputs),
                effectful=any(op.effectful for op in block.ops),
                origin=block.ops[-1],
                body=bodies.setdefault((graph_key(block), marks), block),
            )
        )
    return Graph(graph.inputs, nodes, graph.outputs)


def may_share_weights(blocks: Graph, costs: Costs) -> bool:
    """Whether microbatches could pay: layers' weights stay resident, or activations are larger."""
    counts = Counter(node.body for node in blocks.ops if isinstance(node, BlockNode))
    layers = [op for op in blocks.ops if isinstance(op, BlockNode) and counts[op.body] > 1]
    weights = {value for node in layers for value in node.inputs}.intersection(blocks.inputs)
    results = {value for node in layers for value in node.outputs}.difference(blocks.outputs)
    needed, spared = (sum(value.nbytes for value in values) for values in (weights, results))
    return needed <= max(costs.roomy, spared)


def has_batch_axis(blocks: Graph) -> bool:
    """Whether one loop over tiles could run through all layers, judging by the first few."""
    nodes = [op for op in blocks.ops if isinstance(op, BlockNode)]
    counts, seen = Counter(node.body for node in nodes), set[Graph]()
    for before, node in itertools.pairwise(nodes):
        if node.body in seen:
            break
        if counts[node.body] > 1:
            seen.add(node.body)
            if not _passes_tiles_on(before, node):
                return False
    return True


def _passes_tiles_on(before: BlockNode, node: BlockNode) -> bool:
    """Whether a tile of `node`'s last result needs only a tile of what `before` hands to it."""
    body, agenda = node.body, Agenda(node.body, set())
    pairs = zip(body.inputs, node.inputs, strict=True)
    handed = [own for own, value in pairs if value in before.outputs]
    carry, seed = max(handed, key=lambda value: value.type.nbytes, default=None), body.ops[-1]
    for tiling in agenda.tilings(seed):
        for group in fusion_groups(seed, tiling, agenda, _NO_ROOM, math.inf):
            axes = {axis for value, axis in group.taken if value is carry}
            if axes and None not in axes and not any(carry in op.inputs for op in group.hoisted):
                return True
    return False
