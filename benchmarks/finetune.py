"""Fine-tunes SmolLM2-135M beside `jax.jit`."""

import functools
import tempfile
import time

import jax
import numpy as np

import accelbuf as ab
from benchmarks.harness import run_named
from examples import finetune, llama, llama_files


def losses_of(label, step, ids, count):
    losses = []
    for _ in range(count):
        start = time.perf_counter()
        losses.append(step(ids).item())
        print(f"{label}: loss {losses[-1]:.6f} in {time.perf_counter() - start:.1f} s", flush=True)
    return losses


def trained(report, small, *, full):
    """Three steps on one batch of 1,024 tokens, in float32."""
    budget, rate, what = ("384MiB", 5e-5, "AdamW") if full else ("128MiB", 1e-3, "LoRA")
    with ab.MemoryPool(budget) as pool, tempfile.TemporaryDirectory() as folder:
        path = llama_files.write_small(folder) if small else llama_files.locate(llama_files.MODEL)
        tokens = llama_files.encode(path, finetune.parse([]).text)
        ids = finetune.batch(tokens, 0, 1, 16 if small else 1024)
        config, state, frozen = finetune.start(path, pool, full=full)
        function = functools.partial(finetune.train_step, config=config, rate=rate, dtype="float32")
        plain = jax.tree.map(np.asarray, [state, frozen])
        step = functools.partial(ab.inplace(function), state, frozen)
        losses = losses_of("accelbuf", step, ids, 1)
        ab.save(f"{folder}/state", state)
        pool.reset_stats()
        losses += losses_of("accelbuf", step, ids, 2)
        print("In two repeated steps:", pool.stats())
        if full:
            state = ab.load(f"{folder}/state", pool, like=state)
            resumed = losses_of(
                "resumed", functools.partial(ab.inplace(function), state, {}), ids, 2
            )
            gap = np.abs(np.subtract(resumed, losses[1:])).max()
            report.target(f"{what}: resumed losses differ by", gap, most=0, unit="")
        else:
            written = sum(not weight._storage.disk.is_users_file for weight in frozen.values())
            report.target(f"{what}: frozen weights written", written, most=0, unit="")
    compiled, plain = jax.jit(function, donate_argnums=0), jax.device_put(plain)

    def resident(ids):
        plain[0], loss = compiled(*plain, ids)
        return loss

    gap = np.abs(np.divide(losses, losses_of("jax.jit", resident, ids, 3)) - 1).max()
    report.target(f"{what}: losses differ from jax.jit's by", gap, most=1e-4, unit="")
    report.target(f"{what}: last loss against the first", losses[-1] / losses[0], most=1)


def long(report, small):
    """A step on 8,192 tokens. Unbounded, only the forward pass fits this machine."""
    with ab.MemoryPool("512MiB") as pool, tempfile.TemporaryDirectory() as folder:
        path = llama_files.write_small(folder) if small else llama_files.locate(llama_files.MODEL)
        tokens = llama_files.encode(path, finetune.parse([]).text)
        ids = finetune.batch(tokens, 0, 1, 16 if small else 8192)
        config, state, frozen = finetune.start(path, pool, full=False)
        weights = jax.tree.map(np.asarray, frozen | state[0])
        function = functools.partial(finetune.train_step, config=config, rate=1e-3, dtype="float32")
        step = functools.partial(ab.inplace(function), state, frozen)
        first, second = losses_of("accelbuf", step, ids, 2)
    unbounded = jax.jit(functools.partial(llama.loss, config, dtype="float32"))
    (wanted,) = losses_of("jax.jit", functools.partial(unbounded, weights), ids, 1)
    gap = abs(first / wanted - 1)
    report.target("8,192 tokens: the first loss differs from jax.jit's by", gap, most=1e-4, unit="")
    report.target("8,192 tokens: second loss against the first", second / first, most=1)


def main(arguments=None):
    known = {
        "lora": functools.partial(trained, full=False),
        "full": functools.partial(trained, full=True),
        "long": long,
    }
    run_named(known, __doc__, arguments)


if __name__ == "__main__":
    main()
