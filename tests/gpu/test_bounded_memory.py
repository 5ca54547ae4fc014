"""`ab.bounded` at full size, by the analysis of XLA's GPU compiler. Nothing runs."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest
from cards import compile_only
from jax import lax
from jax.extend import core

import accelbuf as ab
from accelbuf.bounding import primitive
from accelbuf.compat import backend, jaxprs
from examples import llama

MiB = 2**20


def attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).astype("float32").var()


def cross_entropy(hidden, table, labels):
    scores = jax.nn.log_softmax((hidden @ table.T).astype("float32"))
    return -jnp.take_along_axis(scores, labels[:, None], 1).mean()


def sinkhorn(x, y):
    cost = ((x[:, None] - y[None]) ** 2).sum(-1)

    def turn(_, potentials):
        f = -jax.nn.logsumexp(potentials[1][None] - cost, 1)
        return f, -jax.nn.logsumexp(f[:, None] - cost, 0)

    return lax.fori_loop(0, 10, turn, (jnp.zeros(len(x)), jnp.zeros(len(y))))


def normalised(weights, x):
    for w in weights:
        x = x + jax.nn.gelu((x - x.mean(0)) @ w)
    return x.var()


def scanned(stack, x):
    return lax.scan(lambda x, w: (x + jax.nn.gelu(x @ w), None), x, stack)[0].var()


CASES = {
    attention: ((0, 1, 2), [("float16", 2, 16384, 8, 64)] * 3),
    cross_entropy: ((0, 1), [("float16", 16384, 512), ("float16", 128256, 512), ("int32", 16384)]),
    sinkhorn: (None, [("float32", 65536, 3)] * 2),
    normalised: (0, [[("float32", 1024, 1024)] * 24, ("float32", 8192, 1024)]),
    scanned: (0, [("float32", 24, 1024, 1024), ("float32", 65536, 1024)]),
}


@pytest.mark.parametrize("function", CASES)
def test_its_temporaries_fit(function):
    place, (by, shapes) = backend.single_device(compile_only("Tesla T4")), CASES[function]
    args = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x[1:], x[0], sharding=place),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple),
    )
    around = (lambda f: f) if by is None else functools.partial(jax.grad, argnums=by)
    compiled = jax.jit(around(ab.bounded(function, "1GiB"))).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 1024 * MiB


def llama_gradient(wrap):
    config = llama.Config(24, 256, 768, 4, 4, 4096)
    place = backend.single_device(compile_only("Tesla T4"))
    shapes = llama.shapes(config, jnp.float32), jax.ShapeDtypeStruct((1, 1025), "int32")
    function = wrap(lambda weights, ids: llama.loss(config, weights, ids, jnp.float32))
    args = jax.tree.map(lambda x: x.update(sharding=place), shapes)
    return jax.jit(jax.value_and_grad(function)).trace(*args)


def temporaries(traced):
    return traced.lower().compile().memory_analysis().temp_size_in_bytes


def multiplications(jaxpr):
    """The model has no `while`, so any is the loop of one iteration around an odd last tile."""
    total = 0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            (axes, _), shape = params["dimension_numbers"][0], equation.invars[0].aval.shape
            total += equation.outvars[0].aval.size * math.prod(shape[axis] for axis in axes)
        total += params.get("length", 1) * sum(map(multiplications, core.jaxprs_in_params(params)))
    return total


def test_a_deep_model_needs_no_more_than_with_checkpoints_and_can_do_with_half(monkeypatch):
    with monkeypatch.context() as patch:
        for name, static in ("_attention", (0, 2, 4, 5, 6)), ("_feed_forward", 1):
            patch.setattr(llama, name, jax.checkpoint(getattr(llama, name), static_argnums=static))
        by_hand = multiplications(jaxprs.pruned(llama_gradient(lambda f: f).jaxpr)[0].jaxpr)
    budget = 117 * MiB  # what such checkpoints need if each takes in its normalisation too
    counts, real = [], primitive.rewritten

    def rewritten(jaxpr, *rest):
        function = real(jaxpr, *rest)
        lowered = jax.make_jaxpr(function)(*jaxpr.in_avals) if function else jaxpr
        counts.append(multiplications(lowered.jaxpr))
        return function

    monkeypatch.setattr(primitive, "rewritten", rewritten)
    assert temporaries(llama_gradient(lambda f: ab.bounded(f, budget))) <= budget
    assert sum(counts) <= by_hand
    assert temporaries(llama_gradient(lambda f: ab.bounded(f, budget // 2))) <= budget // 2
