"""Finds the variable paths that lead to arrays and buffers, without running any user code."""

import contextlib
import functools
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.places import shell
from accelbuf.pool import MemoryPool

TRACEBACK = "the last traceback"
_MOST_OBJECTS = 1_000_000
_MOST_ITEMS = 50_000  # items searched in one container, so a long list cannot use up the search
_ENDS = (str, bytes, int, float, np.ndarray, np.generic, type, types.ModuleType, MemoryPool)

Root = tuple[str, str, Any]  # the variable, the path to print, and the value


def history() -> dict[str, Any]:
    """The names under which IPython, and not the user, keeps cells' results."""
    if not (ipython := shell()):
        return {}
    hook, namespace = ipython.displayhook, ipython.user_ns
    kept = {f"_{n}": value for n, value in namespace.get("_oh", {}).items()}
    kept |= {name: getattr(hook, name) for name in ("_", "__", "___")}
    return {name: value for name, value in kept.items() if namespace.get(name, kept) is value}


def roots() -> list[list[Root]]:
    """Where to search, in order of preference: variables, output history, tracebacks."""
    ipython, skipped = shell(), history()
    spaces = [ipython.user_ns if ipython else vars(sys.modules["__main__"])]
    frame: Any = sys._getframe(1)
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("IPython", "_pytest"):
            break  # the frames beyond this one are IPython's or pytest's, not the user's
        if package != "accelbuf":
            spaces[-1:-1] = [_locals(frame), frame.f_globals]
        frame = frame.f_back
    hidden = ipython.user_ns_hidden if ipython else {}
    variables = [
        (name, name, value)
        for space in spaces
        for name, value in list(space.items())
        if not name.startswith("__")
        and name not in skipped
        and hidden.get(name, space) is not value
    ]
    outputs = ipython.user_ns.get("_oh", {}) if ipython else {}
    results = [(f"Out[{n}]", f"Out[{n}]", value) for n, value in outputs.items()]
    results += [(name, name, value) for name, value in skipped.items()]
    return [variables, results, [(TRACEBACK, TRACEBACK, getattr(sys, "last_value", None))]]


def find(groups: Iterable[Iterable[Root]]) -> Iterator[Root]:
    """Each reachable array and buffer, by a shortest path from the first group that reaches it."""
    seen: dict[int, Any] = {}  # holds the objects too, so that no id is reused meanwhile
    for group in groups:
        queue, limit = deque(group), len(seen) + _MOST_OBJECTS
        while queue and len(seen) < limit:
            variable, path, value = queue.popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if issubclass(type(value), TPUTensorBuffer) or _is_device_array(value):
                yield variable, path, value
            elif not issubclass(type(value), _ENDS) and value is not shell():
                with contextlib.suppress(RuntimeError):  # another thread changed the container
                    parts = zip(range(_MOST_ITEMS), _parts(value), strict=False)
                    queue.extend((variable, path + step, part) for _, (step, part) in parts)


def _is_device_array(value: Any) -> bool:
    is_jaxs = type(value).__module__.startswith("jax") and isinstance(value, jax.Array)
    return is_jaxs and not isinstance(value, jax.core.Tracer)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        for key, item in dict.items(value):
            yield f"[{key!r}]" if type(key) in (str, int) else f"[<{type(key).__name__}>]", item
    elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
        yield from zip(map(".{}".format, kind._fields), tuple.__iter__(value), strict=False)
    elif base := next(
        (b for b in (list, tuple, deque, set, frozenset) if issubclass(kind, b)), None
    ):
        yield from ((f"[{at}]", item) for at, item in enumerate(base.__iter__(value)))
    elif issubclass(kind, BaseException):
        yield from (("", error) for error in (value.__cause__, value.__context__))
        step = value.__traceback__
        while step is not None:
            frame, step = step.tb_frame, step.tb_next
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                yield from (
                    (f": {name} in {frame.f_code.co_name}()", x)
                    for name, x in _locals(frame).items()
                )
    elif kind is types.FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the closure cell is empty
                yield f".<closure {name}>", cell.cell_contents
    elif kind is types.MethodType:
        yield ".__self__", value.__self__
    elif issubclass(kind, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    yield from _attributes(value)


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    with contextlib.suppress(AttributeError, TypeError):
        attributes = object.__getattribute__(value, "__dict__")
        yield from ((f".{name}", item) for name, item in dict.items(attributes))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # the slot is not set
                    yield f".{name}", slot.__get__(value)


def _locals(frame: types.FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    copy = dict(snapshot)
    # Before Python 3.13 a frame keeps this snapshot of its locals, and so keeps them alive. Clear
    # it, unless a debugger or a call of `locals()` shares it and would lose variables.
    is_ours = frame.f_trace is None and sys.getrefcount(snapshot) <= 3  # 3: frame, local, argument
    if is_ours and frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(snapshot) is dict:
        snapshot.clear()
    return copy
