"""How much memory the host and the devices have to give."""

from pathlib import Path

import psutil

from accelbuf.compat.backend import Device

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def host_memory() -> int:
    """Bytes that this process could still take, within its container's limit."""
    return min(int(psutil.virtual_memory().available), *_container_room(), 2**63)


def device_memory(device: Device, reclaimable: int = 0) -> int:
    """Bytes of `device` that nobody else holds. What other pools hold, they can spill."""
    figures = device.memory_stats() or {}
    if "bytes_limit" not in figures:  # the device is the host
        return host_memory()
    return int(figures["bytes_limit"]) - max(int(figures["bytes_in_use"]) - reclaimable, 0)


def default_budget(device: Device, reclaimable: int) -> int:
    # Compiled code and fragmentation need the rest; on CPU, so does the host tier.
    share = 0.85 if "bytes_limit" in (device.memory_stats() or {}) else 0.4
    return int(device_memory(device, reclaimable) * share)


def default_host_budget() -> int:
    return int(host_memory() * 0.4)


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
