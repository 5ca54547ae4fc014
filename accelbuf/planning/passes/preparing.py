"""The passes that come before splitting, in their order."""

from collections.abc import Callable

from accelbuf.planning.ir.graph import Graph, Op, identity
from accelbuf.planning.passes.canonical import canonical
from accelbuf.planning.passes.comparing import with_comparisons_guarded
from accelbuf.planning.passes.factorising import factorised
from accelbuf.planning.passes.halos import with_wide_halos
from accelbuf.planning.passes.layouts import with_batches_first
from accelbuf.planning.passes.nesting import with_constants_sunk, with_scans_in_segments
from accelbuf.planning.passes.ordering import ordered
from accelbuf.planning.passes.parts import in_parts, rewritten_for_parts
from accelbuf.planning.passes.simplifying import simplified
from accelbuf.planning.passes.splicing import decomposed
from accelbuf.planning.passes.streaming import streamed, with_scores_rounded
from accelbuf.planning.rules.costs import Costs, Microbatches
from accelbuf.planning.rules.decompositions.random import DRAWS
from accelbuf.planning.rules.wrappers import unwrapped


def opened(graph: Graph, costs: Costs) -> Graph:
    """Expands large wrappers, random draws and gathers into operations that can be split."""

    stored = set(graph.inputs)

    def inside(op: Op) -> list[Op] | None:
        if op.name == "optimization_barrier" and op.inputs[0] in stored:
            return [identity(op.inputs[0], op.outputs[0])]  # a graph input needs no barrier
        if sum(value.nbytes for value in op.inputs + op.outputs) <= costs.negligible:
            return None
        is_look_up = op.name == "gather" and op.inputs[0].nbytes > costs.dominant
        return decomposed(op, costs) if op.name in DRAWS or is_look_up else unwrapped(op)

    return graph.rewritten(inside)


def prepared(graph: Graph, costs: Costs, skipping: Callable[[Graph], Graph] | None = None) -> Graph:
    """Runs every pass that precedes splitting, on a graph whose calls are inlined."""
    graph = simplified(canonical(opened(graph, costs), costs))
    if (rewritten := factorised(graph, costs)) is not graph:
        graph = simplified(canonical(rewritten, costs))
    if costs.in_parts:
        graph = simplified(rewritten_for_parts(graph, costs))
    if skipping and (rewritten := skipping(graph)) is not graph:
        graph = simplified(rewritten)
    rewrites: list[Callable[[Graph, Costs], Graph]] = [with_scores_rounded]
    rewrites += [with_comparisons_guarded, streamed]
    rewrites += [with_batches_first, with_wide_halos, with_constants_sunk]
    # A loop over microbatches cannot run through a `scan` that has been divided into segments.
    rewrites += [] if costs.microbatches is Microbatches.ALWAYS else [with_scans_in_segments]
    for rewrite in rewrites:
        if (rewritten := rewrite(graph, costs)) is not graph:
            graph = simplified(rewritten)
    return in_parts(ordered(graph), costs) if costs.in_parts else ordered(graph)
