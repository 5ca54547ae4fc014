"""Constant folding with NumPy, for values that depend on no argument: ranges, offsets and counters.

Each folded array has an extra leading axis, for the iterations of the enclosing `scan`. Along any
axis on which the array does not vary, its length may be 1.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from accelbuf.planning.ir.control import Scan
from accelbuf.planning.ir.graph import Graph, Op, Value
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.ir.primitives import COPIES

Array = np.ndarray[Any, Any]
Given = Mapping[Value, Callable[[], Array | None]]

_MOST_ELEMENTS = 2**24


class Constants:
    def __init__(
        self, producer: Mapping[Value, Op], given: Given | None = None, most: int = _MOST_ELEMENTS
    ) -> None:
        """Arrays of more than `most` elements are not folded."""
        self._producer, self._given, self._most = producer, given or {}, most
        self._known: dict[Value, Array | None] = {}
        self._bodies: dict[Op, tuple[Graph, Constants]] = {}

    def of(self, value: Value) -> Array | None:
        known, stack = self._known, [value]
        while stack:
            top = stack[-1]
            op = self._producer.get(top)
            if top in known:
                stack.pop()
            elif getattr(top.dtype, "kind", "") not in ("b", "i", "u", "f") or top.opaque:
                known[top] = None
            elif top.literal is not None:
                known[top] = self._literal(top)
            elif op is None:
                known[top] = self._input(top)
            elif op.name == "floor":
                known[top] = self._rounded_quotient(op)
            elif op.name == "scan":
                known[top] = self._stacked(op, top)
            elif op.name not in _FUNCTIONS or any(known.get(v, 0) is None for v in op.inputs):
                known[top] = None
            elif waiting := next((v for v in op.inputs if v not in known), None):
                stack.append(waiting)
            else:
                known[top] = self._result(op, [known[v] for v in op.inputs])
        return known[value]

    def column(self, vectors: Value, at: int) -> Array | None:
        """Folds component `at` of an array of index vectors, even if the others are unknown."""
        op = self._producer.get(vectors)
        if op and op.name == "concatenate" and op.params["dimension"] == len(vectors.shape) - 1:
            for part in op.inputs:
                if at < part.shape[-1]:
                    return self.column(part, at)
                at -= part.shape[-1]
        found = self.of(vectors)
        return None if found is None else found[..., min(at, found.shape[-1] - 1)]

    def inside(self, op: Op) -> tuple[Graph, "Constants"]:
        """The body of a `scan` with its calls inlined, and a constant folder for that body."""
        if op not in self._bodies:
            scan = Scan.of(op)
            body = without_calls(scan.body)
            producer = body.producers()
            constants, carried, stacked = scan.parts(list(zip(body.inputs, op.inputs, strict=True)))
            shared = {own: functools.partial(self._whole, value) for own, value in constants}
            given = shared | {own: functools.partial(self._rows, value) for own, value in stacked}

            def counter(old: Value, start: Value, new: Value) -> Array | None:
                def after(numbers: Array) -> Array | None:
                    return Constants(producer, {**shared, old: lambda: numbers}, self._most).of(new)

                first = self._whole(start)
                is_small = first is not None and first.size * scan.length <= self._most
                return _counted(first, after, scan) if first is not None and is_small else None

            for (old, start), new in zip(carried, body.outputs, strict=False):
                given[old] = functools.partial(counter, old, start, new)
            self._bodies[op] = body, Constants(producer, given, self._most)
        return self._bodies[op]

    def _input(self, value: Value) -> Array | None:
        return self._given[value]() if value in self._given else None

    def _rounded_quotient(self, op: Op) -> Array | None:
        """Folds `floor(a / b)`, unless a quotient is so near an integer that XLA might differ."""
        division = self._producer.get(op.inputs[0])
        if division is None or division.name != "div":
            return None
        top, bottom = map(self.of, division.inputs)
        if top is None or bottom is None or bottom.size > 1 or not bottom.item():
            return None
        quotient = top.astype(np.float64) / bottom.item()
        margin = 8 * np.finfo(top.dtype).eps * abs(quotient)
        is_clear = (abs(quotient - quotient.round()) > margin).all()
        return np.floor(quotient).astype(top.dtype) if is_clear else None

    def _literal(self, value: Value) -> Array | None:
        is_small = value.type.size <= self._most
        return np.asarray(value.literal).astype(value.dtype)[None] if is_small else None

    def _whole(self, value: Value) -> Array | None:
        found = self.of(value)
        return found if found is not None and len(found) == 1 else None

    def _rows(self, value: Value) -> Array | None:
        found: Any = self._whole(value)
        return None if found is None else found[0]

    def _stacked(self, op: Op, value: Value) -> Array | None:
        """Folds a `scan`'s stacked result, which is how a forward loop passes indices backward."""
        at, scan = op.outputs.index(value), Scan.of(op)
        if at < scan.carried or scan.length > self._most:
            return None
        body, constants = self.inside(op)
        found = constants.of(body.outputs[at])
        return None if found is None else found[None]

    def _result(self, op: Op, arrays: list[Any]) -> Array | None:
        (result,) = op.outputs
        if op.name in ELEMENTWISE:
            arrays = [x if x.ndim > 1 else x.reshape(-1, *[1] * len(result.shape)) for x in arrays]
            size = math.prod(np.broadcast_shapes(*(x.shape for x in arrays)))
        elif op.name == "iota":
            size = result.shape[op.params["dimension"]]
        else:
            size = result.type.size * max(map(len, arrays)) if op.name in _DENSE else 0
        if size > self._most or not result.type.size:
            return None
        has_floats = any(value.dtype.kind == "f" for value in (result, *op.inputs))
        if has_floats and (op.name in ("div", "rem") or any(x.itemsize > 4 for x in arrays)):
            return None
        arrays = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
        with np.errstate(all="ignore"):  # integers wrap round, as in XLA
            if (exact := _FUNCTIONS[op.name](op, *arrays)) is None:
                return None
            found = np.asarray(exact).astype(result.dtype, copy=False)
        # How XLA rounds a float depends on what it fuses, so only exact results are folded.
        return None if has_floats and not np.array_equal(found, exact) else found


def _counted(first: Array, after: Callable[[Array], Array | None], scan: Scan) -> Array | None:
    """A carry's value in every iteration, if it is an integer that changes by a constant step."""
    second = after(first)
    if second is None or first.dtype.kind not in "iu":
        return None
    iterations = np.arange(scan.length).astype(first.dtype).reshape(-1, *[1] * (first.ndim - 1))
    guess: Array = first + (second - first) * iterations
    found = after(guess)
    if found is None or (np.broadcast_to(found, guess.shape)[:-1] != guess[1:]).any():
        return None
    return guess[::-1] if scan.reverse else guess


def _reshape(op: Op, x: Array) -> Array:
    dense = np.broadcast_to(x, (len(x), *op.inputs[0].shape))
    return dense.reshape(len(x), *op.outputs[0].shape)


def _broadcast(op: Op, x: Array) -> Array:
    sizes = dict(zip(op.params["broadcast_dimensions"], x.shape[1:], strict=True))
    return x.reshape(len(x), *(sizes.get(axis, 1) for axis in range(len(op.outputs[0].shape))))


def _concatenate(op: Op, *parts: Array) -> Array:
    count = max(map(len, parts))
    dense = [np.broadcast_to(x, (count, *v.shape)) for v, x in zip(op.inputs, parts, strict=True)]
    return np.concatenate(dense, op.params["dimension"] + 1)


def _iota(op: Op) -> Array:
    shape, axis = op.outputs[0].shape, op.params["dimension"]
    counted = np.arange(shape[axis], dtype=np.int32)
    return counted.reshape(1, *(-1 if a == axis else 1 for a in range(len(shape))))


def _slice(op: Op, x: Array) -> Array:
    strides = op.params["strides"] or [1] * (x.ndim - 1)
    index = map(slice, op.params["start_indices"], op.params["limit_indices"], strides)
    pairs = zip(index, x.shape[1:], strict=True)
    return x[(slice(None), *(each if size > 1 else slice(None) for each, size in pairs))]


def _select(which: Array, *cases: Array) -> Array | None:
    return np.where(which, cases[1], cases[0]) if which.dtype.kind == "b" else None


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*COPIES, "convert_element_type"), np.asarray),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "div": lambda a, b: (a - np.fmod(a, b)) // b if (b > 0).all() else None,  # as XLA: truncates
    "rem": lambda a, b: np.fmod(a, b) if (b > 0).all() else None,
    "select_n": _select,
}
_DENSE: dict[str, Callable[..., Any]] = {"concatenate": _concatenate, "reshape": _reshape}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: lambda op, *arrays: ELEMENTWISE[op.name](*arrays) for name in ELEMENTWISE},
    **_DENSE,
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "rev": lambda op, x: np.flip(x, tuple(axis + 1 for axis in op.params["dimensions"])),
    "slice": _slice,
    "squeeze": lambda op, x: x.squeeze(tuple(axis + 1 for axis in op.params["dimensions"])),
    "transpose": lambda op, x: x.transpose(0, *(axis + 1 for axis in op.params["permutation"])),
}
