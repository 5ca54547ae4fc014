"""`pool.scope()`: frees the buffers made inside it."""

from __future__ import annotations

import contextvars
import weakref
from typing import Any, Self, TypeVar

import jax

from accelbuf.memory.allocator.state import Memory
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing
from accelbuf.places import call_site

Tree = TypeVar("Tree")

open_scopes: contextvars.ContextVar[tuple[Scope, ...]] = contextvars.ContextVar(
    "accelbuf.scopes", default=()
)


class Scope:
    """Frees on exit the buffers that its thread or task made inside it. It holds them weakly."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._storages: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __enter__(self) -> Self:
        self._memory.check_open()
        open_scopes.set((*open_scopes.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        with deferred:
            open_scopes.set(tuple(scope for scope in open_scopes.get() if scope is not self))
            fate = f"was freed when its scope ended at {call_site()}; scope.keep(buffer) saves it"
            for view in list(self._views.values()):
                view._end(fate)
            for storage in list(self._storages):
                placing.free(storage, fate)

    def keep(self, tree: Tree) -> Tree:
        """Lets the buffers in `tree` outlive this scope, in the enclosing one. Returns `tree`."""
        scopes = open_scopes.get()
        outer = _innermost(scopes[: scopes.index(self)] if self in scopes else (), self._memory)
        for buffer in jax.tree.leaves(tree):
            storage: Any = getattr(buffer, "_storage", None)
            if storage in self._storages:
                self._storages.remove(storage)
                if outer:
                    outer.file(storage)
            if storage and self._views.pop(buffer.buffer_id, None) is not None and outer:
                outer.file(buffer)
        return tree

    def file(self, item: Any) -> None:
        """Records a storage or a view, to be freed when the scope ends."""
        if isinstance(item, Storage):
            self._storages.add(item)
        else:
            self._views[item.buffer_id] = item


def note(buffer: Any) -> None:
    """Records a new buffer in the innermost open scope of its pool."""
    if scope := _innermost(open_scopes.get(), buffer._pool._memory):
        scope.file(buffer._storage if buffer._layout is None else buffer)


def _innermost(scopes: tuple[Scope, ...], memory: Memory) -> Scope | None:
    return next((scope for scope in reversed(scopes) if scope._memory is memory), None)
