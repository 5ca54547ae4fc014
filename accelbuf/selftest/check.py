"""A short check of accelbuf on the devices at hand, printed for a bug report."""

import contextlib
import importlib.metadata
import platform
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.compat.backend import Device
from accelbuf.errors import UsageError
from accelbuf.pool import MemoryPool
from accelbuf.run.jit import inplace, jit
from accelbuf.selftest.measuring import measured_hardware, overlap
from accelbuf.sizes import GiB, format_size

_VALUES = (2048, 4096)  # the shape of the test array: 32 MiB of float32


def check() -> bool:
    """Prints versions, each check's outcome and the devices' rates. Returns whether all passed."""
    print(f"Python {platform.python_version()} on {platform.platform()}")
    versions = []
    for name in ("accelbuf", "jax", "jaxlib", "libtpu", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{name} {importlib.metadata.version(name)}")
    print(", ".join(versions))
    passed = True
    for device in jax.local_devices():
        print(f"{device} ({device.device_kind}): {_default_budget(device)}")
        for name, test in _CHECKS.items():
            try:
                with MemoryPool("128MiB", host_budget="128MiB", device=device) as pool:
                    outcome = test(pool, device)
            except Exception as error:
                outcome, passed = f"FAILED: {type(error).__name__}: {error}", False
            print(f"  {name}: {outcome}")
        try:
            hardware = measured_hardware(device)
            print(f"  overlap: {overlap(device, hardware)}\n  hardware=ab.{hardware!r}")
        except Exception as error:
            passed = False
            print(f"  measuring: FAILED: {type(error).__name__}: {error}")
    return passed


def _default_budget(device: Device) -> str:
    try:
        with MemoryPool(device=device) as pool:
            return f"default budget {format_size(pool.budget)}"
    except UsageError:
        return "no default budget, since it does not report its memory"


def _values() -> np.typing.NDArray[np.float32]:
    return np.random.default_rng(0).random(_VALUES, np.float32)


def _address(buffer: TPUTensorBuffer) -> int:
    with buffer.pinned():
        return buffer.as_ptr()


def _bandwidth(pool: MemoryPool, device: Device) -> str:
    buffer, speeds = pool.put(_values()), {}
    for tier in ("host", "disk") * 2:  # the first round pays for compilation and fresh pages
        buffer[0] = buffer[0]
        for label, target in ((f"to {tier}", tier), (f"from {tier}", "device")):
            start = time.perf_counter()
            buffer.move_to(target)
            speeds[label] = buffer.size_bytes / GiB / (time.perf_counter() - start)
    np.testing.assert_array_equal(buffer.to_host(), _values())
    return ", ".join(f"{label} {speed:.1f} GiB/s" for label, speed in speeds.items())


def _donation(pool: MemoryPool, device: Device) -> str:
    buffer, double = pool.put(_values()), jit(lambda x: x * 2)
    before = _address(buffer), _address(double(buffer))
    inplace(lambda x: (x + 1, None))(buffer)
    if before != (_address(buffer), _address(double(buffer))):
        raise RuntimeError("an update or an output did not reuse its block")
    return "works, in place and into idle blocks"


def _views(pool: MemoryPool, device: Device) -> str:
    values = _values()[:64, :64]
    buffer = pool.put(values)
    buffer[::2, 3] = values[::2, 3] = 0
    np.testing.assert_array_equal(jit(jnp.negative)(buffer.T[::-1, 1:]), -values.T[::-1, 1:])
    return "ok"


def _cutting(pool: MemoryPool, device: Device) -> str:
    with MemoryPool("4MiB", host_budget=0, device=device) as small:
        found = jit(lambda x: (x * 2).max(0))(small.put(_values(), residency="disk"))
        np.testing.assert_array_equal(found, (_values() * 2).max(0))
    return "ok"


_CHECKS: dict[str, Callable[[MemoryPool, Device], str]] = {
    "bandwidth": _bandwidth,
    "donation": _donation,
    "views": _views,
    "32 MiB in a budget of 4": _cutting,
}
