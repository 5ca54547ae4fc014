"""An accelerator's transport. Bytes cross its link from and to page-locked memory.

The host tier keeps what it can in such memory, so that XLA need not copy it there for each upload.
"""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import jax

from accelbuf.compat import backend
from accelbuf.dtypes import HostArray
from accelbuf.memory.tiers import page_locked
from accelbuf.memory.tiers.host import HostTier
from accelbuf.memory.tiers.media import Medium
from accelbuf.memory.tiers.page_locked import allowance
from accelbuf.memory.tiers.regions import Region
from accelbuf.memory.tiers.segments import Segments
from accelbuf.memory.transports import transfer
from accelbuf.memory.transports.base import Landing, Staged, Transport
from accelbuf.memory.transports.crew import Crew, result
from accelbuf.tensor_type import Box, TensorType


class AcceleratorTransport(Transport):
    has_link = keeps_files = fails_late = True
    reuses_blocks = False

    def host_copy(self, tier: HostTier, type: TensorType, block: HostArray | None) -> Medium:
        return Segments(tier, type)

    def is_addressable(self, type: TensorType) -> bool:
        return False

    def shards(self, type: TensorType, array: jax.Array) -> Iterator[tuple[Box, HostArray]]:
        return transfer.download(type, array)

    def bring(
        self, regions: Sequence[Region], landings: Sequence[Landing | None]
    ) -> list[jax.Array]:
        found = [(region, _ready(region)) for region in regions]
        sources = [stage(region) if ready is None else ready for region, ready in found]
        arrays = transfer.issue(sources, [region.type for region in regions])
        with transfer.deleting_on_failure(arrays):
            return [array.block_until_ready() for array in arrays]

    def read(self, crew: Crew, region: Region) -> Staged:
        if (ready := _ready(region)) is not None:
            return region, ready
        job = functools.partial(stage, region)
        return region, crew.read([region.medium], job, is_far=region.medium.on_disk)

    def upload(
        self, crew: Crew, staged: Sequence[Staged], landings: Sequence[Landing | None]
    ) -> list[jax.Array]:
        sources, types = [], []
        for region, source in staged:
            sources.append(result(source) if type(source) is Future else source)
            types.append(region.type)
        return transfer.issue(sources, types)

    def download(self, crew: Crew, array: jax.Array, target: Region) -> jax.Array | None:
        return transfer.page_lock(target.type, array)

    def finish(self, crew: Crew, array: jax.Array, target: Region, ticket: Any) -> None:
        medium, layout, type, _ = target
        locked = page_locked.finished(ticket)
        if isinstance(medium, Segments):
            medium.holds_results = True
        if locked is None:  # there was no page-locked room, so download to pageable memory
            result(crew.write([medium], functools.partial(self.store, array, target)))
        elif not (
            isinstance(medium, Segments)
            and allowance.may_keep()
            and medium.keep(layout, locked, type)
        ):
            crew.write([medium], functools.partial(self.store, locked, target), type.nbytes)


def stage(region: Region) -> transfer.Source:
    """Prepares an upload's source: a page-locked array if the host tier will keep it, else NumPy.

    XLA stages a NumPy array by itself. Page-locking one crosses the link, and waits for all the
    compute that has been enqueued, so it pays only if the array is uploaded again.
    """
    medium, layout, type, _ = region
    is_whole = region.is_plain and not type.is_sharded
    view = medium.view(layout) if is_whole else None
    view = view if view is not None and view.flags.c_contiguous else None
    shards = transfer.gather(type, region.fill) if view is None else [view]
    if isinstance(medium, Segments) and region.is_plain and medium.is_worth_locking(layout, type):
        locked = page_locked.finished(transfer.page_lock(type, shards, to_keep=True))
        if locked is not None:
            medium.keep(layout, locked, type)
            return locked
    # A CPU might adopt the view as the device's memory, and later writes on the host would show.
    is_adopted = view is not None and backend.is_host_memory(type.devices[0])
    return transfer.gather(type, region.fill) if is_adopted else shards


def _ready(region: Region) -> transfer.Source | None:
    """The region as an array that can be uploaded with no host copy, if the medium has one."""
    medium, layout, type, rows = region
    if medium.array is not None:
        return transfer.as_it_is(region)
    return medium.page_locked(layout, type) if rows is None else None


ACCELERATOR_TRANSPORT = AcceleratorTransport()
