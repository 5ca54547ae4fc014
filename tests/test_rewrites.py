"""Each rewrite of the canonical form against the graph as it was written."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from accelbuf.hardware import CPU
from accelbuf.planning.ir.control import graphs_in
from accelbuf.planning.ir.folding import Constants
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.ir.patterns import made_by, matches, named
from accelbuf.planning.passes.canonical import canonical
from accelbuf.planning.passes.factorising import factorised
from accelbuf.planning.passes.layouts import with_batches_first
from accelbuf.planning.rules.costs import Costs
from cutting import graph_for
from generators import MODES, Draw
from support import assert_close, host, random

pytestmark = pytest.mark.every_jax

NO_ROOM = Costs(CPU, 0)  # so that every value counts as large
QUICK = {"xla_backend_optimization_level": 0}
ROWS = 24


def names(graph):
    inner = (without_calls(each) for op in graph.ops for each in graphs_in(op))
    return {op.name for op in graph.ops}.union(*map(names, inner))


def rewritten(function, *args, rewrite=canonical, costs=NO_ROOM, tolerance=0):
    """The names of the new graph's operations, once its results have been checked."""
    graph = graph_for(function, *args)
    new = rewrite(graph, costs)
    both = jax.jit(lambda *xs: (new.evaluate(*xs), graph.evaluate(*xs)), compiler_options=QUICK)
    assert_close(*host(both(*args)), tolerance)
    return names(new)


def some_range(d, size, distinct=False):
    """Indices that rise, fall, wrap round, or leave the array at either end."""
    count, start, step = d.int(2, size), d.int(-3, 3), d.pick([1, 1, 2, 3])
    rising = lambda: start + step * jnp.arange(count)  # noqa: E731
    kinds = [
        lambda: abs(rising()[0]) + step * jnp.arange(count),
        lambda: size - 1 - jnp.arange(count),
    ]
    kinds += [lambda: (jnp.arange(count) + 5) % size, lambda: np.arange(size - count, size)]
    others = [rising, lambda: rising()[::-1], lambda: jnp.arange(2 * count) // 2]
    return d.pick(kinds if distinct else kinds + others)


@pytest.mark.parametrize("seed", range(4))
def test_a_gather_by_a_range_is_a_slice(seed):
    d, left = Draw(seed), 0
    for _ in range(10):
        x, mode = d.array((7, 9, 8), special=True), d.pick(MODES[:2])
        first, second = some_range(d, 7), some_range(d, 8)
        forms = [
            lambda x, i, j, mode: jnp.take(x, i(), 0, mode=mode),
            lambda x, i, j, mode: x.at[..., j()].get(mode=mode),
            lambda x, i, j, mode: x.at[i()[:, None], 2:5, j()].get(mode=mode),
            lambda x, i, j, mode: x.at[i(), 3].get(mode=mode),
        ]
        function = functools.partial(d.pick(forms), i=first, j=second, mode=mode)
        left += "gather" in rewritten(function, x)
    assert left <= 3  # some of these indices make too many runs


@pytest.mark.parametrize("seed", range(4))
def test_a_scatter_by_a_range_is_an_update(seed):
    d, left = Draw(seed), 0
    for _ in range(10):
        how, dtype = d.pick(["set", "add", "multiply", "min", "max"]), d.pick(["f", "i", "u1"])
        indices, axis = some_range(d, 9, distinct=how == "set"), d.int(0, 1)
        x = d.array((9, 9), dtype, special=True)
        new = np.moveaxis(d.array((len(indices()), 9), dtype, special=True), 0, axis)

        def update(x, new, indices=indices, axis=axis, how=how):
            return getattr(x.at[(slice(None),) * axis + (indices(),)], how)(new, mode="drop")

        left += any(name.startswith("scatter") for name in rewritten(update, x, new))
    assert left <= 4  # repeated indices stay a scatter


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_a_range_beside_other_indices_is_a_batch(mode):
    def picked(x, labels):
        return x.at[jnp.arange(len(x)), labels].get(mode=mode, fill_value=3).sum()

    args = random(6, 5), np.int32([0, 4, -1, 5, -9, 2**31 - 1])
    rewritten(jax.value_and_grad(picked), *args)
    (gather,) = (x for x in canonical(graph_for(picked, *args), NO_ROOM).ops if x.name == "gather")
    assert gather.params["dimension_numbers"].operand_batching_dims == (0,)


def summing(place, length=ROWS, reverse=False):
    def function(table):
        turn = lambda total, t: (2 * total + place(table, t), None)  # noqa: E731
        return lax.scan(turn, 0 * place(table, 0), jnp.arange(length), reverse=reverse)[0]

    return function


def filling(body, start=1, end=ROWS):
    return lambda table: lax.fori_loop(start, end, body, table)


def counted_while(table):
    turn = lambda state: (state[0] + 1, state[1] / 2 + table[state[0]])  # noqa: E731
    return lax.while_loop(lambda state: state[0] < ROWS, turn, (0, table[0]))[1]


COUNTED = {
    "a row": summing(lambda x, t: x[t]),
    "in reverse": summing(lambda x, t: x[t], reverse=True),
    "from the end": summing(lambda x, t: x[-1 - t]),
    "a column": summing(lambda x, t: x[:, t]),
    "every other": summing(lambda x, t: x[2 * t], ROWS // 2),
    "the one before, which wraps": summing(lambda x, t: x[t] - x[t - 1]),
    "batches": summing(lambda x, t: lax.dynamic_slice_in_dim(x, 3 * t, 3), ROWS // 3),
    "overlapping windows": summing(lambda x, t: lax.dynamic_slice_in_dim(x, t, 4), ROWS - 3),
    "a recurrence": filling(lambda t, x: x.at[t].set(x[t - 1] / 2 + x[t])),
    "a recurrence backwards": filling(lambda t, x: x.at[-1 - t].add(x[-t] / 2)),
    "two steps back": filling(lambda t, x: x.at[t].set(x[t - 1] - x[t - 2]), 2),
    "a part of the rows": filling(lambda t, x: x.at[t].multiply(2), 3, 17),
    "while": counted_while,
}
OTHERS = {
    "past the end": summing(lambda x, t: x[t + 5]),
    "filled past the end": summing(lambda x, t: x.at[t + 5].get(mode="fill", fill_value=7)),
    "dropped past the end": filling(lambda t, x: x.at[t + 5].set(x[t] + 1, mode="drop")),
    "clamped past the end": filling(
        lambda t, x: lax.dynamic_update_index_in_dim(x, x[t], t + 5, 0)
    ),
    "round again": filling(lambda t, x: x.at[t % ROWS].add(1), 0, 2 * ROWS),
    "with the whole table": filling(lambda t, x: x.at[t].set(x[t - 1] + x.max(0))),
    "by data": summing(lambda x, t: x[jnp.argmax(x[t])]),
}


@pytest.mark.parametrize("name", [*COUNTED, *OTHERS])
def test_a_loop_that_indexes_by_its_counter(name):
    function = {**COUNTED, **OTHERS}[name]
    x = Draw(0).array((ROWS, ROWS), "f")
    x[3, :4] = np.nan, np.inf, -np.inf, -0.0
    rewritten(function, x)
    if name in COUNTED:
        (loop,) = (op for op in canonical(graph_for(function, x), NO_ROOM).ops if graphs_in(op))
        assert all(value.type.size < x.size // 2 for value in graphs_in(loop)[0].inputs)
    if name != "while":
        loss = lambda x: jnp.sin(function(x) / 2**20).sum()  # noqa: E731
        rewritten(jax.grad(loss), random(ROWS, ROWS), tolerance=1e-5)


MERGED = {
    "a product": lambda x, w: jnp.tanh(x.reshape(-1, 4) @ w).reshape(3, 5, 4),
    "a gradient": jax.grad(lambda x, w: jnp.sin((x.reshape(-1, 4) @ w).reshape(x.shape)).sum(), 1),
    "a solve": jax.vmap(lambda x, w: lax.linalg.triangular_solve(w + 5, x), (0, None)),
    "a sort": lambda x, w: jnp.sort(x.reshape(15, 4) + w[0], 1).reshape(3, 5, 2, 2),
}
MIXED = {
    "other factors": lambda x, w: (x.reshape(15, 4) @ w).reshape(5, 3, 4),
    "a running sum": lambda x, w: jnp.cumsum(x.reshape(15, 4), 0).reshape(x.shape),
    "a position": lambda x, w: (y := x.reshape(15, 4), (y + y.argmax(0)).reshape(x.shape))[1],
    "a count": lambda x, w: (x.reshape(15, 4) * jnp.arange(15)[:, None]).reshape(x.shape),
    "a square": lambda x, w: (y := x.reshape(15, 4), (y @ y.T @ y).reshape(x.shape))[1],
}


@pytest.mark.parametrize("name", [*MERGED, *MIXED])
def test_axes_that_were_merged(name):
    function, args = {**MERGED, **MIXED}[name], (random(3, 5, 4), random(4, 4))
    rewritten(function, *args, tolerance=1e-5)
    shapes = [
        v.shape for op in canonical(graph_for(function, *args), NO_ROOM).ops for v in op.outputs
    ]
    assert name in MIXED or not any(15 in shape for shape in shapes)


def by_reflectors(a, b):
    raw, scales = jnp.linalg.qr(a, mode="raw")
    if not hasattr(lax.linalg, "ormqr"):
        pytest.skip("this JAX has no ormqr")
    projected = lax.linalg.ormqr(raw.T, scales, b, transpose=True)[: a.shape[1]]
    return jax.scipy.linalg.solve_triangular(raw.T[: a.shape[1]], projected)


def by_qr(a, b):
    q, r = jnp.linalg.qr(a)
    return jax.scipy.linalg.solve_triangular(r, q.T @ b)


def by_svd(a, b):
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    return vh.T @ ((b.T @ u).T / s[:, None])


@pytest.mark.parametrize("solve", [by_qr, by_svd, by_reflectors])
def test_least_squares_never_makes_the_tall_factor(solve):
    args, costs = (random(203, 4), random(203, 2, seed=1)), Costs(CPU, 4096)
    rewritten(solve, *args, rewrite=factorised, costs=costs, tolerance=1e-4)
    graph = canonical(factorised(graph_for(solve, *args), costs), costs)
    assert all(v.shape != (203, 4) for op in graph.ops for v in op.outputs)


def test_channels_are_put_first():
    function = functools.partial(jnp.einsum, "ikc,jkc->ijc")
    args = random(5, 6, 3), random(4, 6, 3)
    found = rewritten(function, *args, rewrite=with_batches_first, tolerance=1e-6)
    assert "optimization_barrier" in found


def test_known_numbers_are_those_that_jax_computes():
    d = Draw(0)
    steps = [
        lambda x: x * 2**30 + 7,
        lambda x: (x - 9) // 4,
        lambda x: (x - 9) % 5,
        lambda x: lax.rem(x - 9, jnp.full_like(x, 4)),
        lambda x: jnp.where(x > 3, -x, abs(x - 5)),
        lambda x: jnp.clip(x, 2, 6)[::-1],
        lambda x: x.astype("i1") * 100,
        lambda x: x.astype("u1") - 7,
        lambda x: jnp.floor((x % 64 + 0.5) * 12 / 24).astype("i"),
        lambda x: (x % 64 / 3 * 3).astype("i"),  # which depends on rounding, so is not worked out
        lambda x: jnp.concatenate([x[5:], x[:5]]),
        lambda x: (x.reshape(3, 4).T + x[:3]).reshape(-1),
    ]
    known = 0
    for chain in ([d.pick(steps) for _ in range(3)] for _ in range(40)):
        function = functools.partial(functools.reduce, lambda x, f: f(x), chain)
        graph = graph_for(lambda function=function: function(jnp.arange(12)))
        if (found := Constants(graph.producers()).of(graph.outputs[0])) is not None:
            assert_close(np.broadcast_to(found[0], 12), host(jax.jit(graph.evaluate)())[0], 0)
            known += 1
    assert known > 20


def test_a_pattern_binds_a_label_to_one_value():
    pattern = made_by("mul", named("x"), made_by("exp", named("x")), commutes=True)

    def count(function):
        graph = graph_for(function, 1.0, 2.0)
        return len(list(matches(pattern, graph.ops[-1], graph.producers())))

    assert count(lambda x, y: x * jnp.exp(x)) == count(lambda x, y: jnp.exp(y) * y) == 1
    assert count(lambda x, y: x * jnp.exp(y)) == count(lambda x, y: x + jnp.exp(x)) == 0


@pytest.mark.parametrize("bad", [1.0, np.nan])
def test_a_guarded_update_becomes_a_where(bad):
    def step(w, g, count):
        def update():
            return w - g / g.var(), lax.cond(count > 2, lambda: count * 0, lambda: count + 1)

        return lax.cond(jnp.isfinite(g).all(), update, lambda: (w, count - 1))

    args = random(8, 4), random(8, 4, seed=1) * bad, np.int32(3)
    assert "cond" not in rewritten(step, *args, tolerance=1e-6)
    assert "cond" in rewritten(lambda w, at: lax.cond(at > 0, jnp.sin, jnp.cos, w), *args[::2])
