"""Hypothesis strategies shared by the property tests."""

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from numpy.lib.stride_tricks import sliding_window_view

import accelbuf as ab


def view_step(draw, view, mirror, base):
    """Takes one random view of a buffer, and the same of its NumPy mirror over `base`."""
    kinds = ["index", "transpose", "reshape", "broadcast", "window", "strided"]
    kind = draw(st.sampled_from(kinds[:3] if mirror.size > 600 or mirror.ndim > 4 else kinds))
    if kind == "index":
        index = draw(basic_indices(mirror.shape, allow_newaxis=True, max_dims=mirror.ndim + 1))
        index = index if isinstance(index, tuple) else (index,)
        return view[index], mirror[index if ... in index else (*index, ...)]
    if kind == "transpose":
        axes = draw(st.permutations(range(mirror.ndim)))
        return view.transpose(axes), mirror.transpose(axes)
    if kind == "reshape":
        shape, left = [], mirror.size
        for _ in range(draw(st.integers(0, 3))):
            shape.append(draw(st.sampled_from([n for n in range(1, 13) if left % n == 0])))
            left //= shape[-1]
        try:
            reshaped = np.reshape(mirror, (*shape, left), copy=False)
        except ValueError:
            with pytest.raises(ab.LayoutError):
                view.reshaped((*shape, left), copy=False)
            return view, mirror
        return view.reshaped((*shape, left), copy=False), reshaped
    if kind == "broadcast":
        shape = (draw(st.integers(1, 2)), *(2 if size == 1 else size for size in mirror.shape))
        return view.broadcast_to(shape), np.broadcast_to(mirror, shape)
    if kind == "window" and mirror.size and mirror.ndim:
        axis = draw(st.integers(0, mirror.ndim - 1))
        size, step = draw(st.integers(1, mirror.shape[axis])), draw(st.integers(1, 4))
        every = (slice(None),) * axis + (slice(None, None, step),)
        return view.sliding_window(size, axis, step), sliding_window_view(mirror, size, axis)[every]
    shape = draw(st.lists(st.integers(1, 4), max_size=3))
    strides = [draw(st.integers(-7, 7)) for _ in shape]
    offset = draw(st.integers(0, base.size - 1))
    try:
        strided = np.ndarray(shape, base.dtype, base, offset * 4, [4 * s for s in strides])
    except ValueError:
        with pytest.raises(ab.LayoutError):
            view.as_strided(shape, strides, offset)
        return view, mirror
    return view.as_strided(shape, strides, offset), strided
