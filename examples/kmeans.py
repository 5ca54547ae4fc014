"""K-means in plain `jax.numpy`, over data on disk that is many times the budget."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import trange

import accelbuf as ab

DIMENSIONS, CENTRES, BATCH = 128, 64, 2**16


def step(points, centres):
    """One iteration. Returns the new centres, and the mean squared distance to the old ones."""
    distances = (centres**2).sum(1) - 2 * points @ centres.T
    nearest = distances.argmin(1)
    sums = jax.ops.segment_sum(points, nearest, len(centres))
    counts = jax.ops.segment_sum(jnp.ones(len(points)), nearest, len(centres))[:, None]
    error = (distances.min(1) + (points**2).sum(1)).mean()
    return jnp.where(counts > 0, sums / counts, centres), error


def make_points(pool, count):
    """Seeded clusters, written to disk a batch at a time."""
    rng = np.random.default_rng(0)
    means = rng.standard_normal((CENTRES, DIMENSIONS), np.float32)
    points = pool.zeros((count, DIMENSIONS), residency="disk", name="points")
    for start in trange(0, count, BATCH, desc="Making data", leave=False, disable=None):
        size = min(BATCH, count - start)
        noise = rng.random((size, DIMENSIONS), np.float32)
        points[start : start + size] = means[rng.integers(CENTRES, size=size)] + noise
    return points


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=2**22, help="the default is 2 GiB")
    parser.add_argument("--budget", default="128MiB")
    parser.add_argument("--iterations", type=int, default=5)
    options = parser.parse_args(arguments)

    with ab.MemoryPool(options.budget, host_budget=0) as pool:
        points, errors = make_points(pool, options.points), []
        centres = points[:CENTRES].clone()
        print(ab.plan(step, points, centres, budget=pool.budget))
        for iteration in range(options.iterations):
            start = time.perf_counter()
            centres, error = ab.jit(step)(points, centres)
            errors.append(error.item())
            print(
                f"Iteration {iteration}: error {error:.3f} in {time.perf_counter() - start:.2f} s"
            )
        print(pool.stats())
    return errors


if __name__ == "__main__":
    main()
