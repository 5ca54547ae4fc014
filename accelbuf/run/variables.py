"""Propagates a function's changes to Flax NNX objects back to the caller, as `nnx.jit` does.

The caller splits its arguments. The traced function merges them, runs, and splits them again beside
its result. The caller then merges that output, which updates its own objects.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from accelbuf.buffers import objects
from accelbuf.dtypes import is_number
from accelbuf.memory.operations.placing import tier_below
from accelbuf.pool import MemoryPool
from accelbuf.run.arguments import is_plain_array


class Outcome(NamedTuple):
    """A traced function's output when NNX objects are involved. Both fields are in split form."""

    arguments: list[Any]  # the NNX objects among the arguments, as the function left them
    result: Any


@dataclass(frozen=True)
class Kept:
    """Placeholder in an `Outcome` for an argument leaf that is reused, so need not be copied."""

    position: int


class Inside:
    """Merges split NNX arguments for a function under trace, and tracks what it changes in them."""

    def __init__(self, pure: Any, tag: Hashable) -> None:
        self._tag, self._leaves = tag, jax.tree.leaves(pure)
        self._others = {path: at for at, (path, _) in enumerate(jax.tree.leaves_with_path(pure))}
        self.arguments = objects.merge(pure, tag, inner=True)
        self._objects = objects.objects_in(self.arguments)
        parts, positions = [], list[int]()
        for start, item in _with_positions(pure, objects.is_split):
            if objects.is_split(item):
                parts.append(item)
                positions += range(start, start + len(jax.tree.leaves(item)))
        self._structure: Any
        paths, self._structure = jax.tree.flatten_with_path(parts)
        self._positions = {path: at for (path, _), at in zip(paths, positions, strict=True)}
        self.kept: set[int] = set()  # positions of the NNX leaves that keep their buffers
        self.changed: list[int] = []  # positions of the NNX leaves that are replaced
        # For each leaf of `Outcome.arguments`, the position of the leaf that it replaces.
        self.origins: list[int | None] = []

    def strays(self) -> Iterator[tuple[Any, Any, int | None]]:
        """Yields arrays that the function stored in its arguments' plain containers, like dicts.

        The caller never sees such writes. Each array comes with its path, and the position of the
        leaf that it replaced, if any.
        """
        for path, leaf in jax.tree.flatten_with_path(self.arguments, objects.is_object)[0]:
            at = self._others.get(path)
            is_value = is_plain_array(leaf) or is_number(leaf)
            if is_value and (at is None or leaf is not self._leaves[at]):
                yield path, leaf, at

    def outcome(self, result: Any, state: Sequence[int] = ()) -> Any:
        """Wraps `result` in an `Outcome` if NNX needs one. Leaves at `state` update in place."""

        def mark(path: Any, leaf: Any) -> Any:
            at = self._positions.get(path)
            if at is None or not (at in in_place or leaf is self._leaves[at]):
                return leaf
            self.kept.add(at)
            return Kept(at)

        if not (self._objects or objects.objects_in(result)):
            return result
        in_place = set(state)
        is_same = self._structure == jax.tree.structure(objects.split(self._objects))
        after, pure = objects.split((self._objects, result), self._tag)
        self.origins = [self._positions.get(path) for path, _ in jax.tree.leaves_with_path(after)]
        after = jax.tree.map_with_path(mark, after)
        self.changed = [at for at in self._positions.values() if at not in self.kept]
        is_plain = is_same and not self.changed and not objects.objects_in(result)
        return result if is_plain else Outcome(after, pure)


@contextlib.contextmanager
def inside(pure: Any) -> Iterator[Inside]:
    with objects.updating() if objects.nnx() else contextlib.nullcontext() as tag:
        yield Inside(pure, tag)


def settled(returned: Any, leaves: Sequence[Any], tag: Hashable) -> Any:
    """Applies an `Outcome` to the caller's NNX objects, and returns the function's own result."""
    if type(returned) is not Outcome:
        return returned
    after = jax.tree.map(lambda x: leaves[x.position] if type(x) is Kept else x, returned.arguments)
    return objects.merge((after, returned.result), tag, inner=False)[1]


def _with_positions(tree: Any, is_leaf: Any) -> Iterator[tuple[int, Any]]:
    """Each subtree at which flattening stops, and the position of its first leaf."""
    position = 0
    for item in jax.tree.leaves(tree, is_leaf=is_leaf):
        yield position, item
        position += len(jax.tree.leaves(item))


def variables_in(pure: Any) -> dict[int, Any]:
    """The caller's NNX variables that hold exactly one leaf, keyed by that leaf's position."""
    found = _with_positions(pure, objects.is_object)
    return {at: x for at, x in found if objects.is_object(x) and len(jax.tree.leaves(x)) == 1}


class Unpooled(NamedTuple):
    """Marks NNX variables that hold plain arrays, which the call would replace with buffers.

    Putting them in the pool first gives the second call the same signature, so it is planned once.
    """

    positions: Sequence[int]

    def remedy(self, pure: Any, pool: MemoryPool) -> None:
        for variable in map(variables_in(pure).__getitem__, self.positions):
            (value,), structure = jax.tree.flatten(variable)
            value = jnp.asarray(value)
            buffer = pool.put(value, residency=tier_below(value.nbytes, pool.host_budget))
            variable.update_from_state(jax.tree.unflatten(structure, [buffer]))
