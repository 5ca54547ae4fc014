"""Takes explicit mesh axes out of a function's types, so that the planner need not satisfy them.

Under explicit axes JAX checks the sharding of each operation, and refuses many tiles, such as a
slice of a sharded axis. So a function that is cut is planned as if its mesh were automatic, and
only the arguments and results of compiled code have the caller's types.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, Sharding

from accelbuf.compat import jaxprs

Function = Callable[..., Sequence[Any]]

CASTS = "reshard", "mesh_cast"  # primitives that change only the sharding in a value's type
_NO_MESH = AbstractMesh((), ())
_contexts: dict[Hashable, Any] = {}


def is_explicit(sharding: Sharding) -> bool:
    """Whether JAX makes `sharding` part of an array's type."""
    return AxisType.Explicit in getattr(getattr(sharding, "mesh", None), "axis_types", ())


def explicit_devices(jaxpr: Any, *, only_sharded: bool = False) -> int:
    """The size of the explicit mesh in the types of the jaxpr's values; 0 if there is none."""
    avals = (v.aval for equation in jaxprs.equations(jaxpr) for v in equation.outvars)
    shardings = (aval.sharding for aval in avals if getattr(aval, "shape", ()))
    explicit = (x for x in shardings if x.mesh.explicit_axes)
    return max((x.mesh.size for x in explicit if any(x.spec) or not only_sharded), default=0)


def is_traced_on_explicit_mesh(jaxpr: Any) -> bool:
    """Whether a jaxpr that was just traced has an explicit mesh, in its types or its context."""
    return bool(jax.sharding.get_abstract_mesh().explicit_axes or explicit_devices(jaxpr))


def on_devices(sharding: Any) -> Any:
    """Gives devices to the abstract sharding that `jax.eval_shape` leaves under `jax.set_mesh`.

    Once that mesh is no longer set, a sharding that splits nothing says nothing, and gives None.
    """
    if not isinstance(getattr(sharding, "mesh", None), AbstractMesh):
        return sharding
    if sharding.mesh == jax.sharding.get_abstract_mesh():
        # JAX 0.7 has no `get_mesh`, but puts a bare `PartitionSpec` on the mesh that is set.
        scalar = jax.ShapeDtypeStruct((), np.int32, sharding=jax.P())
        return sharding.update(mesh=scalar.sharding.mesh)
    return sharding if any(sharding.spec) else None


def no_mesh() -> Any:
    return jax.sharding.use_abstract_mesh(_NO_MESH)


def context_without_mesh(context: Any) -> Any:
    """An equation's trace context, without the mesh that it was traced under."""
    if context is not None and (key := jaxprs.context_key(context)) not in _contexts:
        with context.manager, no_mesh():
            _contexts[key] = jax.make_jaxpr(lambda x: lax.add(x, x))(0.0).eqns[0].ctx
    return context and _contexts[key]


def params_without_mesh(name: str, params: Mapping[str, Any]) -> dict[str, Any]:
    if name == "shard_map":  # the types in its body are those of one device already
        return {**params, "mesh": _automatic(params["mesh"])}
    own = ("out_sharding",) if name == "sharding_constraint" else ("sharding", "out_sharding")
    return {key: None if key in own else _erased(value) for key, value in params.items()}


def constant_without_mesh(data: Any) -> Any:
    if jnp.issubdtype(dtype := jax.typeof(data).dtype, jax.dtypes.prng_key):
        bits: Any = np.asarray(jax.random.key_data(data))
        with no_mesh(), jax.ensure_compile_time_eval():
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(data))
    return np.asarray(data, dtype)


def _automatic(mesh: Any) -> Any:
    types = tuple(AxisType.Auto if x == AxisType.Explicit else x for x in mesh.axis_types)
    if isinstance(mesh, Mesh):
        return Mesh(mesh.devices, mesh.axis_names, types)
    return mesh.update_axis_types(dict(zip(mesh.axis_names, types, strict=True)))


def _erased(value: Any) -> Any:
    if isinstance(value, NamedSharding):
        return value.update(mesh=_automatic(value.mesh))
    if isinstance(value, Mesh | AbstractMesh) and value.explicit_axes:
        return _automatic(value)
    if isinstance(value, tuple):
        items = [_erased(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if not jaxprs.is_jaxpr(value):
        return value
    jaxpr, constants = jaxprs.open_jaxpr(value)
    erased = _jaxpr_without_mesh(jaxpr)
    if jaxpr is value and not constants:
        return erased
    return core.ClosedJaxpr(erased, list(map(constant_without_mesh, constants)))


def _jaxpr_without_mesh(jaxpr: Any) -> Any:
    made: dict[Any, Any] = {}

    def atom(old: Any) -> Any:
        if not isinstance(old.aval, jax.core.ShapedArray):
            return old
        aval = jax.core.ShapedArray(old.aval.shape, old.aval.dtype, old.aval.weak_type)
        if isinstance(old, core.Literal):
            return core.Literal(constant_without_mesh(old.val), aval)
        return made.setdefault(old, type(old)(aval))

    def equation(old: Any) -> Any:
        name = old.primitive.name
        return old.replace(
            invars=list(map(atom, old.invars)),
            outvars=list(map(atom, old.outvars)),
            primitive=lax.copy_p if name in CASTS else old.primitive,
            params={} if name in CASTS else params_without_mesh(name, old.params),
            ctx=context_without_mesh(old.ctx),
        )

    with no_mesh():
        atoms = {x: list(map(atom, getattr(jaxpr, x))) for x in ("constvars", "invars", "outvars")}
        return jaxpr.replace(eqns=list(map(equation, jaxpr.eqns)), **atoms)


def with_types(function: Function, results: Sequence[Any]) -> Function:
    """Wraps a function planned with no mesh, to give its outputs the shardings in `results`."""
    if not any(map(is_explicit, results)):
        return function

    def typed(*arrays: Any) -> list[Any]:
        specs = tuple(sharding.spec for sharding in results)
        with jax.sharding.use_abstract_mesh(results[0].mesh.abstract_mesh):
            inner = jax.sharding.auto_axes(lambda *xs: tuple(function(*xs)), out_sharding=specs)
            return list(inner(*arrays))

    return typed


def constrained(array: Any, sharding: Any) -> Any:
    """Applies an explicit sharding as a constraint, in a function whose mesh was made automatic."""
    if not is_explicit(sharding) or len(sharding.device_set) == 1:
        return array
    mesh = _automatic(sharding.mesh.abstract_mesh)
    return lax.with_sharding_constraint(array, NamedSharding(mesh, sharding.spec))
