"""The primitive behind `ab.bounded`. It holds a jaxpr, which is planned only when it is lowered.

Its JVP, transpose and batching rules bind the same primitive around the transformed function.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from accelbuf.bounding.lowering import Bound, rewritten
from accelbuf.compat import effects, jaxprs, meshes
from accelbuf.compat.lowering import per_device, target_of
from accelbuf.errors import UsageError
from accelbuf.planning.ir.primitives import BOUNDED

_bounded: Any = core.Primitive(BOUNDED)
_bounded.multiple_results = True


def call(function: Callable[..., Sequence[Any]], arrays: Sequence[Any], bound: Bound) -> list[Any]:
    """Traces `function` and binds the primitive. Closed-over arrays and tracers become operands."""
    jaxpr, constants = jaxprs.with_constants_first(function, arrays)
    return bind(jaxpr, [*constants, *arrays], bound)


def bind(jaxpr: Any, arrays: Sequence[Any], bound: Bound) -> list[Any]:
    if effects.has_collectives(jaxpr) or (jaxpr.effects and jaxprs.is_manual(jaxpr)):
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
    """The JVP rule. Usually the tangents get a bounded call of their own, which reruns the primal.

    Both calls come from one linearisation. So, as in JAX, a custom rule also gives the primal
    results, and each effect belongs to just one of the calls.
    """
    moving = [at for at, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    directions, run = [tangents[at] for at in moving], core.jaxpr_as_fun(jaxpr)
    varying: list[int] = []  # indices of the results that have a non-zero tangent

    def along(point: Sequence[Any], *own: Any) -> list[Any]:
        results = run(*_filled(point, moving, own))
        varying[:] = _perturbed(results)
        return list(results)

    def linearised(*point: Any) -> tuple[list[Any], Any]:
        return jax.linearize(functools.partial(along, point), *(point[at] for at in moving))

    def derivative(*arrays: Any) -> list[Any]:
        point, own = arrays[: len(primals)], arrays[len(primals) :]
        if first.effects:  # the primal call has run the effects, so suppress them here
            linear = effects.quietly(lambda *point: linearised(*point)[1], point)
            found = linear(*own)
        else:
            starts = tuple(point[at] for at in moving)
            found = jax.jvp(functools.partial(along, point), starts, own)[1]
        return [found[at] for at in varying]

    def with_zeros(outputs: Sequence[Any], found: Sequence[Any]) -> tuple[Any, Any]:
        zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]
        return outputs, _filled(zeros, varying, found[: len(varying)])

    if jaxprs.is_linearizing(directions) and _can_scale_later(jaxpr, directions, bound):
        return with_zeros(*_with_gradient(along, primals, moving, directions, bound))
    first, constants = jaxprs.with_constants_first(lambda *point: linearised(*point)[0], primals)
    if effects.can_be_silenced(first):
        alone = replace(bound, name=f"{bound.name} (whose derivative needs more)")
        outputs = bind(jaxprs.pruned(first)[0], [*constants, *primals], alone)
        found = call(derivative, [*primals, *directions], bound) if varying else []
    else:  # its effects must not run twice, so JAX differentiates it as written, with no bound
        starts = [primals[at] for at in moving]
        outputs, every = jax.jvp(functools.partial(along, primals), starts, directions)
        found = [every[at] for at in varying]
    return with_zeros(outputs, found)


def _can_scale_later(jaxpr: Any, directions: Any, bound: Bound) -> bool:
    """Whether the gradient may be computed with the value, and scaled by its cotangent afterwards.

    That is wrong for a custom rule that is not linear, and in float16, where a loss is scaled so
    that its gradient does not underflow. The gradient is live until then, so must fit the budget.
    """
    losses = [aval for aval in jaxpr.out_avals if jnp.issubdtype(aval.dtype, jnp.inexact)]
    if len(losses) != 1 or losses[0].shape or jaxpr.effects:
        return False
    if bound.budget and sum(x.size * x.dtype.itemsize for x in directions) > bound.budget:
        return False
    types = {losses[0].dtype, *(x.dtype for x in directions)}
    for equation in jaxprs.equations(jaxpr):
        if re.search("custom_vjp|custom_lin|while", equation.primitive.name):
            return False
        types.update(getattr(each.aval, "dtype", jnp.int32) for each in equation.outvars)
    inexact = {str(dtype) for dtype in types if jnp.issubdtype(dtype, jnp.inexact)}
    return inexact <= {"bfloat16", "float32", "float64"} and not jaxprs.is_manual(jaxpr)


def _with_gradient(
    along: Callable[..., list[Any]],
    primals: Any,
    moving: Sequence[int],
    directions: Any,
    bound: Bound,
) -> tuple[list[Any], list[Any]]:
    """Computes the results, and the tangent of the one float result, in a single bounded call."""

    def both(*point: Any) -> list[Any]:
        def scalar(own: Any) -> tuple[Any, list[Any]]:
            return next(filter(jaxprs.has_tangent, results := along(point, *own))), results

        gradient, results = jax.grad(scalar, has_aux=True)([point[at] for at in moving])
        return [*gradient, *results]

    made = call(both, primals, bound)
    gradient, results = made[: len(moving)], made[len(moving) :]
    dtype = next(filter(jaxprs.has_tangent, results)).dtype
    wide = jnp.promote_types(dtype, jnp.float32)
    terms = (jnp.sum(a * b, dtype=wide) for a, b in zip(gradient, directions, strict=True))
    return results, [functools.reduce(jnp.add, terms).astype(dtype)]


def _perturbed(arrays: Sequence[Any]) -> list[int]:
    """The indices of the arrays that have a non-zero tangent under the innermost derivative.

    The others must stay symbolic zeros: a real zero times an infinite slope is NaN.
    """
    found: list[int] = []

    def rule(primals: Any, tangents: Any) -> tuple[tuple[()], tuple[()]]:
        zero = jax.custom_derivatives.SymbolicZero
        found[:] = [at for at, tangent in enumerate(tangents) if type(tangent) is not zero]
        return (), ()

    probe: Any = jax.custom_jvp(lambda *_: ())
    probe.defjvp(rule, symbolic_zeros=True)
    probe(*arrays)
    return [at for at in found if jaxprs.has_tangent(arrays[at])]


def _transpose(cotangents: Any, *arrays: Any, jaxpr: Any, bound: Bound) -> list[Any]:
    given = [at for at, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]
    known = [at for at, array in enumerate(arrays) if not ad.is_undefined_primal(array)]
    # An argument that no result with a cotangent depends on keeps a symbolic zero.
    linear = [at for at in jaxprs.pruned(jaxpr, given)[1] if at not in known]

    def transposed(*own: Any) -> list[Any]:
        unused = [at for at in range(len(arrays)) if at not in known and at not in linear]
        point = _filled(arrays, known, own[: len(known)])
        point = _filled(point, unused, [ad.zeros_like_aval(arrays[at].aval) for at in unused])

        def along(*directions: Any) -> list[Any]:
            results = core.jaxpr_as_fun(jaxpr)(*_filled(point, linear, directions))
            return [results[at] for at in given]

        like = [arrays[at].aval for at in linear]
        return list(jax.linear_transpose(along, *like)(list(own[len(known) :])))

    operands = [*(arrays[at] for at in known), *(cotangents[at] for at in given)]
    found = call(transposed, operands, bound) if linear else []
    return _filled([None] * len(arrays), linear, found)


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


def _to_lojax(*arrays: Any, jaxpr: Any, bound: Bound) -> list[Any]:
    """Expands high-level primitives in the jaxpr, such as `interp`'s, when newer JAX asks."""
    return call(
        core.jaxpr_as_fun(jaxprs.low_level(core.jaxpr_as_fun(jaxpr), arrays)), arrays, bound
    )


def _lower(context: Any, *values: Any, jaxpr: Any, bound: Bound) -> Any:
    with per_device(context, jaxprs.is_manual(jaxpr) or meshes.explicit_devices(jaxpr) == 1) as own:
        function = rewritten(jaxpr, bound, target_of(own)) or core.jaxpr_as_fun(jaxpr)
        return mlir.lower_fun(function, multiple_results=True)(own, *values)


@functools.lru_cache(maxsize=64)
def _jitted(jaxpr: Any, bound: Bound) -> Any:
    return jax.jit(lambda *arrays: bind(jaxpr, arrays, bound))


def _run(*arrays: Any, jaxpr: Any, bound: Bound) -> Any:
    with jax.disable_jit(False):
        return _jitted(jaxpr, bound)(*arrays)


_bounded.def_impl(_run)
_bounded.def_effectful_abstract_eval(
    lambda *_, jaxpr, bound: (jaxpr.out_avals, effects.outward(jaxpr))
)
_bounded.to_lojax = _to_lojax
ad.primitive_jvps[_bounded] = _jvp
ad.primitive_transposes[_bounded] = _transpose
batching.fancy_primitive_batchers[_bounded] = _batch
mlir.register_lowering(_bounded, _lower)
