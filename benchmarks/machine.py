"""The whole machine: a slow disk, the process's memory, and large models on a free Colab."""

import dataclasses
import functools
import os
import resource
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import accelbuf as ab
from accelbuf.sizes import format_size
from benchmarks import plans
from benchmarks.files import apart
from benchmarks.harness import MiB, run_named
from examples import finetune, llama, llama_files


def _file_bytes():
    counts = psutil.Process().io_counters()
    return counts.read_chars + counts.write_chars


def _slowed(rate):
    """One disk, which reads or writes for one thread at a time."""
    disk = threading.Lock()

    def slow(real):
        def call(*args):
            with disk:
                start, count = time.perf_counter(), real(*args)
                time.sleep(max(count / rate - (time.perf_counter() - start), 0))
            return count

        return call

    return mock.patch.multiple(os, preadv=slow(os.preadv), pwrite=slow(os.pwrite))


def _layers(weights, x):
    return functools.reduce(lambda x, w: x + jnp.tanh(x @ w), weights, x).var()


def _descend(weights, x):
    return jax.tree.map(lambda w, g: w - g / 99, weights, jax.grad(_layers)(weights, x)), None


def slow_disk(report, small):
    rate, width, rng = 100e6, 128 if small else 1024, np.random.default_rng(0)
    layer, x = 4 * width**2, rng.standard_normal((128, width), np.float32)
    jobs = {"A gradient over frozen weights": ab.jit(jax.grad(_layers, 1))}
    jobs["A training step"] = ab.inplace(_descend, atomic=False)
    for name, run in jobs.items():
        with ab.MemoryPool(20 * layer, host_budget=16 * layer, hardware="colab") as pool:
            values = list(rng.standard_normal((64, width, width), np.float32) / width)
            weights = pool.put(values, residency="disk")
            run(weights, x), run(weights, x)
            with _slowed(rate):
                before, start = _file_bytes(), time.perf_counter()
                run(weights, x)
                seconds, least = time.perf_counter() - start, (_file_bytes() - before) / rate
        what, detail = "against its bytes at 100 MB/s", f"{seconds:.2f} s / {least:.2f} s"
        report.target(f"{name}, {what}", seconds / least, most=1.15, detail=detail)


def _growth(hardware, budget):
    with ab.MemoryPool("1MiB", hardware=hardware) as pool:  # so that every thread exists
        ab.jit(jnp.tanh)(pool.full((512, 1024), 1.0, residency="host"))
    idle = psutil.Process().memory_info().rss
    with ab.MemoryPool(budget, host_budget=budget, hardware=hardware) as pool:
        state = [pool.full((budget // 256, 1), 1.0, residency="host") for _ in range(192)]
        for _ in range(2):
            ab.inplace(lambda state: ([2 * x for x in state], None))(state)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - idle


def memory(report, small):
    budget = (4 if small else 1024) * MiB
    for hardware in ("cpu", "colab"):
        grown, what = apart(_growth, hardware, budget), f'hardware="{hardware}"'
        report.target(
            f"Growth of the process, {what}, against both budgets", grown / budget / 2, most=1.15
        )


def on_colab(report, small):
    """With its default budgets. Every figure is modelled."""
    config = llama_files.SMALL if small else llama.EIGHT_BILLION
    step, *args = plans.adamw(*((1, 64, 2, 64, 256) if small else (48, 1600, 4, 1024)))
    lora = functools.partial(finetune.plan_lora, config, 16 if small else 2048, hardware="colab")
    jobs = {
        "LoRA on 8 billion parameters in 4 bits": functools.partial(lora, bits=4),
        "LoRA on 8 billion parameters in 16 bits": lora,
    }
    for tokens in () if small else (40_960, 131_072):
        long = functools.partial(finetune.plan_lora, config, tokens, bits=4, hardware="colab")
        jobs[f"In 4 bits, on {tokens:,} tokens"] = long
    for atomic in (True, False):
        run = ab.inplace(step, atomic=atomic)
        jobs[f"AdamW on GPT-2 XL, {atomic=}"] = functools.partial(
            ab.plan, run, *args, hardware="colab"
        )
    rows = []
    for name, make in jobs.items():
        plan = make()
        sizes = plan.peak_host_bytes, plan.bytes_from_disk + plan.bytes_to_disk
        times = f"{plan.seconds:.1f} s", f"{plan.resident_seconds:.1f} s"
        rows.append((name, *times, *map(format_size, sizes)))
    report.table(("on Colab, modelled", "a step", "if it fitted", "RAM", "disk traffic"), rows)


class _Seeded:
    """An array-like of any size, which repeats one random block."""

    def __init__(self, like):
        self.shape, self.dtype = like.shape, like.dtype
        rng = np.random.default_rng(like.shape)
        self._block = rng.normal(like.ndim == 1, 0.01, (61, like.shape[-1])).astype(like.dtype)

    def __getitem__(self, box):
        if len(self.shape) == 1:
            return self._block[0][box]
        return self._block[np.arange(self.shape[0])[box[0]] % 61, box[1]]


def real_step(report, small):
    """Llama 3's 8 billion parameters, seeded, under Colab's budgets. It needs 22 GiB of RAM."""
    config = dataclasses.replace(llama_files.SMALL, layers=4) if small else llama.EIGHT_BILLION
    budgets = ("256KiB", "256KiB") if small else ("9.4GiB", "8.4GiB")
    with (
        tempfile.TemporaryDirectory() as folder,
        ab.MemoryPool(budgets[0], host_budget=budgets[1], hardware="colab") as pool,
    ):
        path = Path(folder, "model.safetensors")
        ab.save(path, jax.tree.map(_Seeded, llama.shapes(config, jnp.float16)))
        frozen, ids = ab.load(path, pool), np.arange(9, dtype=np.int32)[None]
        state = ab.jit(functools.partial(finetune.new_lora_state, config), pool=pool)(
            jax.random.key(0)
        )
        settings = {"config": config, "rate": 1e-3, "dtype": "float16"}
        step, rows = ab.inplace(functools.partial(finetune.train_step, **settings)), []
        for number in (1, 2):
            plan, _ = ab.plan(step, state, frozen, ids), pool.reset_stats()
            before, start = _file_bytes(), time.perf_counter()
            loss = step(state, frozen, ids).item()
            moved = plan.bytes_to_device, pool.stats().bytes_to_device, _file_bytes() - before
            seconds = f"{time.perf_counter() - start:.0f} s"
            rows.append((number, f"{loss:.3f}", seconds, *map(format_size, moved)))
        print(f"Later steps are planned to read {format_size(plan.bytes_from_disk)} from disk.")
    report.table(("step", "loss", "time", "planned upload", "uploaded", "read from disk"), rows)


def main(arguments=None):
    known = {each.__name__: each for each in (slow_disk, memory, on_colab, real_step)}
    run_named(known, __doc__, arguments)


if __name__ == "__main__":
    main()
