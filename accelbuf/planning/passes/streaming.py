"""Finds softmax, log-sum-exp and variance over a large array, and gives each a one-pass form.

As written, each needs a statistic of the whole axis before it can start its sum. The forms in
`rules/splits/streaming.py` sum about a statistic of their own, and the small result is then
corrected to the statistic that the user's code subtracted.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.layout.element import Element
from accelbuf.planning.ir.graph import Op, Value
from accelbuf.planning.ir.patterns import Producers, behind, made_by, named, number_in
from accelbuf.planning.ir.primitives import ELEMENTWISE, REARRANGEMENTS
from accelbuf.planning.passes.rewriting import Match, Replacements, Rewrites
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.folds import accumulator
from accelbuf.planning.rules.splits import streaming
from accelbuf.planning.rules.tilings import along, changed, run_alone
from accelbuf.tensor_type import tensor_type

_FARTHEST = 8  # most operations searched between a maximum or mean and its subtraction
_KEEPS_VALUES = REARRANGEMENTS | {"convert_element_type"}
_FLOATS = np.float32, np.float64, np.float16, jnp.bfloat16

streamed, with_scores_rounded = Rewrites(), Rewrites()

_CENTRED = made_by("sub", named("x"), named("centre"), label="centred")


class _Weights(NamedTuple):
    """Softmax weights: `value` is `exp(x - levels[0])` divided by the other `levels`.

    Each level is constant along `axes`.
    """

    value: Value
    x: Value
    levels: list[Value]
    axes: tuple[int, ...]


@with_scores_rounded.of(made_by("exp", _CENTRED))
def _rounded(match: Match) -> Replacements | None:
    """Rounds scores explicitly, so that their maximum and their `exp` see the same ones.

    Within one step, XLA skips a 16-bit rounding that a widening follows, and fuses a product with
    the subtraction. Near a mask's -1e9, either would put the two copies far apart.
    """
    producer = match.around.producer
    scores = behind(match.values["x"], _KEEPS_VALUES, producer)
    op = producer.get(scores)
    if op is None or op.name not in ELEMENTWISE - {"reduce_precision"}:
        return None
    if scores.dtype not in _FLOATS or not _centred_along(match, "reduce_max"):
        return None
    form = jnp.finfo(scores.dtype)
    if form.bits == 16:
        bits = jnp.finfo(np.float32).nexp, form.nmant
    elif op.name in ("div", "mul") and any(_may_be_masked(v, match) for v in op.inputs):
        bits = form.nexp, form.nmant - 1  # XLA would drop a rounding to the full width
    else:
        return None
    raw = scores.fresh()
    rounding = spliced(lambda x: [lax.reduce_precision(x, *bits)], [raw], [scores], op)
    return {op: [replace(op, outputs=(raw,)), *rounding]}


def _may_be_masked(value: Value, match: Match) -> bool:
    """Whether scores may hold a mask's huge fill: they are selected, biased, or an argument."""
    source = behind(value, _KEEPS_VALUES, match.around.producer)
    op, is_whole = (
        match.around.producer.get(source),
        source.type.size == match.values["x"].type.size,
    )
    return is_whole and (op is None or op.name in ("add", "select_n"))


@streamed.of(made_by("exp", _CENTRED))
def _exponentials(match: Match) -> Replacements | None:
    """Rewrites the readers of `exp(x - max(x))` to one-pass forms, if all of them have one."""
    if (axes := _centred_along(match, "reduce_max")) is None:
        return None
    first = _Weights(match.op.outputs[0], match.values["x"], [match.values["centre"]], axes)
    stack, rewritten = [first], Replacements()
    while stack:
        weights = stack.pop()
        if weights.value in match.around.outputs:
            return None
        for reader in match.around.readers[weights.value]:
            before = list[Op]()
            if ops := _weighted(reader, weights):
                rewritten[reader] = ops
            elif later := _followed(reader, weights, match.around.producer, before):
                stack.append(later._replace(value=reader.outputs[0]))
                rewritten |= {reader: [*before, replace(reader)]} if before else {}
            else:
                return None
    return rewritten


def _followed(op: Op, weights: _Weights, producer: Producers, ops: list[Op]) -> _Weights | None:
    """Follows weights through a division, cast, mask or rearrangement, or None. Extends `ops`."""
    value, x, levels, axes = weights
    if op.name == "div" and op.inputs[0] is value and _is_level(op.inputs[1], x, axes):
        return weights._replace(levels=[*levels, op.inputs[1]])
    if op.name == "convert_element_type":
        return weights if op.outputs[0].dtype in _FLOATS else None

    def made(function: Callable[..., Any], inputs: list[Value], shape: Sequence[int]) -> Value:
        result = Value(inputs[0].type.shaped(tuple(shape)))
        ops.extend(spliced(lambda *arrays: [function(*arrays)], inputs, [result], op))
        return result

    if op.inputs.count(value) > 1 or value.type.is_sharded:
        return None
    if (mask := _zeroing(op, value, producer)) and op.outputs[0].shape == x.shape:
        hidden = made(lambda x, kept: jnp.where(kept, x, -np.inf), [x, mask], x.shape)
        rows = [1 if axis in axes else size for axis, size in enumerate(x.shape)]

        def shown(level: Any, kept: Any) -> Any:
            """A wholly hidden row is zero, though its levels may be -inf, 0 or NaN."""
            is_shown = jnp.any(kept, axes if jnp.ndim(kept) else (), keepdims=True)
            return jnp.broadcast_to(jnp.where(is_shown, level, 1), rows)

        return _Weights(value, hidden, [made(shown, [each, mask], rows) for each in levels], axes)
    is_moved = op.name in ("reshape", "squeeze", "transpose") and len(axes) == 1
    if not is_moved or (tiling := along(op, value, axes[0])) is None:
        return None
    axis = tiling.outputs[0] or 0

    def moved(level: Any) -> Any:
        spread = jnp.broadcast_to(level, changed(x.shape, axes[0], 1))
        return run_alone(op, tiling, [spread], 0, 1)

    shape = op.outputs[0].shape
    levels = [made(moved, [level], changed(shape, axis, 1)) for level in levels]
    return _Weights(value, made(lambda x: op.apply([x])[0], [x], shape), levels, (axis,))


def _zeroing(op: Op, weights: Value, producer: Producers) -> Value | None:
    """The mask in `weights * mask`, or in `where(mask, weights, 0)`."""
    if op.name == "mul":
        other = op.inputs[op.inputs[0] is weights]
        source = behind(other, REARRANGEMENTS | {"convert_element_type"}, producer)
        return other if source.dtype == bool else None
    is_where = op.name == "select_n" and op.inputs[0].dtype == bool and op.inputs[-1] is weights
    return op.inputs[0] if is_where and number_in(op.inputs[1], producer) == 0 else None


def _is_square(op: Op) -> bool:
    return bool(op.params["y"] == 2)


@streamed.of(made_by("reduce_sum", made_by("square", _CENTRED)))
@streamed.of(made_by("reduce_sum", made_by("mul", _CENTRED, named("centred"))))
@streamed.of(made_by("reduce_sum", made_by("integer_pow", _CENTRED, where=_is_square)))
def _squares(match: Match) -> list[Op] | None:
    """Rewrites `sum((x - mean(x)) ** 2)` to take one pass over `x`."""
    op, x, axes = match.op, match.values["x"], _centred_along(match, "reduce_sum")
    if axes is None or set(axes) != set(op.params["axes"]) or x.dtype.itemsize < 4:
        return None
    count = float(math.prod(x.shape[axis] for axis in axes))

    def finish(pivot: Any, rest: Any, total: Any, centre: Any) -> list[Any]:
        # A centre within two roundings of the mean counts as the mean, so its error is dropped.
        gap = pivot - _squeezed(centre, axes) + rest
        is_mean = abs(gap) <= 2 * np.finfo(x.dtype).eps * abs(pivot)
        return [total + count * jnp.square(jnp.where(is_mean, 0, gap))]

    levels = [match.values["centre"]]
    return _in_one_pass(op, streaming.centred_squares, [x], {"axes": axes}, finish, levels)


def _centred_along(match: Match, statistic: str) -> tuple[int, ...] | None:
    """For a large `x - centre`, the axes over which `statistic` reduced `x` to give `centre`."""
    x, centre, centred = (match.values[label] for label in ("x", "centre", "centred"))
    is_large = centred.nbytes > match.around.costs.dominant
    if not is_large or x.shape != centred.shape or x.dtype not in _FLOATS:
        return None
    latest, producer = [centre], match.around.producer
    source, order = _untransposed(x, producer)
    for _ in range(_FARTHEST):
        makers = [producer[v] for v in latest if v in producer]
        for maker in (maker for maker in makers if maker.name == statistic):
            reduced, own = _untransposed(maker.inputs[0], producer)
            if reduced is source:
                axes = tuple(sorted(order.index(own[axis]) for axis in maker.params["axes"]))
                return axes if axes and _is_level(centre, x, axes) else None
        latest = [v for maker in makers for v in maker.inputs if v.type.size < x.type.size]
    return None


def _untransposed(value: Value, producer: Producers) -> tuple[Value, list[int]]:
    """The array that `value` is a transpose of, and that array's axis for each of `value`'s."""
    order = list(range(len(value.shape)))
    while (op := producer.get(value)) and op.name == "transpose":
        value, order = op.inputs[0], [int(op.params["permutation"][axis]) for axis in order]
    return value, order


def _is_level(value: Value, x: Value, axes: Sequence[int]) -> bool:
    """Whether the shape of `value` makes it constant along `axes` when broadcast against `x`."""
    return not value.shape or (
        len(value.shape) == len(x.shape) and all(value.shape[a] == 1 for a in axes)
    )


def _squeezed(level: Any, axes: Sequence[int]) -> Any:
    return lax.squeeze(level, axes) if jnp.ndim(level) else level


def _weighted(op: Op, weights: _Weights) -> list[Op] | None:
    """Rewrites a sum or a product over softmax weights' axes to take one pass; otherwise None."""
    value, x, levels, axes = weights

    def factor(peak: Any, *levels: Any) -> Any:
        centre, *divisors = (jnp.asarray(_squeezed(each, axes), peak.dtype) for each in levels)
        return streaming.rescaling(peak, centre) / math.prod(divisors)

    def summed(peak: Any, total: Any, *levels: Any) -> list[Any]:
        return [(total * factor(peak, *levels)).astype(op.outputs[0].dtype)]

    if op.name == "reduce_sum" and set(op.params["axes"]) == set(axes):
        return _in_one_pass(op, streaming.shifted_sum, [x], {"axes": axes}, summed, levels)
    if op.name != "dot_general" or op.inputs.count(value) != 1:
        return None
    order = 1 if op.inputs[0] is value else -1
    numbers = tuple(tuple(map(tuple, pair[::order])) for pair in op.params["dimension_numbers"])
    (_, values), (result,) = op.inputs[::order], op.outputs
    if values.dtype.itemsize > accumulator(x.dtype).itemsize:
        return None
    if (
        set(numbers[0][0]) != set(axes)
        or value.dtype != values.dtype
        or result.dtype not in _FLOATS
    ):
        return None
    # The one-pass product puts the weights' axes before the values'; `moved` restores the order.
    batch, own = len(numbers[1][0]), len(x.shape) - len(axes)
    groups = [range(batch, own), range(own, len(result.shape))][::order]
    moved = [*range(batch), *groups[0], *groups[1]]

    def rescale(peak: Any, total: Any, mean: Any, *levels: Any) -> list[Any]:
        scale = streaming.beside_product(total * factor(peak, *levels), numbers, mean.ndim)
        return [lax.transpose(mean * scale, moved).astype(result.dtype)]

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
    """Replaces `op` with the one-pass `function`, and `finish` of its results and `levels`."""
    x, axes = inputs[0], params.get("axes") or params["dimension_numbers"][0][0]
    remaining = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    shapes = [remaining] * (1 if function is streaming.shifted_sum else 2) + [shape or remaining]
    spec = tuple(entry for axis, entry in enumerate(x.type.spec) if axis not in axes)
    like = tensor_type(x.shape, Element(accumulator(x.dtype)), x.type.sharding)
    results = tuple(Value(like.shaped(each, spec * (each == remaining))) for each in shapes)
    described = {"context": op.context, "source": op.source, "function": function}
    streaming_op = Op(function.__name__, tuple(inputs), results, params=params, **described)
    return [streaming_op, *spliced(finish, [*results, *levels], op.outputs, op)]
