"""The device memory that a cut call has reserved."""

from accelbuf.compat.backend import Device
from accelbuf.memory.allocator.idle import Block, IdleBlocks
from accelbuf.tensor_type import TensorType


class Reservation:
    """A cut call's device bytes. Idle blocks may only fill the gap from `used` to `reserved`."""

    def __init__(self, device: Device, used: int, reserved: int) -> None:
        self._device, self.used, self.reserved = device, used, reserved
        self.idle = IdleBlocks()
        self.hits = self.misses = 0

    def take(self, kind: TensorType, *, may_be_mapped: bool) -> Block | None:
        block = self.idle.take(kind, may_be_mapped=may_be_mapped)
        self.hits += block is not None
        self.misses += block is None
        return block

    def claim(self, nbytes: int) -> None:
        """Counts `nbytes` as used, blocks from `take` included, and frees idle blocks to fit."""
        self.used += nbytes
        idle, device = self.idle, self._device
        while self.used + idle.bytes_on[device] > self.reserved and (block := idle.oldest(device)):
            idle.drop(block)
