"""How much memory the host and the devices have to give."""

import ctypes
import resource
from pathlib import Path

import psutil

from accelbuf.compat import backend
from accelbuf.compat.backend import Device
from accelbuf.errors import UsageError
from accelbuf.hardware import Hardware
from accelbuf.sizes import GiB, MiB

_DEVICE_SHARE = 0.85  # default budget / free memory; compiled code and fragmentation take the rest
_SHARED_SHARE = 0.4  # of free RAM, for each of the two default budgets, where the device is a CPU
_HOST_SHARE = 0.8  # the most free RAM for a default host budget; transfers and XLA need the rest
_LEAST_LOCKED = 1 / 32  # the share of free RAM that may always be page-locked
_FREE_SHARE = 7 / 8  # the share of a machine's RAM that its system and an idle JAX leave free
_DOWNLOADING = 256 * MiB  # page-locked bytes set aside for downloads in flight
_STAGING = 2 * GiB  # cap on XLA's page-locked staging memory: twice the uploads of two steps
_ALWAYS_FREE = 16 * MiB
ENDLESS = 2**60
_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def host_memory() -> int:
    """Bytes that this process could still take, within its own and its container's limits."""
    return min(int(psutil.virtual_memory().available), *_container_room(), *_process_room())


def device_memory(device: Device, reclaimable: int = 0) -> int:
    """Free bytes on `device`, counting the `reclaimable` bytes that other pools could spill."""
    figures = device.memory_stats() or {}
    if "bytes_limit" in figures:
        return int(figures["bytes_limit"]) - max(int(figures["bytes_in_use"]) - reclaimable, 0)
    if backend.is_host_memory(device):
        return host_memory()
    raise UsageError(
        f"{device} does not say how much memory it has, as happens under "
        "XLA_PYTHON_CLIENT_ALLOCATOR=platform. Give the budget as a size, such as budget='8GiB'."
    )


def has_room(device: Device, nbytes: int) -> bool:
    """Whether the device's allocator reports that it could allocate `nbytes` just now."""
    if not nbytes:
        return True
    figures = device.memory_stats() or {}
    if "bytes_limit" in figures:
        free = figures["bytes_limit"] - figures["bytes_in_use"]
        return bool(nbytes <= (figures.get("largest_free_block_bytes") or free))
    # Querying free RAM takes as long as a small call, so small requests are assumed to fit.
    return backend.is_host_memory(device) and (nbytes < _ALWAYS_FREE or nbytes <= host_memory())


def default_budget(device: Device, reclaimable: int) -> int:
    share = _DEVICE_SHARE if device.memory_stats() else _SHARED_SHARE
    return int(device_memory(device, reclaimable) * share)


def memory_on(hardware: Hardware) -> int:
    """The device bytes that JAX could allocate on an idle machine with this hardware."""
    return int(hardware.memory_bytes * hardware.allocator_share)


def default_budget_on(hardware: Hardware) -> int:
    return int(memory_on(hardware) * (_DEVICE_SHARE if hardware.accelerator else _SHARED_SHARE))


def default_host_budget(device: Device) -> int:
    return _host_budget(host_memory(), is_shared=backend.is_host_memory(device))


def host_memory_on(hardware: Hardware) -> int:
    """What `host_memory` would give on an idle machine of this kind."""
    return int(hardware.host_bytes * _FREE_SHARE) if hardware.host_bytes else ENDLESS


def default_host_budget_on(hardware: Hardware) -> int:
    if not hardware.host_bytes:
        return ENDLESS
    return _host_budget(host_memory_on(hardware), is_shared=not hardware.accelerator)


def _host_budget(free: int, *, is_shared: bool) -> int:
    if is_shared:
        return int(free * _SHARED_SHARE)
    return int(min(free * _HOST_SHARE, free - staging_bytes(free) - 2 * free * _LEAST_LOCKED))


def staging_bytes(free: int) -> int:
    """Estimated bytes of the page-locked memory in which XLA stages uploads from NumPy."""
    return min(_STAGING, free // 5)


def page_locked_limit(free: int, promised: int = 0) -> int:
    """The bytes that may be page-locked, if host budgets may yet take `promised` of the `free`.

    XLA's allocator grows by doubling and never shrinks, so it may hold twice what is in use.
    """
    left = free - promised - staging_bytes(free)
    return int(min(free / 4, max(left / 2.5, free * _LEAST_LOCKED)))


def page_locked_kept(limit: int) -> int:
    """The bytes of the page-locked `limit` that the host tier may keep. Downloads use the rest."""
    return min(limit * 3 // 4, max(limit - _DOWNLOADING, limit // 8))


def trim() -> None:
    """Returns the free memory in glibc's heaps to the system. It can be as much as is in use."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def _process_room() -> list[int]:
    """The bytes left under `ulimit -v` and `ulimit -d`, where those are set."""
    usage = psutil.Process().memory_info()
    used = {resource.RLIMIT_AS: usage.vms, resource.RLIMIT_DATA: getattr(usage, "data", 0)}
    limits = {kind: resource.getrlimit(kind)[0] for kind in used}
    return [max(n - used[kind], 0) for kind, n in limits.items() if n != resource.RLIM_INFINITY]


def _container_room() -> list[int]:
    """The bytes left under each cgroup memory limit, from the process's group up to the root."""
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
                # Count only anonymous memory: the kernel gives up cached file pages on demand.
                usage = dict(row.split() for row in _text(folder / "memory.stat").splitlines())
                room.append(max(int(limit) - int(usage.get(field, 0)), 0))
    return room


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def is_worth_dividing(whole: int, tile: int) -> bool:
    """Whether to page-lock `tile` bytes of an array, at the cost of copying all `whole` bytes."""
    return tile >= 2**16 or whole <= 16 * tile
