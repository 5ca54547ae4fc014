"""The targets for a GPU. On a CPU they run at a small size, and their figures mean nothing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import accelbuf as ab
from benchmarks import peers
from benchmarks.harness import MiB, race
from examples import checkpoint, gpt2


def bandwidth(report, small):
    values = np.ones((4 if small else 256) * MiB // 4, np.float32)
    array = jax.device_put(values, jax.devices()[0])
    device, pinned = array.sharding, array.sharding.with_memory_kind("pinned_host")
    locked = jax.device_put(values, pinned)
    with ab.MemoryPool(4 * values.nbytes) as pool:
        buffer = pool.put(values, residency="host")

        def there_and_back():
            buffer.move_to("device")
            buffer[0] = 1  # or the host's copy would still be clean, and nothing would return
            return buffer.move_to("host")

        def bare():
            return jax.device_put(jax.device_put(locked, device).block_until_ready(), pinned)

        times = race({"bare": bare, "ab": there_and_back})
    report.ratio(
        "Host to device and back: share of a bare pinned copy's speed", *times.values(), least=0.9
    )


def transformer(report, small):
    sizes = (
        {**checkpoint.SMALL, "layers": 16}
        if small
        else {"layers": 21, "width": 4096, "vocabulary": 4096}
    )
    weights = {name: w.astype(jnp.bfloat16) for name, w in gpt2.seeded_weights(**sizes)}
    ids = np.random.default_rng(0).integers(0, 4096, (1, 16) if small else (32, 512), np.int32)
    budget, device = sum(w.nbytes for w in weights.values()) // 3, jax.devices()[0]
    with ab.MemoryPool(budget) as pool:
        runs = {
            "ab": functools.partial(ab.jit(gpt2.forward), pool.put(weights, residency="host"), ids)
        }
        jax.block_until_ready([runs["ab"]() for _ in range(3)])
        if peak := (device.memory_stats() or {}).get("peak_bytes_in_use"):  # before others raise it
            report.target("The device's own peak, against the budget", peak / budget, most=1)
        runs["resident"] = functools.partial(jax.jit(gpt2.forward), jax.device_put(weights), ids)
        if peers.has_torch():
            runs["accelerate"] = functools.partial(peers.pytorch(weights, budget), ids)
        times = race(runs, rounds=5, tolerance=0.05 if small else 0.5)
    label = "A bfloat16 transformer of 8 GB in a third of its size"
    report.ratio(f"{label}, against resident", times["ab"], times["resident"], most=1.05)
    if "accelerate" in times:
        report.ratio(
            f"{label}: speed-up over accelerate", times["accelerate"], times["ab"], least=1
        )
