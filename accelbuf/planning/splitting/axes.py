"""The table of primitives: along which axes each can run in pieces, and how to run one piece."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.dtypes import Shape, is_float
from accelbuf.planning.graph import IDENTITY, Op

CARRY = "carry"  # the first operand is the accumulator, and the operation itself combines


class Way(NamedTuple):
    """One way to split an operation."""

    inputs: tuple[int | None, ...]  # the axis of each operand, or None if it is used whole
    output: int | str | None  # the axis of every result, or how the pieces' results combine


class Piece(NamedTuple):
    op: Op
    way: Way
    operands: Sequence[Any]
    shape: Shape  # of the first result
    start: Callable[[int], Any]  # where the piece starts, on an axis of the given full size

    def bind(self, *operands: Any, **changes: Any) -> list[Any]:
        return self.op.apply(operands or self.operands, {**self.op.params, **changes})

    def resized(self, name: str, axis: int | None, size: int) -> list[Any]:
        """Runs with one entry of the parameter `name` changed."""
        sizes = [size if i == axis else old for i, old in enumerate(self.op.params[name])]
        return self.bind(**{name: tuple(sizes)})


Ways = Callable[[Op], Iterator[Way]]


class Rule(NamedTuple):
    ways: Ways
    run: Callable[[Piece], list[Any]] = Piece.bind


def ways_of(op: Op) -> list[Way]:
    rule = RULES.get(op.name)
    return list(rule.ways(op)) if rule and not op.effectful else []


def accumulator(dtype: Any) -> Any:
    """Sums of narrow floats accumulate in float32, as they do inside XLA."""
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def _except(touched: Callable[[Op], Any]) -> Ways:
    """Operands and results line up on every axis that the operation leaves alone."""

    def ways(op: Op) -> Iterator[Way]:
        shape, skipped = op.outputs[0].shape, set(touched(op))
        for axis in (axis for axis in range(len(shape)) if axis not in skipped):
            aligned = [v.shape[axis : axis + 1] == shape[axis : axis + 1] for v in op.inputs]
            yield Way(tuple(axis if fits else None for fits in aligned), axis)

    return ways


def _resized_axes(op: Op) -> list[int]:
    """The axes on which some operand differs from the first result."""
    shape = op.outputs[0].shape
    others = [value.shape for value in op.inputs if value.shape]
    return [i for i, size in enumerate(shape) if any(s[i : i + 1] != (size,) for s in others)]


def _padded_axes(op: Op) -> list[int]:
    return [axis for axis, config in enumerate(op.params["padding_config"]) if any(config)]


def _window_axes(op: Op) -> list[int]:
    wide = [axis for axis, size in enumerate(op.params["window_dimensions"]) if size > 1]
    padded = [axis for axis, sides in enumerate(op.params["padding"]) if any(sides)]
    return wide + padded + _resized_axes(op)


def _broadcast(op: Op) -> Iterator[Way]:
    source = {to: axis for axis, to in enumerate(op.params["broadcast_dimensions"])}
    for axis, size in enumerate(op.outputs[0].shape):
        kept = axis in source and op.inputs[0].shape[source[axis]] == size
        yield Way((source[axis] if kept else None,), axis)


def _iota(piece: Piece) -> list[Any]:
    axis, dtype = piece.op.params["dimension"], piece.op.params["dtype"]
    if piece.way.output != axis:
        return piece.bind(shape=piece.shape)
    (counted,) = piece.bind(shape=piece.shape, dtype=np.dtype(np.int32))
    return [(counted + piece.start(piece.op.outputs[0].shape[axis])).astype(dtype)]


def _transpose(op: Op) -> Iterator[Way]:
    return (Way((source,), axis) for axis, source in enumerate(op.params["permutation"]))


def _reshape(op: Op) -> Iterator[Way]:
    """Two axes correspond if equally many elements lie outside each."""
    if op.params.get("dimensions") and op.name == "reshape":
        return
    old, new = op.inputs[0].shape, op.outputs[0].shape
    outside = {math.prod(old[:axis]): axis for axis, size in enumerate(old) if size > 1}
    for axis, size in enumerate(new):
        if size > 1 and math.prod(new[:axis]) in outside:
            yield Way((outside[math.prod(new[:axis])],), axis)


def _stack(op: Op) -> Iterator[Way]:
    for axis in range(len(op.inputs[0].shape)):
        yield Way((axis,) * len(op.inputs), axis + (axis >= op.params["axis"]))


def _dropping(name: str, combine: str | None) -> Ways:
    """For operations that remove the axes in the parameter `name`."""

    def ways(op: Op) -> Iterator[Way]:
        gone = np.atleast_1d(op.params[name]).tolist()
        kept = [axis for axis in range(len(op.inputs[0].shape)) if axis not in gone]
        yield from (Way((source,), axis) for axis, source in enumerate(kept))
        yield from (Way((axis,), combine) for axis in gone if combine)

    return ways


def _sum(piece: Piece) -> list[Any]:
    (x,) = piece.operands
    return piece.bind(x.astype(accumulator(x.dtype)) if piece.way.output == "add" else x)


def _arg_extreme(piece: Piece) -> list[Any]:
    """Across the pieces, the extreme value goes along with its index."""
    (index,), (axis,) = piece.bind(), piece.op.params["axes"]
    if isinstance(piece.way.output, int):
        return [index]
    extreme = jnp.max if piece.op.name == "argmax" else jnp.min
    start = piece.start(piece.op.inputs[0].shape[axis]).astype(index.dtype)
    return [index + start, extreme(piece.operands[0], axis)]


def _dot(op: Op) -> Iterator[Way]:
    contracted, batch = op.params["dimension_numbers"]
    pairs: list[tuple[int | None, ...]] = list(zip(*batch, strict=True))
    for side, operand in enumerate(op.inputs):
        free = [a for a in range(len(operand.shape)) if a not in (*contracted[side], *batch[side])]
        pairs += [(None, axis) if side else (axis, None) for axis in free]
    yield from (Way(pair, axis) for axis, pair in enumerate(pairs))
    yield from (Way(pair, "add") for pair in zip(*contracted, strict=True))


def _dot_piece(piece: Piece) -> list[Any]:
    if piece.way.output != "add":
        return piece.bind()
    return piece.bind(preferred_element_type=accumulator(piece.op.outputs[0].type.element.dtype))


def _convolution(op: Op) -> Iterator[Way]:
    if op.params["batch_group_count"] == 1:
        image, kernel, result = op.params["dimension_numbers"]
        yield Way((image[0], None), result[0])
        if op.params["feature_group_count"] == 1:
            yield Way((None, kernel[0]), result[1])
            yield Way((image[1], kernel[1]), "add")


def _gather(op: Op) -> Iterator[Way]:
    numbers, table = op.params["dimension_numbers"], op.inputs[0].shape
    paired = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    batch = [axis for axis in range(len(op.outputs[0].shape)) if axis not in numbers.offset_dims]
    yield from (Way((paired.get(source), source), axis) for source, axis in enumerate(batch))
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(table)) if axis not in gone]
    for source, axis in zip(windows, numbers.offset_dims, strict=True):
        if (
            op.params["slice_sizes"][source] == table[source]
            and source not in numbers.start_index_map
        ):
            yield Way((source, None), axis)


def _gather_piece(piece: Piece) -> list[Any]:
    axis, indexed = piece.way.inputs
    if axis is None or indexed is not None:
        return piece.bind()
    return piece.resized("slice_sizes", axis, piece.operands[0].shape[axis])


def _scatter(op: Op) -> Iterator[Way]:
    numbers, target, updates = (
        op.params["dimension_numbers"],
        op.inputs[0].shape,
        op.inputs[2].shape,
    )
    paired = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    indexed = numbers.scatter_dims_to_operand_dims
    batch = [axis for axis in range(len(updates)) if axis not in numbers.update_window_dims]
    for index, axis in enumerate(batch):
        yield Way((paired.get(index), index, axis), paired.get(index, CARRY))
    yield from (Way((a, None, None), a) for a in indexed if a in numbers.inserted_window_dims)
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(target)) if axis not in gone]
    for axis, source in zip(windows, numbers.update_window_dims, strict=True):
        if updates[source] == target[axis] and axis not in indexed:
            yield Way((axis, None, source), axis)


def _scatter_piece(piece: Piece) -> list[Any]:
    """By destination rows, each piece sees every update and drops those of other pieces."""
    axis, *others = piece.way.inputs
    if axis is None or others != [None, None]:
        return piece.bind()
    target, indices, updates = piece.operands
    params, size = piece.op.params, piece.op.inputs[0].shape[axis]
    indexed = params["dimension_numbers"].scatter_dims_to_operand_dims
    indices = indices if indices.dtype.itemsize > 4 else indices.astype(np.int32)
    if params["mode"] == lax.GatherScatterMode.CLIP:
        indices = jnp.clip(indices, 0, _last_starts(piece.op, indexed))
    shift = np.array([a == axis for a in indexed], indices.dtype) * piece.start(size)
    indices = indices - lax.broadcast(shift, indices.shape[:-1])
    return piece.bind(target, indices, updates, mode=lax.GatherScatterMode.FILL_OR_DROP)


def _last_starts(op: Op, indexed: Sequence[int]) -> Any:
    numbers, target = op.params["dimension_numbers"], op.inputs[0].shape
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = [axis for axis in range(len(target)) if axis not in gone]
    width = dict(
        zip(windows, (op.inputs[2].shape[a] for a in numbers.update_window_dims), strict=True)
    )
    return np.array([target[axis] - width.get(axis, 1) for axis in indexed], np.int32)


def _sized(name: str) -> Callable[[Piece], list[Any]]:
    """For operations whose parameter `name` repeats the result's size on the split axis."""

    def run(piece: Piece) -> list[Any]:
        axis = piece.way.output
        return (
            piece.resized(name, axis, piece.shape[axis]) if isinstance(axis, int) else piece.bind()
        )

    return run


ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp clz complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc
    exp exp2 expm1 floor ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to
    lgamma log log1p log2 logistic lt lt_to max min mul mulhi name ne neg nextafter not
    one_minus_square or polygamma population_count pow random_fold_in real reduce_precision
    regularized_incomplete_beta rem reshard round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    threefry2x32 xor zeta""".split()  # noqa: SIM905
) | {IDENTITY}
REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min"}
REDUCTIONS |= {"reduce_and": "and", "reduce_or": "or", "argmax": "argmax", "argmin": "argmin"}

_aligned = Rule(_except(_resized_axes))
_along_axis = Rule(_except(lambda op: [op.params["axis"]]))

RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, Rule(_except(lambda op: ()))),
    **{name: Rule(_dropping("axes", how), _sum) for name, how in REDUCTIONS.items()},
    **{name: Rule(_dropping("axes", name), _arg_extreme) for name in ("argmax", "argmin")},
    **{f"cum{name}": _along_axis for name in ("sum", "prod", "max", "min", "logsumexp")},
    **{f"reduce_window_{name}": Rule(_except(_window_axes)) for name in ("sum", "max", "min")},
    **{
        f"scatter{s}": Rule(_scatter, _scatter_piece)
        for s in ("", "-add", "-sub", "-mul", "-min", "-max")
    },
    "bitcast_convert_type": _aligned,
    "broadcast_in_dim": Rule(_broadcast, _sized("shape")),
    "concatenate": Rule(_except(lambda op: [op.params["dimension"]])),
    "conv_general_dilated": Rule(_convolution, _dot_piece),
    "decode_blocks": _aligned,
    "dot_general": Rule(_dot, _dot_piece),
    "dynamic_slice": Rule(_aligned.ways, _sized("slice_sizes")),
    "dynamic_update_slice": _aligned,
    "gather": Rule(_gather, _gather_piece),
    "iota": Rule(_except(lambda op: ()), _iota),
    "pad": Rule(_except(_padded_axes)),
    "random_bits": _aligned,
    "random_split": _aligned,
    "reshape": Rule(_reshape, _sized("new_sizes")),
    "rev": Rule(_except(lambda op: op.params["dimensions"])),
    "slice": Rule(_aligned.ways, _sized("limit_indices")),
    "sort": Rule(_except(lambda op: [op.params["dimension"]])),
    "split": _along_axis,
    "squeeze": Rule(_dropping("dimensions", None)),
    "stack": Rule(_stack),
    "tile": _aligned,
    "top_k": Rule(_except(lambda op: [op.params.get("axis", len(op.inputs[0].shape) - 1)])),
    "transpose": Rule(_transpose),
    "unstack": Rule(_dropping("axis", None)),
}
