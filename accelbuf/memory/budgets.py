"""Reads the sizes that a user gives for a pool or a plan, and fills in the defaults."""

import functools
from typing import NamedTuple, Self

from accelbuf.compat import backend
from accelbuf.compat.backend import Device
from accelbuf.errors import UsageError
from accelbuf.hardware import Hardware, hardware_for
from accelbuf.memory import limits
from accelbuf.sizes import parse_size

Size = int | str | None


class Budgets(NamedTuple):
    """The bytes that a call may use on each device and on the host, and the machine's rates."""

    device: int
    host: int
    hardware: Hardware

    @classmethod
    def for_pool(
        cls, size: Size, host: Size, hardware: Hardware, device: Device, reclaimable: int = 0
    ) -> Self:
        """Parses a pool's budgets. Defaults and percentages are of free or `reclaimable` memory."""
        is_cpu = backend.is_host_memory(device)
        if size is None:
            size = limits.default_budget(device, reclaimable)
            if is_cpu and hardware.accelerator:
                size = min(size, limits.default_budget_on(hardware))
        nbytes = parse_size(size, "budget", lambda: limits.device_memory(device, reclaimable))
        if not nbytes:
            raise UsageError(f"budget={size!r} leaves no room. Give a size such as '200MiB'.")
        if host is None:
            host = limits.default_host_budget(device)
            if is_cpu:
                host = min(host, limits.default_host_budget_on(hardware))
        return cls(nbytes, parse_size(host, "host_budget", limits.host_memory), hardware)

    @classmethod
    def for_plan(cls, size: Size, host: Size, hardware: Hardware, device: Device) -> Self:
        """Parses a plan's budgets: a pool's on this machine, or else those of idle `hardware`."""
        is_rehearsal = hardware.accelerator and backend.is_host_memory(device)
        if backend.can_run(device) and not is_rehearsal and hardware == hardware_for(None, device):
            if host is None and not hardware.accelerator:
                host = limits.default_host_budget_on(hardware)
            return cls.for_pool(size, host, hardware, device)
        size = limits.default_budget_on(hardware) if size is None else size
        host = limits.default_host_budget_on(hardware) if host is None else host
        total = functools.partial(limits.host_memory_on, hardware)
        return cls(
            parse_size(size, "budget", lambda: limits.memory_on(hardware)),
            parse_size(host, "host_budget", total if hardware.host_bytes else limits.host_memory),
            hardware,
        )
