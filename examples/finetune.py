"""Fine-tunes GPT-2 with AdamW in a budget below the size of its state; saves, loads and goes on."""

import argparse
import inspect
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax

import accelbuf as ab
from examples import checkpoint, gpt2

OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))


def train_step(state, ids):
    weights, moments = state
    loss, gradients = jax.value_and_grad(gpt2.loss)(weights, ids)
    updates, moments = OPTIMISER.update(gradients, moments, weights)
    return (optax.apply_updates(weights, updates), moments), loss


def train(state, batches, label):
    losses = []
    for ids in batches:
        losses.append(ab.inplace(train_step)(state, ids).item())
        print(f"{label}: loss {losses[-1]:.6f}", flush=True)
    return losses


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="900MiB")
    parser.add_argument("--steps", type=int, default=2, help="before the save, and again after it")
    parser.add_argument("--small", action="store_true", help="use a tiny seeded model")
    options = parser.parse_args(arguments)

    model = checkpoint.fetch(options.small)
    text = model.encode(inspect.getsource(gpt2))  # it learns its own source code
    batches = np.resize(text, (2, options.steps, 4, 129))  # 512 tokens to predict in each
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "state.safetensors")
        with ab.MemoryPool(options.budget) as pool:
            weights = model.load(pool)
            state = weights, ab.jit(OPTIMISER.init)(weights)
            train(state, batches[0], "start")
            ab.save(path, state)
            unbroken = train(state, batches[1], "unbroken")
            print(f"State of {path.stat().st_size / 2**30:.2f} GiB.", pool.stats())
        with ab.MemoryPool(options.budget) as pool:
            resumed = train(ab.load(path, pool, like=state), batches[1], "resumed")
    print("The resumed losses are", "the same." if resumed == unbroken else "DIFFERENT.")
    return unbroken, resumed


if __name__ == "__main__":
    main()
