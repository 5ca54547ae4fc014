"""How each version of JAX traces, and what it records."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, linear_util
from jax.extend.core import primitives
from jax.interpreters import partial_eval

# The primitives of JAX that only call a jaxpr.
_WRAPPERS = ("call", "composite", "custom_vmap_call", "eval_jaxpr", "linear_call")


def bind(primitive: Any, inputs: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    """Applies a primitive with the parameters that an equation recorded for it."""
    found = primitive.get_bind_params(params)
    functions, keywords = found if isinstance(found, tuple) else ((), found)
    result = primitive.bind(*functions, *inputs, **keywords)
    return list(result) if primitive.multiple_results else [result]


def implementation(primitive: Any, params: Mapping[str, Any], *inputs: Any) -> list[Any]:
    """Applies a primitive's implementation: the jaxpr that it wraps, or else its `impl`."""
    for name in ("call_jaxpr", "call", "callee", "fwd_jaxpr", "jaxpr"):
        if primitive.name in _WRAPPERS and is_jaxpr(params.get(name)):
            jaxpr, constants = open_jaxpr(params[name])
            return list(jax.core.eval_jaxpr(jaxpr, constants, *inputs))
    result = primitive.impl(*inputs, **params)
    return list(result) if primitive.multiple_results else [result]


def discharging(
    function: Callable[..., Sequence[Any]], results: Sequence[Any], *inputs: Any
) -> list[Any]:
    """Calls `function` under a trace, with the references that it makes turned into plain values.

    JAX exports that transformation only as the implementation of Pallas's `run_state`.
    """
    from jax.experimental import pallas

    def write(references: Sequence[Any]) -> None:
        for reference, value in zip(references, function(*inputs), strict=True):
            reference[...] = value

    staged = jax.make_jaxpr(lambda: pallas.run_state(write)([zeros(like) for like in results]))()
    jaxpr, constants = open_jaxpr(staged)
    known = dict(zip(jaxpr.constvars, constants, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        operands = list(map(read, equation.invars))
        if primitive.name == "run_state":
            made = implementation(primitive, params, *operands)
        else:
            made = bind(primitive, operands, params)
        known.update(zip(equation.outvars, made, strict=True))
    return list(map(read, jaxpr.outvars))


def is_sparse(primitive: Any) -> bool:
    return primitive is not None and primitive.name.startswith(("bcoo_", "bcsr_"))


def name_of(primitive: Any) -> str:
    """The name by which rules are found, marked if another library reuses a name such as `sort`."""
    name: str = primitive.name
    return name if _exported().get(name, primitive) is primitive else f"{name} (not JAX's)"


@functools.cache
def _exported() -> dict[str, Any]:
    modules = (jax.lax, jax.lax.linalg, primitives)
    found = (item for module in modules for item in vars(module).values())
    return {item.name: item for item in found if isinstance(item, core.Primitive)}


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Newer JAX has one class for open and closed jaxprs."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def with_constants_first(
    function: Callable[..., Sequence[Any]], arrays: Sequence[Any]
) -> tuple[Any, list[Any]]:
    """Traces `function`, with its constants as leading inputs. Returns the jaxpr and constants."""
    closed = jax.make_jaxpr(function)(*arrays)
    jaxpr, constants = open_jaxpr(closed)
    if not constants:
        return closed, []

    def opened(*operands: Any) -> Any:
        return jax.core.eval_jaxpr(jaxpr, operands[: len(constants)], *operands[len(constants) :])

    return jax.make_jaxpr(opened)(*constants, *arrays), list(constants)


def has_tangent(array: Any) -> bool:
    return bool(jax.typeof(array).to_tangent_aval().dtype != jax.dtypes.float0)


def is_linearizing(tangents: Sequence[Any]) -> bool:
    """Whether a JVP rule has been called for `jax.grad` or its kin, rather than for `jax.jvp`."""
    return all(type(tangent).__name__ == "JaxprTracer" for tangent in tangents)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation of the jaxpr, and of the jaxprs nested in it."""
    for equation in open_jaxpr(jaxpr)[0].eqns:
        yield equation
        for held in filter(is_jaxpr, jax.tree.leaves(list(equation.params.values()))):
            yield from equations(held)


def is_batched(array: Any) -> bool:
    """Whether `array` has a batch axis under the innermost `jax.vmap`."""
    return getattr(array, "batch_dim", None) is not None


def manual_axes(params: Mapping[str, Any]) -> frozenset[str]:
    """The mesh axes that a `shard_map` maps over."""
    return frozenset(params.get("manual_axes") or params["newly_manual_axes"])


def is_manual(jaxpr: Any) -> bool:
    """Whether the jaxpr's inputs are per-device shards, as inside `shard_map`."""
    avals = (variable.aval for variable in open_jaxpr(jaxpr)[0].invars)
    return any(getattr(aval, "shape", ()) and aval.sharding.mesh.manual_axes for aval in avals)


def equally_varying(arrays: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, casts all the arrays to vary over each mesh axis that any varies over."""

    def varying(array: Any) -> frozenset[str]:
        aval = jax.typeof(array)
        return frozenset(aval.mat.varying if hasattr(aval, "mat") else aval.vma)

    def cast(array: Any, axes: tuple[str, ...]) -> Any:
        lax: Any = jax.lax
        return (
            lax.pcast(array, axes, to="varying")
            if hasattr(lax, "pcast")
            else lax.pvary(array, axes)
        )

    axes = frozenset[str]().union(*map(varying, arrays))
    return [cast(x, tuple(more)) if (more := axes - varying(x)) else x for x in arrays]


def pruned(jaxpr: Any, results: Sequence[int] | None = None) -> tuple[Any, list[int]]:
    """The jaxpr cut down to what `results` (by default all) need, and the inputs that it keeps."""
    inner, constants = open_jaxpr(jaxpr)
    wanted = [results is None or at in results for at in range(len(inner.outvars))]
    live, used = partial_eval.dce_jaxpr(inner, wanted, instantiate=results is None)
    closed = core.ClosedJaxpr(live, constants)
    return closed, [at for at, is_used in enumerate(used) if is_used]


def low_level(function: Callable[..., Sequence[Any]], arguments: Sequence[Any]) -> Any:
    """The function's jaxpr, with newer JAX's high-level primitives opened."""
    call: Any = jax.jit(function)
    return call.trace(*arguments).lojax.jaxpr


def expand(equation: Any) -> Any:
    """The jaxpr that a high-level equation stands for, or None for any other equation.

    Newer JAX records some functions, such as `jnp.ldexp`, as one equation, and opens it only when
    it compiles.
    """
    if equation.primitive.name != "call_hi_primitive" or equation.effects:
        return None
    avals = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return None
    inputs = avals[: len(equation.invars)]
    return low_level(lambda *arrays: bind(equation.primitive, arrays, equation.params), inputs)


def zeros(like: Any, dtype: Any = None) -> Any:
    """Zeros with the shape of `like`, and by default its dtype, which may be a key's."""
    return jnp.zeros(like.shape, like.dtype if dtype is None else dtype)


def branch_for(device: Any, platforms: Sequence[Sequence[str] | None]) -> int:
    """Which branch of `lax.platform_dependent` is compiled for `device`."""
    name = device.platform
    if name == "gpu":
        name = "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    return next(at for at, names in enumerate(platforms) if names is None or name in names)


def _nothing() -> None:
    pass


# JAX exports no view of the settings that it keys its traces on, but does export a cache that is
# keyed on them all. So that cache is asked for a token.
# Without its result paths, JAX 0.7.2 would expect the cached function to have been called.
_debug_info = jax.api_util.debug_info("accelbuf", _nothing, (), {})._replace(result_paths=())
config_key: Any = functools.partial(
    linear_util.cache(lambda _: object()), linear_util.wrap_init(_nothing, debug_info=_debug_info)
)
"""Gives an object that stands for all the settings that `jax.jit` follows, as they are now."""


def context_key(context: Any) -> Hashable:
    """A hashable form of the settings that an equation was traced under."""
    if context is None:
        return None
    settings = (getattr(context, name, None) for name in context.__slots__ if name != "__weakref__")
    return tuple(repr(sorted(x.items())) if isinstance(x, dict) else x for x in settings)


def is_partitionable(context: Any) -> bool:
    """Whether `jax_threefry_partitionable` was on in the context that an equation was traced in."""
    with context.manager:
        return bool(jax.config.jax_threefry_partitionable)  # type: ignore[attr-defined]


def is_transforming() -> bool:
    """Whether the caller was reached from the argument checks of `jax.grad` or `jax.vmap`."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("jax."):
        if frame.f_code.co_name in ("value_and_grad_f", "vmap_f"):
            return True
        frame = frame.f_back
    return False
