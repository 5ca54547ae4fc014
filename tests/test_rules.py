"""Every tiling of every splitting rule gives tiles that together equal the whole."""

import contextlib
import functools
import gc
import itertools
import os
import zlib
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive

from accelbuf.compat import meshes
from accelbuf.hardware import CPU
from accelbuf.planning.ir import importing, primitives
from accelbuf.planning.ir.graph import Graph, Op, operands, read
from accelbuf.planning.passes.canonical import canonical
from accelbuf.planning.passes.simplifying import with_known_starts
from accelbuf.planning.passes.splitting.agenda import Agenda
from accelbuf.planning.passes.splitting.choices import choices
from accelbuf.planning.passes.splitting.loops import loop_of
from accelbuf.planning.passes.streaming import streamed
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.decompositions import DECOMPOSITIONS
from accelbuf.planning.rules.splits import RULES, tilings_of
from accelbuf.planning.rules.updates import nan_if
from cutting import graph_for, interpret
from generators import GENERATORS, Draw
from support import assert_close, host, run_python

ROUNDS = 25 if os.environ.get("HYPOTHESIS_PROFILE") == "soak" else 1
QUICK = {"xla_backend_optimization_level": 0}  # to compile
AMPLE = Costs(CPU, 2**40)
REFUSED = TypeError, ValueError, NotImplementedError, ZeroDivisionError, DeprecationWarning
RICH = ("gather", "scatter", "scatter-add", "conv_general_dilated", "scan", "while", "dot_general")

# A sweep is right only away from its ends, so test_parts.py checks it with them, as a whole loop.
GENERATED = set(RULES) - {"sweep", primitives.NAN_IF}
MADE_BY = {"streaming": streamed, "unmerged": canonical}  # the passes that make our own operations
# Primitives that are implemented in JAX code, or that only wrap a jaxpr.
WRAPPERS = {"call", "composite", "compute_on", "custom_linear_solve", "custom_vmap_call"}
WRAPPERS |= {"device_put", "eval_jaxpr", "linear_call", "remat_opt", "xla_metadata_call"}


@functools.cache
def installed():
    """Newer JAX keeps `random_gamma_grad`, but traces the function of that name to other ones."""
    gc.unfreeze()  # or the primitives are not listed
    names = {item.name for item in gc.get_objects() if issubclass(type(item), Primitive)}
    gc.freeze()
    assert "dot_general" in names
    traced = {op.name for op in graph_for(jax.lax.random_gamma_grad, 1.0, 1.0).ops}
    return names - {"random_gamma_grad"} | traced


def cases(name):
    """Graphs, their arguments, and an operation of that name in each that has tilings."""
    draw, failures = Draw(zlib.crc32(name.encode())), 0
    while failures < 200:
        graph = Graph([], [], [])
        with contextlib.suppress(*REFUSED):
            function, *args = GENERATORS[name](draw)
            jax.jit(function).lower(*args)
            graph = with_known_starts(graph_for(function, *args))
        if rewrite := MADE_BY.get(RULES[name].tilings.__module__.rpartition(".")[2]):
            graph = rewrite(graph, Costs(CPU, 0))
        found = [op for op in graph.ops if op.name == name and tilings_of(op)]
        failures = 0 if found else failures + 1
        if found:
            yield function, graph, args, draw.pick(found), draw


def in_tiles(op, draw):
    """For each tiling, a graph that runs only `op` as a loop, with tiles of any size."""
    alone = Graph(operands([op]), [op], op.outputs)
    agenda = Agenda(alone, set())
    for choice in choices(op, agenda, AMPLE):
        uneven = replace(
            choice,
            tiles=draw.pick([1.5, 2, 2.4, 3.3]),
            assembled=draw.pick([choice.assembled, frozenset()]),
        )
        yield Graph(alone.inputs, loop_of(uneven, agenda.producer), alone.outputs)


@pytest.mark.parametrize("flag", [False, True])
def test_tiles_of_nan_if(flag):
    """No JAX function traces to it, so it has no generator."""
    table = np.float32([[1, np.inf, -0.0], [-np.inf, np.nan, 2]] * 3)
    graph = graph_for(lambda table, flag: -table, table, np.bool_(flag))
    op = Op(primitives.NAN_IF, tuple(graph.inputs), tuple(graph.outputs), function=nan_if)
    loops = list(in_tiles(op, Draw(0)))
    assert loops
    for loop in loops:
        wanted = np.where(flag & np.isfinite(table), np.nan, table)
        np.testing.assert_array_equal(interpret(loop, table, np.bool_(flag))[0], wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(GENERATED))
@pytest.mark.every_jax
def test_tiles_equal_the_whole(name):
    own = name in ("identity", "shifted_sum", "shifted_dot", "centred_squares", "unmerged")
    if not own and name not in installed():
        pytest.skip("this JAX has no such primitive")
    count = ROUNDS * (1 if name in primitives.ELEMENTWISE else 8 if name in RICH else 3)
    ran = 0
    for function, graph, args, op, draw in itertools.islice(cases(name), count):
        loops = list(in_tiles(op, draw))

        def both(*args, graph=graph, op=op, loops=loops):
            known = dict(zip(graph.inputs, args, strict=True))
            for each in graph.ops:
                known.update(zip(each.outputs, each.apply(read(known, each.inputs)), strict=True))
            tiles = [interpret(loop, *read(known, loop.inputs)) for loop in loops]
            return read(known, op.outputs), tiles, read(known, graph.outputs)

        whole, tiles, results = jax.jit(both, compiler_options=QUICK)(*args)
        if own:
            assert_close(results, jax.tree.leaves(jax.jit(function)(*args)), 1e-3)
        for found in tiles:
            is_narrow = any(value.dtype == jnp.bfloat16 for value in op.inputs + op.outputs)
            pair = host((found, whole))
            if (
                name == "centred_squares"
            ):  # its mean is in two parts, of which only the sum is fixed
                pair = [[pivot + rest, squares] for pivot, rest, squares in pair]
            pair = jax.tree.map(np.zeros_like, pair) if name == "empty" else pair  # arbitrary
            assert_close(*pair, 2**-6 if is_narrow else 1e-4)
        ran += len(loops)
    assert ran > 0


def test_every_rule_has_a_generator():
    assert sorted(GENERATED - set(GENERATORS)) == []


def test_every_primitive_of_this_jax_is_classified():
    script = """
        import gc, jax, jax.scipy.linalg, jax.scipy.special, jax.experimental.sparse
        from jax.extend.core import Primitive
        print(*{item.name for item in gc.get_objects() if issubclass(type(item), Primitive)})
    """
    kinds = RULES, DECOMPOSITIONS, primitives.LIMITS, WRAPPERS, primitives.CHECKPOINTS, meshes.CASTS
    assert sorted(set(run_python(script).split()).difference(*kinds, importing.CALLS)) == []


def test_a_parameter_that_a_rule_does_not_know_means_no_split():
    (op,) = graph_for(jnp.negative, np.ones(8)).ops
    assert tilings_of(op) and not tilings_of(replace(op, params={"rounding": "stochastic"}))


def test_another_librarys_primitive_does_not_get_the_rule_of_its_namesake():
    namesake = Primitive("neg")
    namesake.def_abstract_eval(lambda x: x)
    assert not tilings_of(*graph_for(namesake.bind, np.ones(8)).ops)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_only_default_keys_are_independent(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), 8)
    graph = graph_for(jax.vmap(lambda key: jax.random.bits(jax.random.fold_in(key, 1), (4,))), keys)
    assert not any(
        tilings_of(op) for op in graph.ops if op.name in ("random_bits", "random_fold_in")
    )


@pytest.mark.parametrize("method", [None, "broadcast_all", "expand_dims"])
def test_a_callback_is_split_only_along_what_vmap_gave_it(method):
    def centred(x):
        return jax.pure_callback(lambda x: x - x.mean(), jax.typeof(x), x, vmap_method=method)

    x = np.ones((4, 6, 8), "f")
    assert not tilings_of(*graph_for(centred, x).ops)
    if method:
        (op,) = graph_for(jax.vmap(centred), x).ops
        assert [tiling.outputs for tiling in tilings_of(op)] == [(0,)]
