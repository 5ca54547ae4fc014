"""Traces a user's function once, and refuses whatever would silently lose an update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from accelbuf.buffers import intake, objects
from accelbuf.buffers.buffer import TRANSFORMED, TPUTensorBuffer
from accelbuf.compat import meshes
from accelbuf.dtypes import is_number
from accelbuf.errors import UsageError
from accelbuf.planning.ir.graph import Graph, Value
from accelbuf.planning.ir.importing import graph_of
from accelbuf.planning.ir.opening import without_mesh
from accelbuf.planning.passes.absorbing import Absorbable, absorbed
from accelbuf.planning.passes.forwarding import with_operands_forwarded
from accelbuf.planning.passes.simplifying import without_zeros
from accelbuf.run import variables
from accelbuf.run.arguments import (
    Leaf,
    Role,
    in_equinox_module,
    is_plain_array,
    without_statics,
)
from accelbuf.run.constants import lifted
from accelbuf.tensor_type import TensorType, tensor_type
from accelbuf.trees import dotted


@dataclass
class Trace:
    """A traced function. Graph inputs are the leaves at `stored`, at `plain`, then `constants`.

    Graph outputs are the new values of the leaves at `updated`, then the result's arrays. The
    result is a `variables.Outcome` if the function changes or returns NNX objects.
    """

    name: str
    graph: Graph
    leaves: list[Leaf]
    stored: list[int]
    plain: list[int]
    constants: list[Any]
    updated: list[int]
    absorbed: dict[int, Absorbable]  # views for which the graph takes the source array instead
    base: Sharding
    structure: Any
    template: list[Any]  # the result's leaves, with a gap at each of `positions`
    positions: list[int]
    names: list[str]
    kept: set[int]  # leaves that NNX objects still hold after the call, so are never donated
    changed: list[int]  # leaves of NNX objects that the call replaces


@dataclass
class _Observed:
    """What the function did while it was traced."""

    structure: Any = None
    template: list[Any] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    state: list[int] = field(default_factory=list)  # state leaves that the function may change
    kept: set[int] = field(default_factory=set)
    changed: list[int] = field(default_factory=list)
    origins: list[int | None] = field(default_factory=list)  # see `variables.Inside.origins`
    mutated: list[tuple[str, int | None]] = field(default_factory=list)  # (path, old leaf's index)


def trace_call(
    function: Callable[..., Any],
    name: str,
    tree: tuple[Any, Any],
    leaves: list[Leaf],
    base: Sharding,
    *,
    inplace: bool,
    budget: int,
) -> Trace:
    values, structure = jax.tree.flatten(tree)
    dynamic = [at for at, leaf in enumerate(leaves) if leaf.type is not None]
    given = [leaf.type for leaf in leaves if leaf.type is not None]
    types = [type.kind if type.element.format else type for type in given]
    seen = _Observed()

    def traced(*arrays: Any) -> list[Any]:
        inputs = list(values)
        for at, type, array in zip(dynamic, given, arrays, strict=True):
            inputs[at] = type.element.decode(array) if type.element.format else array
        pure = jax.tree.unflatten(structure, inputs)
        with variables.inside(pure) as inside:
            args, kwargs = without_statics(*inside.arguments)
            state = _State(name, pure[0][0], args[0], leaves) if inplace else None
            result, new_state = function(*args, **kwargs), dict[int, Any]()
            if state is not None:
                new_state, result = state.split(result)
            result = inside.outcome(result, list(new_state))
        seen.state, seen.kept, seen.changed = list(new_state), inside.kept, inside.changed
        seen.origins = inside.origins if isinstance(result, variables.Outcome) else []
        outputs = [*new_state.values(), *_flatten_result(name, result, seen)]
        returned = set(map(id, outputs))
        for path, leaf, old in inside.strays():
            if id(leaf) not in returned:
                seen.mutated.append((dotted(path[1:]) if old is None else leaves[old].path, old))
                outputs.append(leaf)
        return outputs

    traced.__name__ = name
    token = intake.tracing.set(True)
    try:
        jaxpr = jax.make_jaxpr(traced)(*(type.struct() for type in types))
    finally:
        intake.tracing.reset(token)
    if any(isinstance(constant, jax.core.Tracer) for constant in jaxpr.consts):
        raise UsageError(TRANSFORMED)

    graph = graph_of(jaxpr, base, types)
    has_buffers = any(leaf.role in (Role.BUFFER, Role.VIEW) for leaf in leaves)
    if not has_buffers and (mesh := _mesh_in(graph)):  # say, a sharded initialiser
        base = NamedSharding(mesh, PartitionSpec())
        types = [t if t.is_sharded else tensor_type(t.shape, t.element, base) for t in types]
        graph = graph_of(jaxpr, base, types)
    has_mesh = meshes.is_traced_on_explicit_mesh(jaxpr)
    size = meshes.explicit_devices(jaxpr, only_sharded=True) if has_mesh else 0
    if len(base.device_set) < size:
        raise UsageError(
            f"{name} shards its values over a mesh of {size} devices, but its arguments lie on "
            f"{len(base.device_set)}. Place them on the mesh, as by MemoryPool(device=sharding), "
            "with sharding=jax.NamedSharding(mesh, jax.P())."
        )
    if has_mesh and not meshes.is_explicit(base):
        graph = without_mesh(graph)  # the call runs where its buffers are, off that mesh
    graph = without_zeros(with_operands_forwarded(graph))
    decoded = {op.inputs[0]: op.outputs[0] for op in graph.ops if op.name == "decode_blocks"}
    inputs = {at: decoded.get(v, v) for at, v in zip(dynamic, graph.inputs, strict=True)}
    outputs = list(graph.outputs[: len(graph.outputs) - len(seen.mutated)])
    for (path, at), value in zip(seen.mutated, graph.outputs[len(outputs) :], strict=True):
        if value not in outputs and value is not inputs.get(-1 if at is None else at):
            raise UsageError(
                f"{name} changes its argument at {path} but does not return it, so the update "
                "would be lost. Return the changed object, as the state of ab.inplace or as a "
                "result; or change a copy."
            )
    changes = [(at, v) for at, v in zip(seen.state, outputs, strict=False) if v is not inputs[at]]
    changes = [(at, v) for at, v in changes if _check_update(name, leaves[at], v.type)]
    results = _without_kept(outputs[len(seen.state) :], inputs, seen)
    graph = replace(graph, outputs=[value for _, value in changes] + results)
    updated = [at for at, _ in changes]

    graph, views = _absorb_views(graph.pruned(), dynamic, leaves, budget)
    inputs, used = dict(zip(dynamic, graph.inputs, strict=True)), graph.used()
    needed = [at for at in dynamic if inputs[at] in used or at in updated]
    stored = [at for at in needed if leaves[at].role is not Role.PLAIN]
    plain = [at for at in needed if leaves[at].role is Role.PLAIN]
    graph = replace(graph, inputs=[inputs[at] for at in stored + plain])
    graph, constants = lifted(graph)
    return Trace(
        name, graph, leaves, stored, plain, constants, updated, views, base,
        seen.structure, seen.template, seen.positions, seen.names, seen.kept, seen.changed,
    )  # fmt: skip


def _without_kept(results: list[Value], inputs: dict[int, Value], seen: _Observed) -> list[Value]:
    """Drops results that are an NNX variable's old value, so the variable keeps its buffer."""
    left = []
    for position, name, value in zip(seen.positions, seen.names, results, strict=True):
        at = seen.origins[position] if position < len(seen.origins) else None
        if at is None or value is not inputs.get(at):
            left.append((position, name, value))
        else:
            seen.template[position] = variables.Kept(at)
            seen.kept.add(at)
    seen.positions, seen.names = [x[0] for x in left], [x[1] for x in left]
    seen.changed = [at for at in seen.changed if at not in seen.kept]
    return [x[2] for x in left]


def _flatten_result(name: str, result: Any, seen: _Observed) -> list[Any]:
    paths, seen.structure = jax.tree.flatten_with_path(result)
    arrays = []
    for at, (path, leaf) in enumerate(paths):
        if isinstance(leaf, TPUTensorBuffer):
            raise leaf._closed_over()
        is_array = is_plain_array(leaf) or (
            is_number(leaf) and not in_equinox_module(seen.structure)[at]
        )
        seen.template.append(None if is_array else leaf)
        if is_array:
            seen.positions.append(at)
            seen.names.append(_name(name, path, result))
            arrays.append(leaf)
    return arrays


def _name(function: str, path: Any, result: Any) -> str:
    if type(result) is not variables.Outcome:
        return dotted(path, f"{function}()")
    return dotted(path[1:], f"{function}()") if path[0].name == "result" else dotted(path[2:])


class _State:
    """The first argument under `ab.inplace`, as it is before the function runs."""

    def __init__(self, name: str, pure: Any, given: Any, leaves: list[Leaf]) -> None:
        self._name, self._leaves, self._outline = name, leaves, _outline(given)
        self._structure: Any
        self._old, self._structure = jax.tree.flatten_with_path(pure)

    def split(self, result: Any) -> tuple[dict[int, Any], Any]:
        """Parses `(new_state, aux)` into the changed state leaves, by position, and `aux`."""
        name, leaves = self._name, self._leaves
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError(
                f"Under ab.inplace, {name} must return (new_state, aux), not "
                f"{type(result).__name__}. With nothing else to return, write "
                "`return new_state, None`."
            )
        paths, structure = jax.tree.flatten_with_path(objects.split(result[0]))
        # NNX objects that come back may have changed their attributes, as by `model.eval()`.
        if self._structure != structure and _outline(result[0]) != self._outline:
            raise UsageError(
                f"Under ab.inplace, {name} must return (new_state, aux), with the structure of the "
                f"state unchanged. It was given {self._structure} and returned {structure}."
            )
        new, changed = dict(paths), {}
        for at, (path, old) in enumerate(self._old):
            if isinstance(leaf := new.get(path, old), TPUTensorBuffer):
                raise leaf._closed_over()
            if leaf is old:
                continue
            if leaves[at].role is not Role.STATIC and (is_plain_array(leaf) or is_number(leaf)):
                changed[at] = leaf
            elif is_plain_array(leaf) or leaves[at].role is not Role.STATIC or leaf != old:
                raise _not_a_buffer(name, leaves[at])
        return changed, result[1]


def _outline(tree: Any) -> Any:
    """A tree's structure with NNX objects as leaves, and the identities of those objects."""
    leaves, structure = jax.tree.flatten(tree, objects.is_object)
    return structure, [objects.is_object(leaf) and id(leaf) for leaf in leaves]


def _check_update(name: str, leaf: Leaf, new: TensorType) -> bool:
    """Raises unless `leaf` can be updated in place with `new`. Returns False if it is empty."""
    old = leaf.type
    if leaf.role is Role.PLAIN or old is None:
        raise _not_a_buffer(name, leaf)
    if leaf.role is Role.VIEW or old.element.format:
        raise UsageError(
            f"{name} changes {leaf.path}, which is a view or a quantised buffer. ab.inplace "
            "updates whole, plain buffers: pass view.clone(), or the buffer that it views."
        )
    if (new.shape, new.element.dtype) != (old.shape, old.element.dtype):
        raise UsageError(
            f"{name} turns {leaf.path} from {old} into {new}, but ab.inplace keeps each buffer's "
            "shape and dtype. Cast it back, or use ab.jit with donate_argnums."
        )
    return old.size > 0


def _not_a_buffer(name: str, leaf: Leaf) -> UsageError:
    return UsageError(
        f"{name} changes {leaf.path}, which is not a buffer, so ab.inplace has nowhere to keep the "
        "new value. Put it in the pool first: pool.put(jnp.asarray(value))."
    )


def _mesh_in(graph: Graph) -> Mesh | None:
    params = [param for op in graph.ops for param in op.params.values()]
    params += [item for param in params if type(param) is tuple for item in param]
    meshes = (getattr(param, "mesh", param) for param in params)
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh) and mesh.size > 1), None)


def _absorb_views(
    graph: Graph, dynamic: Sequence[int], leaves: list[Leaf], budget: int
) -> tuple[Graph, dict[int, Absorbable]]:
    views = {}
    for position, at in enumerate(dynamic):
        type = leaves[at].type
        for how in leaves[at].absorbable if type and type.kind is type else ():
            if (simpler := absorbed(graph, position, how, budget)) is not None:
                graph, views[at] = simpler, how
                break
    return graph, views
