"""Expresses constant indices as a few evenly spaced runs, each of which is a strided slice."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.planning.ir.folding import Array
from accelbuf.planning.rules.tilings import changed

MOST_RUNS = 4
OUTSIDE = -(2**40)  # marks an out-of-bounds index, which a gather fills and a scatter drops


class Run(NamedTuple):
    at: int  # where the run begins in the list of indices
    start: int
    step: int
    length: int

    @property
    def lowest(self) -> int:
        return min(self.start, self.start + self.step * (self.length - 1))

    @property
    def span(self) -> int:
        return abs(self.step) * (self.length - 1) + 1


def runs_of(indices: Array) -> list[Run] | None:
    """Divides the indices into evenly spaced runs. None if that takes more than `MOST_RUNS`."""
    steps = np.diff(indices := indices.reshape(-1).astype(np.int64, copy=False))
    turns = np.append(np.flatnonzero(steps[1:] != steps[:-1]) + 2, len(indices))
    runs, at = list[Run](), 0
    while at < len(indices) and len(runs) < MOST_RUNS:
        end = int(turns[min(int(np.searchsorted(turns, at + 2)), len(turns) - 1)])
        if end - at < 2 or (end - at == 2 and abs(steps[at]) > 1):  # a jump to the next run
            runs.append(Run(at, int(indices[at]), 1, 1))
        else:
            runs.append(Run(at, int(indices[at]), int(steps[at]), end - at))
        at += runs[-1].length
    return runs if at == len(indices) else None


def taken(x: Any, runs: Sequence[Run], axis: int, fill: Any = 0) -> Any:
    parts = []
    for run in runs:
        shape = changed(x.shape, axis, run.length)
        if run.start == OUTSIDE:
            parts.append(jnp.full(shape, fill, x.dtype))
        else:
            part = _sliced(x, run, axis)
            parts.append(jnp.broadcast_to(jnp.flip(part, axis) if run.step < 0 else part, shape))
    return lax.concatenate(parts, axis)


def updated(
    x: Any, runs: Mapping[int, Sequence[Run]], new: Any, combine: Callable[..., Any] | None = None
) -> Any:
    """Writes `new` into `x` at `runs`, and all along other axes. No run may repeat an index."""
    for chosen in itertools.product(*runs.values()):
        if any(run.start == OUTSIDE for run in chosen):
            continue
        old, part, starts, gaps = x, new, [0] * x.ndim, [(0, 0, 0)] * x.ndim
        for axis, run in zip(runs, chosen, strict=True):
            old = _sliced(old, run, axis)
            part = lax.slice_in_dim(part, run.at, run.at + run.length, axis=axis)
            part = jnp.flip(part, axis) if run.step < 0 else part
            starts[axis], gaps[axis] = run.lowest, (0, 0, abs(run.step) - 1)
        part = combine(old, part) if combine else part
        if any(gap for *_, gap in gaps):
            is_set = lax.pad(jnp.ones(part.shape, bool), False, gaps)
            part = lax.pad(part, np.zeros((), x.dtype), gaps)
            ends = [start + size for start, size in zip(starts, part.shape, strict=True)]
            part = lax.select(is_set, part, lax.slice(x, starts, ends))
        x = part if part.shape == x.shape else lax.dynamic_update_slice(x, part, starts)
    return x


def _sliced(x: Any, run: Run, axis: int) -> Any:
    if (run.lowest, run.span, abs(run.step)) == (0, x.shape[axis], 1):
        return x
    return lax.slice_in_dim(x, run.lowest, run.lowest + run.span, abs(run.step) or 1, axis)
