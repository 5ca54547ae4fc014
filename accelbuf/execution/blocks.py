"""The device memory of one call: what is in use, and what waits to be used again."""

from typing import NamedTuple

import jax

from accelbuf.tensor_type import TensorType


class Idle(NamedTuple):
    array: jax.Array
    mapped: bool


class Blocks:
    """Idle blocks only fill the gap between what is in use and what the call has reserved."""

    def __init__(self, used: int, reserved: int) -> None:
        self.used, self.reserved = used, reserved
        self.idle: dict[TensorType, list[Idle]] = {}  # by kind, least recently freed first
        self.idle_bytes = self.hits = self.misses = 0

    def add(self, kind: TensorType, block: Idle) -> None:
        self.idle[kind] = [*self.idle.pop(kind, ()), block]
        self.idle_bytes += kind.device_bytes

    def take(self, kind: TensorType, *, may_be_mapped: bool) -> Idle | None:
        """The newest idle block that will do: its pages are the warmest."""
        blocks = self.idle.get(kind, [])
        for at in reversed(range(len(blocks))):
            if may_be_mapped or not blocks[at].mapped:
                self.hits += 1
                self.idle_bytes -= kind.device_bytes
                return blocks.pop(at)
        self.misses += 1
        return None

    def claim(self, nbytes: int) -> None:
        """Counts bytes that are about to be used, among them those of blocks that were taken."""
        self.used += nbytes
        while self.idle_bytes and self.used + self.idle_bytes > self.reserved:
            kind, blocks = next(iter(self.idle.items()))
            if blocks:
                blocks.pop(0).array.delete()
                self.idle_bytes -= kind.device_bytes
            else:
                del self.idle[kind]
