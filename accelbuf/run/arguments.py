"""Sorts a call's leaves into buffers, plain arrays and static values."""

import enum
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from accelbuf.buffers import array_likes, intake
from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.buffers.packed_shape import PackedShape
from accelbuf.compat import meshes
from accelbuf.dtypes import canonical, is_number
from accelbuf.errors import UsageError
from accelbuf.layout.element import Element
from accelbuf.planning.passes.absorbing import Absorbable, absorbable
from accelbuf.tensor_type import TensorType, local_devices, placement, spread, tensor_type
from accelbuf.trees import dotted


@dataclass(frozen=True)
class Chosen:
    """Arguments chosen by position or by name, as in `jax.jit`: either implies the other."""

    positions: frozenset[int] = frozenset()
    names: frozenset[str] = frozenset()

    @staticmethod
    def of(function: Callable[..., Any], numbers: Any, names: Any, what: str) -> "Chosen":
        positions = {numbers} if isinstance(numbers, int) else set(numbers or ())
        named = {names} if isinstance(names, str) else set(names or ())
        if not positions and not named:
            return Chosen()
        parameters = inspect.signature(function).parameters.values()
        kinds = {p.kind for p in parameters}
        order = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        unknown: list[Any] = []
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            unknown += named.difference(p.name for p in parameters)
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            unknown += [at for at in positions if not -len(order) <= at < len(order)]
        if unknown:
            raise UsageError(f"{what} names {unknown}, but the function takes {order}.")
        both = [(at, name) for at, name in enumerate(order) if at in positions or name in named]
        return Chosen(
            frozenset(positions.union(at for at, _ in both)),
            frozenset(named.union(name for _, name in both)),
        )

    def __bool__(self) -> bool:
        return bool(self.positions or self.names)

    def has(self, key: int | str, count: int) -> bool:
        if isinstance(key, str):
            return key in self.names
        return key in self.positions or key - count in self.positions


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """A static argument. It has no leaves, so it becomes part of the tree's structure."""

    value: Any
    kind: type  # 1, 1.0 and True are equal, but trace differently


def with_statics(args: Sequence[Any], kwargs: dict[str, Any], static: Chosen) -> tuple[Any, Any]:
    def wrap(key: int | str, value: Any) -> Any:
        if not static.has(key, len(args)):
            return value
        if not isinstance(value, Hashable) or isinstance(value, TPUTensorBuffer):
            raise UsageError(
                f"Static argument {key!r} must be hashable and not an array: {value!r}."
            )
        hash(value)
        return Static(value, type(value))

    positional = tuple(wrap(*item) for item in enumerate(args))
    return positional, {key: wrap(key, value) for key, value in kwargs.items()}


def without_statics(
    args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    def unwrap(value: Any) -> Any:
        return value.value if isinstance(value, Static) else value

    return list(map(unwrap, args)), {key: unwrap(value) for key, value in kwargs.items()}


@functools.lru_cache(maxsize=256)
def in_equinox_module(structure: Any) -> tuple[bool, ...]:
    """For each leaf, whether it lies in an Equinox module, where Python numbers are static."""
    equinox, node = sys.modules.get("equinox"), structure.node_data()
    inside = equinox is not None and node is not None and issubclass(node[0], equinox.Module)
    if inside or equinox is None or node is None:
        return (inside,) * int(structure.num_leaves)
    return tuple(
        flag for child in structure.children() for flag in in_equinox_module.__wrapped__(child)
    )


def name_of(function: Callable[..., Any]) -> str:
    named = function.func if isinstance(function, functools.partial) else function
    return getattr(named, "__name__", type(named).__name__)


def is_plain_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and leaf.dtype != jax.dtypes.float0


def signature(leaf: Any, structure: Any, position: int) -> Hashable:
    """A leaf's part of the cache key: everything about it that the compiled program depends on."""
    if isinstance(leaf, TPUTensorBuffer):
        layout = leaf._layout
        return leaf._storage.type if layout is None else (leaf._type, absorbable(layout))
    if isinstance(leaf, np.ndarray | np.generic):
        return np.ndarray, leaf.shape, leaf.dtype
    if isinstance(leaf, jax.core.Tracer):
        return jax.core.Tracer
    if isinstance(leaf, jax.Array):
        return leaf.aval, leaf.committed and leaf.sharding
    if is_number(leaf) and not in_equinox_module(structure)[position]:
        return (leaf.__class__,)
    if array_likes.is_array_like(leaf):
        return np.ndarray, *array_likes.own_type(leaf, "An argument")
    return Static, leaf.__class__, leaf


class Role(enum.Enum):
    STATIC = enum.auto()
    PLAIN = enum.auto()  # an array or number that is not in a pool
    BUFFER = enum.auto()
    VIEW = enum.auto()


@dataclass(frozen=True)
class Leaf:
    role: Role
    path: str
    argument: int | str
    type: TensorType | None = None
    absorbable: tuple[Absorbable, ...] = ()


def describe(
    function: Callable[..., Any],
    tree: tuple[Any, Any],
    default: Sharding,
    *,
    planning: bool = False,
) -> tuple[list[Leaf], Sharding]:
    """Each leaf's role and type, and the devices of the call as a replicated sharding.

    When `planning`, arrays and `ShapeDtypeStruct`s stand for buffers.
    """
    paths, structure = jax.tree.flatten_with_path(tree)
    names = _parameter_names(function, len(tree[0]))
    keys = [path[1].idx if path[0].idx == 0 else path[1].key for path, _ in paths]
    labels = [
        dotted(p[2:], names.get(key, str(key))) for (p, _), key in zip(paths, keys, strict=True)
    ]
    values = [leaf for _, leaf in paths]
    shardings = list(map(_own_sharding, values))
    base = _common_placement(zip(labels, shardings, strict=True), default)
    leaves = []
    for at, (value, label, key) in enumerate(zip(values, labels, keys, strict=True)):
        if isinstance(value, TPUTensorBuffer):
            ways = absorbable(value._layout) if value._layout else ()
            role = Role.VIEW if value._layout else Role.BUFFER
            leaves.append(Leaf(role, label, key, value._type, ways))
        elif isinstance(value, PackedShape):
            if not planning:
                raise UsageError(f"Argument {label} is only a shape. Give it to ab.plan.")
            leaves.append(Leaf(Role.BUFFER, label, key, tensor_type(*value.raw, base)))
        elif is_plain_array(value) or (planning and isinstance(value, jax.ShapeDtypeStruct)):
            element = Element.of(value)
            if not element.is_key:
                element = Element(canonical(value.dtype), element.weak)
            type = tensor_type(value.shape, element, shardings[at] or base)
            leaves.append(Leaf(Role.BUFFER if planning else Role.PLAIN, label, key, type))
        elif array_likes.is_array_like(value):
            shape, dtype = array_likes.own_type(value, f"Argument {label}")
            type = tensor_type(shape, Element(dtype), base)
            leaves.append(Leaf(Role.BUFFER if planning else Role.PLAIN, label, key, type))
        elif is_number(value) and not in_equinox_module(structure)[at]:
            element = Element.of(jax.typeof(value))
            leaves.append(Leaf(Role.PLAIN, label, key, tensor_type((), element, base)))
        else:
            array_likes.check_not_table(value, f"Argument {label}")
            if intake.is_foreign_array(value) or not isinstance(value, Hashable):
                raise UsageError(
                    f"Argument {label} is a {value.__class__.__name__}, which is neither a NumPy "
                    "or JAX array nor hashable. Put an array in the pool first, with pool.put."
                )
            leaves.append(Leaf(Role.STATIC, label, key))
    return leaves, base


def plain_argument(leaf: Any) -> Any:
    """Converts a non-buffer argument for dispatch. NumPy data is copied, as XLA reads it later."""
    if isinstance(leaf, np.ndarray | np.generic):
        raw = intake.raw_array(leaf, "An argument")[0]
        return np.array(raw) if np.may_share_memory(raw, leaf) else raw
    if isinstance(leaf, jax.Array) and not isinstance(leaf.dtype, np.dtype):
        return jax.random.key_data(leaf)
    if array_likes.is_array_like(leaf):
        return intake.raw_array(leaf, "An argument")[0]
    return leaf


def _own_sharding(leaf: Any) -> Sharding | None:
    if isinstance(leaf, TPUTensorBuffer):
        return leaf._storage.type.sharding
    if isinstance(leaf, jax.ShapeDtypeStruct) or (isinstance(leaf, jax.Array) and leaf.committed):
        sharding = meshes.on_devices(leaf.sharding)
        return sharding and placement(sharding)
    return None


def _common_placement(placed: Iterable[tuple[str, Sharding | None]], default: Sharding) -> Sharding:
    known = [(label, sharding) for label, sharding in placed if sharding is not None]
    for label, sharding in known:
        if sharding.device_set != known[0][1].device_set:
            raise UsageError(
                f"Argument {label} is on {list(local_devices(sharding))}, but {known[0][0]} is on "
                f"{list(local_devices(known[0][1]))}. A call runs on one set of devices: bring "
                "them together with buffer.move_to(device or sharding)."
            )
    named = (sharding for _, sharding in known if isinstance(sharding, NamedSharding))
    return spread(next(named, known[0][1] if known else default))


def _parameter_names(function: Callable[..., Any], count: int) -> dict[int | str, str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # some built-ins have no signature
        parameters = []
    named = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return {at: named[at] if at < len(named) else f"args[{at}]" for at in range(count)}
