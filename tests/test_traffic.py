"""What cut functions move, by the pool's counters and against figures worked out by hand."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accelbuf as ab
from accelbuf.hardware import T4
from cutting import check, layers, mlp
from support import KiB, MiB, assert_close, random

pytestmark = pytest.mark.residency


def repeated(pool, function, *buffers):
    """The result of a third call, and what it moved."""
    for _ in range(3):
        result = None
        pool.reset_stats()
        result = ab.jit(function)(*buffers)
    stats = pool.stats()
    return result, stats.bytes_to_device + stats.bytes_from_device


def residual_loss(weights, x):
    for w in weights:
        x = x + jnp.tanh(x @ w / 8)
    return (x**2).mean()


@pytest.mark.parametrize("hardware", ["cpu", "T4"])
def test_packed_weights_that_fit_stay_resident(make_pool, hardware):
    pool = make_pool("2MiB", hardware=hardware)
    packed = [ab.quantize(w, "Q8_0", pool) for w in layers(64, 128)]
    x = pool.put(random(4, 128))
    found, moved = repeated(pool, mlp, packed, x)
    assert moved == 0
    assert_close(found, mlp([w.to_host() for w in packed], x.to_host()))


def test_a_loops_small_results_never_leave_the_device(make_pool):
    def function(x):
        return jnp.sort(jnp.tanh(x @ x.T).max(1))

    pool, x = make_pool("1MiB", hardware="T4"), random(1001, 8) / 4
    found, moved = repeated(pool, function, pool.put(x))
    assert moved == 0
    assert_close(found, function(x))


def test_a_deep_gradient_reads_its_batch_once(make_pool):
    pool, args = make_pool("1MiB", hardware="T4"), (layers(12, 32), random(2**14, 32))
    found, moved = repeated(pool, jax.grad(residual_loss), *pool.put(args, residency="host"))
    assert moved <= 1.25 * args[1].nbytes
    assert_close(found, jax.grad(residual_loss)(*args), 1e-3)


def test_a_search_in_a_long_table_looks_up_only_what_it_compares(make_pool):
    pool, table, queries = make_pool("256KiB", hardware="T4"), np.sort(random(2**20)), random(100)
    found, moved = repeated(pool, jnp.searchsorted, pool.put(table, residency="host"), queries)
    assert moved < 32 * KiB
    assert_close(found, np.searchsorted(table, queries).astype(np.int32))


@pytest.mark.slow
def test_what_the_host_has_no_room_for_is_recomputed_and_the_plan_says_so():
    def loss(weights, x):  # the mean ties the examples together, so they cannot run in microbatches
        for w in weights:
            x = jnp.tanh(x @ w - x.mean(0))
        return (x**2).mean()

    weights, x = [jax.ShapeDtypeStruct((256, 256), "f")] * 48, jax.ShapeDtypeStruct((512, 256), "f")
    slow = dataclasses.replace(T4, flops={"float32": 1e11})  # to spill is quicker than to multiply
    roomy, cramped = (
        ab.plan(jax.grad(loss, 1), weights, x, budget="16MiB", hardware=hardware)
        for hardware in (slow, dataclasses.replace(slow, memory_bytes=16 * MiB))
    )
    assert cramped.peak_spilled_bytes < roomy.peak_spilled_bytes / 2
    assert cramped.seconds > roomy.seconds
    assert "Recomputed: " in str(cramped) and "at test_traffic.py" in str(cramped).splitlines()[-2]
    assert "Most traffic: " in str(roomy)


def test_frozen_weights_are_never_written(make_pool):
    optax = pytest.importorskip("optax")
    rules = {"train": optax.sgd(0.1), "freeze": optax.set_to_zero()}
    optimiser = optax.multi_transform(rules, ["train"] + ["freeze"] * 15)

    def step(weights, x):
        gradients = jax.grad(residual_loss)(weights, x)
        updates, _ = optimiser.update(gradients, optimiser.init(weights))
        return optax.apply_updates(weights, updates), None

    pool, weights, x = make_pool("128KiB", hardware="T4"), layers(16), random(2, 64)
    state = pool.put(weights, residency="host")
    pool.reset_stats()
    ab.inplace(step)(state, x)
    assert pool.stats().bytes_from_device <= 2 * weights[0].nbytes
    assert_close(state, step(weights, x)[0])


def test_arrays_are_joined_without_the_device(make_pool):
    pool, parts = make_pool("64KiB"), [random(300, 100, seed=seed) for seed in range(3)]
    found, moved = repeated(pool, lambda *xs: jnp.hstack(xs), *pool.put(parts, residency="host"))
    assert moved == 0
    assert_close(found, np.hstack(parts))


def test_a_cross_entropy_by_log_softmax_stores_neither_scores_nor_their_gradient(make_pool):
    def loss(hidden, table, labels):
        scores = jax.nn.log_softmax(hidden @ table.T)
        return -jnp.take_along_axis(scores, labels[:, None], 1).mean()

    args = random(512, 16), random(2048, 16) / 4, np.arange(512, dtype=np.int32)
    pool, function = make_pool("2MiB", hardware="T4"), jax.grad(loss, (0, 1))
    found, moved = repeated(pool, function, *pool.put(args))
    assert moved < 512 * 2048 * 4 / 8
    assert_close(found, function(*args), 1e-3)


def attention_loss(x, weights):
    """Of 4 heads, whose scores take 4 MiB for 512 tokens."""
    for w, up, down in weights:
        q, k, v = (x @ w / 8).reshape(len(x), 3, 4, -1).transpose(1, 2, 0, 3)
        scores = (q @ k.mT / 4).astype(jnp.float32)
        shares = jax.nn.softmax(jnp.where(jnp.tri(len(x), dtype=bool), scores, -jnp.inf))
        x = x + (shares.astype(x.dtype) @ v).transpose(1, 0, 2).reshape(x.shape)
        x = x + jnp.tanh(x @ up / 8) @ down / 8
    return (x.astype(jnp.float32) ** 2).mean()


def attention_weights(count):
    shapes = (32, 96), (32, 32), (32, 32)
    return [[random(*shape, seed=seed) for shape in shapes] for seed in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["7MiB", "11MiB"])
def test_scores_that_just_fit_are_not_stored_either(make_pool, budget):
    args, function = (random(512, 32), attention_weights(2)), jax.grad(attention_loss)
    pool = make_pool(budget, hardware=dataclasses.replace(T4, call_seconds=1e-6))
    found, moved = repeated(pool, function, *pool.put(args))
    assert moved < 4 * MiB
    assert_close(found, jax.jit(function)(*args), 1e-3)


def test_steps_shrink_to_keep_weights_that_the_host_has_no_room_for(make_pool):
    def function(weights, x):
        row = weights[0][0]
        for _ in range(3):
            for w in weights:
                row = jnp.tanh(row @ w / 16)
            x = x + jnp.tanh(x * row[:16] @ x.T) @ x / len(x)  # this takes most of the budget
            row = row + x.mean()
        return row

    args = [random(256, 256, seed=seed) for seed in range(16)], random(640, 16) / 4
    slow = dataclasses.replace(T4, flops={"float32": 1e10}, call_seconds=1e-6)  # uploads hide
    pool = make_pool("4MiB", hardware=dataclasses.replace(slow, memory_bytes=4 * MiB))
    found, moved = repeated(pool, function, *pool.put(args, residency="host"))
    assert_close(found, jax.jit(function)(*args), 1e-3)
    assert moved < 0.85 * 4 * MiB


def triangles(z, left, right):
    for each in ("ikc,jkc->ijc", "kic,kjc->ijc"):
        z = z + jnp.einsum(each, jax.nn.sigmoid(z @ left), z @ right) / len(z)
    return z


def rows_then_columns(z, a, b):
    return jnp.einsum("ijc,jk->ikc", jnp.tanh(jnp.einsum("ijc,ik->kjc", z, a)), b)


def adapted(adapters, weights, x):
    def layer(x, own):
        w, (a, b) = own
        return x + jnp.tanh(x @ w + x @ a @ b), None

    return (jax.lax.scan(layer, x, (weights, adapters))[0] ** 2).mean()


def gauss_newton(p, x):
    residuals = lambda p: jnp.tanh(x @ p) - x[:, 0] / 9  # noqa: E731
    return jnp.linalg.lstsq(jax.jacfwd(residuals)(p), residuals(p))[0]


def decoder(x, kernels):
    for kernel in kernels:
        x = jax.lax.conv_transpose(x, kernel, (2, 2), "SAME")
        x = jax.nn.silu((x - x.mean((1, 2))) / jnp.sqrt(x.var((1, 2)) + 1e-5))
    return x[..., :3]


# Each with its shapes, and the least MiB that it moves in 16 MiB.
KINDS = {
    # For each product: read z, write and read two factors and a result, then read and write z.
    "pairs": (triangles, [(512, 512, 32), (32, 32), (32, 32)], 2 * 9 * 32 - 32),
    "rows, then columns": (rows_then_columns, [(512, 512, 32), (512, 512), (512, 512)], 4 * 32),
    # The weights that cannot stay beside 8 MiB of activations, forward and backward.
    "LoRA": (jax.grad(adapted), [[(32, 512, 4), (32, 4, 512)], (32, 512, 512), (64, 512)], 2 * 24),
    "Jacobian": (gauss_newton, [(32,), (2**18, 32)], 32),
    # The result, since each statistic can be had by making the image again.
    "decoder": (decoder, [(1, 128, 128, 16), [(3, 3, 16, 16)] * 3], 12),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_within_a_quarter_of_the_least_traffic(name):
    function, shapes, least = KINDS[name]
    is_shape = lambda x: isinstance(x, tuple)  # noqa: E731
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x, "f"), shapes, is_leaf=is_shape)
    plan = ab.plan(function, *args, budget="16MiB", hardware="T4")
    assert plan.bytes_to_device + plan.bytes_from_device <= 1.25 * least * MiB


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "args"),
    [
        (triangles, (random(128, 128, 16), random(16, 16), random(16, 16))),
        (gauss_newton, (random(16) / 9, random(30_011, 16))),
        (decoder, (random(1, 32, 32, 16), [random(3, 3, 16, 16, seed=at) for at in range(3)])),
    ],
)
def test_those_plans_give_the_same_answers(make_pool, function, args):
    check(make_pool("512KiB", hardware="T4"), function, *args, tolerance=1e-3)
