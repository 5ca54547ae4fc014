"""Rewrites a graph to take a view's source array in place of the view, which is then never built.

A reduction over sliding windows becomes `reduce_window`, and a product absorbs a transposition.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from accelbuf.dtypes import is_float
from accelbuf.layout.strided import Axis, Layout
from accelbuf.planning.ir.graph import Graph, Op, Value
from accelbuf.planning.passes.splicing import spliced

_REDUCERS = {"reduce_sum": lax.add, "reduce_max": lax.max, "reduce_min": lax.min}


class Window(NamedTuple):
    """A sliding-window view: axis `within` spans a window, and `across` moves it by `step`."""

    across: int
    within: int
    step: int

    def source(self, layout: Layout) -> Layout:
        """The layout of the array that the windows slide over."""
        axes = layout.axes
        size, stride = axes[self.within]
        axes[self.across] = Axis((axes[self.across].size - 1) * self.step + size, stride)
        del axes[self.within]
        return Layout.of(axes, layout.offset)


class Transposition(NamedTuple):
    """A transposed view, which becomes a dense array when its axes are put in `order`."""

    order: tuple[int, ...]

    def source(self, layout: Layout) -> Layout:
        return layout.transposed(self.order)


Absorbable = Window | Transposition


def absorbable(layout: Layout) -> tuple[Absorbable, ...]:
    """The transposition or sliding windows that could have made this layout from a simpler one."""
    moving = layout.order()
    if len(moving) == len(layout.shape) and moving != sorted(moving):
        source = layout.transposed(tuple(moving))
        if source == Layout.dense(source.shape, source.offset):
            return (Transposition(tuple(moving)),)
    return tuple(
        Window(across, within, step)
        for within in reversed(moving)
        for across in moving
        if across != within and layout.strides[across] % layout.strides[within] == 0
        if 0 < (step := layout.strides[across] // layout.strides[within]) < layout.shape[within]
    )


def absorbed(graph: Graph, position: int, how: Absorbable, budget: int) -> Graph | None:
    """The graph with input `position` replaced by the view's source. None if that is no gain."""
    if isinstance(how, Transposition):
        return _without_transposition(graph, position, how.order)
    simpler = _without_window(graph, position, how)
    # `reduce_window` cannot run in tiles along its window, as the view itself can.
    return simpler if simpler and simpler.inputs[position].nbytes <= budget // 2 else None


def _without_transposition(graph: Graph, position: int, order: tuple[int, ...]) -> Graph | None:
    """Makes the graph take a transposed view's source, if only matrix products read the view.

    Otherwise gives None, since a gather from the view would have to transpose the whole source.
    """
    view = graph.inputs[position]
    seen = {view}
    for op in (op for op in graph.ops if not seen.isdisjoint(op.inputs)):
        if op.name in ("convert_element_type", "transpose"):
            seen.update(op.outputs)
        elif op.name != "dot_general":
            return None
    like = next((op for op in graph.ops if view in op.inputs), None)
    if like is None or view.type.is_sharded or not seen.isdisjoint(graph.outputs):
        return None
    source = Value(view.type.shaped(tuple(view.shape[axis] for axis in order)))
    back = spliced(lambda x: [x.transpose(np.argsort(order))], [source], [view], like)
    inputs = [source if value is view else value for value in graph.inputs]
    return Graph(inputs, [*back, *graph.ops], graph.outputs)


def _without_window(graph: Graph, position: int, window: Window) -> Graph | None:
    """Makes the graph take a windowed view's source. None unless it only reduces each window."""
    view = graph.inputs[position]
    layout = window.source(Layout.dense(view.shape))
    source = Value(view.type.shaped(layout.shape))
    unwindowed, ops = {view: source}, []
    for op in graph.ops:
        if unwindowed.keys().isdisjoint(op.inputs):
            ops.append(op)
        elif op.name == "convert_element_type":  # `mean` casts narrow or integer types first
            cast = unwindowed[op.outputs[0]] = Value(op.outputs[0].type.shaped(layout.shape))
            ops.append(replace(op.reading(unwindowed), outputs=(cast,)))
        elif op.name in _REDUCERS and window.within in op.params["axes"] and _is_plain(op):
            ops += _reduction(op, unwindowed[op.inputs[0]], window)
        else:
            return None
    if not unwindowed.keys().isdisjoint(graph.outputs):
        return None
    return Graph([source if value is view else value for value in graph.inputs], ops, graph.outputs)


def _is_plain(op: Op) -> bool:
    dtype = op.inputs[0].dtype
    return bool(dtype.kind in "iuf" or dtype.name == "bfloat16") and dtype.name[:6] != "float8"


def _reduction(op: Op, source: Value, window: Window) -> list[Op]:
    dtype, rank = source.dtype, len(source.shape)
    axis = window.across - (window.across > window.within)
    others = tuple(a - (a > window.within) for a in op.params["axes"] if a != window.within)
    low, high = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    neutral = np.array({"reduce_sum": 0, "reduce_max": low, "reduce_min": high}[op.name], dtype)
    sizes, steps = [1] * rank, [1] * rank
    sizes[axis], steps[axis] = op.inputs[0].shape[window.within], window.step

    def reduce(x: Any) -> list[Any]:
        each = lax.reduce_window(x, neutral, _REDUCERS[op.name], sizes, steps, "VALID")
        return op.apply([each], {**op.params, "axes": others}) if others else [each]

    return spliced(reduce, [source], op.outputs, op)
