"""What only a fresh process shows: the growth of its memory. And how planning time grows."""

import functools
import json
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import psutil

import accelbuf as ab
from benchmarks import peers
from benchmarks.harness import MiB, race
from examples import checkpoint, demo, gpt2

IDS = np.arange(100, 116)[None]


def _anonymous_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _measure(mode, path, budget):
    """Runs in the fresh process."""
    jax.jit(lambda x: x @ x)(np.ones((8, 8))).block_until_ready()
    if mode == "resident":
        weights = jax.block_until_ready(jax.device_put(peers.mapped(Path(path))))
    samples, done = [_anonymous_bytes()], threading.Event()

    def sample():
        while not done.wait(0.005):
            samples.append(_anonymous_bytes())

    threading.Thread(target=sample, daemon=True).start()
    pool = ab.MemoryPool(budget, host_budget=0)
    if mode != "resident":
        weights = checkpoint.Checkpoint(Path(path), None).load(pool)
    forward = {
        "resident": lambda: jax.jit(gpt2.forward)(weights, IDS),
        "whole": lambda: ab.jit(gpt2.forward)(weights, IDS),
        "layers": lambda: demo.by_layer(
            pool.put(gpt2.empty_caches(weights, 1, 32)), weights, IDS, 0
        ),
    }[mode]
    logits = np.asarray(forward())
    for _ in range(5):
        np.asarray(forward())
    done.set()
    growth = (max(samples) - samples[0]) / MiB
    print(json.dumps({"growth": growth, "logits": logits.tolist()}))


def _fresh(*arguments):
    command = [sys.executable, "-m", "benchmarks.startup", *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def processes(report, small):
    path = checkpoint.fetch(small).path
    cases = [("layers", 200, 330), ("whole", 200, 350), ("whole", 48, 150)]
    resident = _fresh("resident", path, "1MiB")
    for mode, budget, most in cases[1:2] if small else cases:
        found = _fresh(mode, path, f"{budget / 50 if small else budget}MiB")
        label = f"GPT-2 in {budget} MiB" + (", a call for each layer" if mode == "layers" else "")
        error = np.abs(np.subtract(found["logits"], resident["logits"])).max()
        report.target(f"{label}: largest logit error", error, most=2e-3, unit="")
        report.target(f"{label}: growth of the process", found["growth"], most=most, unit=" MiB")


def planning(report, small):
    def plan(layers):
        shapes = gpt2.shapes(layers, 128, 512, 16)
        weights = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}

        def run():  # a new function each time, so that no trace is reused
            ab.plan(functools.partial(gpt2.forward), weights, IDS, budget="2MiB")

        return run

    base = 3 if small else 12
    times = race({"long": plan(10 * base), "short": plan(base)}, rounds=2 if small else 5, warm=1)
    report.ratio("Planning 120 layers, against 12", *times.values(), most=12)


if __name__ == "__main__":
    _measure(*sys.argv[1:])
