"""A function as a flat, immutable list of operations, which can be reordered where a jaxpr cannot.

Every pass takes a graph and gives a new one. Values and operations are compared by identity, and
a pass keeps those that it does not change, the graph's inputs among them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.sharding import Sharding

from accelbuf.compat import backend, jaxprs
from accelbuf.places import with_cell_named
from accelbuf.tensor_type import TensorType, spread

IDENTITY = "identity"
# Prefixes of name scopes that preserve an operation's `iterations` and `odds` through retracing.
MOST_ITERATIONS, ODDS = "most_iterations_", "odds_"

Function = Callable[..., Sequence[Any]]


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    type: TensorType
    literal: Any = None
    opaque: str = ""  # the type of a non-array (a token, a reference), which cannot be stored
    outside: bool = False  # whether its memory is the caller's, and so not part of the budget
    samples: Callable[[], Any] | None = None  # gives its contents in sampled loop iterations
    hides: bool = False  # whether it is a loop operand that masks by being a very negative bias

    @property
    def nbytes(self) -> int:
        return 0 if self.literal is not None or self.outside else self.type.device_bytes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> Any:
        return self.type.element.dtype

    def fresh(self) -> Value:
        """Another value of the same type."""
        return Value(self.type, opaque=self.opaque)


class Recomputed(NamedTuple):
    """Describes, for the printed plan, a value that is recomputed instead of stored."""

    name: str
    place: str
    nbytes: int  # the bytes that storing the value would take
    seconds: float  # the time that recomputing the value takes


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Op:
    """A primitive applied to values; or a JAX `function`, which takes `params` as keywords."""

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    primitive: Any = None
    params: Mapping[str, Any] = field(default_factory=dict)
    context: Any = None
    source: Any = None
    function: Function | None = None
    effectful: bool = False
    recomputed: bool = False  # it repeats earlier work, so running it early would gain nothing
    remat: bool = False  # rematerialised: each step that reads its result makes it anew
    runs_once: bool = False  # its results must never be recomputed; see `comparing.py`
    iterations: int | None = None  # for a `while`, the bound on its trip count, if one is known
    odds: tuple[float, ...] = ()  # each branch's probability, for a `cond` that skips masked work
    recomputes: tuple[Recomputed, ...] = ()  # the values that it recomputes, for the printed plan

    @property
    def line(self) -> str:
        return with_cell_named(source_info_util.summarize(self.source)) if self.source else ""

    @property
    def place(self) -> str:
        """The operation's source location in the user's code, without the folder."""
        return self.line.rpartition("/")[2]

    @property
    def has_opaque(self) -> bool:
        """Whether an operand or a result is not an array, such as a token or a reference."""
        return any(value.opaque for value in self.inputs + self.outputs)

    @property
    def base(self) -> Sharding:
        """The operation's devices, as a replicated sharding."""
        values = self.outputs or self.inputs
        if not values:
            return backend.single_device(backend.default_device())
        return spread(values[0].type.sharding)

    def apply(self, inputs: Sequence[Any], params: Mapping[str, Any] | None = None) -> list[Any]:
        params = self.params if params is None else params
        with self.traced():
            if self.function is not None:
                return list(self.function(*inputs, **params))
            return jaxprs.bind(self.primitive, inputs, params)

    def traced(self) -> contextlib.ExitStack:
        """A context in which traced code gets this operation's source line and JAX settings."""
        stack = contextlib.ExitStack()
        if self.source is not None:
            names = self.source.name_stack
            if self.iterations is not None:
                names = names.extend(f"{MOST_ITERATIONS}{self.iterations}")
            if self.odds:
                names = names.extend(ODDS + "_".join(map(str, self.odds)))
            stack.enter_context(
                source_info_util.user_context(self.source.traceback, name_stack=names)
            )
        if self.context is not None:
            stack.enter_context(self.context.manager)
        return stack

    def reading(self, renamed: Mapping[Value, Value]) -> Op:
        """The operation with some operands replaced; itself if none is."""
        if not any(value in renamed for value in self.inputs):
            return self
        return replace(self, inputs=tuple(renamed.get(value, value) for value in self.inputs))

    def __repr__(self) -> str:
        arrays = ", ".join(str(value.type) for value in self.inputs[:4] if value.literal is None)
        results = ", ".join(str(value.type) for value in self.outputs[:4])
        return f"{self.name}({arrays}) -> {results}" + (f" at {self.line}" if self.line else "")


def identity(value: Value, result: Value | None = None) -> Op:
    return Op(IDENTITY, (value,), (result or value.fresh(),), function=_same)


def _same(array: Any) -> list[Any]:
    return [jax.numpy.asarray(array)]


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Sequence[Value]
    ops: Sequence[Op]
    outputs: Sequence[Value]

    def evaluate(self, *arguments: Any) -> list[Any]:
        known = dict(zip(self.inputs, arguments, strict=True))
        for op in self.ops:
            known.update(zip(op.outputs, op.apply(read(known, op.inputs)), strict=True))
        return read(known, self.outputs)

    def evaluate_raw(self, *arrays: Any) -> list[Any]:
        pairs = zip(self.inputs, arrays, strict=True)
        results = self.evaluate(*(value.type.element.decode(array) for value, array in pairs))
        return [v.type.element.encode(r) for v, r in zip(self.outputs, results, strict=True)]

    def pruned(self) -> Graph:
        """The graph without dead operations. Unused inputs stay."""
        needed, kept = set(self.outputs), []
        for op in reversed(self.ops):
            if op.effectful or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        return Graph(self.inputs, kept[::-1], self.outputs)

    def in_dependency_order(self) -> Graph:
        """The graph sorted topologically, with operations moved as little as possible."""
        producer, done, stack = self.producers(), dict[Op, None](), list(reversed(self.ops))
        while stack:
            makers = (producer[value] for value in stack[-1].inputs if value in producer)
            if waiting := [maker for maker in makers if maker not in done]:
                stack += waiting
            else:
                done[stack.pop()] = None
        return Graph(self.inputs, list(done), self.outputs)

    def used(self) -> set[Value]:
        return {value for op in self.ops for value in op.inputs}.union(self.outputs)

    def producers(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    def rewritten(self, rewrite: Callable[[Op], Sequence[Op] | None]) -> Graph:
        """The graph with each operation replaced by those that `rewrite` returns, unless None.

        The replacements must produce the same values, and are passed to `rewrite` in turn.
        """
        ops, stack = [], list(reversed(self.ops))
        while stack:
            op = stack.pop()
            if (new := rewrite(op)) is None:
                ops.append(op)
            else:
                stack += reversed(new)
        return self if ops == self.ops else Graph(self.inputs, ops, self.outputs)

    def renamed(self, names: Mapping[Value, Value]) -> Graph:
        """The graph with values replaced as `names` says, where they are produced and read."""

        def each(values: Sequence[Value]) -> tuple[Value, ...]:
            return tuple(names.get(value, value) for value in values)

        ops = [replace(op, inputs=each(op.inputs), outputs=each(op.outputs)) for op in self.ops]
        return Graph(each(self.inputs), ops, each(self.outputs))

    def inlined(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Op]:
        """A copy of the graph's operations that reads `inputs` and produces exactly `outputs`."""
        names = dict(zip(self.inputs, inputs, strict=True))
        made, copies = self.producers(), []
        for result, output in zip(self.outputs, outputs, strict=True):
            if result in made and result not in names:
                names[result] = output
            else:
                copies.append(identity(names.get(result, result), output))
        names.update({value: value.fresh() for value in made if value not in names})
        return [*self.renamed(names).ops, *copies]

    def __str__(self) -> str:
        numbers: dict[Value, int] = {}

        def names(values: Iterable[Value]) -> str:
            return ", ".join(
                f"v{numbers.setdefault(v, len(numbers))}" if v.literal is None else "literal"
                for v in values
            )

        lines = ["inputs " + ", ".join(f"{names([v])}: {v.type}" for v in self.inputs)]
        for op in self.ops:
            marks = "".join(f" [{mark}]" for mark in ("remat", "recomputed") if getattr(op, mark))
            operands, types = names(op.inputs), ", ".join(str(v.type) for v in op.outputs)
            lines.append(f"{names(op.outputs)}: {types} = {op.name}({operands}){marks}")
            if isinstance(body := getattr(op, "body", None), Graph):
                lines += [f"    {line}" for line in str(body).splitlines()]
        return "\n".join([*lines, f"outputs {names(self.outputs)}"])


def read(known: Mapping[Value, Any], values: Iterable[Value]) -> list[Any]:
    return [known[value] if value.literal is None else value.literal for value in values]


def with_remat(ops: Iterable[Op], producer: Mapping[Value, Op]) -> list[Op]:
    """Lists `ops`, each after the rematerialised operations that it needs, with no repeats."""
    listed: dict[Op, None] = {}
    for op in ops:
        _list_after_remat(op, producer, listed)
    return list(listed)


def _list_after_remat(op: Op, producer: Mapping[Value, Op], listed: dict[Op, None]) -> None:
    for value in op.inputs:
        if (maker := producer.get(value)) is not None and maker.remat and maker not in listed:
            _list_after_remat(maker, producer, listed)
    listed[op] = None


def operands(ops: Sequence[Op]) -> list[Value]:
    """The values that `ops` read but do not produce, in order of first use."""
    made = {value for op in ops for value in op.outputs}
    return list({v: None for op in ops for v in op.inputs if v not in made and v.literal is None})


def sources(op: Op, producer: Mapping[Value, Op]) -> list[Value]:
    """The stored values that `op` reads, directly or through rematerialised operations."""
    for value in op.inputs:
        if (maker := producer.get(value)) is not None and maker.remat:
            return operands(with_remat([op], producer))
    return [value for value in dict.fromkeys(op.inputs) if value.literal is None]
