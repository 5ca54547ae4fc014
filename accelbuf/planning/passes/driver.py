"""Runs the passes in their order, for `ab.jit` and `ab.bounded` alike.

It prepares a graph, and then either finds its blocks, or splits it and recomputes. What a block, a
loop or a branch holds is a graph of its own, which goes through the same passes.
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

_DEEPEST = 12  # loops over tiles, one inside another


@dataclass(frozen=True)
class Passes:
    costs: Costs
    is_inner: bool = False  # whether the graph is what a loop or a branch holds
    depth: int = 0  # how many loops over tiles are around it
    # What each pass gave for each graph. Copies share it, so to plan again costs little.
    done: dict[tuple[str, Graph], Any] = field(default_factory=dict)

    def once(self, name: str, graph: Graph, run: Callable[[], T]) -> T:
        if (name, graph) not in self.done:
            self.done[name, graph] = run()
        result: T = self.done[name, graph]
        return result

    def prepared(self, graph: Graph) -> Graph:
        return self.once("prepare", graph, lambda: prepared(graph, self.costs, self.skipping))

    def skipping(self, graph: Graph) -> Graph:
        """A simplified graph, without the work that its masks hide."""
        in_tile = self.depth > 0
        return with_masks_skipped(graph, self.costs, in_tile=in_tile) if self.costs.skips else graph

    def seeks_blocks(self, graph: Graph) -> bool:
        """No loop runs through more than one block, so microbatches rule them out."""
        if self.is_inner:
            return len(graph.ops) > DEEP
        return self.costs.microbatches is Microbatches.NEVER

    def blocks(self, graph: Graph) -> Graph | None:
        """A prepared graph as one node for each block, if it is to be planned so."""
        if not self.seeks_blocks(graph):
            return None
        return self.once("blocks", graph, lambda: in_blocks(graph, self.costs))

    def split(self, graph: Graph, measured: Mapping[Op, int] | None = None) -> Graph:
        """A prepared graph whose operations each fit, by the estimate or the `measured` figure."""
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
        """A loop inside one block moves no weight twice, so it may be made wherever it is cheap."""
        return replace(self, costs=replace(self.costs, microbatches=Microbatches.WHERE_CHEAP))

    def in_loop(self, node: LoopNode) -> Self:
        depth = self.depth + (node.origin.name != "scan")
        if depth > _DEEPEST:
            need = footprint(node.origin, {})
            raise Unfit(node.origin, need, "its tiles never become small enough")
        return replace(self, is_inner=True, depth=depth)

    def in_branch(self, node: BranchNode) -> Self:
        """A branch that already skips what a mask hides must not do so again."""
        return replace(self, costs=replace(self.costs, skips=False)) if node.origin.odds else self

    def other_microbatches(self, graph: Graph) -> set[Microbatches]:
        """The settings that could give another result, for a graph that has been through them."""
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
        """The operations that were split. To trace and schedule a body counts as a hundred."""
        return sum(100 + len(graph.ops) for name, graph in self.done if name == "split")
