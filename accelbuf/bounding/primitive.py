"""A primitive that holds a function until it is lowered, so that what runs is what gets planned.

Each transformation of it is the same primitive around the transformed function.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from accelbuf.bounding.lowering import Bound, lowered
from accelbuf.compat import jaxprs
from accelbuf.compat.lowering import per_device, target_of
from accelbuf.errors import UsageError
from accelbuf.planning.ir.primitives import BOUNDED

_bounded = core.Primitive(BOUNDED)
_bounded.multiple_results = True


def call(function: Callable[..., Sequence[Any]], arrays: Sequence[Any], bound: Bound) -> list[Any]:
    """The function may close over arrays, and over another transformation's tracers."""
    jaxpr, constants = jaxprs.with_constants_first(function, arrays)
    return bind(jaxpr, [*constants, *arrays], bound)


def bind(jaxpr: Any, arrays: Sequence[Any], bound: Bound) -> list[Any]:
    if jaxpr.effects:
        raise UsageError(
            f"{bound.name} works across a mapped axis: by a collective such as psum, by an effect, "
            "or by closing over an array that it is differentiated by. Give ab.bounded the part "
            "before that, with all its arrays as arguments; or the whole of the mapped function."
        )
    return list(_bounded.bind(*arrays, jaxpr=jaxpr, bound=bound))


def _filled(given: Sequence[Any], positions: Sequence[int], items: Sequence[Any]) -> list[Any]:
    found = dict(zip(positions, items, strict=True))
    return [found.get(at, old) for at, old in enumerate(given)]


def _jvp(primals: Any, tangents: Any, *, jaxpr: Any, bound: Bound) -> tuple[Any, Any]:
    """The tangents have a call of their own, which runs the function again and so saves nothing."""
    outputs, run = bind(jaxpr, primals, bound), core.jaxpr_as_fun(jaxpr)
    moving = [at for at, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    smooth = [at for at, x in enumerate(outputs) if jaxprs.has_tangent(x)]

    def derivative(*arrays: Any) -> list[Any]:
        point, directions = arrays[: len(primals)], arrays[len(primals) :]

        def along(*own: Any) -> list[Any]:
            results = run(*_filled(point, moving, own))
            return [results[at] for at in smooth]

        return list(jax.jvp(along, tuple(point[at] for at in moving), directions)[1])

    found = call(derivative, [*primals, *(tangents[at] for at in moving)], bound)
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]
    return outputs, _filled(zeros, smooth, found)


def _transpose(cotangents: Any, *arrays: Any, jaxpr: Any, bound: Bound) -> list[Any]:
    linear = [at for at, array in enumerate(arrays) if ad.is_undefined_primal(array)]
    known = [at for at in range(len(arrays)) if at not in linear]
    given = [at for at, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]

    def transposed(*own: Any) -> list[Any]:
        point = _filled(arrays, known, own[: len(known)])

        def along(*directions: Any) -> list[Any]:
            results = core.jaxpr_as_fun(jaxpr)(*_filled(point, linear, directions))
            return [results[at] for at in given]

        like = [arrays[at].aval for at in linear]
        return list(jax.linear_transpose(along, *like)(list(own[len(known) :])))

    operands = [*(arrays[at] for at in known), *(cotangents[at] for at in given)]
    return _filled([None] * len(arrays), linear, call(transposed, operands, bound))


def _batch(axis: Any, arrays: Any, axes: Any, *, jaxpr: Any, bound: Bound) -> tuple[Any, Any]:
    if all(each is None for each in axes):
        return bind(jaxpr, arrays, bound), [None] * len(jaxpr.out_avals)
    batched: list[int] = []

    def one(*own: Any) -> tuple[list[Any], list[Any]]:
        results = core.jaxpr_as_fun(jaxpr)(*own)
        batched[:] = [at for at, x in enumerate(results) if jaxprs.is_batched(x)]
        shared = [None if at in batched else x for at, x in enumerate(results)]
        return [results[at] for at in batched], shared

    def every(*own: Any) -> list[Any]:
        mapped = jax.vmap(one, tuple(axes), (0, None), spmd_axis_name=axis.spmd_name)
        results, shared = mapped(*own)
        return _filled(shared, batched, results)

    results = call(every, arrays, bound)
    return results, [0 if at in batched else None for at in range(len(results))]


def _lower(context: Any, *values: Any, jaxpr: Any, bound: Bound) -> Any:
    with per_device(context, jaxprs.is_manual(jaxpr)) as own:
        function = lowered(jaxpr, bound, target_of(own))
        return mlir.lower_fun(function, multiple_results=True)(own, *values)


@functools.lru_cache(maxsize=64)
def _jitted(jaxpr: Any, bound: Bound) -> Any:
    return jax.jit(lambda *arrays: bind(jaxpr, arrays, bound))


def _run(*arrays: Any, jaxpr: Any, bound: Bound) -> Any:
    with jax.disable_jit(False):
        return _jitted(jaxpr, bound)(*arrays)


_bounded.def_impl(_run)
_bounded.def_abstract_eval(lambda *_, jaxpr, bound: jaxpr.out_avals)
ad.primitive_jvps[_bounded] = _jvp
ad.primitive_transposes[_bounded] = _transpose
batching.fancy_primitive_batchers[_bounded] = _batch
mlir.register_lowering(_bounded, _lower)
