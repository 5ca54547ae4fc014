"""Causal attention under `ab.bounded`, against no mask, a loop that skips blocks, and cuDNN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import accelbuf as ab
from benchmarks.harness import race, run_named


def _plain(q, k, v, mask=True):
    scores = (q @ k.T).astype(np.float32) / 8
    scores = jnp.where(jnp.tri(len(q), dtype=bool), scores, -np.inf) if mask else scores
    return jax.nn.softmax(scores).astype(v.dtype) @ v


def _by_blocks(size, q, k, v):
    """An online softmax over the blocks of keys that each block of queries can see."""
    q, k, v = (x.reshape(-1, size, x.shape[-1]) for x in (q, k, v))

    def row(at):
        def merged(state, other, mask=True):
            scores = jnp.where(mask, (q[at] @ k[other].T).astype(np.float32) / 8, -np.inf)
            peak = jnp.maximum(state[0], scores.max(1, keepdims=True))
            weights, fading = jnp.exp(scores - peak), jnp.exp(state[0] - peak)
            total = state[1] * fading + weights.sum(1, keepdims=True)
            return peak, total, state[2] * fading + weights.astype(v.dtype) @ v[other]

        start = jnp.full((size, 1), -np.inf), jnp.zeros((size, 1)), jnp.zeros(q.shape[1:])
        state = merged(start, at, jnp.tri(size, dtype=bool))
        _, total, mixed = lax.fori_loop(0, at, lambda other, state: merged(state, other), state)
        return (mixed / total).astype(v.dtype)

    return lax.map(row, jnp.arange(len(q))).reshape(-1, v.shape[-1])


def _by_cudnn(*arrays):
    heads = (x[None, :, None] for x in arrays)
    return jax.nn.dot_product_attention(*heads, is_causal=True, implementation="cudnn")[0, :, 0]


def attention(report, small):
    device = jax.devices()[0]
    is_cpu = device.platform == "cpu"
    length, budget = (1024, "1MiB") if small else (8192, "16MiB") if is_cpu else (65536, "1GiB")
    arrays = np.random.default_rng(0).standard_normal((3, length, 64), np.float32)
    args = jax.device_put(list(arrays.astype("float32" if is_cpu else "float16")))
    sizes = [length // parts for parts in ((8,) if small else (8, 16, 32))]
    contenders = {"ours": ab.bounded(_plain, budget)}
    contenders |= {size: functools.partial(_by_blocks, size) for size in sizes}
    if device.platform == "gpu" and float(device.compute_capability) >= 8:
        contenders["cuDNN"] = _by_cudnn
    contenders["unmasked"] = ab.bounded(functools.partial(_plain, mask=False), budget)
    runs = {name: functools.partial(jax.jit(each), *args) for name, each in contenders.items()}
    unmasked = runs["unmasked"]
    runs["unmasked"] = lambda: unmasked().block_until_ready().delete()  # with no result to check
    times = race(runs, rounds=2 if small else 7, warm=1, tolerance=1e-2)
    ours, by_hand = times["ours"], min(times[size] for size in sizes)
    report.ratio("Causal attention: against no mask", ours, times["unmasked"], most=0.7)
    report.ratio("Causal attention: against a loop that skips blocks", ours, by_hand, most=1.05)
    if "cuDNN" in times:
        report.table(["causal attention", "cuDNN"], [[ours, times["cuDNN"]]])


if __name__ == "__main__":
    run_named({"attention": attention}, __doc__, None)
