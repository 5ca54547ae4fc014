"""Runs the passes in their order, for `ab.jit` and `ab.bounded` alike.

A graph is prepared, and then either divided into blocks, or split and given recomputation. The
body of a block, a loop or a branch is a graph of its own, which goes through the same passes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from accelbuf.planning.ir.graph import Graph, Op
from accelbuf.planning.ir.nodes import BranchNode, LoopNode, Unfit
from accelbuf.planning.passes.blocks import has_batch_axis, in_blocks, may_share_weights
from accelbuf.planning.passes.masks.skipping import with_masks_skipped
from accelbuf.planning.passes.preparing import prepared
from accelbuf.planning.passes.recomputing import recomputed
from accelbuf.planning.passes.splitting.splitter import crowding, split
from accelbuf.planning.rules.costs import DEEP, Costs, Microbatches
from accelbuf.planning.rules.estimate import footprint

T = TypeVar("T")

_DEEPEST = 12  # the deepest nesting of loops over tiles


@dataclass(frozen=True)
class Passes:
    costs: Costs
    is_inner: bool = False  # whether the graph is the body of a loop or a branch
    depth: int = 0  # how many loops over tiles enclose the graph
    # Caches each pass's result for each graph. Copies share it, so planning again is cheap.
    done: dict[tuple[str, Graph], Any] = field(default_factory=dict)

    def once(self, name: str, graph: Graph, run: Callable[[], T]) -> T:
        if (name, graph) not in self.done:
            self.done[name, graph] = run()
        result: T = self.done[name, graph]
        return result

    def prepared(self, graph: Graph) -> Graph:
        return self.once("prepare", graph, lambda: prepared(graph, self.costs, self.skipping))

    def skipping(self, graph: Graph) -> Graph:
        """Rewrites a simplified graph to skip the work that its masks hide, if that is enabled."""
        in_tile = self.depth > 0
        return with_masks_skipped(graph, self.costs, in_tile=in_tile) if self.costs.skips else graph

    def seeks_blocks(self, graph: Graph) -> bool:
        """Whether to look for repeated blocks. Microbatches rule them out: no loop spans two."""
        if self.is_inner:
            return len(graph.ops) > DEEP
        return self.costs.microbatches is Microbatches.NEVER

    def blocks(self, graph: Graph) -> Graph | None:
        """A prepared graph as one node for each block. None if blocks are not sought or found."""
        if not self.seeks_blocks(graph):
            return None
        return self.once("blocks", graph, lambda: in_blocks(graph, self.costs))

    def split(self, graph: Graph, measured: Mapping[Op, int] | None = None) -> Graph:
        """Splits a prepared graph until each operation fits, and then adds recomputation."""
        costs, in_tile = self.costs, self.depth > 0
        eager = costs.microbatches is Microbatches.ALWAYS and not self.is_inner
        tiled = self.once(
            "split",
            graph,
            lambda: split(graph, costs, in_tile=in_tile, measured=measured, eager=eager),
        )
        return self.once("recompute", tiled, lambda: recomputed(tiled, costs))

    def within(self, budget: int) -> Self:
        return replace(self, costs=replace(self.costs, budget=budget), done={})

    def in_block(self) -> Self:
        """The passes for a block's body, where microbatches are allowed: no weight moves twice."""
        return replace(self, costs=replace(self.costs, microbatches=Microbatches.WHERE_CHEAP))

    def in_loop(self, node: LoopNode) -> Self:
        depth = self.depth + (node.origin.name != "scan")
        if depth > _DEEPEST:
            need = footprint(node.origin, {})
            raise Unfit(node.origin, need, "its tiles never become small enough")
        return replace(self, is_inner=True, depth=depth)

    def in_branch(self, node: BranchNode) -> Self:
        """The passes for a branch's body. One made by skipping a mask is not skipped again."""
        return replace(self, costs=replace(self.costs, skips=False)) if node.origin.odds else self

    def other_microbatches(self, graph: Graph) -> set[Microbatches]:
        """The microbatch settings that could change the plan of a graph already planned here."""
        graph = self.prepared(graph)
        if (blocks := self.done.get(("blocks", graph))) is not None:
            may_pay = may_share_weights(blocks, self.costs) and has_batch_axis(blocks)
            return set(Microbatches) if may_pay else set()
        found, done = {Microbatches.WHERE_CHEAP}, self.done.get(("split", graph))
        has_segments = any(op.name == "scan" and op.recomputes for op in graph.ops)
        if has_segments or (done is not None and crowding(done, self.costs)[0] > 0):
            found.add(Microbatches.ALWAYS)
        tiled = (each for (name, _), each in self.done.items() if name == "split")
        if any(isinstance(op, LoopNode) and op.is_microbatched for x in tiled for op in x.ops):
            found.add(Microbatches.NEVER)
        return found

    @property
    def could_assemble(self) -> bool:
        """Whether a loop has sent results to the host that the device might have kept."""
        tiled = (each for (name, _), each in self.done.items() if name == "split")
        loops = (op for graph in tiled for op in graph.ops if isinstance(op, LoopNode))
        written = (value for op in loops for value in op.outputs[op.carried :])
        return any(self.costs.large < value.nbytes <= self.costs.roomy for value in written)

    @property
    def effort(self) -> int:
        """The planning work so far: the operations given to the splitter, plus 100 per graph."""
        return sum(100 + len(graph.ops) for name, graph in self.done if name == "split")
