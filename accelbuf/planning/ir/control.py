"""Takes apart `scan`, `while` and `cond`: their groups of operands, and their bodies as graphs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from jax import lax

from accelbuf.planning.ir.graph import Graph, Op
from accelbuf.planning.ir.importing import graph_of
from accelbuf.planning.ir.primitives import CALLS

Item = TypeVar("Item")


def inner(op: Op, jaxpr: Any) -> Graph:
    return _inner(jaxpr, op.base)


_inner = functools.lru_cache(maxsize=64)(graph_of)


def graphs_in(op: Op) -> list[Graph]:
    names = {"scan": ["jaxpr"], "while": ["cond_jaxpr", "body_jaxpr"]}.get(op.name, [])
    held = op.params["branches"] if op.name == "cond" else [op.params[name] for name in names]
    return [inner(op, jaxpr) for jaxpr in held]


def graphs_held(op: Op) -> list[Graph]:
    """The bodies of a loop or a `cond`, or the body of a call."""
    return [inner(op, op.params["jaxpr"])] if op.name in CALLS else graphs_in(op)


def open_ended(graph: Graph) -> Iterator[Op]:
    """Yields each `while` in the graph, at any depth, whose trip count has no known bound."""
    for op in graph.ops:
        if op.name == "while" and op.iterations is None:
            yield op
        yield from (loop for each in graphs_held(op) for loop in open_ended(each))


class Scan(NamedTuple):
    """A `scan`. Its operands are `shared` constants, `carried` values, then the scanned arrays."""

    body: Graph
    shared: int
    carried: int
    length: int
    reverse: bool

    @staticmethod
    def of(op: Op) -> "Scan":
        # A scanned array is recognised by having one more axis outside the body than inside,
        # because JAX's own record of which operands are scanned differs between versions.
        (body,) = graphs_in(op)
        carried = sum(a.shape == b.shape for a, b in zip(op.outputs, body.outputs, strict=True))
        whole = sum(a.shape == b.shape for a, b in zip(op.inputs, body.inputs, strict=True))
        return Scan(body, whole - carried, carried, op.params["length"], op.params["reverse"])

    def parts(self, operands: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
        end = self.shared + self.carried
        return list(operands[: self.shared]), list(operands[self.shared : end]), [*operands[end:]]

    def run(
        self,
        constants: Sequence[Any],
        carry: Sequence[Any],
        stacked: Sequence[Any],
        iterations: int,
    ) -> tuple[list[Any], list[Any]]:
        """Runs the scan for `iterations`, and returns the final carry and the stacked results."""

        def once(carry: Any, items: Any) -> tuple[list[Any], list[Any]]:
            results = self.body.evaluate(*constants, *carry, *items)
            return results[: self.carried], results[self.carried :]

        if iterations == 1:  # inline the body, so that it can be cut into steps
            carry, made = once(carry, [lax.squeeze(x, [0]) for x in stacked])
            return carry, [lax.expand_dims(x, [0]) for x in made]
        return lax.scan(once, list(carry), list(stacked), iterations, self.reverse)


class While(NamedTuple):
    """A `while`. Its operands are the predicate's constants, the body's, then the carry."""

    test: Graph
    body: Graph
    tested: int
    shared: int

    @staticmethod
    def of(op: Op) -> "While":
        test, body = graphs_in(op)
        return While(test, body, op.params["cond_nconsts"], op.params["body_nconsts"])

    def parts(self, operands: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
        end = self.tested + self.shared
        return list(operands[: self.tested]), list(operands[self.tested : end]), [*operands[end:]]


def while_loop(test: Any, body: Any, carry: Sequence[Any]) -> list[Any]:
    """Like the `while` primitive: with a batched predicate, each example stops separately."""

    def iteration(old: list[Any]) -> list[Any]:
        flags, new = test(old), list(body(old))
        if not getattr(flags, "ndim", 0):
            return new
        masks = [lax.broadcast_in_dim(flags, x.shape, range(flags.ndim)) for x in old]
        return list(map(lax.select, masks, new, old))

    def is_going(carry: list[Any]) -> Any:
        flags = test(carry)
        return flags.any() if getattr(flags, "ndim", 0) else flags

    return lax.while_loop(is_going, iteration, list(carry))


def with_graphs(op: Op, graphs: Sequence[Graph]) -> Callable[..., list[Any]]:
    """A function that runs the loop or `cond` `op` with `graphs` in place of its own bodies."""

    def choose(index: Any, *arrays: Any) -> list[Any]:
        return list(lax.switch(index, [graph.evaluate for graph in graphs], *arrays))

    def scan(*arrays: Any) -> list[Any]:
        loop = Scan.of(op)._replace(body=graphs[0])
        carry, made = loop.run(*loop.parts(arrays), loop.length)
        return carry + made

    def repeat(*arrays: Any) -> list[Any]:
        tested, shared, carry = While.of(op).parts(arrays)
        return while_loop(
            lambda carry: graphs[0].evaluate(*tested, *carry)[0],
            lambda carry: graphs[1].evaluate(*shared, *carry),
            carry,
        )

    return choose if op.name == "cond" else scan if op.name == "scan" else repeat
