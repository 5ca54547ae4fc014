"""Finds softmax, log-sum-exp and variance over a large array, and gives each a one-pass form.

As written, each needs a statistic of the whole axis before it can start its sum. The forms in
`rules/splits/streaming.py` sum about a statistic of their own, and the small result is then
moved to the one that the user chose.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.planning.ir.graph import Graph, Op, Value
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.splits import streaming

_FARTHEST = 8  # operations between a statistic and its use


def streamed(graph: Graph, costs: Costs) -> Graph:
    finder = _Finder(graph, costs)
    found: dict[Op, list[Op]] = {}
    for op in graph.ops:
        if op.name == "exp":
            found |= finder.exponentials(op)
        elif op.name == "reduce_sum":
            found |= finder.squares(op)
    return graph.rewritten(found.get).pruned() if found else graph


class _Finder:
    def __init__(self, graph: Graph, costs: Costs) -> None:
        self._producer, self._costs, self._outputs = graph.producers(), costs, set(graph.outputs)
        self._readers: dict[Value, list[Op]] = {}
        for op in graph.ops:
            for value in dict.fromkeys(op.inputs):
                self._readers.setdefault(value, []).append(op)

    def exponentials(self, op: Op) -> dict[Op, list[Op]]:
        """For `exp(x - max(x))`, if all that reads it can stream. Otherwise it is made anyway."""
        if (found := self._centred(op.inputs[0], "reduce_max")) is None:
            return {}
        (x, centre, axes), rewritten = found, {}
        stack: list[tuple[Value, list[Value]]] = [(op.outputs[0], [])]
        while stack:
            weights, divisors = stack.pop()
            if weights in self._outputs:
                return {}
            for reader in self._readers.get(weights, ()):
                is_division = reader.name == "div" and reader.inputs[0] is weights
                if is_division and _is_level(reader.inputs[1], x, axes):
                    stack.append((reader.outputs[0], [*divisors, reader.inputs[1]]))
                elif ops := _weighted(reader, weights, x, [centre, *divisors], axes):
                    rewritten[reader] = ops
                else:
                    return {}
        return rewritten

    def squares(self, op: Op) -> dict[Op, list[Op]]:
        """For `sum((x - mean(x)) ** 2)`."""
        square = self._producer.get(op.inputs[0])
        if square is None or len(set(square.inputs)) != 1:
            return {}
        is_square = square.name in ("square", "mul") or square.params == {"y": 2}
        found = self._centred(square.inputs[0], "reduce_sum") if is_square else None
        if found is None or set(found[2]) != set(op.params["axes"]):
            return {}
        x, centre, axes = found
        count = float(math.prod(x.shape[axis] for axis in axes))

        def finish(pivot: Any, rest: Any, total: Any, centre: Any) -> list[Any]:
            # A centre within a rounding or two of the mean is the mean. Its error need not show.
            gap = pivot - _squeezed(centre, axes) + rest
            is_mean = abs(gap) <= 2 * np.finfo(x.dtype).eps * abs(pivot)
            return [total + count * jnp.square(jnp.where(is_mean, 0, gap))]

        return {
            op: _in_one_pass(op, streaming.centred_squares, [x], {"axes": axes}, finish, [centre])
        }

    def _centred(self, value: Value, statistic: str) -> tuple[Value, Value, tuple[int, ...]] | None:
        """For a large `x - c`, with `c` from that reduction of `x`: those two, and its axes."""
        op = self._producer.get(value)
        if op is None or op.name != "sub" or value.nbytes <= self._costs.dominant:
            return None
        x, centre = op.inputs
        if x.shape != value.shape or x.dtype not in (np.float32, np.float64):
            return None
        behind = [centre]
        for _ in range(_FARTHEST):
            makers = [self._producer[v] for v in behind if v in self._producer]
            for maker in makers:
                if maker.name == statistic and maker.inputs == (x,):
                    axes = tuple(sorted(map(int, maker.params["axes"])))
                    return (x, centre, axes) if axes and _is_level(centre, x, axes) else None
            behind = [v for maker in makers for v in maker.inputs if v.type.size < x.type.size]
        return None


def _is_level(value: Value, x: Value, axes: Sequence[int]) -> bool:
    """Whether it is the same all along `axes` of `x`."""
    return not value.shape or (
        len(value.shape) == len(x.shape) and all(value.shape[a] == 1 for a in axes)
    )


def _squeezed(level: Any, axes: Sequence[int]) -> Any:
    return lax.squeeze(level, axes) if jnp.ndim(level) else level


def _weighted(
    op: Op, weights: Value, x: Value, levels: list[Value], axes: tuple[int, ...]
) -> list[Op] | None:
    """A sum or a product over `axes` of `weights`, which is `exp(x - levels[0])` over the rest."""

    def factor(peak: Any, centre: Any, *divisors: Any) -> Any:
        scale = streaming.rescaling(peak, _squeezed(centre, axes))
        return scale / math.prod(_squeezed(each, axes) for each in divisors)

    if op.name == "reduce_sum" and set(op.params["axes"]) == set(axes):
        finish = lambda peak, total, *levels: [total * factor(peak, *levels)]  # noqa: E731
        return _in_one_pass(op, streaming.shifted_sum, [x], {"axes": axes}, finish, levels)
    if op.name != "dot_general" or Counter(op.inputs)[weights] != 1:
        return None
    order = 1 if op.inputs[0] is weights else -1
    numbers = tuple(tuple(map(tuple, pair[::order])) for pair in op.params["dimension_numbers"])
    (_, values), (result,) = op.inputs[::order], op.outputs
    if set(numbers[0][0]) != set(axes) or not x.dtype == values.dtype == result.dtype:
        return None
    # With the weights on the left, their axes come before those of the values.
    batch, own = len(numbers[1][0]), len(x.shape) - len(axes)
    groups = [range(batch, own), range(own, len(result.shape))][::order]
    moved = [*range(batch), *groups[0], *groups[1]]

    def rescale(peak: Any, total: Any, mean: Any, *levels: Any) -> list[Any]:
        scale = streaming.beside_product(total * factor(peak, *levels), numbers, mean.ndim)
        return [lax.transpose(mean * scale, moved)]

    params = {"dimension_numbers": numbers, "precision": op.params["precision"]}
    shape = tuple(result.shape[moved.index(axis)] for axis in range(len(moved)))
    return _in_one_pass(op, streaming.shifted_dot, [x, values], params, rescale, levels, shape)


def _in_one_pass(
    op: Op,
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[Value],
    params: Mapping[str, Any],
    finish: Callable[..., Sequence[Any]],
    levels: Sequence[Value],
    shape: tuple[int, ...] | None = None,
) -> list[Op]:
    """`function` gives statistics and a total of `shape`. `finish` takes those and `levels`."""
    x, axes = inputs[0], params.get("axes") or params["dimension_numbers"][0][0]
    remaining = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    shapes = [remaining] * (1 if function is streaming.shifted_sum else 2) + [shape or remaining]
    spec = tuple(entry for axis, entry in enumerate(x.type.spec) if axis not in axes)
    results = tuple(Value(x.type.shaped(each, spec * (each == remaining))) for each in shapes)
    described = {"context": op.context, "source": op.source, "function": function}
    streaming_op = Op(function.__name__, tuple(inputs), results, params=params, **described)
    return [streaming_op, *spliced(finish, [*results, *levels], op.outputs, op)]
