"""What the tests of cut functions share."""

import jax
import jax.numpy as jnp

import accelbuf as ab
from support import assert_close, assert_same_bits, random


def mlp(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return x


def layers(count, width=64):
    return [random(width, width, seed=seed) / width**0.5 for seed in range(count)]


def check(pool, function, *args, tolerance=1e-4):
    """Runs from the host, against `jax.jit`, and returns the plan."""
    buffers = pool.put(args, residency="host")
    plan = ab.plan(function, *buffers, budget=pool.budget)
    got = ab.jit(function, pool=pool)(*buffers)
    assert_close(got, jax.jit(function)(*args), tolerance)
    assert_same_bits(buffers, args)
    del got, buffers
    assert pool.stats().live_buffers == 0
    return plan


def pieces(plan):
    return [step.pieces for step in plan.steps if hasattr(step, "pieces")]
