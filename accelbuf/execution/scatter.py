"""Carries out a scatter or a `dynamic_update_slice` on a copy off the device, with NumPy."""

from typing import Any

import numpy as np

from accelbuf.dtypes import HostArray
from accelbuf.layout.strided import Layout, span_of
from accelbuf.memory.tiers.journal import Journal
from accelbuf.memory.tiers.regions import Region
from accelbuf.planning.ir.primitives import NAN_IF

_COMBINE = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def patch(
    region: Region,
    starts: HostArray,
    windows: HostArray,
    axes: tuple[int, ...],
    combine: str,
    journal: Journal | None,
) -> None:
    """Scatters `windows` at `starts` (see `Update`) into a region that no transfer is using."""
    medium, whole = region.medium, region.layout
    if starts.min() < 0:
        inside = (starts >= 0).all(1)
        starts, windows = starts[inside], windows[inside]
    if not len(starts):
        return
    if combine == NAN_IF:
        return _fill_with_nans(region, journal)
    wide = [at for at, axis in enumerate(axes) if windows.shape[1 + axis] > 1]
    if wide and (starts[:, wide] != starts[:1, wide]).any():  # windows may overlap
        for at in range(len(starts)):
            patch(region, starts[at : at + 1], windows[at : at + 1], axes, combine, journal)
        return
    # A window can start at any element, so this layout has an overlapping row for each element.
    span = span_of(Layout(windows.shape[1:], whole.strides).axes)
    layout = Layout((whole.size - span + 1, *windows.shape[1:]), (1, *whole.strides))
    offsets = starts @ np.array([whole.strides[axis] for axis in axes], np.int64)
    order = np.argsort(offsets, kind="stable")
    offsets = offsets[order]
    firsts = np.flatnonzero(np.append(True, offsets[1:] != offsets[:-1]))
    offsets, ends = offsets[firsts], np.append(firsts[1:], len(order))
    old = np.empty((len(offsets), *windows.shape[1:]), windows.dtype)
    if journal or combine != "set":
        medium.read_rows(layout, offsets, old)
    if combine == "set":
        new = windows.take(order[ends - 1], 0)  # the last duplicate wins
    else:
        new = _combined(_COMBINE[combine], old, windows.take(order, 0), firsts, ends - firsts)
    if journal:
        journal.keep(medium, region.type, layout, offsets, old)
    medium.patch_rows(layout, offsets, new)


def _fill_with_nans(region: Region, journal: Journal | None) -> None:
    for box in region.boxes():
        layout = region.layout.indexed(box)
        region.medium.read(layout, old := np.empty(layout.shape, region.type.raw_dtype))
        if journal:
            journal.keep(region.medium, region.type, layout, None, old)
        region.medium.write(layout, np.where(np.isfinite(old), old.dtype.type(np.nan), old))


def _combined(
    combine: np.ufunc, old: HostArray, windows: HostArray, firsts: HostArray, counts: HostArray
) -> Any:
    """Combines the windows that share an index one after another, so as to round as XLA does."""
    with np.errstate(all="ignore"):
        new = combine(old, windows if len(firsts) == len(windows) else windows[firsts])
        places = np.flatnonzero(counts > 1)
        for rank in range(1, counts.max()):
            places = places[counts[places] > rank]
            new[places] = combine(new[places], windows[firsts[places] + rank])
    return new
