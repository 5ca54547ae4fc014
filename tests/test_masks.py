"""What a mask hides is skipped, and the answer stays `jax.jit`'s."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import accelbuf as ab
from accelbuf.hardware import T4
from cutting import check
from support import KiB, MiB, assert_close, random

N, WIDTH = 1024, 8
QUICK = dataclasses.replace(T4, call_seconds=1e-8)  # so that even these small tiles pay for a test
Q, K, V = random(3, N, WIDTH)
AT = np.arange(N, dtype=np.int32)


def where(fill):
    return lambda scores, mask: jax.nn.softmax(jnp.where(mask, scores, fill))


def bias(fill):
    return lambda scores, mask: jax.nn.softmax(scores + jnp.where(mask, 0, fill))


WAYS = {
    "where": where(-1e30),
    "minus infinity": where(-np.inf),
    "bias": bias(-1e9),
    "a product": lambda scores, mask: jax.nn.softmax(scores - 1e9 * (1 - mask.astype("f"))),
    "soft cap": lambda scores, mask: where(-1e30)(5 * jnp.tanh(scores / 5), mask),
    "softmax's own": lambda scores, mask: jax.nn.softmax(scores, where=mask),
    "no softmax": lambda scores, mask: jax.nn.relu(scores) ** 2 * mask,
}


def attention(way, mask_of):
    return lambda q, k, v, *more: way(q @ k.T, mask_of(*more)) @ v


def causal():
    return jnp.tri(N, dtype=bool)


def window():
    return abs(jnp.arange(N)[:, None] - jnp.arange(N)) < 20


def documents(ids):
    return ids[:, None] == ids


def bounded(function, *args):
    return jax.jit(ab.bounded(function, "1MiB", hardware=QUICK))(*args)


def gradient(function):
    return jax.grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1, 2))


def slow_but_for(*names):
    return [x if x in names else pytest.param(x, marks=pytest.mark.slow) for x in WAYS]


@pytest.mark.every_jax
@pytest.mark.parametrize("way", slow_but_for("where"))
def test_hidden_values_are_never_multiplied(way):
    """Under `jax.jit`, zero times a NaN would fill the result."""
    function = attention(WAYS[way], lambda length: jnp.arange(N)[None] < length)
    poisoned = np.where(AT[:, None] < 900, V, np.nan)
    assert_close(bounded(function, Q, K, poisoned, 300), jax.jit(function)(Q, K, V, 300))


@pytest.mark.slow
@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("way", "mask_of", "more"),
    [
        ("where", causal, ()),
        ("softmax's own", window, ()),
        ("no softmax", window, ()),
        ("bias", documents, (AT // 90,)),
    ],
)
def test_gradients_skip_too(way, mask_of, more):
    function = gradient(attention(WAYS[way], mask_of))
    assert_close(bounded(function, Q, K, V, *more), jax.jit(function)(Q, K, V, *more), 1e-3)
    text = jax.jit(ab.bounded(function, "1MiB", hardware=QUICK)).lower(Q, K, V, *more).as_text()
    assert text.count("stablehlo.case") > 3


@pytest.mark.slow
@pytest.mark.parametrize("way", ["where", "minus infinity", "bias", "softmax's own"])
def test_any_mask_from_data_gives_the_same(way):
    """With rows that see nothing, scattered documents, and scores that outweigh the bias."""
    function = attention(WAYS[way], lambda ids: documents(ids) & (ids >= 0) & causal())
    ours, theirs = jax.jit(ab.bounded(function, "1MiB", hardware=QUICK)), jax.jit(function)
    for ids in AT // 50, AT // 50 - 3, AT % 7, np.full(N, -1, np.int32), AT, AT[::-1] // 400:
        assert_close(ours(Q, K, V + 1, ids), theirs(Q, K, V + 1, ids))
    large = K.copy()
    large[-1], large[0] = 1e12, -1e35
    assert_close(ours(abs(Q), large, V, AT // 50), theirs(abs(Q), large, V, AT // 50))


def test_a_hidden_element_may_be_the_least():
    def nearest(q, k, far):
        return jnp.where(window(), ((q @ k.T) * far) ** 2, 5000.0).min(1)

    for far in 1.0, 1e6:
        assert_close(bounded(nearest, Q, K, far), jax.jit(nearest)(Q, K, far))


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: jnp.where(q @ k.T > 0, q @ k.T, 0) @ v,
        lambda q, k, v: jax.nn.logsumexp(q @ k.T + v[:, 0], 1),
        lambda q, k, v: jax.random.bernoulli(jax.random.key(0), 0.9, (N, N)) * (q @ k.T) @ v,
        lambda q, k, v: jnp.exp(jnp.where(causal(), q @ k.T, 0)) @ v,
    ],
    ids=["an activation", "a layer's bias", "dropout", "hidden ones that count"],
)
def test_what_is_no_mask_gets_no_branches(function):
    lowered = jax.jit(ab.bounded(function, "1MiB", hardware=QUICK)).lower(Q, K, V)
    assert lowered.as_text().count("stablehlo.case") <= 1  # which keeps XLA from interleaving it


@pytest.mark.parametrize(
    ("heads", "length", "options", "most"),
    [
        (1, 2**15, {"is_causal": True}, 0.7),
        (16, 2**12, {"is_causal": True}, 0.75),
        (4, 2**15, {"is_causal": True, "local_window_size": (512, 0)}, 0.25),
    ],
)
def test_a_mask_of_positions_is_priced(heads, length, options, most):
    def seconds(**options):
        function = gradient(functools.partial(jax.nn.dot_product_attention, **options))
        x = jax.ShapeDtypeStruct((1, length, heads, 64), "f")
        plan = ab.plan(function, x, x, x, budget="1GiB", hardware="T4")
        return plan.seconds, plan.resident_seconds

    (masked, as_written), (plain, unmasked) = seconds(**options), seconds()
    assert as_written >= unmasked
    assert masked / as_written <= most * plain / unmasked


def decoding(cache, q, new, length, way):
    """A token through two layers, each with a cache of its own."""
    updated = []
    for layer in cache:
        keys, values = (lax.dynamic_update_slice(x, new, (length, 0)) for x in layer)
        q = q + WAYS[way](q @ keys.T, jnp.arange(len(keys))[None] <= length) @ values
        updated.append([keys, values])
    return updated, q


@pytest.mark.residency
@pytest.mark.parametrize(("way", "share"), [("where", 1 / 8), ("bias", 5 / 8)])
def test_a_cache_is_read_as_far_as_it_is_filled(make_pool, way, share):
    """Under a bias the keys are all read, since a large enough score would outweigh it."""
    pool, function = make_pool("512KiB", hardware=QUICK), functools.partial(decoding, way=way)
    cache = [[random(4096, 32, seed=2 * layer + at) for at in range(2)] for layer in range(2)]
    buffers, args = pool.put(cache, residency="host"), (random(2, 32), random(1, 32, seed=9))
    for length in map(np.int32, (4095, 0, 3000, 250)):
        pool.reset_stats()
        found, (cache, wanted) = (
            ab.inplace(function)(buffers, *args, length),
            jax.jit(function)(cache, *args, length),
        )
        stats = pool.stats()
        assert_close((buffers, found), (cache, wanted))
    assert stats.bytes_to_device + stats.bytes_from_device <= share * 2 * MiB


@pytest.mark.slow
def test_keys_that_do_not_fit_move_only_where_they_are_seen(make_pool):
    def function(q, k, v):
        return where(-1e30)(q @ k.T, abs(jnp.arange(2048)[:, None] - jnp.arange(2048)) < 20) @ v

    args = [random(2048, 64, seed=seed) for seed in range(3)]
    check(pool := make_pool("384KiB", hardware=QUICK), function, *args)
    assert pool.stats().bytes_to_device <= 3 * sum(x.nbytes for x in args)


def as_flax(q, k, v):
    return pytest.importorskip("flax.linen").dot_product_attention(
        q, *(x.repeat(2, 1) for x in (k, v))
    )


def as_keras(q, k, v):
    keras = pytest.importorskip("keras")
    mask = (jnp.arange(len(k)) % 3 > 0)[None, None]
    weights = keras.layers.Softmax(dtype=q.dtype.name)(jnp.einsum("qhd,kd->hqk", q, k[:, 0]), mask)
    return jnp.einsum("hqk,kd->qhd", weights, v[:, 0])


def capped(q, k, v):
    scores = jnp.einsum("qhd,kd->hqk", q, k[:, 0], preferred_element_type="f")
    weights = jax.nn.softmax(30 * jnp.tanh(scores / 30)).astype(v.dtype)
    return weights.reshape(1, 2, -1, len(k)).transpose(0, 2, 1, 3) @ v[:, 0]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "function",
    [jax.nn.dot_product_attention, capped]
    + [pytest.param(each, marks=pytest.mark.slow) for each in (as_flax, as_keras)],
)
def test_long_keys_are_read_once(make_pool, function, dtype):
    q, (k, v) = (
        random(32, 2, 16, dtype=jnp.dtype(dtype)),
        random(2, 2**14, 1, 16, dtype=jnp.dtype(dtype)),
    )
    tolerance = 1e-4 if dtype == "float32" else 2**-5
    plan = check(make_pool("256KiB", hardware="L4"), function, q, k, v + 1, tolerance=tolerance)
    assert plan.bytes_to_device + plan.bytes_from_device <= k.nbytes + v.nbytes + 32 * KiB


@pytest.mark.slow
def test_rows_that_are_sharded_skip_together(make_pool, devices):
    place = jax.NamedSharding(jax.sharding.Mesh(devices, ("x",)), jax.P("x"))
    function = jax.vmap(attention(where(-1e30), causal))
    args = [jax.device_put(random(4, N, WIDTH, seed=seed), place) for seed in range(3)]
    assert_close(bounded(function, *args), jax.jit(function)(*args))
    check(make_pool("1MiB", hardware=QUICK), function, *args)
