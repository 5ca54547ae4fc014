"""`ab.bounded`, against plain `jax.jit` and XLA's own analysis of memory."""

import functools
import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import accelbuf as ab
from cutting import layers, mlp
from random_programs import random_program
from support import KiB, assert_close, assert_same_bits, compilations, random

BUDGET = 512 * KiB
X, Y, W = random(1003, 8) / 2, random(900, 8, seed=1) / 2, random(8, 8, seed=2)


def temporaries(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def check(function, *args, around=lambda f: f, budget=BUDGET, own=0):
    """For functions that do not fit as written. What is `around` them may take its `own` bytes."""
    lowered = jax.jit(around(ab.bounded(function, budget))).lower(*args)
    compiled, plain = lowered.compile(), jax.jit(around(function)).lower(*args).compile()
    assert "callback" not in lowered.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes <= budget + own
    assert plain.memory_analysis().temp_size_in_bytes > budget + own
    assert_close(found := compiled(*args), wanted := plain(*args), 1e-3)
    return found, wanted


def attention(x, y):
    # Without the cap, a newer CPU compiler makes one library call, whose memory it does not count.
    return jax.nn.softmax(jnp.clip(x @ y.T, -9, 9)) @ y


def energy(x, y):
    return jnp.tanh(x @ y.T).max(1).var() + attention(x, y).var()


def hessian_product(f):
    return lambda x, y: jax.grad(lambda x: jnp.vdot(jax.grad(f)(x, y), x))(x)


def in_pairs(f):
    return lambda x, y: jax.vmap(f, (0, None))(jnp.stack([x, -x]), y)


def scanned(f, x, y):
    return lax.scan(lambda x, _: (x / (1 + f(x, y)), 0), x, length=2)[0].sum()


def repeated(f, x, y):
    return lax.while_loop(lambda s: s < 0.05, lambda s: s + f(x + s, y), 0.0)


TRANSFORMS = {
    "none": lambda f: f,
    "grad": lambda f: jax.value_and_grad(f, (0, 1)),
    "jvp": lambda f: lambda x, y: jax.jvp(f, (x, y), (jnp.sin(x), y)),
    "linearize": lambda f: lambda x, y: jax.linearize(lambda x: f(x, y), x)[1](jnp.cos(x)),
    "vmap": lambda f: lambda x, y: jax.vmap(f, (None, 2))(x, jnp.stack([y, -y, y / 2], 2)),
    "grad of vmap": lambda f: jax.grad(lambda x, y: in_pairs(f)(x, y)[1]),
    "vmap of grad": lambda f: in_pairs(jax.grad(f)),
    "reverse over reverse": hessian_product,
    "hessian": lambda f: lambda x, y: jax.hessian(lambda s: f(s[0] * x, s[1] * y))(jnp.ones(2)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(functools.partial(scanned, f)),
    "while": lambda f: functools.partial(repeated, f),
    "twice": lambda f: jax.grad(ab.bounded(f, "1GiB") if hasattr(f, "_bound") else f),
}  # fmt: skip


_SLOW = ("hessian", "reverse over reverse", "linearize", "checkpoint", "scan", "vmap of grad")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in _SLOW)) for name in TRANSFORMS]
)
def test_the_transformed_function_keeps_the_budget(name):
    check(energy, X, Y, around=TRANSFORMS[name], budget=2 * BUDGET, own=8 * X.nbytes)


def _deep(weights, x):  # the mean ties the examples together, so they cannot run in microbatches
    for w in weights:
        x = jnp.tanh(jnp.sin(x - x.mean(0)) @ w)
    return x.var()


def _scanned(stack, shared, x):
    def layer(x, w):
        return x + jnp.tanh(x @ w + w[0]) @ shared / 8, None

    return lax.scan(layer, x, stack)[0].var()


def _relaxed(x):
    def turn(state):
        count, x = state
        return count + 1, lax.cond(count % 2 == 0, lambda: attention(x, x), lambda: x * 2)

    return lax.while_loop(lambda state: state[0] < 3, turn, (0, x))


def _dropped(key, x):
    scores = x @ x.T
    return (jax.random.bernoulli(key, 0.5, scores.shape) * (scores > 0)).sum(1)


@jax.custom_vjp
def _clipped(x):
    return x


_clipped.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-1e-4, 1e-4),))


def _kernel(w, x):
    jacobian = jax.jacrev(mlp)([w] * 2, x)[0].reshape(-1, 64)
    return jacobian.T @ jacobian


def _messages(x, at):
    return jax.ops.segment_sum(jnp.sin(x[at] @ W) @ W, at, len(x))


STACK = np.stack(layers(12, 32))
PROGRAMS = {
    "microbatches": (jax.grad(lambda w, x: mlp(w, x).var()), layers(6, 32), random(4001, 32)),
    "recomputing": (jax.grad(_deep), layers(24, 32), random(128, 32)),
    "scanned layers": (jax.grad(_scanned, (0, 1)), STACK, STACK[0], random(1500, 32)),
    "loops and branches": (_relaxed, X),
    "draws": (_dropped, jax.random.key(0), X),
    "a jacobian": (_kernel, W, X[:256]),
    "sorting": (lambda x, y: jnp.median(x @ y.T, 1), X, Y),
    "neighbours": (lambda x, y: lax.top_k(x @ y.T, 3), X, Y),
    "a stencil": (lambda x: jnp.diff(jnp.cumsum(jnp.sin(x @ x.T), 0), 2, 0).max(1), X),
    "two axes": (lambda x: jax.vmap(attention)(x, x), random(3, 700, 4)),
    "a segment sum": (_messages, random(2**15, 8), np.arange(2**16) * 7 % 2**15),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
@pytest.mark.every_jax
def test_programs(name):
    check(*PROGRAMS[name])


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.slow
def test_a_value_that_is_made_again_still_equals_its_own_largest(make_pool, count):
    def function(x, y):
        scores = x @ y.T
        least = scores.max(1, keepdims=True) if count == 1 else lax.top_k(scores, count)[0][:, -1:]
        chosen = scores == least if count == 1 else scores >= least
        return (chosen * scores / scores.std()).cumsum(0)[-1], chosen.sum(1)

    x, y = random(1003, 40), random(900, 40, seed=1)
    wanted = jax.jit(function)(x, y)
    assert_close(ab.jit(function, pool=make_pool("256KiB"))(x, y), wanted, 1e-3)
    if count == 1:
        assert_close(ab.bounded(function, "2MiB")(x, y), wanted, 1e-3)
    else:  # the scores would have to be kept
        with pytest.raises(ab.OutOfBudgetError):
            ab.bounded(function, "2MiB")(x, y)


def test_a_custom_derivative_is_kept():
    check(lambda x, y: _clipped(x @ y.T).var() * 1e3, X, Y, around=jax.grad)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_agree_or_are_refused(seed):
    function, args = random_program(seed, 2003)
    try:
        found = ab.bounded(function, "384KiB")(*args)
    except ab.OutOfBudgetError as error:
        assert "budget=" in str(error)
    else:
        assert_close(found, jax.jit(function)(*args), 2e-3)


def test_what_fits_is_left_as_it_is():
    for budget in ("16MiB", None):
        function = ab.bounded(attention, budget)
        assert "while" not in jax.jit(function).lower(X, Y).as_text()
        assert_same_bits(function(X, Y), jax.jit(attention)(X, Y))


def test_it_takes_what_jit_takes_and_compiles_once():
    @functools.partial(ab.bounded, budget=BUDGET, static_argnames="times")
    def function(tree, activation, *, times, scale=1.0):
        """Its own words."""
        for _ in range(times):
            tree = {**tree, "x": activation(attention(**tree)) * scale}
        return tree["x"], None, "done"

    wanted = jnp.sin(attention(jnp.sin(attention(X, Y)) * 2, Y)) * 2
    assert_close(function({"x": X, "y": Y}, jnp.sin, times=2, scale=2.0), (wanted, None, "done"))
    with compilations() as count:
        function({"x": X + 1, "y": Y}, jnp.sin, times=2, scale=3.0)
    assert count() == 0 and (function.__name__, function.__doc__) == ("function", "Its own words.")


def test_it_may_close_over_arrays_and_tracers():
    def outer(wrap, y):
        return jax.vmap(lambda s: wrap(lambda: attention(X * s, y).var())())(jnp.arange(2.0)).sum()

    ours = jax.grad(functools.partial(outer, lambda f: ab.bounded(f, BUDGET)))
    assert_close(ours(Y), jax.grad(functools.partial(outer, lambda f: f))(Y), 1e-3)
    assert temporaries(ours, Y) <= BUDGET


def test_an_effect_happens_once():
    seen = []

    def function(x, y):
        jax.debug.callback(seen.append, x[0, 0])
        return attention(x, y).var()

    assert_close(jax.grad(ab.bounded(function, BUDGET))(X, Y), jax.grad(function)(X, Y), 1e-3)
    jax.effects_barrier()
    assert seen == [X[0, 0]] * 2
    assert temporaries(ab.bounded(function, BUDGET), X, Y) <= BUDGET


def _noting(seen, name, x):
    jax.debug.callback(lambda _: seen.append(name), x[0, 0], ordered=name == "first")


@pytest.mark.parametrize("name", ["grad", "vmap of grad", "reverse over reverse", "scan"])
def test_effects_leave_derivatives_and_the_budget_as_they_are(name):
    def function(seen, x, y):
        same = jax.custom_vjp(lambda x: x)
        same.defvjp(
            lambda x: (x, _noting(seen, "forward", x)),
            lambda _, g: (2 * g, _noting(seen, "back", g))[:1],
        )
        _noting(seen, "first", x)
        x = lax.scan(lambda x, _: (same(x), _noting(seen, "loop", x)), x, length=2)[0]
        return jnp.tanh(x @ lax.stop_gradient(x).T).var() + attention(x, y).var()

    ours, theirs = [], []
    small = TRANSFORMS[name](ab.bounded(functools.partial(function, ours), 2 * BUDGET))
    plain = TRANSFORMS[name](functools.partial(function, theirs))
    compiled = jax.jit(small).lower(X, Y).compile()
    assert_close(compiled(X, Y), jax.jit(plain)(X, Y), 1e-3)
    jax.effects_barrier()
    assert sorted(ours) == sorted(theirs) and "back" in ours
    assert compiled.memory_analysis().temp_size_in_bytes <= 2 * BUDGET + 8 * X.nbytes


def _asking(x):
    return x * io_callback(lambda: np.float32(2), jax.ShapeDtypeStruct((), "f4"))


def _with_a_reference(x):
    doubled = jax.new_ref(x)
    doubled[...] *= 2
    return doubled[...]


@pytest.mark.parametrize("effect", [_asking, _with_a_reference])
def test_an_effect_that_gives_a_value_keeps_the_derivative_right(effect):
    def function(x):
        return jnp.tanh(effect(x) @ lax.stop_gradient(x).T).var()

    small = ab.bounded(function, BUDGET)
    assert_close((small(X), jax.grad(small)(X)), jax.value_and_grad(function)(X), 1e-3)
    assert temporaries(small, X) <= BUDGET


def test_a_reference_from_outside_is_never_differentiated_wrongly():
    count = jax.new_ref(jnp.zeros(()))

    def function(x):
        count[...] += 1
        return jnp.tanh(x @ lax.stop_gradient(x).T).var()

    assert_close(ab.bounded(function, BUDGET)(X), function(X), 1e-3)
    assert_close(jax.grad(ab.bounded(function, "1GiB"))(X), jax.grad(function)(X), 1e-3)
    with pytest.raises(ab.AccelbufError, match="reference from outside"):
        jax.grad(ab.bounded(function, BUDGET))(X)
    assert count[...] == 4


def test_a_zero_derivative_stays_symbolic():
    def pair(x, y):
        return jnp.tanh(x @ x.T).sum(), 2 * y

    def constant_result(f, x):
        return jax.jvp(lambda x: f(x, 0.0)[0] + jnp.sqrt(f(x, 0.0)[1]), (x,), (x,))

    def unused_argument(f, x):
        return jax.grad(lambda x: f(x, jnp.sqrt(x[0, 0] * 0))[0])(x)

    for use in constant_result, unused_argument:
        assert_close(use(ab.bounded(pair, BUDGET), X[:64]), wanted := use(pair, X[:64]), 1e-3)
        assert np.isfinite(jax.tree.leaves(wanted)).all()


def test_custom_rules_give_results_and_higher_derivatives_as_in_jax():
    sine, rounded = jax.custom_vjp(jnp.sin), jax.custom_jvp(lambda x: x)
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))
    rounded.defjvp(lambda x, t: (jnp.round(*x), *t))

    def function(x):
        return (sine(x) ** 2 * rounded(3 * x)).sum()

    for around in jax.hessian, jax.value_and_grad:
        assert_close(around(ab.bounded(function, BUDGET))(X[0]), around(function)(X[0]))


def test_functions_that_newer_jax_keeps_whole():
    def function(x):
        near = jnp.interp(x, jnp.linspace(-1, 1, 9), x[:9])
        scores = jnp.tanh(jnp.stack([x, near], 1) @ jnp.stack([near, x]))
        return scores.var() + jnp.searchsorted(jnp.sort(x), 0.0) + jnp.histogram(x, 4)[0].max()

    check(function, X[:, 0], around=jax.value_and_grad, budget=4 * BUDGET)


@pytest.mark.parametrize("update", ["add", "set", "max"])
def test_an_update_of_one_row_changes_no_other(update):
    def change(table, ids):
        table = getattr(table.at[ids], update)(1.0)
        return table, jnp.sin(table).mean(0)

    args = random(98307, 8), np.int32([5])
    assert_close(ab.bounded(change, "2MiB")(*args), jax.jit(change)(*args))


def test_it_goes_by_its_estimates_if_the_check_cannot_compile(monkeypatch):
    def exhausted(lowered, options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: autotuning")

    monkeypatch.setattr("accelbuf.compat.caching.compiled", exhausted)
    check(attention, X[:1001], Y)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    ("around", "own"),  # the gradient holds a shard of the result, and one of its cotangent
    [(lambda f: f, 0), (lambda f: jax.grad(lambda *a: f(*a).var(), (0, 1)), 2 * 32 * KiB)],
    ids=["plain", "gradient"],
)
def test_it_keeps_shardings_and_gathers_nothing(devices, axis_type, around, own):
    mesh = Mesh(devices, ("d",), axis_types=(axis_type,))
    places = NamedSharding(mesh, P("d")), NamedSharding(mesh, P())
    args = jax.device_put((random(4096, 8), Y), places)
    with jax.set_mesh(mesh):
        found, wanted = check(attention, *args, around=around, own=own)
        text = jax.jit(around(ab.bounded(attention, BUDGET))).lower(*args).compile().as_text()
    assert "all-gather" not in text
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 4])
def test_an_inner_budget_holds_under_an_explicit_mesh(devices, count):
    with jax.set_mesh(Mesh(devices[:count], ("d",), axis_types=(AxisType.Explicit,))):
        check(energy, X, Y, around=TRANSFORMS["twice"], budget=2 * BUDGET, own=8 * X.nbytes)


def test_an_ordered_effect_happens_under_an_explicit_mesh(devices):
    seen = []

    def noisy(x, y):
        jax.debug.callback(seen.append, total := energy(x, y) + jnp.zeros(1), ordered=True)
        return total

    with jax.set_mesh(Mesh(devices[:1], ("d",), axis_types=(AxisType.Explicit,))):
        found = jax.jit(ab.bounded(noisy, BUDGET))(X, Y)
        jax.effects_barrier()
    assert_close((found[0], [total[0] for total in seen]), (energy(X, Y), [energy(X, Y)]), 1e-3)


def test_a_reference_from_outside_keeps_its_derivative_under_an_explicit_mesh(devices):
    def function(x):
        count[...] += 1
        return jnp.tanh(x).var()

    with jax.set_mesh(Mesh(devices[:1], ("d",), axis_types=(AxisType.Explicit,))):
        count = jax.new_ref(jnp.zeros(()))
        assert_close(jax.grad(ab.bounded(function, "1GiB"))(X), jax.grad(function)(X), 1e-3)
        assert count[...] == 2


def test_inside_shard_map(devices):
    mesh = Mesh(devices, ("d",))

    def around(f):
        each = jax.shard_map(f, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
        return jax.grad(lambda x, y: each(x, y).var(), (0, 1))

    check(attention, random(4096, 8), Y, around=around)


def test_it_is_exported_for_a_tpu():
    function = jax.jit(jax.grad(ab.bounded(energy, BUDGET)))
    module = jax.export.export(function, platforms=["tpu"])(X, Y).mlir_module()
    assert "stablehlo.while" in module and "1003x900" not in module and "callback" not in module
    exported = jax.export.export(function, platforms=["cpu"])(X, Y)
    assert_close(exported.call(X, Y), jax.grad(energy)(X, Y), 1e-3)


def test_under_ab_jit(make_pool):
    pool = make_pool("128KiB")
    found = ab.jit(jax.grad(ab.bounded(energy, "64MiB")))(*pool.put((X, Y)))
    assert_close(found, jax.grad(energy)(X, Y), 1e-3)


def test_an_argument_that_is_tiled_by_columns_is_not_copied():
    scores = random(3, 2**17 + 5)
    check(lambda s, m: jax.nn.logsumexp(jnp.where(m, jnp.tanh(s), -1e9), 1), scores, scores > 0)


def test_refusals_say_what_to_do(pool):
    def spectrum(x):
        return jnp.linalg.eigvalsh(x @ x.T)

    with pytest.raises(
        ab.OutOfBudgetError, match=r"eigh.*test_bounded.py.*whole matrix"
    ) as refusal:
        ab.bounded(spectrum, BUDGET)(X)
    enough = re.search(r"budget=.(\w+)", str(refusal.value))[1]
    assert_close(ab.bounded(spectrum, enough)(X), spectrum(X), 1e-3)
    with pytest.raises(ab.OutOfBudgetError, match=r"within 512 KiB.*test_bounded.py.*ab\.jit"):
        ab.bounded(lambda x: jnp.sort((x @ x.T).ravel())[::1000], BUDGET)(X)
    with pytest.raises(ValueError, match=r"given a buffer.*ab\.jit"):
        ab.bounded(jnp.sin)(pool.put(X))
    for bad in ({"budget": "plenty"}, {"budget": 0}, {"hardware": "abacus"}, {"static_argnums": 2}):
        with pytest.raises(ab.AccelbufError):
            ab.bounded(attention, **bad)

    def forgetful(state):
        state["x"] += 1

    with pytest.raises(ValueError, match="update would be lost"):
        ab.bounded(forgetful)({"x": X})


def test_value_and_gradient_cost_from_outside_what_they_do_inside():
    def loss(x, y):
        return attention(attention(x, y), y).var()

    outside = jax.value_and_grad(lambda *args: 3 * ab.bounded(loss, BUDGET)(*args), (0, 1))
    wanted = jax.value_and_grad(lambda *args: 3 * loss(*args), (0, 1))
    ours, inside = (jax.jit(f).lower(X, Y).compile() for f in (outside, ab.bounded(wanted, BUDGET)))
    assert ours.as_text().count(" dot(") <= inside.as_text().count(" dot(")
    assert ours.memory_analysis().temp_size_in_bytes <= BUDGET + X.nbytes + Y.nbytes
    assert_close(ours(X, Y), wanted(X, Y), 1e-3)


@pytest.mark.parametrize(
    "loss",
    [lambda x: (x.astype("f2") ** 2).astype("f4").sum() * 1e-9, lambda x: _clipped(x).sum() * 1e-5],
    ids=["float16", "a rule that is not linear"],
)
def test_a_scaled_loss_is_scaled_before_its_gradient_where_that_matters(loss):
    def scaled(f):
        return jax.jit(jax.grad(lambda x: f(x) * 2.0**20))(X)

    assert_close(scaled(ab.bounded(loss, BUDGET)), wanted := scaled(loss), 1e-3)
    assert abs(wanted).max() > 0
