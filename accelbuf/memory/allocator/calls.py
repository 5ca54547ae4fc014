"""A reservation of device memory, for a call or an upload."""

from collections.abc import Sequence
from typing import Any

from accelbuf.memory.allocator.dispatch import Dispatch
from accelbuf.memory.allocator.idle import Block
from accelbuf.memory.allocator.ledger import Account
from accelbuf.memory.allocator.storage import Storage
from accelbuf.tensor_type import TensorType


class Call(Dispatch):
    """Holds device memory from its admission until the device has finished it."""

    missing: Sequence[Storage] = ()  # inputs that the call has yet to upload
    blocks: dict[TensorType, list[Block]] | None = None  # idle blocks claimed for the call
    given: Sequence[Any] = ()  # the inputs' arrays, if all were resident at admission
    outputs: Sequence[Storage] = ()
    evicted_for = 0  # the bytes requested, if admitting the call evicted something; otherwise 0

    def __init__(self, accounts: Sequence[Account], charge: int, name: str) -> None:
        self.accounts = accounts
        self.name = name
        self.charge = charge  # reserved bytes that no storage owns

    def crowds(self, type: TensorType) -> bool:
        """Whether an input or result is large enough to be blamed for this call's eviction."""
        return 0 < self.evicted_for < 64 * type.device_bytes

    def take_block(self, kind: TensorType) -> Block | None:
        blocks = self.blocks.get(kind) if self.blocks else None
        return blocks.pop() if blocks else None
