"""The interface for uploads and downloads, which hides how a CPU and an accelerator differ."""

import abc
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax

from accelbuf.dtypes import HostArray
from accelbuf.memory.tiers.host import HostTier
from accelbuf.memory.tiers.media import Medium
from accelbuf.memory.tiers.regions import Region
from accelbuf.memory.transports.crew import Crew
from accelbuf.tensor_type import Box, TensorType

Staged = tuple[Region, Any]
"""What is to be uploaded, and whatever the transport has made ready for that."""


class Landing(NamedTuple):
    """Device memory that an upload is written straight into: an idle block, or else a new one."""

    block: jax.Array | None
    mapped: bool  # see `transfer.blank`


class Transport(abc.ABC):
    """Moves bytes between the host and a device. It has no state, and never updates the ledger."""

    has_link: bool
    """Whether copies run on a link of their own, beside compute, or take the same cores."""
    reuses_blocks: bool
    """Whether freed device memory is worth keeping. An accelerator's allocator does that itself."""
    keeps_files: bool
    """Whether what is uploaded from a user's file again and again is worth a copy on the host."""
    fails_late: bool
    """Whether running out of memory is likely on any call, and shows only after dispatch."""

    @abc.abstractmethod
    def host_copy(self, tier: HostTier, type: TensorType, block: HostArray | None) -> Medium:
        """Makes an unwritten host copy in bytes that `tier` has reserved, reusing any `block`."""

    @abc.abstractmethod
    def is_addressable(self, type: TensorType) -> bool:
        """Whether the host can read and write device arrays of this type through a pointer."""

    @abc.abstractmethod
    def shards(self, type: TensorType, array: jax.Array) -> Iterator[tuple[Box, HostArray]]:
        """Waits for the array, and gives each distinct shard, valid until the next is asked for."""

    @abc.abstractmethod
    def bring(
        self, regions: Sequence[Region], landings: Sequence[Landing | None]
    ) -> list[jax.Array]:
        """Uploads on this thread, and waits. On failure it deletes the blocks in `landings`."""

    # The methods below serve cut calls, which have a `Crew` of threads. Only some of them wait.

    @abc.abstractmethod
    def read(self, crew: Crew, region: Region) -> Staged:
        """Starts to read and stage a region on the host, ahead of its upload."""

    @abc.abstractmethod
    def upload(
        self, crew: Crew, staged: Sequence[Staged], landings: Sequence[Landing | None]
    ) -> list[jax.Array] | Future[list[jax.Array]]:
        """Starts the uploads. Only a transport that `reuses_blocks` is given landings."""

    @abc.abstractmethod
    def download(self, crew: Crew, array: jax.Array, target: Region) -> Any:
        """Starts to copy an array that may not be ready yet, and gives a ticket for `finish`."""

    @abc.abstractmethod
    def finish(self, crew: Crew, array: jax.Array, target: Region, ticket: Any) -> None:
        """Waits until `array` is no longer needed. The crew may still be writing `target`."""

    def store(self, array: jax.Array, target: Region) -> None:
        """Downloads `array` into `target` on this thread, and waits."""
        for box, shard in self.shards(target.type, array):
            target.medium.write(target.layout.indexed(box), shard)
