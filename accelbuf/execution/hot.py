"""Caches the most used rows of an embedding table on the device, from call to call.

The cache is a *slab*: an array with one *place* for each cached row. It takes only memory that the
call leaves free, and the pool can evict it at no cost. A look-up uploads the missing rows into
places, and then gathers all its rows from the slab.
"""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from accelbuf.dtypes import HostArray
from accelbuf.execution.slots import Slot
from accelbuf.layout.strided import Layout
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.device import kernels
from accelbuf.memory.tiers.regions import Region
from accelbuf.scheduling.commands import Register
from accelbuf.scheduling.device import Lookup
from accelbuf.tensor_type import TensorType

SLAB = -1, 0  # the slab's key in its table's `Storage.rows`

_SCRATCH = 3  # scratch for uploads and temporaries, as a multiple of one look-up's bytes
_LOOKED_AT = 4  # slab places considered for eviction, for each row that a look-up needs
_LEAST_LOOKED_AT = 256
_HALF_LIFE = 64  # use counts halve once this many times the slab's capacity has been looked up


class Wanted(NamedTuple):
    slab: TensorType
    scratch: int


def slabs_for(
    lookups: Mapping[Register, Lookup], tables: Mapping[Register, Storage], spare: int, free: int
) -> dict[Register, Wanted]:
    """Sizes each table's slab from its share of `spare` bytes, or of `free` ones if it is new."""
    total, wanted = sum(table.type.nbytes for table in tables.values()), {}
    for register, table in tables.items():
        row, count = lookups[register]
        scratch, share = _SCRATCH * count * row.nbytes, table.type.nbytes / total
        old = (table.rows or {}).get(SLAB)
        if old is not None and old.array is not None and old.type.shape[1:] == row.shape:
            slab = old.type
        else:
            most = int(min(spare, free) * share * 0.9 - scratch) // row.nbytes
            slab = row.shaped((max(min(most, table.type.nbytes // row.nbytes), 0), *row.shape))
        if slab.shape[0] >= 2 * count and slab.device_bytes + scratch <= spare * share:
            wanted[register] = Wanted(slab, scratch)
    return wanted


class _Directory:
    def __init__(self, rows: int, places: int) -> None:
        self.place_of, self.uses = np.full(rows, -1, np.int32), np.zeros(rows, np.float32)
        self.row_in = np.full(places, -1, np.int64)
        self._hand = self._seen = 0

    def note(self, rows: HostArray) -> None:
        self.uses[rows] += 1
        self._seen += len(rows)
        if self._seen > _HALF_LIFE * len(self.row_in):
            self.uses /= 2
            self._seen = 0

    def victims(self, count: int, needed: HostArray) -> HostArray:
        """Slab places to reuse: empty ones, then the least used, in a window that circles it."""
        size = len(self.row_in)
        width = min(max(_LOOKED_AT * len(needed), _LEAST_LOOKED_AT), size)
        places, self._hand = (self._hand + np.arange(width)) % size, (self._hand + width) % size
        places = places[~np.isin(self.row_in[places], needed)]
        uses = np.where(self.row_in[places] < 0, -1, self.uses[self.row_in[places]])
        found: HostArray = places[np.argsort(uses, kind="stable")[:count]]
        return found

    def place(self, rows: HostArray, places: HostArray) -> None:
        old = self.row_in[places]
        self.place_of[old[old >= 0]] = -1
        self.row_in[places], self.place_of[rows] = rows, places


_directories: weakref.WeakKeyDictionary[Storage, _Directory] = weakref.WeakKeyDictionary()


class HotRows:
    """One table's device cache of its most used rows (its slab), for the length of one call."""

    def __init__(self, table: Storage, slab: Storage, scratch: int) -> None:
        self.slot, self._scratch = Slot(), scratch
        self.slot.storage, self.slot.type, self.slot.array = slab, slab.type, slab.array
        self._row = slab.type.shape[1:]
        if slab.array is None:
            rows = table.type.raw_layout.size // math.prod(self._row)
            _directories[slab] = _Directory(rows, slab.type.shape[0])
            self.slot.array = kernels.zeros(slab.type)
        self._directory, self._newest = _directories[slab], None

    def take(self, region: Region, bring: Callable[[Region], jax.Array]) -> jax.Array | None:
        """Gathers the region's rows from the slab, uploading missing ones. None if it cannot."""
        (_, layout, type, wanted), directory, size = region, self._directory, math.prod(self._row)
        if wanted is None or layout != Layout.dense((layout.shape[0], *self._row), layout.offset):
            return None
        if layout.offset % size:
            return None
        rows = wanted + layout.offset // size
        needed = np.unique(rows)
        missing = needed[directory.place_of[needed] < 0]
        # The count of missing rows is rounded up to a power of two, so that few kernels compile.
        count = min(1 << (len(missing) - 1).bit_length(), rows.size) if len(missing) else 0
        new = self.slot.type.resized(0, count)
        kernel = kernels.through_slab(self.slot.type, new, rows.shape, type)
        if kernel.growth + new.device_bytes > self._scratch + type.device_bytes:
            return None
        places = directory.victims(len(missing), needed)
        jax.block_until_ready(self._newest)
        uploaded: list[Any] = []
        if count:
            local = np.resize(missing, count) - layout.offset // size
            uploaded = [
                bring(region._replace(type=new, rows=local)),
                np.resize(places, count).astype(np.int32),
            ]
        directory.note(needed)
        directory.place(missing, places)
        # The slab is donated, so if the kernel fails, it and its directory must be discarded.
        old, self.slot.array = self.slot.array, None
        *slab, found = kernel(old, *uploaded, directory.place_of[rows])
        self.slot.array = self._newest = slab[0] if slab else old
        result: jax.Array = found
        return result
