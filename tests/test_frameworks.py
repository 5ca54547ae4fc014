"""Unchanged training steps, in a budget that they fit and in a quarter of their state."""

import importlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accelbuf as ab
from support import assert_close, host, live_peak, random

WIDTH, DEPTH, STEPS = 64, 8, 20
OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
BATCH = random(16, WIDTH), random(16, WIDTH, seed=1)


def framework(name):
    try:
        return importlib.import_module(name)
    except (ImportError, AttributeError, TypeError) as error:
        pytest.skip(f"{name} does not import on JAX {jax.__version__}: {error}")


def linen():
    nn, train_state = framework("flax.linen"), framework("flax.training.train_state")
    model = nn.Sequential(
        [f for _ in range(DEPTH) for f in (nn.Dense(WIDTH), nn.LayerNorm(), nn.gelu)]
    )
    params = model.init(jax.random.key(0), BATCH[0])
    state = train_state.TrainState.create(apply_fn=model.apply, params=params, tx=OPTIMISER)

    def step(state, x, y):
        loss, grads = jax.value_and_grad(lambda p: ((state.apply_fn(p, x) - y) ** 2).mean())(
            state.params
        )
        return state.apply_gradients(grads=grads), loss

    return state.replace(step=jnp.asarray(0)), step


def nnx():
    nnx = framework("flax.nnx")
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(DEPTH)]
    model = nnx.Sequential(*layers, nnx.BatchNorm(WIDTH, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

    def step(state, x, y):
        model, optimiser = state
        loss, grads = nnx.value_and_grad(lambda m: ((m(x) - y) ** 2).mean())(model)
        optimiser.update(model, grads)
        return (model, optimiser), loss

    return (model, nnx.Optimizer(model, OPTIMISER, wrt=nnx.Param)), step


def equinox():
    eqx = framework("equinox")
    mlp = eqx.nn.MLP(WIDTH, WIDTH, WIDTH, DEPTH - 1, key=jax.random.key(0))
    model = eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.25)])  # its rate must stay a Python number

    def step(state, x, y):
        def loss_of(model):
            return ((jax.vmap(lambda row: model(row, key=jax.random.key(1)))(x) - y) ** 2).mean()

        loss, grads = eqx.filter_value_and_grad(loss_of)(state[0])
        updates, moments = OPTIMISER.update(grads, state[1], eqx.filter(state[0], eqx.is_array))
        return (eqx.apply_updates(state[0], updates), moments), loss

    return (model, OPTIMISER.init(eqx.filter(model, eqx.is_array))), step


def plain(optimiser):
    params = [random(WIDTH, WIDTH, seed=i) / 8 for i in range(DEPTH)]

    def loss_of(params, x, y):
        for w in params:
            x = jax.checkpoint(lambda x, w: jax.nn.relu(x @ w) + x)(x, w)
        return ((x - y) ** 2).mean()

    def step(state, x, y):
        loss, grads = jax.value_and_grad(loss_of)(state[0], x, y)
        updates, moments = optimiser.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), loss

    return (params, optimiser.init(params)), step


MODELS = {
    "linen": linen,
    "nnx": nnx,
    "equinox": equinox,
    "multisteps": lambda: plain(optax.MultiSteps(OPTIMISER, 2)),
    "if_finite": lambda: plain(optax.apply_if_finite(OPTIMISER, 3)),
    "lamb": lambda: plain(optax.lamb(1e-3)),
}


def nbytes(tree):
    return sum(
        x.size_bytes if hasattr(x, "size_bytes") else x.nbytes
        for x in jax.tree.leaves(tree)
        if ab.is_array(x)
    )


@pytest.mark.parametrize("share", [8, 1 / 4], ids=["fits", "cut"])
@pytest.mark.parametrize(
    "model",
    [pytest.param(name, marks=() if name == "linen" else pytest.mark.slow) for name in MODELS],
)
def test_training_follows_jax_jit(make_pool, monkeypatch, model, share):
    state, step = MODELS[model]()
    reference = framework("equinox").filter_jit(step) if model == "equinox" else jax.jit(step)
    expected, wanted = MODELS[model]()[0], []
    for _ in range(STEPS):
        expected, loss = reference(expected, *BATCH)
        wanted.append(float(loss))

    pool = make_pool(int(nbytes(state) * share), host_budget=nbytes(state))
    with live_peak(monkeypatch) as live:
        state = pool.put(state)
        losses = [float(ab.inplace(step)(state, *BATCH))]
    losses += [float(ab.inplace(step)(state, *BATCH)) for _ in range(STEPS - 1)]
    np.testing.assert_allclose(losses, wanted, rtol=2e-3)
    assert losses[-1] < losses[0] and max(live) <= pool.budget


def test_an_update_that_would_be_lost_is_refused(pool):
    with pytest.raises(ab.AccelbufError, match="does not return it"):
        ab.jit(lambda state: state.update(w=state["w"] + 1))(pool.put({"w": BATCH[0]}))


NNX_SCRIPT = """
import jax.numpy as jnp, numpy as np, optax, orbax.checkpoint as ocp
from flax import nnx

def build():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(64, 256, rngs=rngs), nnx.BatchNorm(256, rngs=rngs), nnx.relu
    model = nnx.Sequential(*layers, nnx.Dropout(0.2, rngs=rngs), nnx.Linear(256, 4, rngs=rngs))
    return model, nnx.Optimizer(model, optax.adam(1e-2, eps=1e-3), wrt=nnx.Param)

def loss_of(model, x, y):
    logits = model(x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), logits

@nnx.jit
def train_step(model, optimizer, metrics, x, y):
    (loss, logits), grads = nnx.value_and_grad(loss_of, has_aux=True)(model, x, y)
    metrics.update(loss=loss, logits=logits, labels=y)
    optimizer.update(model, grads)

@nnx.jit
def eval_step(model, x, y):
    return loss_of(model, x, y)[0]

x, y = np.random.default_rng(0).standard_normal((32, 64), np.float32), np.arange(32) % 4
metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"), accuracy=nnx.metrics.Accuracy())
(model, optimizer), history = build(), []
for epoch in range(2):
    model.train()
    for _ in range(2):
        train_step(model, optimizer, metrics, x, y)
    history += [float(value) for value in metrics.compute().values()]
    metrics.reset()
    model.eval()
    history.append(float(eval_step(model, x, y)))
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        checkpointer.save(folder / str(epoch), nnx.state((model, optimizer)))
        model, optimizer = build()
        state = checkpointer.restore(folder / str(epoch), nnx.state((model, optimizer)))
    nnx.update((model, optimizer), state)
"""


@pytest.mark.slow
@pytest.mark.every_jax
def test_an_nnx_script_converts_in_five_lines(make_pool, tmp_path):
    framework("flax.nnx")
    converted = NNX_SCRIPT.replace("@nnx.jit", "@ab.jit(pool=pool)")
    converted = converted.replace("ocp.PyTreeCheckpointHandler()", "ab.orbax_handler(pool)")
    plain = {"folder": tmp_path / "plain"}
    ours = {"folder": tmp_path / "ours", "ab": ab, "pool": make_pool("192KiB")}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sharding info not provided")
        exec(NNX_SCRIPT, plain)
        exec(converted, ours)
    np.testing.assert_allclose(ours["history"], plain["history"], 1e-3)
    assert ours["pool"].stats().bytes_from_device > 0


def test_a_snapshot_of_an_nnx_model_does_not_change(pool):
    (model, optimiser), step = nnx()
    run = ab.jit(lambda state: step(state, *BATCH)[1], pool=pool)
    first, snapshot = run((model, optimiser)), jax.tree.leaves(model)
    before = host(snapshot)
    assert run((model, optimiser)) < first
    assert_close(snapshot, before, 0)


def test_train_state_step_must_be_a_buffer(pool):
    state, step = linen()
    with pytest.raises(ab.AccelbufError, match=r"state\.step.*pool\.put"):
        ab.inplace(step)(pool.put(state.replace(step=0)), *BATCH)


def test_equinox_filters_and_modules_as_results(pool):
    eqx, ((model, _), _) = framework("equinox"), equinox()
    arrays, rest = eqx.partition(pool.put(model), ab.is_array)
    copied = ab.jit(lambda m: m)(eqx.combine(arrays, rest))
    assert type(copied.layers[1].p) is float
    assert_close(copied, model, 0)


@pytest.mark.slow
def test_a_state_larger_than_the_device_is_built_in_the_pool(make_pool):
    def init(key):
        return [jax.random.normal(k, (WIDTH, WIDTH)) for k in jax.random.split(key, 32)]

    pool = make_pool("160KiB")
    params = ab.jit(init, pool=pool)(jax.random.key(0))
    moments = ab.jit(OPTIMISER.init)(params)
    assert nbytes((params, moments)) > 8 * pool.budget
    assert_close(
        (params, moments), (init(jax.random.key(0)), OPTIMISER.init(init(jax.random.key(0))))
    )


@pytest.mark.residency
def test_each_parameter_visits_the_device_once_in_an_update(make_pool):
    adam = optax.adamw(1e-3)
    params = [random(WIDTH, WIDTH, seed=i) for i in range(24)]
    pool = make_pool("192KiB")
    state, grads = pool.put(((params, adam.init(params)), params), residency="host")

    def update(state, grads):
        updates, moments = adam.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), None

    ab.inplace(update)(state, grads)
    assert pool.stats().bytes_to_device <= 1.01 * nbytes((state, grads))
    assert pool.stats().bytes_from_device <= 1.01 * nbytes(state)
