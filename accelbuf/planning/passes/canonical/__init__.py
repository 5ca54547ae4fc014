"""Rewrites different spellings of one computation into the form that later passes recognise."""

from accelbuf.planning.ir.control import Scan, with_graphs
from accelbuf.planning.ir.graph import Graph, Op
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.ir.patterns import made_by
from accelbuf.planning.passes.canonical.counters import COUNTERS
from accelbuf.planning.passes.canonical.guards import GUARDS
from accelbuf.planning.passes.canonical.merged_axes import MERGED_AXES
from accelbuf.planning.passes.canonical.ranges import RANGES
from accelbuf.planning.passes.canonical.rearrangements import REARRANGEMENTS
from accelbuf.planning.passes.rewriting import Match, Rewrites
from accelbuf.planning.passes.simplifying import simplified
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.splits import tilings_of

_MOST_ROUNDS = 16  # times that a rewrite table is applied; each undoes one level of nesting
_BODIES = Rewrites()


def canonical(graph: Graph, costs: Costs) -> Graph:
    """Canonicalises a graph whose calls are inlined. Operations on small arrays are left alone."""
    tables = GUARDS, COUNTERS, _BODIES, RANGES, REARRANGEMENTS, MERGED_AXES, REARRANGEMENTS
    for rewrites in tables:
        for _ in range(_MOST_ROUNDS):
            if (rewritten := rewrites(plain := simplified(graph), costs)) is plain:
                break
            graph = rewritten
    return graph


@_BODIES.of(made_by("scan"))
def _with_canonical_body(match: Match) -> list[Op] | None:
    """Canonicalises a `scan`'s body, if that lets a large carry be tiled along one more axis."""
    op, costs, scan = match.op, match.around.costs, Scan.of(match.op)
    is_large = any(value.nbytes > costs.dominant for value in op.outputs[: scan.carried])
    if not is_large or op.effectful or op.has_opaque:
        return None
    body = without_calls(scan.body)
    if (new := canonical(body, costs)) is body:
        return None
    ops = spliced(with_graphs(op, [new]), op.inputs, op.outputs, op)
    gains = any(x.name == "scan" and len(tilings_of(x)) > len(tilings_of(op)) for x in ops)
    return ops if gains else None
