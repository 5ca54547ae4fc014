"""Everyday functions over more than fits, against the same with everything resident."""

import functools
import math
import statistics

import jax
import jax.numpy as jnp
import numpy as np

import accelbuf as ab
from benchmarks.harness import MiB, race

ONE_PASS = {
    "scale and shift": lambda x: x * 2 + 1,
    "column sums": lambda x: (x * x).sum(0),
    "softmax of rows": jax.nn.softmax,
    "variance": lambda x: x.var(0),
    "running sum": lambda x: jnp.cumsum(x, 0),
    "differences": lambda x: jnp.diff(x, axis=0),
    "five-point stencil": lambda x: x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2],
    "dropout": lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.9, x.shape),
    "spectra": lambda x: abs(jnp.fft.rfft(x)).mean(0),
    "best ten": lambda x: jax.lax.top_k(x.reshape(-1), 10),
    "projection": lambda x: jnp.tanh(x @ x[:64].T / 64),
    "histogram": lambda x: jnp.histogram(x, 32, (-4, 4))[0],
}


def _normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def _both(function, args, budget, **options):
    """The timings in the budget, from the host, and resident."""
    with ab.MemoryPool(budget) as pool:
        pooled = functools.partial(ab.jit(function), *pool.put(args, residency="host"))
        resident = functools.partial(jax.jit(function), *jax.device_put(args))
        scale = max(float(abs(x).max()) for x in jax.tree.leaves(resident())[:1])
        runs = {"ab": pooled, "resident": resident}
        return *race(runs, warm=1, tolerance=2e-3 * scale, **options).values(), pool.stats()


def passes(report, small):
    x, rows = _normal(*((256, 256) if small else (8192, 2048))), []
    for name, function in list(ONE_PASS.items())[: 2 if small else None]:
        ours, resident, _ = _both(function, (x,), x.nbytes // 4, rounds=5)
        rows.append((name, ours, resident, ours.median / resident.median))
    columns = ["one pass over 64 MiB in 16", "accelbuf", "resident", "ratio"]
    report.table(columns, [(*row[:3], f"{row[3]:.2f}×") for row in rows])
    mean = statistics.geometric_mean(row[3] for row in rows)
    report.target("One-pass programs against resident, geometric mean", mean, most=2)


def attention(q, k, v):
    return (jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k) / 8) @ v).var()


def cross_entropy(hidden, table, labels):
    scores = jax.nn.log_softmax(hidden @ table.T / 16)
    return -jnp.take_along_axis(scores, labels[:, None], 1).mean()


def gradients(report, small):
    n = 256 if small else 2048
    cases = {
        "Attention": (jax.grad(attention, (0, 1, 2)), tuple(_normal(3, 4, n, 64))),
        "Cross entropy": (
            jax.grad(cross_entropy, (0, 1)),
            (_normal(n, 128), _normal(8 * n, 128), np.arange(n, dtype=np.int32)),
        ),
    }
    for name, (function, args) in cases.items():
        whole = ab.plan(function, *args, budget="64GiB").peak_device_bytes
        *times, _ = _both(function, args, whole // 5, rounds=5)
        report.ratio(
            f"{name}: its gradient in a fifth of its memory, against resident", *times, most=1.3
        )


def _definite(size):
    a = _normal(size, 16)
    return a @ a.T + 16 * np.eye(size, dtype=np.float32)


def growth(report, small):
    """Ten times the data in the same budget, against what the algorithm's own cost grows by."""
    length, size = (2**14, 96) if small else (2**20, 1024)
    factor = 2 if small else 10
    cases = {
        "Sort": (jnp.sort, _normal, length, length * factor, lambda n: n * math.log(n)),
        "Cholesky": (jnp.linalg.cholesky, _definite, size, int(size * factor**0.5), lambda n: n**3),
    }
    for name, (function, make, few, many, cost) in cases.items():
        budget = 64 * 1024 if small else 4 * MiB
        runs = [_both(function, (make(n),), budget, rounds=2) for n in (few, many)]
        (before, _, old), (after, _, new) = runs
        expected, label = cost(many) / cost(few), f"{name} of ten times the data"
        moved = [stats.bytes_to_device + stats.bytes_from_device for stats in (old, new)]
        report.target(
            f"{label}: time, against the algorithm's growth",
            after.median / before.median / expected,
            most=1.25,
            detail=f"{after} / {before}",
        )
        report.target(
            f"{label}: traffic, against that growth", moved[1] / moved[0] / expected, most=1.25
        )
        report.target(f"{label}: peak, against the budget", new.peak_device_bytes / budget, most=1)
