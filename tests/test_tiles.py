"""Arrays larger than the budget: operations that run in tiles."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import accelbuf as ab
from accelbuf.layout.strided import Layout
from cutting import check, layers, mlp, tiles
from support import KiB, MiB, assert_close, assert_same_bits, compilations, live_peak, random

X, W = random(2003, 48), random(48, 24, seed=1)
IDS = np.random.default_rng(0).integers(0, 24, 2003, np.int32)
SOME = np.int32([[5, 2002, -1], [0, 5, 9999]])

KEY = jax.random.key(3)

LARGE = {
    "elementwise": (lambda x: jnp.where(x > 0, jnp.exp(x), x * x).astype(jnp.float16), X),
    "iota": (lambda x: x + jnp.arange(2003.0)[:, None] * jnp.arange(48), X),
    "transpose": (lambda x: x.T + 1, X),
    "reshape": (lambda x: (x[:2000].reshape(500, 4, 6, 8).max(1) + 1).reshape(-1), X),
    "transposing_reshape": (lambda x: lax.reshape(jnp.tanh(x), (48 * 2003,), (1, 0)) + 1, X),
    "slices": (
        lambda x: jnp.concatenate([x[:, 5:], jnp.pad(x, ((0, 0), (1, 2))), x[:, ::-1]], 1),
        X,
    ),
    "shifted": (lambda x: x[1:] - x[:-1] + x[7], X),
    "dynamic": (lambda x, i: lax.dynamic_slice_in_dim(x, i, 50).sum(0), X, np.int32(1990)),
    "stack": (
        lambda x: jnp.stack(jnp.split(x, 2, 1), 1).cumsum(2) + jnp.tile(x[:, :12], 2)[:, None],
        X,
    ),
    "across": (
        lambda x: (x.sum(0), x.mean(), x.min(0), x.max(), (x > 3).any(0), (x < 9).all(), x.var(0)),
        X,
    ),
    "along": (
        lambda x: (x.sum(1), x.argmin(1), jax.nn.softmax(x), jnp.sort(x, 1), lax.top_k(x, 3)),
        X,
    ),
    "argmax": (
        lambda x: (x.round().argmax(0), x.argmin(), x.at[1500:, 3].set(np.nan).argmax(0)),
        X,
    ),
    "bfloat16": (lambda x: (x.sum(0), x.T @ x), (X + 3).astype(jnp.bfloat16)),
    "free_axis": (lambda x, w: x @ w, X, W),
    "contracted": (lambda x: x.T @ x, X),
    "batched": (lambda x: jnp.einsum("bij,bkj->bik", x, x), X.reshape(2003, 4, 12)),
    "both_large": (lambda a, b: a @ b.T, X[:700], X[700:1500]),
    "conv": (lambda x, k: lax.conv(x, k, (1,), "SAME"), X.reshape(2003, 4, 12), random(3, 4, 3)),
    "rows": (
        lambda x, i: (x[i], x.at[i].get(mode="fill"), jnp.take(x, i, 0, mode="clip")),
        X,
        SOME,
    ),
    "many_rows": (lambda w, i: w.T[i] * 2, W, IDS),
    "segment_sum": (lambda x, i: jax.ops.segment_sum(x, i, 24), X, IDS),
    "embedding_grad": (jax.grad(lambda x, i: (x[i] ** 2).sum()), X, SOME),
    "clipped_scatter": (lambda x, i: x.at[i].add(1.0, mode="clip"), X, SOME),
    "cross_entropy": (
        jax.value_and_grad(
            lambda x, i: optax.softmax_cross_entropy_with_integer_labels(x, i).mean()
        ),
        X,
        IDS,
    ),
    "distances": (lambda x: ((x[:, None] - x[None, :300] - 0.1) ** 2).sum(-1).min(1), X[:, :4]),
    "gradient": (
        jax.grad(lambda w, x: (jnp.tanh(x @ w) ** 2).mean() + (x @ w).max(), (0, 1)),
        W,
        X,
    ),
    "map": (lambda x: lax.map(jnp.sort, x), X),
    "reversed_scan": (lambda x: lax.scan(lambda c, r: (c * 0.5 + r, c), x[0], x, reverse=True), X),
    "scan_grad": (
        jax.grad(lambda w, x: lax.scan(lambda c, w: (jnp.tanh(c @ w), None), x, w)[0].sum()),
        np.stack(layers(13)),
        random(4, 64),
    ),
    "scan_of_cut_body": (
        lambda w, x: lax.scan(lambda c, w: (y := mlp(w, c), y[0]), x, w),
        [np.stack(layers(3))] * 6,
        random(4, 64),
    ),
    "high_level_primitives": (lambda x: jnp.ldexp(*jnp.frexp(x * 3)), X),
    "scan_of_split_body": (
        lambda x: lax.map(lambda m: m * m.sum(), x),
        np.stack([X[:900], X[900:1800]]),
    ),
    "reversed_beside_a_product": (lambda x, w: x @ w + x[::-1, :24], X, W),
    "unsigned_clip": (lambda x, i: x.at[i].add(1.0, mode="clip"), X, np.uint32([3_000_000_000, 4])),
    "batched_segment_sum": (
        jax.vmap(lambda v, i: jax.ops.segment_sum(v, i, 20_001)),
        X[:3],
        IDS[:144].reshape(3, 48) * 800,
    ),
    "dilated_pooling": (
        lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 1), (2, 1), "VALID", (3, 1)),
        X.reshape(2, -1),
    ),
    "truncated_product": (
        lambda x: lax.dot(x, x, preferred_element_type="i4"),
        np.full(100_000, 0.011, "f4"),
    ),
    "complex_maximum": (lambda x: (x.round() + 1j * x).max(), X),
    "scan_of_no_turns": (lambda x: lax.scan(lambda c, r: (c + r, c), x, jnp.zeros(0)), X),
    "log_softmax_loss": (
        jax.grad(lambda x, i: jnp.take_along_axis(jax.nn.log_softmax(x), i[:, None], 1).sum()),
        X,
        IDS,
    ),
    "resize": (lambda x: jax.image.resize(x, (100, 20), "linear"), X),
    "dropout": (lambda x, key: x * jax.random.bernoulli(key, 0.9, x.shape), X, KEY),
    "split_keys": (lambda key: jax.vmap(jax.random.bits)(jax.random.split(key, 30_001)), KEY),
    "stencil": (lambda u: u.at[1:-1, 1:].set(jnp.roll(u, 1, 0)[2:, 1:] - u[:-2, :-1]), X),
    "three_stencils": (lambda u: jnp.diff(u.reshape(-1), 3), X),
    "filter": (lambda x: jnp.convolve(x.reshape(-1), jnp.arange(9.0), "same"), X),
    "kernel_gradient": (
        jax.grad(lambda k, x: (lax.conv(x, k, (2,), "SAME") ** 2).sum()),
        random(2, 1, 5),
        X.reshape(1, 1, -1),
    ),
    "long_cumsum": (lambda x: lax.cumsum(x.round().reshape(-1), reverse=True)[1:], X),
    "long_top_k": (lambda x: lax.top_k(x.reshape(-1).round(1), 7), X),
    "long_sort": (lambda x: (jnp.argsort(x.reshape(-1).round(1)), jnp.median(x)), X),
    "many_parts": (lambda xs: (jnp.concatenate(xs), jnp.stack(xs)), list(X.reshape(48, -1))),
    "diagonal": (jnp.diag, X[:1875].reshape(300, 300)),
    "window_anywhere": (
        lambda x, i: lax.dynamic_update_slice_in_dim(x, -x[:900], i, 0),
        X,
        np.int32(77),
    ),
    "fft2": (jnp.fft.rfft2, X[:400]),
    "long_fft": (lambda x: jnp.fft.fft(x[:500].reshape(-1)), X),
    "solves": (lambda a: jnp.linalg.solve(a + 9 * jnp.eye(4), a), X.reshape(-1, 4, 4)),
    "cholesky": (lambda a: jnp.linalg.cholesky(a @ a.T / 48 + jnp.eye(150)), X[:150]),
    "solve": (lambda a: jnp.linalg.solve(a + 20 * jnp.eye(144), a[0]), X[:432].reshape(144, 144)),
    "least_squares": (lambda a: jnp.linalg.lstsq(a[:, :6], a[:, 6])[0], X.reshape(-1, 12)),
    "conjugate_gradients": (
        lambda a: jax.scipy.sparse.linalg.cg(a @ a.T / 48 + jnp.eye(200), a[:, 0], maxiter=3)[0],
        X[:200],
    ),
    "barrier": (lambda x: lax.optimization_barrier(x * x).sum(0), X),
    "vmap_of_while": (
        jax.vmap(lambda x: lax.while_loop(lambda x: x.max() > 0.1, lambda x: x / 2, x)),
        X,
    ),
    "vmap_of_cond": (
        lambda x, i: jax.vmap(lambda r: lax.cond(i > 0, jnp.sort, jnp.cumsum, r))(x),
        X,
        np.int32(1),
    ),
    "fori_loop": (
        lambda w, x: lax.fori_loop(0, 3, lambda i, c: mlp(w, c) + i, x),
        layers(8),
        random(4, 64),
    ),
    "while_loop": (
        lambda w, x, n: lax.while_loop(
            lambda c: c[0] < n, lambda c: (c[0] + 1, mlp(w, c[1]), c[1]), (0, x, x)
        ),
        layers(8),
        random(4, 64),
        np.int32(3),
    ),
}


@pytest.mark.filterwarnings("ignore:Input type is incompatible:DeprecationWarning")
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.slow
@pytest.mark.every_jax
def test_arrays_larger_than_the_budget(make_pool, name):
    function, *args = LARGE[name]
    tolerance = {"bfloat16": 2**-7, "elementwise": 2**-9}.get(name, 1e-4)
    check(make_pool("64KiB"), function, *args, tolerance=tolerance)


@pytest.mark.residency
def test_k_means_reads_its_data_once_and_compiles_two_sizes_of_tile(make_pool, monkeypatch):
    def step(x, centres):
        distances = (x**2).sum(1, keepdims=True) - 2 * x @ centres.T + (centres**2).sum(1)
        nearest = distances.argmin(1)
        counts = jax.ops.segment_sum(jnp.ones(len(x)), nearest, len(centres))
        sums = jax.ops.segment_sum(x, nearest, len(centres))
        return sums / counts[:, None], distances.min(1).sum()

    values = random(100_003, 32)
    wanted = jax.jit(step)(values, values[:8])
    with live_peak(monkeypatch) as live, compilations() as count:
        pool = make_pool("1MiB", host_budget=0)
        x = pool.put(values, residency="disk")
        assert_close(ab.jit(step)(x, values[:8]), wanted, 1e-3)
        assert count() <= 5 and max(live) <= MiB
    assert (
        pool.stats().bytes_to_device < 1.01 * values.nbytes
        and pool.stats().bytes_from_device < 4 * KiB
    )
    plan = ab.plan(step, x, values[:8], budget="1MiB")
    assert re.search(r"in \d+ tiles", str(plan)) and plan.min_budget < 256 * KiB
    assert not tiles(ab.plan(step, x, values[:8], budget="64MiB"))


@pytest.mark.residency
def test_a_tied_embedding_moves_its_rows_and_is_never_transposed(make_pool):
    pool = make_pool("64KiB")
    check(pool, lambda table, ids: (table[ids] @ table.T).argmax(-1), X, SOME[0])
    assert pool.stats().bytes_to_device < 1.02 * X.nbytes and pool.stats().bytes_from_device < KiB


@pytest.mark.parametrize("budget", ["32KiB", "4MiB"])
@pytest.mark.parametrize(
    ("view", "function"),
    [
        (lambda w: w[2].T, lambda w, x: jnp.tanh(x @ w.astype("bfloat16")) @ w.T),
        (lambda w: w.transpose(2, 0, 1), lambda w, x: jnp.einsum("bi,ijk->bjk", x, w)),
        (lambda w: w.transpose(1, 2, 0), lambda w, x: jnp.einsum("bi,jik->bjk", x, w)),
        (lambda w: w.transpose(2, 1, 0), lambda w, x: (jnp.tensordot(x, w, 1), w[np.array([3])])),
    ],
)
def test_products_take_transposed_views(make_pool, budget, view, function):
    values, x, pool = random(4, 96, 64), random(3, 64, seed=1), make_pool(budget)
    buffer = pool.put(values, residency="host")
    assert_close(ab.jit(function)(view(buffer), x), jax.jit(function)(view(values), x), 1e-2)


@pytest.mark.residency
def test_transposed_weights_move_no_more_than_plain_ones(make_pool):
    def uploaded(view):
        pool = make_pool("768KiB")
        weights = [view(w) for w in pool.put(list(random(16, 128, 128)), residency="host")]
        for _ in range(3):
            pool.reset_stats()
            ab.jit(lambda w, x: functools.reduce(jnp.matmul, w, x))(weights, random(1, 128))
        return pool.stats().bytes_to_device

    assert uploaded(lambda w: w.T) <= uploaded(lambda w: w)


@pytest.mark.slow
def test_a_scanned_transformer_trains_in_a_quarter_of_its_size(make_pool):
    def block(x, p):
        h = jax.nn.standardize(x)
        x = x + jax.nn.softmax(h @ p["q"] @ (h @ p["k"]).T / 8) @ h @ p["v"]
        return x + jax.nn.gelu(jax.nn.standardize(x) @ p["up"]) @ p["down"], None

    adam = optax.adamw(1e-2, eps=1e-3)

    def step(state, x):
        loss, grads = jax.value_and_grad(lambda p: (lax.scan(block, x, p)[0] ** 2).mean())(state[0])
        updates, moments = adam.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), loss

    params = {
        name: random(12, 32, 32, seed=i) / 9 for i, name in enumerate(["q", "k", "v", "up", "down"])
    }
    pool, x = make_pool(60 * KiB), random(8, 32)
    check(pool, lambda p, x: lax.scan(block, x, p)[0], params, x)
    state = pool.put((params, adam.init(params)), residency="host")
    loss = ab.inplace(step)(state, x)
    assert_close((state, loss), jax.jit(step)((params, adam.init(params)), x), 1e-3)


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_many_scattered_rows_are_read_a_chunk_at_a_time(make_pool, monkeypatch, tier):
    table, rng = random(3 * 2**19, 2), np.random.default_rng(0)
    rows = np.append(rng.integers(0, 2**20, 5000), [len(table) - 1, 2**20 + 5]).astype(np.int32)
    pool, narrowed, reads = make_pool("1MiB", hardware="T4"), Layout.narrowed, []
    buffer = pool.put(table, residency=tier)
    monkeypatch.setattr(Layout, "narrowed", lambda *args: reads.append(1) or narrowed(*args))
    assert_same_bits(ab.jit(lambda x, i: x[i])(buffer, rows), table[rows])
    assert len(reads) < 100


@pytest.mark.parametrize("budget", [40, 50, 64])
@pytest.mark.slow
@pytest.mark.every_jax
def test_a_scaled_draw_has_the_same_bits_wherever_it_is_cut(make_pool, budget):
    def draw(key):
        return jax.nn.initializers.lecun_normal()(key, (256, 16))

    assert_same_bits(ab.jit(draw, pool=make_pool(budget * KiB))(KEY), jax.jit(draw)(KEY))


def test_log_sum_exp_of_an_infinity_after_a_large_number(make_pool):
    pool, x = make_pool("256KiB"), random(2**17)
    x[5], x[-3] = 100, np.inf
    assert float(ab.jit(jax.nn.logsumexp)(pool.put(x, residency="host"))) == np.inf


def _zeroed_softmax(scores, kept):
    return jnp.where(kept, jax.nn.softmax(jnp.where(kept, scores, -jnp.inf)), 0)


def _zeroed_exponentials(scores, kept):
    scores = jnp.where(kept, scores, -jnp.inf)
    weights = jnp.where(kept, jnp.exp(scores - scores.max(1, keepdims=True)), 0)
    return weights / jnp.maximum(weights.sum(1, keepdims=True), 1e-9)


@pytest.mark.parametrize("weights", [_zeroed_softmax, _zeroed_exponentials])
def test_attention_is_zero_for_a_query_that_sees_no_key(make_pool, weights):
    def attend(scores, kept, values):
        return weights(scores, kept) @ values

    scores, kept = random(4, 2**15), random(4, 2**15, seed=1) > 0
    kept[1], scores[2] = False, -np.inf  # the second is NaN, and no mask hides that
    pool, args = make_pool("256KiB"), (scores, kept, random(2**15, 2))
    got = ab.jit(attend)(*pool.put(args, residency="host")).to_host()
    np.testing.assert_allclose(got, jax.jit(attend)(*args), atol=1e-5)
    assert not got[1].any() and np.isnan(got[2]).all()


@pytest.mark.parametrize(
    "solve", [lambda a, b: jnp.linalg.lstsq(a, b)[0], lambda a, b: abs(jnp.linalg.qr(a)[0].T @ b)]
)
def test_a_nan_spoils_only_its_own_right_hand_side(make_pool, solve):
    pool, a, b = make_pool("256KiB"), random(2**14, 8), random(2**14, 3, seed=1)
    b[4, 0] = np.nan
    got = ab.jit(solve)(*pool.put((a, b), residency="host")).to_host()
    np.testing.assert_allclose(got, jax.jit(solve)(a, b), atol=1e-4)
    assert np.isfinite(got[:, 1:]).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.nn.softmax(x) @ jnp.ones(x.shape[1], x.dtype),
        lambda x: jax.nn.softmax(x.astype(np.float32)) * x.shape[1],
        lambda x: jax.nn.logsumexp(x, 1),
    ],
)
def test_a_scaled_bfloat16_row_that_is_wholly_masked_stays_finite(make_pool, function):
    def masked(scores, kept):
        return function(jnp.where(kept, scores, -1e9) / 2.6457).astype(np.float32)

    scores, kept = random(3, 2**17).astype(jnp.bfloat16), random(3, 2**17, seed=1) > 0
    kept[0] = False
    got = ab.jit(masked)(*make_pool("1MiB").put((scores, kept), residency="host")).to_host()
    wanted = jax.jit(masked)(scores.astype(np.float32), kept)
    np.testing.assert_allclose(got, wanted, rtol=2e-2)


def test_a_temperature_after_the_mask_does_not_overflow_a_hidden_tile(make_pool):
    def attend(scores, kept, temperature, values):
        return jax.nn.softmax(jnp.where(kept, scores, -1e12) * temperature) @ values

    kept = np.arange(2**17) > np.array([[60_000], [100_000], [3]])
    args = random(3, 2**17), kept, 1 + random(3, 1, seed=1) ** 2, random(2**17, 2, seed=2)
    got = ab.jit(attend)(*make_pool("1MiB").put(args, residency="host")).to_host()
    np.testing.assert_allclose(got, jax.jit(attend)(*args), atol=1e-5)


def test_a_temperature_does_not_overflow_logits_that_came_masked(make_pool):
    def attend(logits, temperature, values):
        return jax.nn.softmax(logits * temperature) @ values

    kept = np.arange(2**17) > np.array([[60_000], [100_000], [3]])
    logits = np.where(kept, random(3, 2**17), np.float32(-1e12))
    args = logits, 1 + random(3, 1, seed=1) ** 2, random(2**17, 2, seed=2)
    got = ab.jit(attend)(*make_pool("1MiB").put(args, residency="host")).to_host()
    np.testing.assert_allclose(got, attend(*args), atol=1e-5)


def test_a_temperature_after_the_mask_leaves_a_hidden_rows_gradient_right(make_pool):
    @jax.grad
    def attend(values, scores, kept, temperature):
        return (jax.nn.softmax(jnp.where(kept, scores, -1e12) * temperature) @ values).sum()

    kept = np.arange(2**17) > np.array([[60_000], [2**17], [3]])
    args = random(2**17, 2, seed=2), random(3, 2**17), kept, 1 + random(3, 1, seed=1) ** 2
    got = ab.jit(attend)(*make_pool("1MiB").put(args, residency="host")).to_host()
    np.testing.assert_allclose(got, attend(*args), 1e-3)  # an older `jax.jit` gives NaN itself
