"""Makes a loop node of a fusion group, with the operations that start and finish its folds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax import lax

from accelbuf.compat import jaxprs
from accelbuf.layout.element import Element
from accelbuf.planning.ir.graph import IDENTITY, Graph, Op, Value
from accelbuf.planning.ir.importing import trace
from accelbuf.planning.ir.nodes import LoopNode, Unfit
from accelbuf.planning.ir.program import Tiles
from accelbuf.planning.ir.sampling import SAMPLES, is_index, of_operand, sampled_iterations
from accelbuf.planning.passes.masks.gates import is_bias
from accelbuf.planning.passes.splicing import spliced, stored, subgraph
from accelbuf.planning.passes.splitting.bodies import Iteration, inside
from accelbuf.planning.passes.splitting.choices import Choice
from accelbuf.planning.passes.splitting.spans import Grid, Span, Stretch, grid_of
from accelbuf.planning.rules.tilings import Tiling
from accelbuf.tensor_type import TensorType, tensor_type


def loop_of(choice: Choice, producer: Mapping[Value, Op]) -> list[Op]:
    """The loop for a fusion group, with its setup and finish. Empty if all results are deferred."""
    if not (choice.stored or choice.folded):
        return []
    builder = _Builder(choice, producer)
    node = builder.node(_tile_size(choice, choice.group.extent / choice.tiles))
    return [*builder.before, node, *builder.after]


def _tile_size(choice: Choice, most: float) -> int:
    """A tile size near `most`. A divisor of the extent is preferred, as only one body compiles."""
    extent, totals = choice.group.extent, choice.group.totals
    grains = max(int(min(most, -(-extent // 2))), totals.smallest) // totals.grain
    near = range(grains, max(grains * 2 // 3, totals.smallest // totals.grain - 1), -1)
    fewest = -(-extent // (grains * totals.grain))
    counts = range(fewest, min(2 * fewest, fewest + 1000))
    even = (extent // n // totals.grain for n in counts if extent % (n * totals.grain) == 0)
    aligned = grains - grains % (128 if grains > 1024 else 8 if grains > 64 else 1)
    return next((n for n in even if n in near), max(aligned, near[-1])) * totals.grain


class _Builder:
    """Builds a loop node. It carries a tile counter if needed, accumulators and small results."""

    def __init__(self, choice: Choice, producer: Mapping[Value, Op]) -> None:
        self._choice, self._producer, self._seed = choice, producer, choice.group.seed
        self._reverse = choice.group.totals.order < 0
        self._writer = {value: producer[value] for value, _ in choice.stored}
        self.before: list[Op] = []
        self.after: list[Op] = []
        tilings = [tiling for _, tiling in choice.group.members if tiling]
        is_placed = any(
            tiling.counts or tiling.shifts or tiling.order or tiling.grain > 1 for tiling in tilings
        )
        self._is_unordered = not (is_placed or choice.assembled)
        self._counts = bool(choice.assembled) or any(
            w.counts or w.shifts or w.fold for w in tilings
        )
        self._carries, self._results = list[Value](), list[Value]()
        if self._counts:
            counter = Value(tensor_type((), Element(np.dtype(np.int32)), self._seed.base))
            self.before += spliced(lambda: [np.int32(0)], [], [counter], self._seed)
            self._carries, self._results = [counter], [counter.fresh()]
        self._states: dict[Op, slice] = {}
        sample = grid_of(choice, choice.group.totals.smallest)
        for op, tiling, _ in sample.runs:
            if tiling is not None and tiling.fold is not None:
                self._add_fold(op, tiling)
        self._assembled = [part for part in choice.stored if part[0] in choice.assembled]
        for value, _ in self._assembled:
            self._add_result(value)
        read = dict.fromkeys(value for (value, _), _ in sample.reads)
        self._stored = {value: stored(value, producer, self.before) for value in read}

    def _add_fold(self, op: Op, tiling: Tiling) -> None:
        assert tiling.fold is not None
        whole = [v for v, axis in zip(op.outputs, tiling.outputs, strict=True) if axis is None]
        if tiling.seeds:
            pairs = zip(tiling.seeds, whole, strict=True)
            state = [stored(op.inputs[at], self._producer, self.before, v.type) for at, v in pairs]
            types = [value.type for value in whole]
        else:
            zeros = trace(tiling.fold.start, [], op).outputs
            like = [*whole, *whole[-1:] * len(zeros)] or zeros  # states are sharded like results
            types = [
                tensor_type(z.shape, Element(z.dtype), each.type.sharding)
                for z, each in zip(zeros, like, strict=False)
            ]
            state = list(map(Value, types))
            self.before += spliced(tiling.fold.start, [], state, op)
        results, finish = list(map(Value, types)), tiling.fold.finish
        ops = spliced(lambda *state: finish(list(state)), results, whole, op)
        if all(each.name == IDENTITY for each in ops):  # the final carries are already the results
            names = {each.inputs[0]: each.outputs[0] for each in ops}
            results, ops = [names.get(value, value) for value in results], []
        self._states[op] = slice(len(self._carries), len(self._carries) + len(state))
        self._carries += state
        self._results += results
        self.after += ops

    def _add_result(self, value: Value) -> None:
        self._carries.append(value.fresh())
        self._results.append(value)
        self.before += spliced(lambda: [jaxprs.zeros(value)], [], self._carries[-1:], self._seed)

    def node(self, size: int) -> LoopNode:
        choice, grid = self._choice, grid_of(self._choice, size)
        outside = [part for part in choice.stored if part[0] not in choice.assembled]
        written = [(v, axis, grid.roots[self._writer[v]]) for v, axis in outside]

        def rebuild(share: float) -> LoopNode | None:
            smaller = _tile_size(choice, size * share)
            return self.node(smaller) if smaller < size else None

        spans = filter(None, [run[2] for run in grid.runs] + [span for _, span in grid.reads])
        sizes = [stretch.size for span in spans for stretch in (span.usual, span.last)]
        inputs = (*self._carries, *(self._stored[value] for (value, _), _ in grid.reads))
        return LoopNode(
            "loop",
            inputs,
            (*self._results, *(value for value, _ in outside)),
            source=self._seed.source,
            effectful=self._seed.effectful,
            origin=self._seed,
            body=self._body(grid, written, is_last=False),
            last=self._body(grid, written, is_last=True) if grid.has_last else None,
            count=grid.count,
            carried=len(self._carries),
            reads=tuple(_tiles(grid, *part, span) for part, span in grid.reads),
            writes=tuple(filter(None, (_tiles(grid, *each) for each in written))),
            reverse=self._reverse,
            stretches=math.gcd(*sizes) if self._is_unordered else 1,
            fixed_bytes=choice.fixed,
            rebuild=rebuild,
            made_for=inputs,
            recomputes=choice.recomputes,
        )

    def _body(
        self, grid: Grid, written: Sequence[tuple[Value, int, Span]], *, is_last: bool
    ) -> Graph:
        def tile(value: Value, axis: int | None, span: Span | None) -> TensorType:
            if axis is None or span is None:
                return value.type
            size = (span.last if is_last else span.usual).size
            return value.type.resized(axis, min(size, value.shape[axis]))

        def run(*arrays: Any) -> list[Any]:
            # The counter leaves out the odd last tile, which runs first in a reversed loop.
            carries, iterations = list(arrays), arrays[0] if self._counts else 0
            index = grid.count - 1 - iterations if self._reverse else iterations
            first = (
                self._reverse
                if is_last
                else not (self._reverse and grid.has_last) and iterations == 0
            )
            states = {op: carries[part] for op, part in self._states.items()}
            iteration = Iteration(grid, index, is_last=is_last, first=first)
            iteration.run(carries[len(carried) :], states)
            state = [array for op in self._states for array in states[op]]
            targets = carries[self._counts + len(state) : len(carried)]
            for (value, axis), target in zip(self._assembled, targets, strict=True):
                span = grid.roots[self._writer[value]]
                part, start = iteration.fetch(value, axis, span), iteration.start(span)
                state.append(_pasted(target, part, start, axis))
            counter = [iterations if is_last else iterations + 1] * self._counts
            return [*counter, *state, *(iteration.fetch(*x) for x in written)]

        carried = [value.type for value in self._results]
        inputs = carried + [tile(*part, span) for part, span in grid.reads]
        try:
            graph = trace(run, inputs, self._seed)
        except Unfit:
            raise
        except Exception as error:  # JAX may check more than the splitting rule knows
            need = sum(value.nbytes for value in self._seed.inputs + self._seed.outputs)
            reason = f"JAX refuses its tiles ({str(error).splitlines()[0]})"
            raise Unfit(self._seed, need, reason) from error
        graph = subgraph(graph, inputs, carried + [tile(*each) for each in written])
        return self._annotated(graph, grid, is_last)

    def _annotated(self, body: Graph, grid: Grid, is_last: bool) -> Graph:
        """Marks the body's inputs with sampled counters and indices, and as masks' biases."""
        numbers = np.full(SAMPLES, grid.count) if is_last else sampled_iterations(grid.count)
        counts = grid.count - 1 - numbers if self._reverse else numbers
        names = {own: replace(own, samples=counts.copy) for own in body.inputs[: self._counts]}
        operands = body.inputs[len(self._carries) :]
        for ((value, axis), span), own in zip(grid.reads, operands, strict=True):
            if is_index(value):
                tiles = _tiles(grid, value, axis, span)
                samples = of_operand(value, own, tiles, numbers, self._producer)
                names[own] = replace(own, samples=samples)
            elif is_bias(value, self._producer):
                names[own] = replace(own, hides=True)
        return body.renamed(names) if names else body


def _pasted(target: Any, part: Any, start: Any, axis: int) -> Any:
    return lax.dynamic_update_slice_in_dim(target, part, start, axis, allow_negative_indices=False)


def _tiles(grid: Grid, value: Value, axis: int | None, span: Span | None) -> Tiles | None:
    if axis is None or span is None:
        return None
    (start, size), length = span.usual, value.shape[axis]
    usual = (Stretch(start + at * span.step, size) for at in range(grid.count))
    stretches = (*usual, span.last) if grid.has_last else usual
    starts = [inside(stretch, length).start for stretch in stretches]
    regular = range(starts[0], starts[0] + span.step * len(starts), span.step)
    return Tiles(axis, regular if starts == list(regular) else starts)
