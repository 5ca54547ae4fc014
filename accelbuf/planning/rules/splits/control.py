"""Tilings of control flow: a `scan` by iterations, and any loop or `cond` along a batch axis."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from accelbuf.compat import jaxprs
from accelbuf.dtypes import is_float
from accelbuf.planning.ir.control import Scan, While, graphs_in, while_loop
from accelbuf.planning.ir.graph import IDENTITY, Graph, Op, Value
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.ir.primitives import CONTROL, KERNELS
from accelbuf.planning.rules.folds import Arrays, accumulator
from accelbuf.planning.rules.tilings import (
    RULES,
    Fold,
    Reach,
    Tile,
    Tiling,
    rule,
    tiling,
    tilings_of,
)
from accelbuf.planning.rules.wrappers import unwrapped

Axis = int | None
_PARTIAL = -1  # stands for an axis when the value is a sum over the batch, with a term per tile

_SUMS = frozenset({"conv_general_dilated", "dot_general", "reduce_sum"})
_LINEAR = frozenset({"add", "add_any", "broadcast_in_dim", "neg", "reshape", "squeeze", "sub"})
_LINEAR |= {"concatenate", "reduce_sum", "rev", "slice", "transpose", IDENTITY}


def is_repeatable(op: Op) -> bool:
    """Whether rerunning `op` gives the same bits and has no effects. Callbacks may not."""
    if op.name == "scan" and not op.effectful:
        return _is_repeatable_body(graphs_in(op)[0])
    is_plain = op.name in RULES and op.name not in CONTROL and op.name not in KERNELS
    return is_plain and not (op.effectful or op.runs_once)


@functools.lru_cache(maxsize=64)
def _is_repeatable_body(graph: Graph) -> bool:
    return all(map(is_repeatable, without_calls(graph).ops))


class _Body:
    """The body of a loop or branch, and which operand feeds each of the body's inputs."""

    def __init__(self, graph: Graph, operands: Sequence[int]) -> None:
        self.graph = without_calls(graph).rewritten(unwrapped)
        self.operand = dict(zip(graph.inputs, operands, strict=True))
        self.producer = self.graph.producers()
        self._tilings: dict[Op, list[Tiling]] = {}
        self._terms: dict[tuple[Op, int], Tiling] = {}

    def tiling_to(self, value: Value, axis: int) -> Tiling | None:
        """A tiling in which each tile of `value` needs only the matching tiles of its operands."""
        op = self.producer[value]
        if op not in self._tilings:
            self._tilings[op] = [tiling for tiling in tilings_of(op) if tiling.keeps_apart]
        at = op.outputs.index(value)
        return next((tiling for tiling in self._tilings[op] if tiling.outputs[at] == axis), None)

    def tiling_to_terms(self, value: Value, length: int) -> Tiling | None:
        """A tiling that gives one tile's partial sum of `value`, over a batch of `length`."""
        op = self.producer[value]
        reaches = (_summed(op, length) if op.name in _SUMS else ()) or _linear(op)
        if not (reaches and is_float(value.dtype)):
            return None
        made = Tiling(length, reaches, (_PARTIAL,), False, Tile.bind)
        return self._terms.setdefault((op, length), made)

    def evaluate(
        self, batch: "_Batch", tile: Tile, arrays: Sequence[Any], axes: Sequence[Axis]
    ) -> list[Any]:
        """Evaluates the body for one tile of the batch, with its outputs tiled along `axes`."""
        pairs = zip(self.graph.inputs, arrays, strict=True)
        known = {(v, batch.operands.get(self.operand[v])): array for v, array in pairs}

        def read(value: Value, axis: Axis) -> Any:
            return known[value, axis] if value.literal is None else value.literal

        for op in self.graph.ops:
            for chosen in batch.tilings.get(op, ()):
                operands = list(map(read, op.inputs, _input_axes(op, chosen)))
                if chosen is None or chosen.run is None:
                    results, made = op.apply(operands), (None,) * len(op.outputs)
                else:
                    inner = Tile(op, chosen, operands, tile.start, tile.size)
                    results, made = list(chosen.run(inner)), chosen.outputs  # type: ignore[assignment]
                known.update(zip(zip(op.outputs, made, strict=True), results, strict=True))
        return list(map(read, self.graph.outputs, axes))


def _summed(op: Op, length: int) -> tuple[Reach | None, ...]:
    """The operands' axes that a sum or a product contracts, if it contracts one of `length`."""
    if op.name == "conv_general_dilated":
        image, kernel, _ = op.params["dimension_numbers"]
        is_plain = op.params["feature_group_count"] == 1 and op.inputs[0].shape[image[1]] == length
        return (Reach(image[1]), Reach(kernel[1])) if is_plain else ()
    return next(
        (tiling.inputs for tiling in tilings_of(op) if tiling.fold and tiling.length == length), ()
    )


def _linear(op: Op) -> tuple[Reach | None, ...]:
    """Marks the operands in which `op` is linear, so that partial sums can pass through it."""
    term, literals = Reach(_PARTIAL), [value.literal for value in op.inputs]
    if op.name in _LINEAR or (op.name == "convert_element_type" and is_float(op.inputs[0].dtype)):
        return (term,) * len(op.inputs)
    if op.name in ("div", "mul", "pad") and literals[1] is not None:
        return (term, None) if op.name != "pad" or literals[1] == 0 else ()
    return (None, term) if op.name == "mul" and literals[0] is not None else ()


def _input_axes(op: Op, chosen: Tiling | None) -> list[Axis]:
    return [reach and reach.axis for reach in chosen.inputs] if chosen else [None] * len(op.inputs)


class _Batch(NamedTuple):
    """A batch axis, traced through a loop's or a branch's bodies. Axes are numbered as inside."""

    length: int
    operands: dict[int, Axis]
    results: dict[int, Axis]
    tilings: dict[Op, tuple[Tiling | None, ...]]  # for each inner operation; None runs it whole


Wanted = tuple[_Body, Value, Axis]


class _Follower:
    """Finds the batch axes of a loop or a branch, by tracing result axes back to the operands.

    `carries` maps each carried result to the operand that it becomes in the next iteration. With
    `adds`, a result may be a sum over the batch, as the gradient of a weight is.
    """

    def __init__(
        self, bodies: Sequence[_Body], carries: Mapping[int, int], *, adds: bool = False
    ) -> None:
        self._bodies, self._carries, self._adds = bodies, carries, adds
        self._carried = {operand: result for result, operand in carries.items()}

    def batches(self, test: _Body | None = None) -> list[_Batch]:
        """The axes of the largest result that are batch axes. `test` is a `while`'s predicate."""
        outputs = self._bodies[0].graph.outputs
        by_size = sorted(range(len(outputs)), key=lambda at: -outputs[at].type.size)
        # The largest result may be a sum over the batch, so the carries are tried too, by size.
        carried = (at for at in by_size if at in self._carries and self._adds)
        for first in dict.fromkeys([*by_size[:1], *carried]):
            order = [first, *(at for at in by_size if at != first)]
            tries = (self._batch(order, axis, test) for axis in range(len(outputs[first].shape)))
            if found := list(filter(None, tries)):
                return found
        return []

    def _batch(self, results: Sequence[int], axis: int, test: _Body | None) -> _Batch | None:
        shapes = [value.shape for value in self._bodies[0].graph.outputs]
        # With a batched predicate, the predicate's axes are the leading axes of every carry.
        leading = len(test.graph.outputs[0].shape) if test else 0
        batch: _Batch | None = _Batch(length := shapes[results[0]][axis], {}, {}, {})
        for at in results:
            options: list[Axis] = [axis]
            if at != results[0] and axis >= leading:
                options = [a for a, n in enumerate(shapes[at]) if n == length and a >= leading]
                options += [None, _PARTIAL] if self._adds else [None]
            tries = (self._extended(batch, [], at, option) for option in options if batch)
            batch = next(filter(None, tries), None)
        if batch and test:
            flags = test, test.graph.outputs[0], axis if axis < leading else None
            return self._extended(batch, [flags])
        return batch

    def _extended(
        self, batch: _Batch, stack: list[Wanted], result: int | None = None, axis: Axis = None
    ) -> _Batch | None:
        """Extends `batch` to tile `result` on `axis`, and `stack`'s values. None on conflict."""
        batch = _Batch(batch.length, dict(batch.operands), dict(batch.results), dict(batch.tilings))
        if result is not None and not self._decide(batch, stack, result, axis):
            return None
        while stack:
            body, value, axis = stack.pop()
            if value.literal is not None:
                holds = axis is None
            elif (at := body.operand.get(value)) is not None:
                holds = batch.operands.setdefault(at, axis) == axis
                if holds and at in self._carried:
                    holds = self._decide(batch, stack, self._carried[at], axis)
                elif axis == _PARTIAL:  # an uncarried operand would be added once for each tile
                    holds = False
            else:
                op, chosen = body.producer[value], None
                if axis == _PARTIAL:
                    chosen = body.tiling_to_terms(value, batch.length)
                elif axis is not None:
                    chosen = body.tiling_to(value, axis)
                holds = axis is None or chosen is not None
                if chosen not in batch.tilings.get(op, ()):
                    batch.tilings[op] = (*batch.tilings.get(op, ()), chosen)
                    pairs = zip(op.inputs, _input_axes(op, chosen), strict=True)
                    stack += [(body, *pair) for pair in pairs]
            if not holds:
                return None
        return batch

    def _decide(self, batch: _Batch, stack: list[Wanted], result: int, axis: Axis) -> bool:
        if result in batch.results:
            return batch.results[result] == axis
        batch.results[result] = axis
        stack += [(body, body.graph.outputs[result], axis) for body in self._bodies]
        at = self._carries.get(result)
        return at is None or batch.operands.setdefault(at, axis) == axis


def _batch_tiling(
    op: Op, batch: _Batch, run: Callable[[Tile], Arrays], stacked: tuple[int, int] | None = None
) -> Tiling:
    """The tiling for a batch axis. `stacked` locates a scan's first scanned operand and result."""

    def outside(axes: Mapping[int, Axis], count: int, first: int) -> list[Axis]:
        found = (axes.get(at) for at in range(count))
        return [None if a is None or a < 0 else a + (at >= first) for at, a in enumerate(found)]

    firsts = stacked or (len(op.inputs), len(op.outputs))
    inputs = outside(batch.operands, len(op.inputs), firsts[0])
    outputs = outside(batch.results, len(op.outputs), firsts[1])
    fold = _collecting(op, batch, run) if None in outputs else None
    adds = _PARTIAL in batch.results.values()
    counts = any(each and each.counts for chosen in batch.tilings.values() for each in chosen)
    return tiling(op, inputs, outputs, run, fold=fold, exact=True, counts=counts, adds=adds)


def _collecting(op: Op, batch: _Batch, run: Callable[[Tile], Arrays]) -> Fold:
    """The fold for untiled results: each sums over tiles, or is the same in all, like a counter."""
    axes = _result_axes(batch)
    whole = [at for at, axis in enumerate(axes) if axis in (None, _PARTIAL)]
    values = [op.outputs[at] for at in whole]
    sums = [axes[at] == _PARTIAL for at in whole]

    def start() -> Arrays:
        pairs = zip(values, sums, strict=True)
        return [jaxprs.zeros(v, accumulator(v.dtype) if s else None) for v, s in pairs]

    def merge(tile: Tile, old: list[Any]) -> tuple[Arrays, Arrays]:
        # A carried sum's initial value must count once, so only the first tile gets it.
        operands = [
            jnp.where(tile.first, x, jnp.zeros_like(x)) if batch.operands.get(at) == _PARTIAL else x
            for at, x in enumerate(tile.operands)
        ]
        made = run(tile._replace(operands=operands))
        state = [a + made[at] if s else made[at] for a, at, s in zip(old, whole, sums, strict=True)]
        return state, [x for at, x in enumerate(made) if at not in whole]

    def finish(state: list[Any]) -> Arrays:
        return [x.astype(v.dtype) if s else x for x, v, s in zip(state, values, sums, strict=True)]

    return Fold(start, merge, finish)


def _result_axes(batch: _Batch) -> list[Axis]:
    return [batch.results[at] for at in range(len(batch.results))]


@rule(
    "scan",
    params="jaxpr length reverse unroll num_consts num_carry linear _split_transpose ft_in ft_out",
)
def _scan(op: Op) -> Iterator[Tiling]:
    scan = Scan.of(op)
    whole = scan.shared + scan.carried

    def iterations(tile: Tile, carry: list[Any]) -> tuple[Arrays, Arrays]:
        constants, _, stacked = scan.parts(tile.operands)
        return scan.run(constants, carry, stacked, tile.size)

    yield tiling(
        op,
        [None] * whole + [0] * (len(op.inputs) - whole),
        [None] * scan.carried + [0] * (len(op.outputs) - scan.carried),
        length=scan.length,
        fold=Fold(lambda *carry: carry, iterations),
        seeds=tuple(range(scan.shared, whole)),
        order=-1 if scan.reverse else 1,
    )
    if op.effectful:
        return
    body = _Body(scan.body, range(len(op.inputs)))
    carries = {at: scan.shared + at for at in range(scan.carried)}
    for batch in _Follower([body], carries, adds=True).batches():

        def run(tile: Tile, batch: _Batch = batch) -> Arrays:
            constants, carry, stacked = scan.parts(tile.operands)

            def once(carry: Any, items: Any) -> tuple[Any, Any]:
                made = body.evaluate(batch, tile, [*constants, *carry, *items], _result_axes(batch))
                return made[: scan.carried], made[scan.carried :]

            carry, made = lax.scan(once, carry, stacked, scan.length, scan.reverse)
            return [*carry, *made]

        yield _batch_tiling(op, batch, run, (whole, scan.carried))


@rule("while", params="cond_nconsts cond_jaxpr body_nconsts body_jaxpr")
def _while(op: Op) -> Iterator[Tiling]:
    loop = While.of(op)
    tested, shared, carried = loop.parts(range(len(op.inputs)))
    test, body = _Body(loop.test, tested + carried), _Body(loop.body, shared + carried)
    for batch in _Follower([body], dict(enumerate(carried))).batches(test):

        def run(tile: Tile, batch: _Batch = batch) -> Arrays:
            own, constants, carry = loop.parts(tile.operands)
            axes, rank = _result_axes(batch), len(loop.test.outputs[0].shape)
            flags = axes[0] if axes[0] is not None and axes[0] < rank else None
            return while_loop(
                lambda carry: test.evaluate(batch, tile, own + carry, [flags])[0],
                lambda carry: body.evaluate(batch, tile, constants + carry, axes),
                carry,
            )

        yield _batch_tiling(op, batch, run)


@rule("cond", params="branches")
def _cond(op: Op) -> Iterator[Tiling]:
    if op.odds:  # this `cond` skips masked work, and tiling it would read what it skips
        return
    bodies = [_Body(graph, range(1, len(op.inputs))) for graph in graphs_in(op)]
    for batch in _Follower(bodies, {}).batches():

        def run(tile: Tile, batch: _Batch = batch) -> Arrays:
            def branch(body: _Body) -> Callable[..., Arrays]:
                return lambda *arrays: body.evaluate(batch, tile, arrays, _result_axes(batch))

            index, *operands = tile.operands
            return list(lax.switch(index, list(map(branch, bodies)), *operands))

        yield _batch_tiling(op, batch, run)
