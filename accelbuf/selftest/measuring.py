"""Times a device, to give its `Hardware` record and to see whether transfers overlap compute."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accelbuf.compat import backend
from accelbuf.compat.backend import Device
from accelbuf.dtypes import HostArray
from accelbuf.hardware import Hardware, hardware_for
from accelbuf.pool import MemoryPool
from accelbuf.run.jit import jit
from accelbuf.sizes import MiB

_LAYERS = 48


def measured_hardware(device: Device) -> Hardware:
    """The record for the device's kind, with the rates that it reaches here and now."""
    known = hardware_for(None, device)
    width = 4096 if known.accelerator else 1024
    flops = {}
    for name in ("float32", "bfloat16", "float16") if known.accelerator else ("float32",):
        square = jax.device_put(np.ones((width, width), jnp.dtype(name)), device)
        flops[name] = _rounded(2 * width**3 / _seconds(jax.jit(jnp.matmul), square, square))
    block = jax.device_put(np.ones(64 * MiB // 4, np.float32), device)
    add = jax.jit(lambda x: x + 1)
    limit = (device.memory_stats() or {}).get("bytes_limit")
    with MemoryPool(2 * block.nbytes, host_budget=block.nbytes, device=device) as pool:
        buffer, tiny, call = pool.put(block, residency="host"), pool.zeros(1), jit(jnp.negative)
        link = _seconds(lambda: buffer.move_to("device").move_to("host"))
        call_seconds = _seconds(lambda: [call(tiny) for _ in range(100)]) / 100
    # One copy pays for fresh pages on a CPU, and a stream for its many calls on an accelerator.
    seconds, nbytes = _streamed(device, _weight(device)[:1])
    return dataclasses.replace(
        known,
        name=device.device_kind,
        memory_bytes=limit or known.memory_bytes,
        allocator_share=1.0 if limit else known.allocator_share,
        flops=flops,
        memory_bandwidth=_rounded(2 * block.nbytes / _seconds(add, block)),
        link_bandwidth=_rounded(max(block.nbytes / link, nbytes / seconds)),
        call_seconds=_rounded(call_seconds),
    )


def overlap(device: Device, hardware: Hardware) -> str:
    """Streams layers whose compute takes about as long as their uploads."""
    weight = _weight(device)
    # Two thirds of the layers are uploaded: four bytes of each element, for two operations a row.
    rows = int(hardware.rate("float32") / hardware.link_bandwidth * 4 / 3)
    x = np.ones((min(max(rows, 8), 2 * len(weight)), len(weight)), np.float32)
    resident = [jax.device_put(weight, device)] * _LAYERS, jax.device_put(x, device)
    compute = _seconds(jax.jit(_layers), *resident)
    total, nbytes = _streamed(device, x)
    link = nbytes / hardware.link_bandwidth
    hidden = min(max((compute + link - total) / min(compute, link), 0), 1)
    return (
        f"{compute * 1e3:.0f} ms of compute and {link * 1e3:.0f} ms of uploads took "
        f"{total * 1e3:.0f} ms, so {hidden:.0%} of the shorter was hidden"
    )


def _layers(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    for w in weights:
        x = jnp.tanh(x @ w)
    return x


def _weight(device: Device) -> HostArray:
    return np.eye(1024 if backend.is_host_memory(device) else 2048, dtype=np.float32)


def _streamed(device: Device, x: HostArray) -> tuple[float, int]:
    """The seconds and the uploaded bytes of a call whose layers are three times its budget."""
    weight = _weight(device)
    budget = _LAYERS * weight.nbytes // 3 + 4 * x.nbytes
    with MemoryPool(budget, host_budget=2 * _LAYERS * weight.nbytes, device=device) as pool:
        arguments = pool.put([weight] * _LAYERS, residency="host"), pool.put(x)
        seconds = _seconds(jit(_layers), *arguments)
        pool.reset_stats()
        jit(_layers)(*arguments).block_until_ready()
        return seconds, pool.stats().bytes_to_device


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """The best of a few runs, which leaves out compilation and fresh pages."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return min(times)


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
