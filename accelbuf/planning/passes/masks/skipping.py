"""The pass that skips the computation that a mask hides, as in causal or windowed attention.

A tile's rows see only a stretch of the masked axis. The operations around the mask are compiled for
a few widths, and run on the narrowest window that holds that stretch. A check then shows that the
rest could have changed nothing. If it fails, they run again on the whole axis.
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.compat import jaxprs
from accelbuf.planning.ir.graph import Graph, Op, Value, operands
from accelbuf.planning.ir.importing import trace
from accelbuf.planning.ir.keys import graph_key
from accelbuf.planning.ir.sampling import Samples
from accelbuf.planning.passes.branches import followed
from accelbuf.planning.passes.masks.gates import Gate, gates_in
from accelbuf.planning.passes.masks.proofs import conditions
from accelbuf.planning.passes.masks.regions import Region, region_of
from accelbuf.planning.passes.masks.widths import Widths, widths_for
from accelbuf.planning.passes.masks.windows import Unproven, Window
from accelbuf.planning.passes.rewriting import Surroundings
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.costs import Costs, OnDevice
from accelbuf.planning.rules.estimate import peak

_CALLS = 8  # a region is narrowed only if it takes at least as long as this many dispatches


def with_masks_skipped(graph: Graph, costs: Costs, *, in_tile: bool) -> Graph:
    """Narrows a simplified graph's masked regions. Gives the same object if there are none."""
    around = Surroundings(graph, costs)
    gates = list(gates_in(graph, around.producer))
    found, end, samples = dict[Op, list[Op]](), -1, Samples(around.producer)
    for gate in gates:
        # Skip a gate inside the previous region: interleaved regions could depend on each other.
        if around.positions[gate.op] <= end or (chosen := _region(gate, around, in_tile)) is None:
            continue
        region, is_one_step = chosen
        masked = region.masked
        own = [x for x in gates if x.op in masked and (x.axis,) == masked[x.op].outputs]
        is_apart = found.keys().isdisjoint(region.sources)
        if is_apart and (ops := _Skipping(region, own, around, is_one_step).ops(samples)):
            end = max(map(around.positions.__getitem__, masked))
            found |= {op: [] for op in (*masked, *region.between)} | {graph.ops[end]: ops}
    return graph.rewritten(found.get).in_dependency_order().pruned() if found else graph


def _region(gate: Gate, around: Surroundings, in_tile: bool) -> tuple[Region, bool] | None:
    """The region to narrow around a gate, if any, and whether XLA picks the window, not Python.

    Its rows must need no more tiling. If Python picks, only the window is uploaded, which pays
    where a few rows read long arrays.
    """
    region, costs = region_of(gate, around, with_products=True), around.costs
    if region is None or any(v.type.shards(v.type.spec[a]) > 1 for v, a in _split(region)):
        return None
    seconds, least = sum(map(costs.running, region.tilings)), costs.hardware.call_seconds * _CALLS
    if 4 * sum(costs.running(op) for op in region.between if op not in region.sources) > seconds:
        return None
    if in_tile and peak(region.ops, region.outputs) <= 2 * costs.budget:
        return (region, True) if seconds >= least else None
    leaves, scores = region.leaves(), gate.op.outputs[0]
    long = sum(v.nbytes for v in leaves if sorted(v.shape) != sorted(scores.shape))
    rows = sum(v.nbytes for v in (*operands(region.ops), *region.outputs) if v not in leaves)
    is_few = costs.in_parts and long > max(costs.table, scores.nbytes)
    is_long = costs.moving(long) >= least and (is_few or long > costs.budget)
    if isinstance(costs, OnDevice) or rows > costs.dominant or not is_long:
        return None
    if gate.fill is None and long > scores.nbytes:  # bounding scores would read the keys twice
        region = region_of(gate, around, with_products=False)
    return region and (region, False)


def _split(region: Region) -> list[tuple[Value, int]]:
    made = ((op.outputs[0], tiling.outputs[0]) for op, tiling in region.tilings.items())
    return [(value, axis) for value, axis in made if axis is not None]


class _Skipping:
    """Builds the branches that run a masked region on the narrowest window that is enough."""

    def __init__(
        self, region: Region, gates: list[Gate], around: Surroundings, is_one_step: bool
    ) -> None:
        moved = {value for op in (*region.masked, *region.between) for value in op.outputs}
        self._region, self._around, self._producer = region, around, around.producer
        self._gates = [x for x in gates if moved.isdisjoint(test.value for test in x.tests)]
        read = (v for op in region.ops for v in op.inputs if v not in moved and v.literal is None)
        masks = (test.value for gate in self._gates for test in gate.tests)
        self._inputs = list(dict.fromkeys([*read, *masks]))
        self._axes = {v: axis for v, axis in _split(region) if self._producer[v] in region.masked}
        # XLA updates an accumulator in place only in a `cond` whose first branch does nothing.
        self._is_chained = bool(region.sums) and is_one_step
        self._is_one_step = is_one_step
        self._like = next(iter(region.masked))
        self._length = region.masked[self._like].length

    def ops(self, samples: Samples) -> list[Op] | None:
        """The region's replacement, or None if nothing can be skipped. Equal layers trace once."""
        tests = [test for gate in self._gates for test in gate.tests]
        if not tests or not (widths := widths_for(tests, samples)).sizes:
            return None
        made = {value for op in self._region.ops for value in op.outputs}
        outer = [value for value in self._inputs if value not in made]
        form = graph_key(Graph(outer, self._region.ops, self._region.outputs))
        key: Hashable = (
            form,
            widths,
            self._is_one_step,
            *((self._inputs.index(x.value), *x[1:]) for x in tests),
        )
        if key not in self._around.notes:
            self._around.notes[key] = self._traced(samples)
        graph: Graph | None = self._around.notes[key]
        return graph.inlined(self._inputs, self._region.outputs) if graph else None

    def _traced(self, samples: Samples) -> Graph | None:
        self._gates = list(filter(self._can_prove, self._gates))
        tests = [test for gate in self._gates for test in gate.tests]
        if not tests or not (widths := widths_for(tests, samples)).sizes:
            return None
        function = functools.partial(self._run, widths)
        ops = spliced(function, self._inputs, self._region.outputs, self._like)
        pairs = [(1 - each, each) for each in widths.odds]
        odds = iter(pairs if self._is_chained else [widths.odds, pairs[-1]])
        ops = [replace(op, odds=next(odds)) if op.name == "cond" else op for op in ops]
        graph = Graph(self._inputs, ops, self._region.outputs)
        if self._is_one_step:
            return graph
        producer = graph.producers()
        return graph.rewritten(lambda op: followed(op, producer) if op.odds else None)

    def _can_prove(self, gate: Gate) -> bool:
        def attempt(*arrays: Any) -> list[Any]:
            given = dict(zip(self._inputs, arrays, strict=True))
            return self._narrowed(given, {gate.op: 0.0}, [gate], 0, 1)

        try:
            trace(attempt, [value.type for value in self._inputs], self._like)
        except Unproven:
            return False
        return True

    def _run(self, widths: Widths, *arrays: Any) -> list[Any]:
        given, length = dict(zip(self._inputs, arrays, strict=True)), self._length
        visible, tops = jnp.ones(length, bool), {}
        for gate in self._gates:
            for test in gate.tests:
                others = tuple(a for a in range(len(test.value.shape)) if a != test.axis)
                seen = test.is_visible(level := test.level(given[test.value], others))
                visible &= seen
                if gate.fill is None:
                    tops[gate.op] = jnp.where(seen, -np.inf, level).max()
        places = lax.iota(np.int32, length)
        first, last = jnp.where(visible, places, length).min(), jnp.where(visible, places, 0).max()

        def with_totals(results: Sequence[Any]) -> dict[Value, Any]:
            sums, outputs = self._region.sums, self._region.outputs
            return given | {sums[v]: x for v, x in zip(outputs, results, strict=True) if v in sums}

        def narrowed(size: int, _: Any, *results: Any) -> list[Any]:
            start = jnp.minimum(first, length - size)
            return self._narrowed(with_totals(results), tops, self._gates, start, size)

        def whole(*results: Any) -> list[Any]:
            window = Window(self._region, with_totals(results), 0, length)
            return [window.get(value, self._axes.get(value)) for value in self._region.outputs]

        which = (last - first >= np.array(widths.sizes, np.int32)).sum(dtype=np.int32)
        branches = [functools.partial(narrowed, size) for size in widths.sizes]
        state = [jnp.zeros((), bool), *(self._blank(v, given) for v in self._region.outputs)]
        if self._is_chained:
            for at, branch in enumerate(branches):
                state = lax.cond(which == at, branch, _unchanged, *state)
        else:
            state = lax.switch(which, [*branches, _unchanged], *state)
        return list(lax.cond(~state[0], whole, _unchanged, *state[1:]))

    def _narrowed(
        self, given: dict[Value, Any], tops: Any, gates: Sequence[Gate], start: Any, size: int
    ) -> list[Any]:
        """Runs on one window. Gives a validity flag and the results; if invalid, the old totals."""
        window, producer = Window(self._region, given, start, size), self._producer
        checks = (x for g in gates for x in conditions(g, tops.get(g.op), window, producer))
        is_right, results = functools.reduce(jnp.logical_and, checks, jnp.ones((), bool)), []
        for value in self._region.outputs:
            found = window.get(value, axis := self._axes.get(value))
            if axis is not None:
                blank = self._blank(value, given)
                found = jnp.where(is_right, found, window.sliced(blank, axis))
                found = lax.dynamic_update_slice_in_dim(
                    blank, found, start, axis, allow_negative_indices=False
                )
            results.append(found)
        return [is_right, *results]

    def _blank(self, value: Value, given: dict[Value, Any]) -> Any:
        total = self._region.sums.get(value)
        if total is not None and total not in given:
            raise Unproven
        return jaxprs.zeros(value) if total is None else given[total]


def _unchanged(*arrays: Any) -> list[Any]:
    return list(arrays)
