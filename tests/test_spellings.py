"""Ways to write one computation get about the same plan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import accelbuf as ab
from cutting import check
from support import KiB, MiB, assert_close, random

ROWS, GROUPS, WIDTH, LAYERS = 4096, 8, 64, 3


def moved(function, *args, budget="256KiB"):
    plan = ab.plan(function, *args, budget=budget, hardware="T4")
    return plan.bytes_to_device + plan.bytes_from_device


def stages(rng):
    """Functions of an array of rows and a matrix. Each works on the last axis alone."""
    kinds = [
        lambda x, w: jnp.tanh(x @ w),
        lambda x, w: x + jax.nn.softmax(x @ w, -1),
        lambda x, w: x / (1 + abs(x).max(-1, keepdims=True)),
        lambda x, w: jnp.cumsum(x, -1) @ w / 8,
        lambda x, w: x - x.mean(-1, keepdims=True) + w[0],
    ]
    return [kinds[at] for at in rng.integers(0, len(kinds), 2)]


def unrolled(stage):
    return lambda x, ws: functools.reduce(stage, ws, x)


def rolled(stage):
    return lambda x, ws: lax.scan(lambda x, w: (stage(x, w), None), x, ws)[0]


def indexed(stage):
    return lambda x, ws: lax.fori_loop(0, len(ws), lambda at, x: stage(x, ws[at]), x)


def merged(stage):
    return lambda x, w: stage(x.reshape(-1, WIDTH), w).reshape(x.shape)


def gathered(stage):
    return lambda x, w: stage(x[jnp.arange(len(x))], w)[:, jnp.arange(x.shape[1])]


def padded(stage):
    return lambda x, w: stage(jnp.pad(x, ((0, 0), (0, 1), (0, 0))), w)[:, :-1]


def swapped(stage):
    return lambda x, w: stage(x.swapaxes(0, 1), w).swapaxes(0, 1)


def program(seed, respelt):
    rng = np.random.default_rng(seed)
    parts = stages(rng)
    loops = rng.choice([unrolled, rolled, indexed], 2)
    insides = rng.choice([merged, gathered, swapped], 2)
    outsides = rng.choice([gathered, padded, swapped], 2)
    if respelt:
        forms = zip(parts, loops, insides, outsides, strict=True)
        parts = [outside(loop(inside(part))) for part, loop, inside, outside in forms]
    else:
        parts = list(map(unrolled, parts))
    return lambda x, ws: parts[1](parts[0](x, ws), ws).var(0)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(x, marks=pytest.mark.slow) for x in range(2, 12))]
)
def test_a_respelt_program_moves_about_as_much(make_pool, seed):
    args = random(GROUPS, ROWS // GROUPS, WIDTH), random(LAYERS, WIDTH, WIDTH) / 8
    plain, respelt = program(seed, False), program(seed, True)
    assert moved(respelt, *args) <= 1.25 * moved(plain, *args) + 64 * KiB
    check(make_pool("256KiB", hardware="T4"), respelt, *args)
    assert_close(jax.jit(respelt)(*args), jax.jit(plain)(*args))


def temporaries(function, *args):
    compiled = jax.jit(function).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes, compiled(*args)


def prepared_inside(mix, w, xs):
    def shared(w):
        for _ in range(30):
            w = jnp.cos(w) + w[::-1] / jnp.linalg.norm(w)
        return w

    def one(x):
        h = lax.while_loop(lambda h: abs(h).max() > 0.5, lambda h: 0.7 * jnp.sin(h), x @ mix)
        return (h * jnp.tanh(h @ shared(w))).var()

    return jax.vmap(one)(xs)


def by_counter(x, w):
    table = jnp.tanh(x @ w)
    return lax.fori_loop(0, len(x), lambda t, total: jnp.sin(total) + table[t], table[0])


def solved(factor, mix, x):
    ahead = jax.scipy.linalg.solve_triangular(factor, (x @ mix).T, lower=True).T
    return lax.scan(lambda level, x: (jnp.tanh(level / 2 + x),) * 2, ahead[0], ahead)[1].mean(0)


BOUNDED = {
    "a counter": (by_counter, random(128, 4), random(4, 8192)),
    "a remainder": (
        lambda x, w, v: jnp.tanh(x @ w) @ v,
        *(random(8195, 4), random(4, 128), random(128, 128)),
    ),
    "merged axes": (
        jax.vmap(solved, (None, None, 0)),
        *(np.eye(32, dtype="f") + random(32, 32) / 32, random(2, 32), random(128, 250, 2)),
    ),
    "shared work": (prepared_inside, random(4, 128), random(128), random(8192, 4)),
    "a search": (
        jax.grad(lambda x: jnp.interp(x[:, None] * x, jnp.sort(x), x).mean()),
        random(1024),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BOUNDED)
def test_bounded_takes_the_usual_spelling(name):
    function, *args = BOUNDED[name]
    (need, found), (before, wanted) = (
        temporaries(each, *args) for each in (ab.bounded(function, MiB), function)
    )
    assert need <= MiB < before
    assert_close(found, wanted, 1e-3)


def doubled(x):
    def kernel(x, out):
        out[...] = 2 * x[...]

    return pl.pallas_call(kernel, jax.typeof(x), interpret=True)(x)


def called_back(x):
    return jax.pure_callback(np.sort, jax.typeof(x), x, vmap_method="expand_dims")


@pytest.mark.parametrize("function", [doubled, called_back])
def test_a_kernel_runs_by_the_batch_that_vmap_gave_it(make_pool, function):
    x = random(101, 16, 128)
    plan = check(make_pool("256KiB"), jax.vmap(function), x)
    assert plan.bytes_to_device <= x.nbytes
