"""Carries out a scatter or a `dynamic_update_slice` on a copy off the device, with NumPy."""

from typing import Any

import numpy as np

from accelbuf.dtypes import HostArray
from accelbuf.layout.strided import Layout, span_of
from accelbuf.memory.tiers.journal import Journal
from accelbuf.memory.tiers.regions import Region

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
    inside = (starts >= 0).all(1)
    wide = [at for at, axis in enumerate(axes) if windows.shape[1 + axis] > 1]
    if (starts[inside][:, wide] != starts[inside][:1, wide]).any():  # windows may overlap
        for at in np.flatnonzero(inside):
            one = starts[at : at + 1], windows[at : at + 1]
            patch(region, *one, axes, combine, journal)
        return
    offsets = starts[inside].astype(np.int64) @ np.array([whole.strides[a] for a in axes], np.int64)
    if not offsets.size:
        return
    # A window can start at any element, so this layout has an overlapping row for each element.
    span = span_of(Layout(windows.shape[1:], whole.strides).axes)
    layout = Layout((whole.size - span + 1, *windows.shape[1:]), (1, *whole.strides))
    order = np.argsort(offsets, kind="stable")
    offsets, firsts = np.unique(offsets[order], return_index=True)
    windows = windows[inside][order]
    old = np.empty((len(offsets), *windows.shape[1:]), windows.dtype)
    if journal or combine != "set":
        medium.read_rows(layout, offsets, old)
    if combine == "set":
        new = windows[np.append(firsts[1:], len(windows)) - 1]  # the last duplicate wins
    else:
        new = _combined(_COMBINE[combine], old, windows, firsts)
    if journal:
        journal.keep(medium, region.type, layout, offsets, old)
    medium.patch_rows(layout, offsets, new)


def _combined(combine: np.ufunc, old: HostArray, windows: HostArray, firsts: HostArray) -> Any:
    """Combines the windows that share an index one after another, so as to round as XLA does."""
    with np.errstate(all="ignore"):
        new, counts = combine(old, windows[firsts]), np.diff(firsts, append=len(windows))
        places = np.flatnonzero(counts > 1)
        for rank in range(1, counts.max()):
            places = places[counts[places] > rank]
            new[places] = combine(new[places], windows[firsts[places] + rank])
    return new
