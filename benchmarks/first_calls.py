"""The first call, with its planning and compiling, against `jax.jit`'s, in fresh processes."""

import functools
import importlib.util
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

import accelbuf as ab
from examples import checkpoint, finetune, gpt2, llama_files


def _gpt2(pool, small):
    return gpt2.forward, checkpoint.fetch(small).load(pool), np.arange(100, 228 - 112 * small)[None]


def _lora(pool, small):
    with tempfile.TemporaryDirectory() as folder:
        path = llama_files.write_small(folder) if small else llama_files.locate(llama_files.MODEL)
        config, state, frozen = finetune.start(path, pool, full=False)
    step = functools.partial(finetune.train_step, config=config, rate=1e-3, dtype="float32")
    return step, state, frozen, np.arange(17 if small else 257, dtype=np.int32)[None]


def _sinkhorn(pool, small):
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers.linear import solve

    def cost(x, y):
        return solve(PointCloud(x, y, epsilon=0.1), max_iterations=20).reg_ot_cost

    return cost, *pool.put(list(np.random.default_rng(0).random((2, 4096, 3), np.float32)))


CASES = {
    "GPT-2 in 200 MiB, 1×128": (_gpt2, "200MiB"),
    "LoRA on SmolLM2 in 128 MiB, 1×256": (_lora, "128MiB"),
    "OTT's Sinkhorn in 16 MiB, 4,096 points": (_sinkhorn, "16MiB"),
}


def _measure(case, mode, size):
    """Runs in the fresh process. `jax.jit` finds its arguments on the device."""
    make, budget = CASES[case]
    jax.jit(lambda x: x @ x)(np.ones((8, 8))).block_until_ready()
    function, *args = make(ab.MemoryPool(budget, host_budget=0), size == "small")
    if mode == "jax":
        args = jax.block_until_ready(jax.device_put(jax.tree.map(np.asarray, args)))
    start = time.perf_counter()
    jax.block_until_ready((jax if mode == "jax" else ab).jit(function)(*args))
    print(time.perf_counter() - start)


def first_calls(report, small):
    def seconds(*arguments):
        command = [sys.executable, "-m", __name__, *arguments, "small" if small else "full"]
        return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    for case in list(CASES)[: 1 if small else 3 if importlib.util.find_spec("ott") else 2]:
        ours, theirs = seconds(case, "ab"), seconds(case, "jax")
        report.target(
            f"{case}: first call, against `jax.jit`'s",
            ours / theirs,
            most=round(max(1.5, 1 + 2 / theirs), 2),
            detail=f"{ours:.1f} s / {theirs:.1f} s; the target is 1.5 times, or 2 s more",
        )


if __name__ == "__main__":
    _measure(*sys.argv[1:])
