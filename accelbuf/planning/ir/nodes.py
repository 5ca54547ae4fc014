"""Graph operations that Python runs rather than XLA, such as loops over tiles, and views."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from accelbuf.planning.ir.graph import Graph, Op, Value
from accelbuf.planning.ir.program import Tiles


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Node(Op):
    """An operation that Python runs. No splitting rule applies, and its operands are all stored."""

    origin: Op  # the operation that the node stands for, for labels and errors


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LoopNode(Node):
    """A loop over tiles, with its body as a graph. It is lowered to a `program.Loop`."""

    body: Graph
    last: Graph | None
    count: int
    carried: int
    reads: tuple[Tiles | None, ...]
    writes: tuple[Tiles, ...]
    reverse: bool
    stretches: int  # a tile may be gathered from this many evenly spaced pieces, such as shards
    fixed_bytes: int  # the memory that an iteration needs whatever the tile size
    rebuild: Callable[[float], LoopNode | None]  # rebuilds the loop with tiles scaled by a factor
    made_for: tuple[Value, ...]  # the operands at first construction, which `rebuild` still uses
    # Whether the loop only keeps results from piling up, as each of its operations fits whole.
    is_microbatched: bool = False

    def scaled(self, share: float) -> LoopNode | None:
        """The loop on its current operands with tiles scaled by `share`, if they can shrink."""
        smaller, names = self.rebuild(share), dict(zip(self.made_for, self.inputs, strict=True))
        return smaller and replace(smaller, inputs=tuple(names[v] for v in smaller.inputs))

    def consumed(self, body: Graph) -> list[Value]:
        """The inputs that an iteration may overwrite: carries, and tiles that no other reads."""
        pairs = zip(body.inputs[self.carried :], self.reads, strict=True)
        tiles = [v for v, read in pairs if read and len(set(read.starts)) == len(read.starts)]
        return [*body.inputs[: self.carried], *tiles]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BlockNode(Node):
    """A repeated run of operations, such as a layer. Equal blocks share one `body` object."""

    body: Graph


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WhileNode(Node):
    test: Graph
    body: Graph


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BranchNode(Node):
    branches: tuple[Graph, ...]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SelectNode(Node):
    index: tuple[slice, ...] | None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ReshapeNode(Node):
    pass


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TakeNode(Node):
    pass


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class JoinNode(Node):
    axis: int


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PutNode(Node):
    """An update of some windows of an array. It is lowered to a `program.Put`."""

    axes: tuple[int, ...]
    combine: str


class Unfit(Exception):  # noqa: N818 (caught inside the package, never seen by users)
    """An operation needs `need` bytes, and cannot be made smaller."""

    def __init__(self, op: Op, need: int, reason: str, remedy: str = "") -> None:
        self.op, self.need, self.reason, self.remedy = op, need, reason, remedy
