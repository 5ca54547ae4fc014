"""Other libraries' code, unchanged, over at least four times the budget."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from test_frameworks import framework

import accelbuf as ab
from support import KiB, assert_close, assert_same_bits, random

pytestmark = pytest.mark.slow

BUDGET = 64 * KiB
DATA = random(4096, 16)  # four times the budget


def agrees(pool, function, *args, tolerance=1e-3):
    found = ab.jit(function, pool=pool)(*pool.put(args, residency="host"))
    assert (
        sum(x.size_bytes for x in jax.tree.leaves(found)) + sum(x.nbytes for x in args)
        >= 4 * BUDGET
    )
    assert_close(found, jax.jit(function)(*args), tolerance)


def linen_model():
    nn = framework("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            for width in (256, 256, 16):
                x = nn.Dropout(0.1, deterministic=False)(nn.gelu(nn.Dense(width)(x)))
            return x

    return (
        lambda key: Model().init({"params": key, "dropout": key}, DATA[:1]),
        lambda params, x, key: Model().apply(params, x, rngs={"dropout": key}),
    )


def equinox_model():
    eqx = framework("equinox")

    def init(key):
        sizes = zip((16, 256, 256), (256, 256, 16), jax.random.split(key, 3), strict=True)
        return [eqx.nn.Linear(a, b, key=k) for a, b, k in sizes]

    def each(layers, x, key):
        for layer, own in zip(layers, jax.random.split(key, 3), strict=True):
            x = eqx.nn.Dropout(0.1)(jax.nn.gelu(layer(x)), key=own)
        return x

    return init, lambda layers, x, key: jax.vmap(each, (None, 0, 0))(
        layers, x, jax.random.split(key, len(x))
    )


@pytest.mark.parametrize("model", [linen_model, equinox_model])
def test_a_model_initialises_and_trains_with_dropout(make_pool, model):
    (init, apply), adam, key = model(), optax.adam(1e-3, eps=1e-4), jax.random.key(1)

    def step(state, x, key):
        loss, grads = jax.value_and_grad(lambda p: ((apply(p, x, key) - x) ** 2).mean())(state[0])
        updates, moments = adam.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss

    params, wanted = ab.jit(init, pool=make_pool(BUDGET))(key), jax.jit(init)(key)
    assert sum(x.size_bytes for x in jax.tree.leaves(params)) >= 4 * BUDGET
    assert_same_bits(params, wanted)
    state, wanted = (params, ab.jit(adam.init)(params)), (wanted, adam.init(wanted))
    for own in jax.random.split(key, 3):
        wanted, loss = jax.jit(step)(wanted, DATA[:8], own)
        np.testing.assert_allclose(ab.inplace(step)(state, DATA[:8], own).item(), loss, 1e-4)


def solve_decay(y, rate=1.0):
    dfx = framework("diffrax")
    term = dfx.ODETerm(lambda t, y, rate: -rate * y + jnp.sin(t))
    control = dfx.PIDController(1e-4, 1e-5)
    options = {"args": rate, "stepsize_controller": control, "max_steps": 64}
    return dfx.diffeqsolve(term, dfx.Tsit5(), 0.0, 1.0, 0.1, y, **options).ys[-1]


@pytest.mark.parametrize("case", ["many solves", "a large state", "its gradient"])
def test_diffrax(make_pool, case):
    function = {
        "many solves": jax.vmap(solve_decay),
        "a large state": solve_decay,
        "its gradient": jax.grad(lambda y: (solve_decay(y) ** 2).sum()),
    }[case]
    agrees(make_pool(BUDGET), function, DATA)


@pytest.mark.parametrize("solver", ["CG", "LU"])
def test_lineax(make_pool, solver):
    lx = framework("lineax")

    def solve(a, b):
        operator = lx.MatrixLinearOperator(a, lx.positive_semidefinite_tag)
        return lx.linear_solve(operator, b, lx.CG(1e-4, 1e-4) if solver == "CG" else lx.LU()).value

    a = random(256, 256) / 16
    agrees(make_pool(BUDGET), solve, a @ a.T + np.eye(256, dtype="f"), random(256))
    assert_close(ab.jit(solve, pool=make_pool())(np.eye(4), np.ones(4)), np.ones(4, "f"))


def test_optimistix(make_pool):
    optx = framework("optimistix")

    def fit(x):
        y = jnp.tanh(x @ jnp.linspace(-0.3, 0.3, 16))
        loss = lambda w, _: ((jnp.tanh(x @ w) - y) ** 2).mean()  # noqa: E731
        return optx.minimise(loss, optx.BFGS(1e-5, 1e-5), jnp.zeros(16)).value

    agrees(make_pool(BUDGET), fit, DATA)


@pytest.mark.filterwarnings("ignore:invalid escape sequence")  # in a package that it imports
def test_blackjax_chains(make_pool):
    blackjax = framework("blackjax")
    hmc = blackjax.hmc(lambda x: -(x**2).sum() / 2, 0.1, jnp.ones(16), 3)

    def chain(start, seed):
        keys = jax.random.split(jax.random.key(seed), 3)
        return jax.lax.scan(lambda s, k: (hmc.step(k, s)[0], None), hmc.init(start), keys)[
            0
        ].position

    agrees(make_pool(BUDGET), jax.vmap(chain), DATA, np.arange(len(DATA), dtype="i"))


def test_jraph(make_pool):
    jraph = framework("jraph")

    def convolve(nodes, senders, receivers, w):
        counts = jnp.array([len(nodes)]), jnp.array([len(senders)])
        graph = jraph.GraphsTuple(nodes, None, receivers, senders, None, *counts)
        return jraph.GraphConvolution(lambda h: jnp.tanh(h @ w), add_self_edges=True)(graph).nodes

    edges = np.random.default_rng(0).integers(0, len(DATA), (2, 3000), np.int32)
    agrees(make_pool(BUDGET), convolve, DATA, *edges, random(16, 16))
