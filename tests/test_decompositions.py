"""Each decomposition against the primitive that it stands for."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.lax import linalg

from accelbuf.hardware import CPU
from accelbuf.planning.passes.canonical import canonical
from accelbuf.planning.passes.splicing import decomposed
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.decompositions import DECOMPOSITIONS
from accelbuf.planning.rules.decompositions.random import counters
from cutting import graph_for
from generators import Draw
from support import assert_close, assert_same_bits, host, random

D = Draw(0)
TIES = D.array((1003,), np.float32, special=True)
TIES[::50] = -np.float32(np.nan)
KEY = jax.random.key(7)
COMPLEX = (random(9, 9) + 1j * random(9, 9, seed=1)).astype(np.complex64)
PLACES = np.stack([D.rng.integers(0, 6, 40), D.rng.integers(0, 8, 40)], 1).astype(
    "i"
)  # and padding


def coordinates(data):
    return sparse.BCOO((data, PLACES), shape=(5, 7))


def dot(numbers):
    return lambda data, x: sparse.bcoo_dot_general(
        coordinates(data), x, dimension_numbers=(numbers, ((), ()))
    )


def halvings(x):
    return lax.while_loop(lambda s: s[1] > 0.01, lambda s: (s[0] + 1, s[1] / 2), (0, abs(x)))


def windows(offsets, collapsed, axis, sizes, mode):
    numbers = lax.GatherDimensionNumbers(offsets, collapsed, (axis,))
    return lambda x, starts: lax.gather(x, starts, numbers, sizes, mode=mode)


def pooling_gradient(*pooling):
    return jax.grad(lambda x: jnp.sin(lax.reduce_window(x, *pooling)).sum())


def ragged_loss(x, w, sizes):
    return jnp.sin(lax.ragged_dot(x, w, sizes)).sum()


def raw_qr(a):
    reflectors, scales = jnp.linalg.qr(a, mode="raw")
    return reflectors.mT, scales


def reflected(left, transpose, a, c):
    has_it = hasattr(linalg, "ormqr")
    return linalg.ormqr(*raw_qr(a), c, left=left, transpose=transpose) if has_it else c


STARTS = np.array([[0, 2, -1], [7, 3, 2**31 - 1]])[..., None]
EXACT = {
    "sort": [
        (jnp.sort, TIES),
        (jnp.argsort, TIES[None]),
        (jnp.argsort, D.array((4096,), np.bool_)),
        (jnp.sort, np.repeat(np.int8([127, -128, 0]), 200)),
        (jnp.sort, np.arange(2000, dtype="u4")[::-1]),
        (
            lambda *xs: lax.sort(xs, num_keys=2),
            TIES.astype(jnp.bfloat16),
            D.array((1003,), "i"),
            random(1003),
        ),
        (jnp.argsort, D.array((700,), np.complex64)),
    ],
    "top_k": [
        (lambda x: lax.top_k(x, 900), x)
        for x in (TIES, D.array((999,), "i1"), D.array((999,), "u4"))
    ],
    "random_bits": [
        *(
            (functools.partial(jax.random.bits, shape=(3, 1, 5), dtype=t), KEY)
            for t in ("u1", "u2", "u4")
        ),
        (jax.vmap(lambda key: jax.random.normal(key, (7,))), jax.random.split(KEY, 3)),
        (jax.random.bits, KEY),
    ],
    "random_split": [(lambda key: jax.random.split(key, (4, 3)), KEY)],
    "split": [(lambda x: jnp.split(x, [2, 2, 7], 1), random(2, 9))],
    "unstack": [(lambda x: jnp.unstack(x, axis=1), random(2, 3))],
    "tile": [(lambda x: jnp.tile(x, (3, 2)), random(2, 3))],
    "pad": [(lambda x: lax.pad(x, 7.0, [(1, -2, 2), (-1, 0, 1), (2, 1, 0)]), random(3, 4, 2))],
    "dynamic_update_slice": [
        (lax.dynamic_update_slice, random(9, 4), random(5, 3), at)
        for at in (np.int32([2, 0]), np.int32([-2, 7]), np.uint32([2**32 - 1, 1]))
    ],
    "gather": [
        (windows(offsets, collapsed, axis, sizes, mode), random(9, 4, 7), STARTS.astype(dtype))
        for mode, dtype in (("clip", "i"), ("fill", "i"), ("fill", "u4"), ("clip", "i1"))
        for offsets, collapsed, axis, sizes in (
            ((2, 3, 4), (), 0, (3, 4, 7)),
            ((0, 2), (0,), 2, (1, 2, 5)),
            ((0, 1, 4), (), 1, (2, 1, 7)),
        )
    ]
    + [
        (
            jax.vmap(lambda x, at: lax.dynamic_slice(x, at, (2, 3)), (None, 0)),
            random(5, 6),
            STARTS.reshape(3, 2).astype("i"),
        )
    ],
    "while": [(jax.vmap(halvings), random(9))],
}
SOLVES = [
    dict(
        zip(
            ("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"),
            flags,
            strict=True,
        )
    )
    for flags in itertools.product([False, True], repeat=5)
]
CLOSE = {
    "fft": [
        (jnp.fft.fftn, random(3, 4, 5)),
        (jnp.fft.ifft2, COMPLEX),
        (jnp.fft.rfft2, random(2, 6, 7)),
        (lambda x: jnp.fft.irfft2(x, (9, 17)), COMPLEX),
        *((f, random(2, n)) for f in (jnp.fft.fft, jnp.fft.ifft, jnp.fft.rfft) for n in (60, 61)),
        *((functools.partial(jnp.fft.irfft, n=n), COMPLEX.reshape(-1)) for n in (60, 61)),
        (jnp.fft.fft, random(100_003)),
    ],
    "cholesky": [
        (lambda a: jnp.linalg.cholesky(a @ a.conj().mT + jnp.eye(9)), COMPLEX[None]),
        (
            functools.partial(linalg.cholesky, symmetrize_input=False),
            random(7, 7) + 9 * np.eye(7, dtype="f"),
        ),
        (jnp.linalg.cholesky, np.diag(np.float32([1, 1, 1, -1, 1]))),
    ],
    "triangular_solve": [
        (
            lambda a, b: [linalg.triangular_solve(a, b, **each) for each in SOLVES],
            COMPLEX / 4 + 2 * np.eye(9, dtype="f"),
            COMPLEX,
        ),
    ],
    "lu": [(linalg.lu, x) for x in (random(9, 9), random(1, 11, 5), random(4, 9), COMPLEX)],
    "qr": [(jnp.linalg.qr, x) for x in (random(101, 5), random(64, 1), COMPLEX.reshape(27, 3))],
    "geqrf": [(raw_qr, x) for x in (random(101, 5), random(1, 64, 1), COMPLEX.reshape(27, 3))],
    "householder_product": [
        (lambda a: linalg.householder_product(*raw_qr(a)), x)
        for x in (random(101, 5), COMPLEX.reshape(27, 3))
    ],
    "ormqr": [
        (functools.partial(reflected, left, transpose), x, c if left else c.T)
        for left, transpose in itertools.product([False, True], repeat=2)
        for x, c in [(random(101, 5), random(101, 2)), (COMPLEX.reshape(27, 3),) * 2]
    ],
    "unmerged": [
        (
            jax.vmap(functools.partial(linalg.triangular_solve, left_side=True), (None, 0)),
            random(9, 9) / 4 + 2 * np.eye(9, dtype="f"),
            random(4, 9, 8),
        )
    ],
    "svd": [
        (functools.partial(jnp.linalg.svd, full_matrices=False), random(101, 5)),
        (
            lambda a: (lambda u, s, v: (u * s) @ v)(*jnp.linalg.svd(a, False)),
            COMPLEX.reshape(3, 27),
        ),
        (functools.partial(jnp.linalg.svd, compute_uv=False), random(4, 90)),
    ],
    "bcoo_dot_general": [
        (dot(((1,), (0,))), random(40), random(7)),
        (dot(((0,), (1,))), random(40), random(3, 5, 2)),
        (dot(((1, 0), (0, 1))), random(40), random(7, 5)),
        (dot(((), ())), random(40), random(2)),
    ],
    "bcoo_dot_general_sampled": [
        (jax.grad(lambda data, x: ((coordinates(data) @ x) ** 2).sum()), random(40), x)
        for x in (random(7), random(7, 3))
    ],
    "select_and_scatter_add": [
        (pooling_gradient(*case), np.round(random(2, 9, 8)))  # with ties
        for case in (
            (-np.inf, lax.max, (1, 3, 3), (1, 2, 2), "SAME"),
            (np.inf, lax.min, (1, 2, 3), (1, 3, 1), "VALID"),
            (-np.inf, lax.max, (2, 1, 4), (1, 1, 3), ((0, 1), (0, 0), (2, 3))),
        )
    ],
    "bcoo_todense": [(lambda data: coordinates(data).todense(), random(40))],
    "bcsr_dot_general": [
        (
            lambda a, x: sparse.BCSR.fromdense(a, nse=30) @ x,
            np.float32([[0], [1], [1], [0], [1]]) * random(5, 7),
            random(7, 2),
        ),
    ],
    "conv_general_dilated": [
        (
            lambda x, k: lax.conv_transpose(x, k, (2, 3), "SAME"),
            random(1, 4, 5, 2),
            random(3, 3, 2, 1),
        ),
    ],
    "ragged_dot_general": [
        (function, random(90, 6), random(4, 6, 5), np.int32(sizes))
        for function in (lax.ragged_dot, jax.grad(ragged_loss, (0, 1)))
        for sizes in ([20, 0, 69, 1], [0, 3, 0, 40])  # the second leaves rows in no group
    ],
    "scan": [
        (
            lambda w, xs: lax.map(lambda x: (jnp.tanh(x @ w), w[0]), xs),
            random(40, 40),
            random(3, 40),
        )
    ],
}


def in_parts(name, function, args):
    """The function's results, with each operation of that name decomposed once."""
    graph = graph_for(function, *args)
    graph = canonical(graph, Costs(CPU, 4096)) if name == "unmerged" else graph
    found = {op: decomposed(op, Costs(CPU, 4096)) for op in graph.ops if op.name == name}
    if not found:
        pytest.skip("this JAX has no such primitive")
    assert None not in found.values()
    return jax.jit(graph.rewritten(found.get).evaluate)(*args)


def each_of(table):
    return [
        pytest.param(name, *case[:1], case[1:], id=f"{name}-{at}")
        for name in table
        for at, case in enumerate(table[name])
    ]


@pytest.mark.parametrize(("name", "function", "args"), each_of(EXACT))
@pytest.mark.slow
@pytest.mark.every_jax
def test_the_same_bits(name, function, args):
    assert_same_bits(in_parts(name, function, args), jax.jit(function)(*args))


@pytest.mark.parametrize(("name", "function", "args"), each_of(CLOSE))
@pytest.mark.slow
@pytest.mark.every_jax
def test_the_same_to_rounding(name, function, args):
    wanted = jax.tree.leaves(jax.jit(function)(*args))
    assert_close(host(in_parts(name, function, args)), host(wanted))


def test_every_decomposition_has_a_case():
    assert set(DECOMPOSITIONS) == {*EXACT, *CLOSE}


def test_draws_of_64_bits(x64):
    draw = functools.partial(jax.random.normal, shape=(5, 3), dtype=np.float64)
    assert_same_bits(in_parts("random_bits", draw, [KEY]), jax.jit(draw)(KEY))


def test_counters_go_past_32_bits():
    shape = (70_001, 3_000_000_019, 65_537)
    indices = [np.append(D.rng.integers(0, size, 99), size - 1) for size in shape]
    high, low = counters([jnp.asarray(each.astype(np.uint32)) for each in indices], shape)
    wanted = [
        (int(i) * shape[1] + int(j)) * shape[2] + int(k) for i, j, k in zip(*indices, strict=True)
    ]
    assert [int(a) << 32 | int(b) for a, b in zip(high, low, strict=True)] == wanted
