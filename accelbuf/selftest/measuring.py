"""Times a device, to give its `Hardware` record and to see whether transfers overlap compute."""

import dataclasses
import statistics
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
    """The `Hardware` record for the device's kind, with its rates replaced by measured ones."""
    known = hardware_for(None, device)
    names = ("float32", "bfloat16", "float16") if known.accelerator else ("float32",)
    flops = {name: _rounded(_rate(device, name)) for name in names}
    limit = (device.memory_stats() or {}).get("bytes_limit")
    call_seconds, transfer_seconds = _host_costs(device)
    source, target = np.ones((2, 64 * MiB), np.uint8)
    return dataclasses.replace(
        known,
        name=device.device_kind,
        memory_bytes=limit or known.memory_bytes,
        allocator_share=1.0 if limit else known.allocator_share,
        flops=flops,
        memory_bandwidth=_rounded(_memory_bandwidth(device)),
        link_bandwidth=_rounded(_link_bandwidth(device)),
        call_seconds=_rounded(call_seconds),
        transfer_seconds=_rounded(transfer_seconds),
        copy_bandwidth=_rounded(source.nbytes / _seconds(np.copyto, target, source)),
    )


def overlap(device: Device, hardware: Hardware) -> str:
    """Reports how far uploads overlap compute, on layers for which the two take about as long."""
    weight = _weight(device)
    # Choose the rows so that compute time equals upload time. Two thirds of the weights are
    # uploaded, at four bytes an element, and each element costs two operations a row.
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


def _rate(device: Device, dtype: str) -> float:
    """Measures FLOP/s on layers with distinct weights. One square product would overstate it."""
    weight = _weight(device).astype(jnp.dtype(dtype))
    weights = [jax.device_put(weight.copy(), device) for _ in range(16)]
    x = jax.device_put(np.ones((len(weight) ** 2 // 4096, len(weight)), weight.dtype), device)
    return 2 * len(weights) * len(x) * weight.size / _seconds(jax.jit(_layers), weights, x)


def _memory_bandwidth(device: Device) -> float:
    """Measures bytes a second of an add, done in place since fresh pages are slow on a CPU."""
    block: jax.Array = jax.device_put(np.ones(256 * MiB // 4, np.float32), device)
    add = jax.jit(lambda x: x + 1, donate_argnums=0)

    def step() -> jax.Array:
        nonlocal block
        block = add(block)
        return block

    return 2 * block.nbytes / _seconds(step)


def _link_bandwidth(device: Device) -> float:
    """Measures host-to-device bytes a second, on a call that streams tiles and computes little."""
    table = np.ones((2**16, 1024), np.float32)
    with MemoryPool(table.nbytes // 2, host_budget=2 * table.nbytes, device=device) as pool:
        buffer = pool.put(table, residency="host")
        return table.nbytes / _seconds(jit(lambda x: x @ x[0]), buffer)


def _host_costs(device: Device) -> tuple[float, float]:
    """The seconds of a dispatch and of a transfer, in a cut call whose arrays are tiny.

    Dispatches are timed by themselves. All the rest of the call is put down to its transfers.
    """
    weight = np.eye(32, dtype=np.float32)
    with MemoryPool(16 * weight.nbytes, host_budget=MiB, device=device) as pool:
        arguments = pool.put([weight] * 2 * _LAYERS, residency="host"), pool.put(weight[:1])
        seconds = _seconds(jit(_layers), *arguments)
        pool.reset_stats()
        jit(_layers)(*arguments)
        events = pool.timeline().events
    runs = [event.end - event.start for event in events if event.kind == "run"]
    dispatch = min(statistics.median(runs), seconds / 2 / len(runs))
    transfers = sum(event.kind in ("upload", "download") for event in events)
    return dispatch, (seconds - dispatch * len(runs)) / transfers


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """The median time of five runs, after two that pay for compilation and fresh pages."""
    times = []
    for _ in range(7):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
