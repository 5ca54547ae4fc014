"""Restores two axes that one reshape merges and a later reshape separates again.

A merged axis can be tiled only by its outer factor. `vmap` makes such axes by itself, as in the
columns of a triangular solve. The operations between the two reshapes are followed through their
splitting rules, and each is made to take both axes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax

from accelbuf.planning.ir.graph import Graph, Op, Value
from accelbuf.planning.ir.keys import literal_key, operation_key
from accelbuf.planning.ir.patterns import made_by
from accelbuf.planning.ir.primitives import REDUCTIONS
from accelbuf.planning.passes.rewriting import Match, Replacements, Rewrites, Surroundings
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.splits import is_repeatable, tilings_of
from accelbuf.planning.rules.splits.unmerged import parted_shape, unmerged
from accelbuf.planning.rules.tilings import Tile, Tiling

MERGED_AXES = Rewrites()

# Most operations between the two reshapes, so that a model written with flat axes is left alone.
_MOST_OPERATIONS = 256
_CONTRACTIONS = REDUCTIONS - {"argmax", "argmin"} | {"dot_general"}


@MERGED_AXES.of(made_by("reshape"))
def _between_reshapes(match: Match) -> Replacements | None:
    (merged,), (result,), around = match.op.inputs, match.op.outputs, match.around
    if merged.nbytes <= around.costs.large or merged.type.is_sharded:
        return None
    for axis in range(len(merged.shape)):
        outer = _outer_factor(merged.shape, axis, result.shape)
        if outer and (region := _region(merged, axis, outer, around)):
            return {op: _parted(op, tiling, outer, around) for op, tiling in region.items()}
    return None


def _outer_factor(merged: Sequence[int], axis: int, parted: Sequence[int]) -> int | None:
    """The size of the outermost axis that a reshape splits `axis` into. None if it does not."""
    before, after = math.prod(merged[:axis]), math.prod(merged[: axis + 1])
    edges = sorted({math.prod(parted[:at]) for at in range(len(parted) + 1)})
    inside = [edge for edge in edges if before <= edge <= after]
    is_whole = len(inside) > 2 and (inside[0], inside[-1]) == (before, after)
    return inside[1] // before if is_whole else None


def _region(start: Value, axis: int, outer: int, around: Surroundings) -> dict[Op, Tiling] | None:
    """The operations on a merged axis, with tilings. None unless matching reshapes enclose them."""
    axes, stack, region = {start: axis}, [start], dict[Op, Tiling]()
    is_entered = False
    while stack:
        value = stack.pop()
        if (value, axes[value]) in around.notes or len(region) > _MOST_OPERATIONS:
            return None
        around.notes[value, axes[value]] = None  # so that no later match searches this axis again
        maker = around.producer.get(value)
        # Decoding of a block-quantised array is left out, so that its blocks stay whole.
        makers = [maker] if maker and maker.name != "decode_blocks" else []
        for op in (*makers, *around.readers[value]):
            if op.name == "reshape":
                other = op.inputs[0] if op in makers else op.outputs[0]
                if _outer_factor(value.shape, axes[value], other.shape) == outer:
                    is_entered |= op in makers
                    continue
            tiling = region.get(op) or _tiling_along(op, value, axes[value])
            if not tiling or op in around.notes or not _divides(op, tiling, value, axes[value]):
                return None
            region[op] = tiling
            for each, along in _split_values(op, tiling):
                stack += [] if each in axes else [each]
                if axes.setdefault(each, along) != along:
                    return None
    if is_entered:
        around.notes.update(dict.fromkeys(region))
    return region if is_entered else None


def _split_values(op: Op, tiling: Tiling) -> Iterator[tuple[Value, int]]:
    axes = (*(reach and reach.axis for reach in tiling.inputs), *tiling.outputs)
    pairs = zip(op.inputs + op.outputs, axes, strict=True)
    return ((value, axis) for value, axis in pairs if axis is not None)


def _divides(op: Op, tiling: Tiling, value: Value, axis: int) -> bool:
    """Whether `tiling` splits `value` along `axis` everywhere that `op` reads or makes it."""
    axes = (*(reach and reach.axis for reach in tiling.inputs), *tiling.outputs)
    return all(a == axis for v, a in zip(op.inputs + op.outputs, axes, strict=True) if v is value)


def _tiling_along(op: Op, value: Value, axis: int) -> Tiling | None:
    """A tiling of `op` along `value`'s `axis` that is a plain map or a reduction, or None."""
    if not is_repeatable(op) or any(v.type.element.is_key for v in op.inputs + op.outputs):
        return None
    for tiling in tilings_of(op):
        is_map = tiling.keeps_apart and not tiling.counts and not tiling.fold
        is_sum = tiling.fold is not None and op.name in _CONTRACTIONS
        if (is_map or is_sum) and _divides(op, tiling, value, axis):
            return tiling
    return None


def _parted(op: Op, tiling: Tiling, outer: int, around: Surroundings) -> list[Op]:
    """Rewrites `op` for the two separate axes, between reshapes that cancel its neighbours'."""
    variables = [value for value in dict.fromkeys(op.inputs) if value.literal is None]
    forms = (
        literal_key(v) if v.literal is not None else (variables.index(v), v.type) for v in op.inputs
    )
    key = operation_key(op), op.line, tiling.inputs, tiling.outputs, outer, *forms
    if key not in around.notes:  # equal operations are traced once
        around.notes[key] = Graph(variables, _traced(op, tiling, outer), op.outputs)
    ops = around.notes[key].inlined(variables, op.outputs)
    return [replace(each, recomputed=op.recomputed) for each in ops]


def _traced(op: Op, tiling: Tiling, outer: int) -> list[Op]:
    axes = [reach and reach.axis for reach in tiling.inputs]

    def one(*arrays: Any) -> Sequence[Any]:
        assert tiling.run is not None
        return list(tiling.run(Tile(op, tiling, arrays, 0, tiling.length // outer)))

    def both(*arrays: Any) -> list[Any]:
        pairs = zip(arrays, axes, strict=True)
        arrays = tuple(x if a is None else x.reshape(parted_shape(x, a, outer)) for x, a in pairs)
        if tiling.fold:
            return op.apply(arrays, _contracting_both(op, axes))
        made = jax.vmap(one, tuple(axes), list(tiling.outputs), axis_size=outer)(*arrays)
        return [x.reshape(value.shape) for x, value in zip(made, op.outputs, strict=True)]

    try:
        ops = spliced(both, op.inputs, op.outputs, op)
    except NotImplementedError:  # the primitive has no batching rule
        return _wrapped(op, tiling, outer)
    # The batching rule may itself have merged the two axes again, which would gain nothing.
    is_merged = any(
        each.name == op.name != "reshape" and tiling.length in each.outputs[0].shape
        for each in ops
        if [v.type.size for v in each.outputs] == [v.type.size for v in op.outputs]
        and len(each.outputs[0].shape) == len(op.outputs[0].shape)
    )
    return _wrapped(op, tiling, outer) if is_merged and not tiling.fold else ops


def _contracting_both(op: Op, axes: Sequence[int | None]) -> dict[str, Any]:
    def moved(listed: Sequence[int], axis: Any) -> tuple[int, ...]:
        return tuple(b for a in listed for b in ((a, a + 1) if a == axis else (a + (a > axis),)))

    if op.name != "dot_general":
        return {**op.params, "axes": moved(op.params["axes"], axes[0])}
    numbers = tuple(tuple(map(moved, pair, axes)) for pair in op.params["dimension_numbers"])
    return {**op.params, "dimension_numbers": numbers}


def _wrapped(op: Op, tiling: Tiling, outer: int) -> list[Op]:
    def parted(value: Value, axis: int | None) -> Value:
        return value if axis is None else Value(value.type.shaped(parted_shape(value, axis, outer)))

    def reshape(source: Value, result: Value) -> list[Op]:
        is_same = source is result
        return (
            [] if is_same else spliced(lambda x: [x.reshape(result.shape)], [source], [result], op)
        )

    inputs = tuple(map(parted, op.inputs, (reach and reach.axis for reach in tiling.inputs)))
    outputs = tuple(map(parted, op.outputs, tiling.outputs))
    params = {"merged": op, "along": tiling}
    wrapper = Op("unmerged", inputs, outputs, None, params, op.context, op.source, unmerged)
    before, after = map(reshape, op.inputs, inputs), map(reshape, outputs, op.outputs)
    return [each for ops in (*before, [wrapper], *after) for each in ops]
