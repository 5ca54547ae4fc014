"""A function as a flat list of operations, which can be reordered and cut where a jaxpr cannot."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.sharding import Sharding

from accelbuf.compat import backend, jaxprs
from accelbuf.layout.element import Element
from accelbuf.tensor_type import TensorType, spread, tensor_type

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_BARRIERS = {"jit", "remat2", "checkpoint"}  # calls that matter to XLA, so are opened only to cut
IDENTITY = "identity"


@dataclass(eq=False, slots=True)
class Value:
    type: TensorType
    literal: Any = None
    fixed: bool = False  # closed over: on the device throughout, and counted apart
    opaque: bool = False  # not an array (a token, a reference), so it cannot be stored

    @property
    def nbytes(self) -> int:
        return 0 if self.fixed or self.literal is not None else self.type.device_bytes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape


@dataclass(eq=False, slots=True)
class Op:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    primitive: Any = None
    params: Mapping[str, Any] = field(default_factory=dict)
    context: Any = None
    source: Any = None
    effectful: bool = False
    recomputed: bool = False  # from `jax.checkpoint`: running it early would defeat the purpose
    glued: bool = False  # its one user makes it on the spot, so it is never stored
    step: Callable[..., Any] | None = None  # makes the step, if Python runs it rather than XLA

    @property
    def line(self) -> str:
        return source_info_util.summarize(self.source) if self.source else ""

    def apply(self, inputs: Sequence[Any], params: Mapping[str, Any] | None = None) -> list[Any]:
        if self.primitive is None:
            return [jax.numpy.asarray(inputs[0])]
        with contextlib.ExitStack() as stack:
            if self.source is not None:
                names = self.source.name_stack
                stack.enter_context(
                    source_info_util.user_context(self.source.traceback, name_stack=names)
                )
            if self.context is not None:
                stack.enter_context(self.context.manager)
            return jaxprs.bind(self.primitive, inputs, self.params if params is None else params)


def identity(value: Value, type: TensorType | None = None) -> Op:
    return Op(IDENTITY, [value], [Value(type or value.type)])


@dataclass(eq=False)
class Graph:
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]

    def evaluate(self, *arguments: Any) -> list[Any]:
        known = dict(zip(self.inputs, arguments, strict=True))
        for op in self.ops:
            known.update(zip(op.outputs, op.apply(read(known, op.inputs)), strict=True))
        return read(known, self.outputs)

    def evaluate_raw(self, *arrays: Any) -> list[Any]:
        pairs = zip(self.inputs, arrays, strict=True)
        results = self.evaluate(*(value.type.element.decode(array) for value, array in pairs))
        return [v.type.element.encode(r) for v, r in zip(self.outputs, results, strict=True)]

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for graphs that compile to the same program."""
        numbers = {value: n for n, value in enumerate(self.inputs)}

        def name(value: Value) -> Hashable:
            return numbers[value] if value.literal is None else _literal_key(value)

        parts: list[Hashable] = [tuple(value.type for value in self.inputs + self.outputs)]
        for op in self.ops:
            params = tuple((k, _param_key(v)) for k, v in op.params.items())
            settings = [
                getattr(op.context, n, None) for n in ("threefry_partitionable", "compute_type")
            ]
            parts.append((op.primitive, params, *settings, *map(name, op.inputs)))
            numbers.update((value, len(numbers)) for value in op.outputs)
        return _Key((*parts, *map(name, self.outputs)))

    def pruned(self) -> Graph:
        """Without the operations that nothing needs. Unused inputs stay."""
        needed, kept = set(self.outputs), []
        for op in reversed(self.ops):
            if op.effectful or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        return Graph(self.inputs, kept[::-1], self.outputs)

    def used(self) -> set[Value]:
        return {value for op in self.ops for value in op.inputs}.union(self.outputs)

    def opened(self) -> Graph:
        """A copy with no calls left in it."""
        inputs = [replace(value) for value in self.inputs]
        ops: list[Op] = []
        return Graph(inputs, ops, self.splice(inputs, ops)).pruned()

    def splice(self, inputs: Sequence[Value], ops: list[Op], *, again: bool = False) -> list[Value]:
        """Appends a copy of the graph to `ops`, with its calls opened, and returns its outputs."""
        known = dict(zip(self.inputs, inputs, strict=True))
        for op in self.ops:
            operands = [known.get(value, value) for value in op.inputs]
            if op.name in _BARRIERS:
                inner = graph_of(op.params["jaxpr"], base_of(op))
                results = inner.splice(
                    operands, ops, again=again or op.params.get("differentiated", False)
                )
            else:
                results = [replace(value) for value in op.outputs]
                ops.append(
                    replace(op, inputs=operands, outputs=results, recomputed=again or op.recomputed)
                )
            known.update(zip(op.outputs, results, strict=True))
        return [known.get(value, value) for value in self.outputs]


def read(known: Mapping[Value, Any], values: Iterable[Value]) -> list[Any]:
    return [known[value] if value.literal is None else value.literal for value in values]


def graph_of(jaxpr: Any, base: Sharding) -> Graph:
    """The graph of a jaxpr, on the devices of `base`. Plain calls are opened."""
    inputs = [_value(variable.aval, base) for variable in jaxprs.open_jaxpr(jaxpr)[0].invars]
    ops: list[Op] = []
    return Graph(inputs, ops, _flatten(jaxpr, inputs, ops, base, None))


def trace(function: Callable[..., Sequence[Any]], types: Sequence[TensorType], like: Op) -> Graph:
    """The graph of a function of the planner's own, which stands in for the operation `like`."""
    jaxpr = jax.make_jaxpr(function)(*(type.struct() for type in types))
    graph = graph_of(jaxpr, base_of(like))
    for value, type in zip(graph.inputs, types, strict=True):
        value.type = type
    return graph


def base_of(op: Op) -> Sharding:
    values = op.outputs or op.inputs
    return spread(
        values[0].type.sharding if values else backend.single_device(backend.default_device())
    )


def _flatten(
    jaxpr: Any, inputs: list[Value], ops: list[Op], base: Sharding, site: Any
) -> list[Value]:
    jaxpr, constants = jaxprs.open_jaxpr(jaxpr)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def constant(data: Any, aval: Any) -> Value:
        value = _value(aval, base)
        value.literal = data
        if not value.shape and not isinstance(data, jax.Array):
            return value
        ops.append(identity(value))  # an operation's result can be stored and sliced
        return ops[-1].outputs[0]

    def look_up(atom: Any) -> Value:
        return constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else known[atom]

    for variable, data in zip(jaxpr.constvars, constants, strict=True):
        known[variable] = constant(data, variable.aval)
    for equation in jaxpr.eqns:
        operands, params = list(map(look_up, equation.invars)), equation.params
        name, source = equation.primitive.name, site or equation.source_info
        if name in _CALLS and not _constrains(params):
            inner = params.get("jaxpr") or params["call_jaxpr"]
            # JAX traces its own functions once, so their lines are those of the first caller.
            origin = jaxprs.open_jaxpr(inner)[0].debug_info.func_src_info or ""
            results = _flatten(inner, operands, ops, base, source if "/jax/" in origin else site)
        elif (inner := jaxprs.expand(equation)) is not None:
            results = _flatten(inner, operands, ops, base, source)
        else:
            results = [_value(variable.aval, base) for variable in equation.outvars]
            op = Op(name, operands, results, equation.primitive, params, equation.ctx, source)
            op.effectful = bool(equation.effects)
            ops.append(op)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(look_up, jaxpr.outvars))


def _constrains(params: Mapping[str, Any]) -> bool:
    shardings = (*params.get("in_shardings", ()), *params.get("out_shardings", ()))
    return any(isinstance(sharding, Sharding) for sharding in shardings)


def _value(aval: Any, base: Sharding) -> Value:
    if not isinstance(aval, jax.core.ShapedArray) or aval.dtype == jax.dtypes.float0:
        return Value(tensor_type((), Element(np.dtype(bool)), base), opaque=True)
    spec = aval.sharding.spec
    sharding = spread(base, spec) if any(spec) else base  # explicit mesh axes are part of the type
    return Value(tensor_type(aval.shape, Element.of(aval), sharding))


class _Key:
    """A long key, hashed once."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, parts: tuple[Hashable, ...]) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._parts == other._parts


class _Same:
    """Equal only for the very same object, which it keeps alive so that its id is not reused."""

    def __init__(self, item: Any) -> None:
        self._item = item

    def __hash__(self) -> int:
        return id(self._item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._item is other._item


def _literal_key(value: Value) -> Hashable:
    data = value.literal
    if value.opaque or value.type.element.is_key or value.type.nbytes > 2**16:
        return _Same(data)
    return value.type, np.asarray(data).tobytes()


def _param_key(param: Any) -> Hashable:
    if hasattr(param, "eqns"):
        # What a loop or a `shard_map` holds is typed by its inputs, on any one device.
        return graph_of(param, backend.single_device(backend.default_device())).key
    if type(param) in (tuple, list):
        return tuple(_param_key(item) for item in param)
    if isinstance(param, float):
        return repr(param)  # NaN, and the sign of zero
    try:
        hash(param)
    except TypeError:
        return _Same(param)
    return param.__class__, param
