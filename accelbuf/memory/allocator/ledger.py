"""The ledger of the bytes that a pool uses on each device. Only this file changes its figures."""

from __future__ import annotations

from collections.abc import Sequence

from accelbuf.compat.backend import Device
from accelbuf.memory.allocator.policy import Policy
from accelbuf.memory.allocator.storage import Storage
from accelbuf.sizes import MiB
from accelbuf.tensor_type import TensorType

SMALLEST_REUSED = MiB  # below this, fresh memory costs less than finding and donating a block


def is_reusable(type: TensorType) -> bool:
    # Idle blocks differ between processes, which must all run the same programs.
    return type.device_bytes >= SMALLEST_REUSED and type.sharding.is_fully_addressable


class Account:
    """One device's entry in the ledger. Every byte is charged here before it is allocated."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.used = self.peak = 0
        self.to_device = self.from_device = 0
        self.policy = Policy()  # the eviction order of resident storages that are not pinned
        self.pinned: dict[Storage, None] = {}

    def charge(self, nbytes: int) -> None:
        self.used = used = self.used + nbytes
        if used > self.peak:
            self.peak = used

    def credit(self, nbytes: int) -> None:
        self.used -= nbytes


class Ledger:
    """A pool's memory and traffic accounts, one for each device. Changed under the pool's lock."""

    def __init__(self) -> None:
        self.accounts: dict[Device, Account] = {}
        self.reuse_hits = self.reuse_misses = 0
        self._groups: dict[tuple[Device, ...], tuple[Account, ...]] = {}

    def accounts_of(self, devices: tuple[Device, ...]) -> tuple[Account, ...]:
        group = self._groups.get(devices)
        if group is None:
            group = tuple(self.accounts.setdefault(d, Account(d)) for d in devices)
            self._groups[devices] = group
        return group

    def credit(self, kind: TensorType) -> None:
        """Subtracts a freed block's bytes from the account of each of its devices."""
        for account in self.accounts_of(kind.devices):
            account.credit(kind.device_bytes)

    def used_on(self, device: Device) -> int:
        account = self.accounts.get(device)
        return account.used if account else 0

    def most_used(self) -> int:
        return max([account.used for account in tuple(self.accounts.values())], default=0)

    def count_upload(self, devices: Sequence[Device], each: int) -> None:
        for account in self.accounts_of(tuple(devices)):
            account.to_device += each

    def count_download(self, devices: Sequence[Device], total: int) -> None:
        self.accounts_of(tuple(devices))[0].from_device += total

    def count_reuse(self, hits: int, misses: int) -> None:
        self.reuse_hits += hits
        self.reuse_misses += misses

    def reset(self) -> None:
        """Zeroes the counters, and restarts the peaks."""
        self.reuse_hits = self.reuse_misses = 0
        for account in self.accounts.values():
            account.peak, account.to_device, account.from_device = account.used, 0, 0
