"""Reuse, writes, views, the cost of a call, and the cost of many buffers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import accelbuf as ab
from benchmarks.harness import race


def reuse(report, small):
    values = np.random.default_rng(0).random((256 if small else 4096, 4096), np.float32)
    array, row = jnp.asarray(values), values[0]
    with ab.MemoryPool("512MiB") as pool:
        buffer = pool.put(values)
        plain, pooled = jax.jit(lambda a: a * 2 + 1), ab.jit(lambda a: a * 2 + 1)
        times = race({"jax": lambda: plain(array), "ab": lambda: pooled(buffer)}, rounds=21)
        report.ratio("`a*2+1` on 64 MiB: speed-up over `jax.jit`", *times.values(), least=3)

        def compare(name, view):
            plain, pooled = jax.jit(lambda a: view(a) * 2), ab.jit(lambda a: a * 2)
            runs = {"ab": lambda: pooled(view(buffer)), "jax": lambda: plain(array)}
            what = f"{name} view of 64 MiB, against the same ops in `jax.jit`"
            report.ratio(what, *race(runs, rounds=15).values(), most=1.1)

        compare("Transposed", lambda a: a.T)
        compare("Sliced", lambda a: a[1:-1, 5:2053])

        def write():
            buffer[77] = row
            return buffer

        times = race({"jax": lambda: array.at[77].set(row), "ab": write}, rounds=15, calls=3)
        report.ratio("One row into 64 MiB: speed-up over `.at[].set`", *times.values(), least=50)


def windows(report, small):
    count = 2**12 if small else 2**20
    values = np.random.default_rng(0).random(count + 255, np.float32)
    array = jnp.asarray(values)
    gather = jax.jit(lambda x: x[jnp.arange(count)[:, None] + jnp.arange(256)].mean(-1))
    with ab.MemoryPool("64MiB") as pool:
        view, mean = pool.put(values).sliding_window(256), ab.jit(lambda w: w.mean(-1))
        numpy = sliding_window_view(values, 256)
        times = race(
            {
                "gather": lambda: gather(array),
                "NumPy": lambda: numpy.mean(-1),
                "ab": lambda: mean(view),
            },
            rounds=5,
        )
    for peer in ("gather", "NumPy"):
        what = f"Mean of 2^20 windows of 256, in 64 MiB: speed-up over {peer}"
        report.ratio(what, times[peer], times["ab"], least=3)


def calls(report, small):
    cases = {
        "1 leaf": (1, lambda xs: xs[0] + 1, 3),
        "200 leaves in, 1 out": (200, sum, 2),
        "200 leaves in, 200 out": (200, lambda xs: [x + 1 for x in xs], 2),
    }
    with ab.MemoryPool("64MiB") as pool:
        for name, (count, function, most) in cases.items():
            arrays = [jnp.ones(4) for _ in range(count)]
            pooled = functools.partial(ab.jit(function), pool.put(arrays))
            plain = functools.partial(jax.jit(function), arrays)
            times = race({"ab": pooled, "jax": plain}, rounds=15, calls=10 if small else 200)
            report.ratio(
                f"Tiny resident call against `jax.jit`, {name}", *times.values(), most=most
            )


def scaling(report, small):
    value = np.zeros(16, np.float32)

    def churn(count):
        pool = ab.MemoryPool(count * value.nbytes)
        held = [pool.put(value) for _ in range(count)]

        def run():
            pair = pool.put(value), pool.put(value)  # the pool is full, so each evicts
            ab.free(pair)
            held.extend([pool.put(value), pool.put(value)])

        return run

    times = race({"many": churn(2000 if small else 100_000), "few": churn(1000)}, calls=20)
    report.ratio(
        "Put, evict and free with 100,000 buffers, against 1,000", *times.values(), most=1.5
    )


def loop(report, small):
    with ab.MemoryPool("64MiB") as pool:
        buffers, total = [pool.zeros(2**19, residency="host") for _ in range(64)], ab.jit(jnp.sum)
        for _ in range(4):
            pool.reset_stats()
            for buffer in buffers:
                total(buffer)
        what = "Upload per lap of a plain loop over twice the budget, against data − budget"
        report.target(what, pool.stats().bytes_to_device / pool.budget, most=1.25)
