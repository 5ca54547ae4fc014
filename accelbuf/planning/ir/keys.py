"""Cache keys that are equal for graphs, or for operations, that compute the same thing."""

import hashlib
import re
from collections.abc import Hashable
from dataclasses import fields
from typing import Any

import numpy as np

from accelbuf.compat import backend, jaxprs
from accelbuf.planning.ir.graph import Graph, Op, Value
from accelbuf.planning.ir.importing import graph_of
from accelbuf.planning.ir.nodes import Node
from accelbuf.tensor_type import TensorType

_LARGEST_COMPARED = 2**16  # literals of more bytes than this are compared by identity
_ADDRESS = re.compile(r"0x[0-9a-f]+")


def graph_key(graph: Graph) -> Hashable:
    """A cache key that is equal for graphs that compile to the same program."""
    numbers = {value: n for n, value in enumerate(graph.inputs)}

    def name(value: Value) -> Hashable:
        return numbers[value] if value.literal is None else literal_key(value)

    parts: list[Hashable] = [tuple((v.type, v.opaque) for v in (*graph.inputs, *graph.outputs))]
    for op in graph.ops:
        parts.append((operation_key(op), *map(name, op.inputs)))
        numbers.update((value, len(numbers)) for value in op.outputs)
    return _Key((*parts, *map(name, graph.outputs)))


def operation_key(op: Op) -> Hashable:
    """A key for everything that an operation's results depend on, other than its operands."""
    if isinstance(op, Node):
        own = (_param_key(getattr(op, x.name)) for x in fields(op)[len(fields(Node)) :])
        return op.name, operation_key(op.origin), *own
    params = tuple((name, _param_key(param)) for name, param in op.params.items())
    return op.primitive, op.function, params, jaxprs.context_key(op.context)


def literal_key(value: Value) -> Hashable:
    data = value.literal
    if value.opaque or value.type.element.is_key or value.type.nbytes > _LARGEST_COMPARED:
        return _Same(data)
    return value.type, np.asarray(data).tobytes()


def digest(key: Hashable) -> str:
    """A hash of a key that is the same in every process. Objects' addresses are left out."""
    known: dict[int, str] = {}

    def text(item: Any) -> str:
        if isinstance(item, tuple):
            return f"({','.join(map(text, item))})"
        if item is None or isinstance(item, int | str | bytes):
            return repr(item)
        if id(item) not in known:
            known[id(item)] = described(item)
        return known[id(item)]

    def described(item: Any) -> str:
        if isinstance(item, _Key):
            return text(item.parts)
        if isinstance(item, frozenset):
            return str(sorted(map(text, item)))
        if isinstance(item, TensorType):
            return f"{item} {item.element} {item.sharding} {item.devices[0].device_kind}"
        return _ADDRESS.sub("", repr(item))

    return hashlib.sha256(text(key).encode()).hexdigest()


def _param_key(param: Any) -> Any:
    if param is None or type(param) in (int, str):
        return param
    if jaxprs.is_jaxpr(param):
        # An inner jaxpr's types follow from its inputs, so any one device will do for its key.
        return graph_key(graph_of(param, backend.single_device(backend.default_device())))
    if isinstance(param, tuple | list):
        return type(param), *map(_param_key, param)
    if isinstance(param, float | complex | np.inexact):
        return type(param), repr(param)  # by text, so that NaN equals NaN and -0.0 differs from 0.0
    try:
        hash(param)
    except TypeError:
        return _Same(param)
    return type(param), param


class _Key:
    """A long tuple as a key, with its hash computed only once."""

    __slots__ = ("hashed", "parts")

    def __init__(self, parts: tuple[Hashable, ...]) -> None:
        self.parts, self.hashed = parts, hash(parts)

    def __hash__(self) -> int:
        return self.hashed

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.parts == other.parts


class _Same:
    """A key that compares an object by identity, and keeps it alive so its id is not reused."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.item is other.item
