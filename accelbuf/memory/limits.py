"""How much memory the host and the devices have to give."""

from pathlib import Path

import psutil

from accelbuf.compat import backend
from accelbuf.compat.backend import Device
from accelbuf.errors import UsageError
from accelbuf.hardware import Hardware

_DEVICE_SHARE = 0.85  # compiled code, and what the allocator wastes, need the rest
_HOST_SHARE = 0.4
_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def host_memory() -> int:
    """Bytes that this process could still take, within its container's limit."""
    return min(int(psutil.virtual_memory().available), *_container_room(), 2**63)


def device_memory(device: Device, reclaimable: int = 0) -> int:
    """Bytes of `device` that nobody else holds. What other pools hold, they can spill."""
    figures = device.memory_stats() or {}
    if "bytes_limit" in figures:
        return int(figures["bytes_limit"]) - max(int(figures["bytes_in_use"]) - reclaimable, 0)
    if backend.is_host_memory(device):
        return host_memory()
    raise UsageError(
        f"{device} does not say how much memory it has, as happens under "
        "XLA_PYTHON_CLIENT_ALLOCATOR=platform. Give the budget as a size, such as budget='8GiB'."
    )


def default_budget(device: Device, reclaimable: int) -> int:
    # On CPU the host tier draws on the same memory.
    share = _DEVICE_SHARE if device.memory_stats() else _HOST_SHARE
    return int(device_memory(device, reclaimable) * share)


def memory_on(hardware: Hardware) -> int:
    """What JAX could allocate on an idle machine of this kind."""
    return int(hardware.memory_bytes * hardware.allocator_share)


def default_budget_on(hardware: Hardware) -> int:
    return int(memory_on(hardware) * (_DEVICE_SHARE if hardware.accelerator else _HOST_SHARE))


def default_host_budget() -> int:
    return int(host_memory() * _HOST_SHARE)


def _container_room() -> list[int]:
    """What is left under each limit, from the process's control group up to the root."""
    room = []
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, limit_file, field = _CGROUP, "memory.max", "anon"
        elif "memory" in controllers.split(","):
            root, limit_file, field = _CGROUP / "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder in (root / part for part in (relative, *relative.parents)):
            if (limit := _text(folder / limit_file).strip()).isdigit():
                # Cached file pages count as usage too, but are given up on demand.
                usage = dict(row.split() for row in _text(folder / "memory.stat").splitlines())
                room.append(max(int(limit) - int(usage.get(field, 0)), 0))
    return room


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
