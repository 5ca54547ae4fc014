"""Continues a prompt with GPT-2, in a pool of less than half the size of its weights."""

import argparse
import time
import warnings

import jax
import numpy as np
from tqdm import tqdm

import accelbuf as ab
from examples import checkpoint, gpt2

MiB = 2**20


def by_layer(caches, weights, ids, start):
    """`gpt2.decode` as one call for each layer, each of which fits the budget."""
    tables = {name: w for name, w in weights.items() if not name.startswith("h.")}
    x = ab.jit(gpt2.embed)(tables, ids, start)
    for cache, layer in zip(caches, gpt2.layer_weights(weights), strict=True):
        x = ab.inplace(gpt2.block)(cache, layer, x, start)
    return ab.jit(gpt2.head)(tables, x[:, -1])


def generate(decode, pool, weights, prompt, count):
    """Yields each new token, chosen greedily."""
    caches = pool.put(gpt2.empty_caches(weights, 1, len(prompt) + count), name="cache")
    new, start = prompt, 0
    for _ in range(count):
        logits = decode(caches, weights, np.array([new]), start).to_host()
        new, start = [int(logits.argmax())], start + len(new)
        yield new[0]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="The easiest way to fit a large model in memory is")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--budget", default="200MiB")
    parser.add_argument("--by-layer", action="store_true", help="make one call for each layer")
    parser.add_argument("--q8", action="store_true", help="quantise the matrices to Q8_0 first")
    parser.add_argument("--small", action="store_true", help="use a tiny seeded model")
    parser.add_argument("--hardware", help="emulate an accelerator, such as T4")
    options = parser.parse_args(arguments)

    model = checkpoint.fetch(options.small)
    prompt = model.encode(options.prompt)
    pool = ab.MemoryPool(options.budget, hardware=options.hardware)
    with pool, warnings.catch_warnings():
        # One token at a time is mostly transfers, by design; the last lines say so.
        warnings.filterwarnings("ignore", "This loop spends")
        weights = model.load(pool)
        positions = len(weights["wpe.weight"])
        if not (prompt and 1 <= options.tokens <= positions - len(prompt)):
            parser.error(f"give a prompt and some tokens, at most {positions} together")
        if options.q8:
            exact = ab.jit(gpt2.forward)(weights, np.array([prompt])).to_host()
            matrices = [name for name, w in weights.items() if w.ndim == 2]
            for name in tqdm(matrices, "Quantising", leave=False, disable=None):
                weights[name] = ab.quantize(weights[name], "Q8_0", pool)
            error = abs(ab.jit(gpt2.forward)(weights, np.array([prompt])).to_host() - exact).max()
            print(f"Q8_0 changes the logits by at most {error:.3f}; they span {np.ptp(exact):.1f}.")
        size, budget = sum(w.size_bytes for w in weights.values()) / MiB, pool.budget / MiB
        print(f"{size:.0f} MiB of weights in a pool of {budget:.0f} MiB on {jax.devices()[0]}")
        if pool.hardware.accelerator and jax.default_backend() == "cpu":
            print(f"This emulates the plan and transfers of {pool.hardware.name}, not its speed.")

        decode = by_layer if options.by_layer else ab.inplace(gpt2.decode)
        tokens, times = [], []
        pool.reset_stats()
        stream = generate(decode, pool, weights, prompt, options.tokens)
        for token in tqdm(stream, "Generating", options.tokens, leave=False, disable=None):
            tokens.append(token)
            times.append(time.perf_counter())
        print(f"\n{model.decode(prompt + tokens)}\n")
        if len(times) > 2:  # the first two compile
            print(f"{(len(times) - 2) / (times[-1] - times[1]):.1f} tokens per second")
        stats = pool.stats()
        print(f"The device held at most {stats.peak_device_bytes / MiB:.0f} of {budget:.0f} MiB.")
        print(f"Each token uploaded {stats.bytes_to_device / MiB / len(tokens):.0f} MiB.")
    return tokens


if __name__ == "__main__":
    main()
