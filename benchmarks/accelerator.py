"""A round trip over a link. On a CPU it runs at a small size, and its figure means nothing."""

import jax
import numpy as np

import accelbuf as ab
from benchmarks.harness import MiB, race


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
