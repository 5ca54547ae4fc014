"""What cannot be cut, what `ab.jit` says about it, and the settings that it follows."""

import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir

import accelbuf as ab
from cutting import check, layers, mlp
from support import assert_close, assert_same_bits, compilations, random


def spectrum(weights, x):
    y = mlp(weights, x)
    return jnp.linalg.eigvalsh(y @ y.T)


def callback(x):
    return jax.pure_callback(np.negative, x, x * 2)


def other_generator(seed):
    return jax.random.normal(jax.random.key(seed, impl="rbg"), (200, 200))


def two_spectra(x):
    return jnp.linalg.eigvalsh(x + x.mT)


@pytest.mark.parametrize(
    ("function", "args", "line", "words"),
    [
        (spectrum, (layers(30), random(160, 64)), 2, r"eigh\(float32\[160,160\].*iterative method"),
        (callback, (random(200, 200),), 1, "pure_callback.*calls Python.*jax.lax.map"),
        (other_generator, (np.int32(1),), 1, r"default generator.*jax.random.key\(seed\)"),
        (two_spectra, (random(2, 120, 120),), 1, "eigh.*whole matrix"),
    ],
)
def test_a_refusal_gives_the_line_the_cause_and_a_budget_that_works(
    make_pool, function, args, line, words
):
    pool = make_pool("64KiB")
    buffers = pool.put(args, residency="disk")
    with compilations() as count, pytest.raises(ab.OutOfBudgetError, match=words) as caught:
        ab.jit(function)(*buffers)
    assert count() <= 4 and pool.stats().peak_device_bytes == 0
    assert f"test_refusals.py:{function.__code__.co_firstlineno + line}:" in str(caught.value)
    check(
        make_pool(int(re.search(r"\((\d+) bytes\)", str(caught.value))[1])),
        function,
        *args,
        tolerance=1e-3,
    )


def test_the_least_budget_is_the_least(make_pool):
    values = random(200, 200)
    least = ab.plan(callback, values, budget="1GiB").min_budget
    check(make_pool(least), callback, values)
    with pytest.raises(ab.OutOfBudgetError):
        ab.plan(callback, values, budget=least - 1)


def test_a_function_of_jaxs_own_is_blamed_on_its_caller(make_pool):
    with pytest.raises(ab.OutOfBudgetError, match=r"at \S*test_refusals.py:\d+"):
        ab.jit(jnp.linalg.eigh, pool=make_pool("64KiB"))(random(200, 200))


@pytest.mark.parametrize("is_enabled", [True, False])
def test_planning_leaves_the_garbage_collector_as_it_was(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        with pytest.raises(ab.OutOfBudgetError):
            ab.plan(jnp.linalg.eigvalsh, random(256, 256), budget="64KiB")
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_a_branch_that_cannot_be_planned_fails_only_if_it_is_taken(make_pool):
    guarded = ab.jit(lambda x, is_bad: lax.cond(is_bad, callback, jnp.sin, x))
    x = make_pool("64KiB").put(random(200, 200), residency="host")
    assert_close(guarded(x, np.False_), np.sin(random(200, 200)))
    with pytest.raises(ab.OutOfBudgetError, match=r"took a branch.*pure_callback.*budget="):
        guarded(x, np.True_)
    assert_same_bits(x, random(200, 200))


def wrapper(function):
    """A primitive such as a library defines: JAX code, behind a name of its own."""
    primitive = Primitive("wrapped")
    primitive.def_impl(function)
    primitive.def_abstract_eval(lambda *avals, **_: avals[-1])
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    return primitive.bind


def test_a_librarys_primitive_is_opened_if_it_is_jax_code(make_pool):
    centre, sums = (
        wrapper(lambda x: x - x.mean(0)),
        wrapper(lambda x: jnp.sort(jnp.outer(x, x)).sum(1)),
    )
    check(make_pool("64KiB"), lambda x: centre(centre(x) ** 2), random(2000, 40))
    check(make_pool("64KiB"), lambda x: -sums(x), random(200))  # large only inside


@pytest.mark.parametrize("kind", ["jaxpr", "array", "nan"])
def test_a_function_that_fits_runs_whatever_its_parameters_are(pool, kind):
    def scaling(factor):
        scale = np.full(4, factor, np.float32)
        if kind == "jaxpr":  # with a constant that it is not closed over
            inner = jax.make_jaxpr(lambda x: x * jnp.asarray(scale) + factor)(scale)
            constants, param = inner.consts, inner.jaxpr
            run = wrapper(lambda x, param: jaxpr_as_fun(ClosedJaxpr(param, constants))(x)[0])
        else:
            param = (float("nan"), factor) if kind == "nan" else type("Box", (), {"eqns": scale})()
            run = wrapper(lambda x, param: x * factor)
        return lambda x: run(x, param=param)

    for function in map(scaling, (2.0, 3.0)):
        check(pool, function, random(4))


def test_a_call_follows_every_setting_that_jax_jit_follows(pool):
    draw, key = lambda key: jax.random.uniform(key, (4,)), jax.random.key(0)
    add = ab.jit(jnp.add, pool=pool)
    for is_partitionable in (True, False, True):
        with jax.threefry_partitionable(is_partitionable):
            assert_same_bits(ab.jit(draw, pool=pool)(key), jax.jit(draw)(key))
    add(np.ones((2, 2)), np.ones(2))
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="broadcast"):
        add(np.ones((2, 2)), np.ones(2))


def test_graphs_that_differ_only_in_metadata_do_not_share_code(pool):
    def tagged(label):
        def function(x):
            with set_xla_metadata(label=label):
                return jnp.sin(x)

        return ab.plan(function, np.ones(3), budget="1MiB").steps[0].cost.compiled.compiled

    assert all(f'label="{label}"' in tagged(label).as_text() for label in ("first", "second"))
