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

from accelbuf.planning.ir.graph import Op, Value
from accelbuf.planning.ir.patterns import made_by, named
from accelbuf.planning.passes.rewriting import Match, Replacements, Rewrites
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.splits import streaming

_FARTHEST = 8  # operations between a statistic and its use

streamed = Rewrites()

_CENTRED = made_by("sub", named("x"), named("centre"), label="centred")


@streamed.of(made_by("exp", _CENTRED))
def _exponentials(match: Match) -> Replacements | None:
    """For `exp(x - max(x))`, if all that reads it can stream. Otherwise it is made anyway."""
    if (axes := _centred_along(match, "reduce_max")) is None:
        return None
    x, centre, rewritten = match.values["x"], match.values["centre"], {}
    stack: list[tuple[Value, list[Value]]] = [(match.op.outputs[0], [])]
    while stack:
        weights, divisors = stack.pop()
        if weights in match.around.outputs:
            return None
        for reader in match.around.readers[weights]:
            is_division = reader.name == "div" and reader.inputs[0] is weights
            if is_division and _is_level(reader.inputs[1], x, axes):
                stack.append((reader.outputs[0], [*divisors, reader.inputs[1]]))
            elif ops := _weighted(reader, weights, x, [centre, *divisors], axes):
                rewritten[reader] = ops
            else:
                return None
    return rewritten


def _is_square(op: Op) -> bool:
    return bool(op.params["y"] == 2)


@streamed.of(made_by("reduce_sum", made_by("square", _CENTRED)))
@streamed.of(made_by("reduce_sum", made_by("mul", _CENTRED, named("centred"))))
@streamed.of(made_by("reduce_sum", made_by("integer_pow", _CENTRED, where=_is_square)))
def _squares(match: Match) -> list[Op] | None:
    """For `sum((x - mean(x)) ** 2)`."""
    op, x, axes = match.op, match.values["x"], _centred_along(match, "reduce_sum")
    if axes is None or set(axes) != set(op.params["axes"]):
        return None
    count = float(math.prod(x.shape[axis] for axis in axes))

    def finish(pivot: Any, rest: Any, total: Any, centre: Any) -> list[Any]:
        # A centre within a rounding or two of the mean is the mean. Its error need not show.
        gap = pivot - _squeezed(centre, axes) + rest
        is_mean = abs(gap) <= 2 * np.finfo(x.dtype).eps * abs(pivot)
        return [total + count * jnp.square(jnp.where(is_mean, 0, gap))]

    levels = [match.values["centre"]]
    return _in_one_pass(op, streaming.centred_squares, [x], {"axes": axes}, finish, levels)


def _centred_along(match: Match, statistic: str) -> tuple[int, ...] | None:
    """For a large `x - c`, with `c` from that reduction of `x`: its axes."""
    x, centre, centred = (match.values[label] for label in ("x", "centre", "centred"))
    is_large = centred.nbytes > match.around.costs.dominant
    if not is_large or x.shape != centred.shape or x.dtype not in (np.float32, np.float64):
        return None
    behind, producer = [centre], match.around.producer
    for _ in range(_FARTHEST):
        makers = [producer[v] for v in behind if v in producer]
        for maker in makers:
            if maker.name == statistic and maker.inputs == (x,):
                axes = tuple(sorted(map(int, maker.params["axes"])))
                return axes if axes and _is_level(centre, x, axes) else None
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
