"""Flax NNX's objects as plain pytrees, by NNX's own split and merge.

`jax.tree.flatten` sees a variable that two layers share as two. NNX's split sees it once, and its
merge ties it again.
"""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from accelbuf import trees
from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.buffers.packed_shape import PackedShape

_STAND_INS = TPUTensorBuffer, PackedShape, jax.ShapeDtypeStruct
# Every node of every call is tested for NNX's classes, whose `isinstance` is slow Python code.
_COMMON = frozenset({TPUTensorBuffer, dict, list, tuple, np.ndarray, int, float})


@jax.tree_util.register_pytree_with_keys_class
class Split:
    """A flattened NNX object: its graphdef, and the leaves not already in an earlier object."""

    def __init__(self, graphdef: Any, paths: Sequence[tuple[Any, ...]], values: Any) -> None:
        self.graphdef, self.paths, self.values = graphdef, tuple(paths), list(values)

    def tree_flatten(self) -> tuple[Any, Any]:
        return self.values, (self.graphdef, self.paths)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        keys = (jax.tree_util.GetAttrKey(".".join(map(str, path))) for path in self.paths)
        return list(zip(keys, self.values, strict=True)), (self.graphdef, self.paths)

    @classmethod
    def tree_unflatten(cls, static: Any, values: Any) -> "Split":
        return cls(*static, values)  # type: ignore[call-arg]


def nnx() -> Any:
    """`flax.nnx`, or None if the user has not imported it, in which case no NNX object exists."""
    return sys.modules.get("flax.nnx")


def is_object(value: Any) -> bool:
    if type(value) in _COMMON or (module := nnx()) is None:
        return False
    return isinstance(value, (module.Pytree, module.Variable))


def is_split(value: Any) -> bool:
    return type(value) is Split


def objects_in(tree: Any) -> list[Any]:
    """The NNX modules and variables in `tree`, without those nested inside others."""
    return list(filter(is_object, jax.tree.leaves(tree, is_leaf=is_object))) if nnx() else []


def split(tree: Any, tag: Hashable = None) -> Any:
    """Replaces each NNX object in `tree` by a `Split`. `tag` names an open `nnx.update_context`."""
    if not (found := objects_in(tree)):
        return tree
    parts = iter(_with_stand_ins_as_leaves(_flattened(found, tag)))
    return jax.tree.map(lambda x: next(parts) if is_object(x) else x, tree, is_leaf=is_object)


def merge(tree: Any, tag: Hashable = None, *, inner: bool | None = None) -> Any:
    """Undoes `split`. An outer merge under a `tag` updates the objects that were split under it."""
    if nnx() is None:
        return tree
    with nnx().merge_context(tag, inner) as context:
        return jax.tree.map(
            lambda x: context.unflatten(x.graphdef, x.values) if is_split(x) else x,
            tree,
            is_leaf=is_split,
        )


@contextlib.contextmanager
def updating() -> Iterator[Hashable]:
    """Gives a tag under which `split` and `merge` keep track of which object is which."""
    with nnx().update_context(tag := object()):
        yield tag


def per_leaf(choice: Any, tree: Any, pure: Any, what: str) -> list[Any]:
    """One choice for each leaf of `pure`, which is `split(tree)`. `choice` follows `tree`."""
    if pure is tree or choice is None or jax.tree_util.all_leaves([choice]):
        return trees.per_leaf(choice, pure, what)
    chosen = dict(zip(_names(tree), trees.per_leaf(choice, tree, what), strict=True))
    return [chosen.get(name) for name in _names(pure)]


def _names(tree: Any) -> list[str]:
    return [trees.dotted(path) for path, _ in jax.tree.flatten_with_path(tree)[0]]


def _flattened(found: Sequence[Any], tag: Hashable) -> list[Split]:
    with nnx().split_context(tag) as context:
        parts = [context.flatten(each) for each in found]
    return [Split(graphdef, state.paths, state.leaves) for graphdef, state in parts]


def _with_stand_ins_as_leaves(parts: list[Split]) -> list[Split]:
    """Makes leaves of the buffers and shapes that lie outside any NNX variable.

    NNX treats those as static, since they are not arrays. So a copy of the objects is split again,
    with an empty array in the place of each.
    """
    hidden: dict[int, tuple[Any, Any]] = {}

    def hide(value: Any) -> Any:
        if not isinstance(value, _STAND_INS):
            return value
        array = np.empty(0)
        hidden[id(array)] = value, array  # keeping the array keeps its id from being reused
        return array

    def show(value: Any) -> Any:
        return hidden.get(id(value), (value,))[0]

    statics = (getattr(x, "value", None) for part in parts for _, x in part.graphdef.attributes)
    if not any(isinstance(value, _STAND_INS) for value in statics):
        return parts
    copies = merge([_mapped(part, hide, lambda value: value) for part in parts])
    again = zip(parts, _flattened(copies, None), strict=True)
    return [_mapped(new, show, show, nodes=old.graphdef.nodes) for old, new in again]


def _mapped(
    part: Split, constants: Callable[[Any], Any], leaves: Callable[[Any], Any], **more: Any
) -> Split:
    attributes = [
        (key, replace(x, value=constants(x.value)) if hasattr(x, "value") else x)
        for key, x in part.graphdef.attributes
    ]
    count = len(part.values)
    graphdef = replace(part.graphdef, attributes=attributes, num_leaves=count, **more)
    return Split(graphdef, part.paths, map(leaves, part.values))
