"""Turns a reduction over a sliding window into `reduce_window`, so that no window is built."""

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
    """Axis `within` of a view runs through windows, which start `step` apart along `across`."""

    across: int
    within: int
    step: int

    def source(self, layout: Layout) -> Layout:
        """The view that the windows were taken from."""
        axes = layout.axes
        size, stride = axes[self.within]
        axes[self.across] = Axis((axes[self.across].size - 1) * self.step + size, stride)
        del axes[self.within]
        return Layout.of(axes, layout.offset)


def windows_of(layout: Layout) -> tuple[Window, ...]:
    moving = layout.order()
    return tuple(
        Window(across, within, step)
        for within in reversed(moving)
        for across in moving
        if across != within and layout.strides[across] % layout.strides[within] == 0
        if 0 < (step := layout.strides[across] // layout.strides[within]) < layout.shape[within]
    )


def without_window(graph: Graph, position: int, window: Window) -> Graph | None:
    """The graph with that input as `window.source`, if it only reduces each window."""
    view = graph.inputs[position]
    layout = window.source(Layout.dense(view.shape))
    source = Value(view.type.shaped(layout.shape))
    unwindowed, ops = {view: source}, []
    for op in graph.ops:
        if unwindowed.keys().isdisjoint(op.inputs):
            ops.append(op)
        elif op.name == "convert_element_type":  # as in the mean of narrow or integer elements
            unwindowed[op.outputs[0]] = Value(op.outputs[0].type.shaped(layout.shape))
            ops.append(
                replace(
                    op, inputs=(unwindowed[op.inputs[0]],), outputs=(unwindowed[op.outputs[0]],)
                )
            )
        elif op.name in _REDUCERS and window.within in op.params["axes"] and _is_plain(op):
            ops += _reduction(op, unwindowed[op.inputs[0]], window)
        else:
            return None
    if not unwindowed.keys().isdisjoint(graph.outputs):
        return None
    return Graph([source if value is view else value for value in graph.inputs], ops, graph.outputs)


def _is_plain(op: Op) -> bool:
    dtype = op.inputs[0].type.element.dtype
    return bool(dtype.kind in "iuf" or dtype.name == "bfloat16") and dtype.name[:6] != "float8"


def _reduction(op: Op, source: Value, window: Window) -> list[Op]:
    dtype, rank = source.type.element.dtype, len(source.shape)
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
