"""A CPU's transport. Its device memory is the host's own, so a transfer is one copy by address."""

import functools
import mmap
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from accelbuf.compat import backend
from accelbuf.dtypes import HostArray
from accelbuf.memory.tiers.host import HostBlock, HostTier
from accelbuf.memory.tiers.media import Medium
from accelbuf.memory.tiers.regions import Region
from accelbuf.memory.transports import transfer
from accelbuf.memory.transports.base import Landing, Staged, Transport
from accelbuf.memory.transports.crew import Crew, result
from accelbuf.tensor_type import Box, TensorType


class CpuTransport(Transport):
    has_link = fails_late = False
    reuses_blocks = True  # fresh pages cost several times what a copy does
    keeps_files = False  # the kernel's page cache is as quick to read as a host copy

    def host_copy(self, tier: HostTier, type: TensorType, block: HostArray | None) -> Medium:
        return HostBlock(tier, np.empty(type.nbytes, np.uint8) if block is None else block, type)

    def is_addressable(self, type: TensorType) -> bool:
        return backend.is_addressable(type.devices[0], type.raw_dtype)

    def shards(self, type: TensorType, array: jax.Array) -> Iterator[tuple[Box, HostArray]]:
        read = transfer.by_address if self.is_addressable(type) else transfer.download
        return read(type, array)

    def bring(
        self, regions: Sequence[Region], landings: Sequence[Landing | None]
    ) -> list[jax.Array]:
        arrays = [landing.block if landing else None for landing in landings]
        with transfer.deleting_on_failure(arrays):
            for at, (region, landing) in enumerate(zip(regions, landings, strict=True)):
                if landing is not None:
                    if (block := landing.block) is None:
                        block = arrays[at] = transfer.blank(region.type, mapped=landing.mapped)
                    transfer.overwrite(region.type, region.fill, block)
            if rest := [at for at, landing in enumerate(landings) if landing is None]:
                sources = [self._source(regions[at]) for at in rest]
                made = transfer.issue(sources, [regions[at].type for at in rest])
                for at, array in zip(rest, made, strict=True):
                    arrays[at] = array
            return [array.block_until_ready() for array in arrays if array is not None]

    def read(self, crew: Crew, region: Region) -> Staged:
        return region, None  # reading ahead would only add a copy

    def upload(
        self, crew: Crew, staged: Sequence[Staged], landings: Sequence[Landing | None]
    ) -> Future[list[jax.Array]] | list[jax.Array]:
        regions = [region for region, _ in staged]
        if crew.is_idle and all(map(_gains_nothing_from_a_thread, regions)):
            return self.bring(regions, landings)
        media = [region.medium for region in regions]
        return crew.read(media, functools.partial(self.bring, regions, landings))

    def download(self, crew: Crew, array: jax.Array, target: Region) -> Future[None]:
        return crew.write([target.medium], functools.partial(self.store, array, target))

    def finish(self, crew: Crew, array: jax.Array, target: Region, ticket: Any) -> None:
        result(ticket)

    def _source(self, region: Region) -> transfer.Source:
        # JAX would alias a caller's array that it can address, so that is copied here.
        whole = None if self.is_addressable(region.type) else transfer.as_it_is(region)
        return transfer.gather(region.type, region.fill) if whole is None else whole


CPU_TRANSPORT = CpuTransport()


def _gains_nothing_from_a_thread(region: Region) -> bool:
    """Whether to upload on this thread: in-memory data of a page or less, or rows awaited now."""
    is_awaited = region.rows is not None or region.type.nbytes <= mmap.PAGESIZE
    return is_awaited and not region.medium.on_disk
