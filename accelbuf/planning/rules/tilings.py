"""The types in which splitting rules describe an operation, and the registry of those rules.

A rule gives *tilings*. A tiling divides a range of indices into tiles, and says which part of each
operand a tile reads, and which part of each result it produces.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.dtypes import Shape
from accelbuf.planning.ir.graph import Op, Value

# The longest axis that int32 positions can index. A position that overflows is out of bounds.
_LONGEST_COUNTED = 2**31 - 1


Ratio = int | Fraction


def ratio(top: Ratio, bottom: Ratio) -> Ratio:
    """`top / bottom`, as an int where possible, since most ratios are 1 and fractions are slow."""
    found = top if bottom == 1 else Fraction(top) / bottom
    return found.numerator if found.denominator == 1 else found


class Reach(NamedTuple):
    """Index `i` of a tiling reads an operand's `window` elements from `offset + stride * i`.

    Those along `axis` may lie outside the operand. They are then arbitrary, and the rule masks
    them.
    """

    axis: int
    stride: Ratio = 1
    offset: int = 0
    window: Ratio = 1

    @property
    def pace(self) -> Ratio:
        return self.stride if self.stride >= 0 else -self.stride

    def of(self, start: Any, size: int) -> tuple[Any, int]:
        """The start and length of the operand slice that `size` indices from `start` read."""
        lowest = start if self.stride > 0 else start + size - 1
        begin = self.offset + lowest * self.stride.numerator // self.stride.denominator
        return begin, int((size - 1) * self.pace + self.window)


def scaled(axis: int, each: Ratio) -> Reach:
    """A `Reach` in which each index covers `each` elements of the operand, as across a reshape."""
    return Reach(axis, ratio(each, 1), 0, ratio(each, 1))


class Fold(NamedTuple):
    """How tiles' results merge: through a state, a list of arrays carried from tile to tile."""

    start: Callable[..., Sequence[Any]]  # makes the initial state from the `Tiling.seeds` operands
    # Runs one tile on the state. Returns the new state, and a tile of each result that is split.
    merge: Callable[[Tile, list[Any]], tuple[Sequence[Any], Sequence[Any]]]
    finish: Callable[[list[Any]], Sequence[Any]] = list  # turns the last state into unsplit results


@dataclass(frozen=True, eq=False)
class Tiling:
    """One way to run an operation in tiles, over `length` indices. Rules build it with `tiling`."""

    length: int
    inputs: tuple[Reach | None, ...]  # what a tile reads of each operand; None if used whole
    outputs: tuple[int | None, ...]  # each result's tiled axis; None if the fold makes it
    shifts: bool  # whether some operand is read at an offset, with overlap, or only in part
    run: Callable[[Tile], Sequence[Any]] | None  # computes a tile's results, if that needs no state
    fold: Fold | None = None
    seeds: tuple[int, ...] = ()  # positions of the operands that only initialise the fold
    order: int = 0  # 1 or -1 if the fold needs the tiles first to last, or last to first
    exact: bool = False  # whether tiles must not overlap, nor reach outside the range
    counts: bool = False  # whether a tile needs to know where it starts
    adds: bool = False  # whether some results of `run` are partial sums, for the fold to add up
    grain: int = 1  # tile sizes must be multiples of this
    least: int = 1  # the first tile has at least this many indices

    @property
    def alignment(self) -> int:
        """How many indices share one operand element. Tiles are widened to a multiple of it."""
        return math.lcm(*(reach.stride.denominator for reach in self.inputs if reach))

    @property
    def keeps_apart(self) -> bool:
        """Whether each index of the results needs only the same index of the operands."""
        is_plain = not self.shifts and all(reach.stride == 1 for reach in self.inputs if reach)
        return is_plain and self.run is not None and self.grain == 1 and not self.adds


def tiling(
    op: Op,
    inputs: Iterable[Reach | int | None],
    outputs: int | Iterable[int | None] | None,
    run: Callable[[Tile], Sequence[Any]] | None = None,
    *,
    length: int | None = None,
    **options: Any,
) -> Tiling:
    """Builds a `Tiling` of `op`.

    An int in `inputs` tiles that operand along that axis. A single `outputs` serves every result.
    """
    reaches = tuple(Reach(int(x)) if isinstance(x, int | np.integer) else x for x in inputs)
    given = outputs if isinstance(outputs, Iterable) else [outputs] * len(op.outputs)
    axes = tuple(None if axis is None else int(axis) for axis in given)
    read = [(v.shape[r.axis], r) for v, r in zip(op.inputs, reaches, strict=True) if r]
    if length is None:
        made = [v.shape[a] for v, a in zip(op.outputs, axes, strict=True) if a is not None]
        length = made[0] if made else read[0][0]
    shifts = any(r.offset or r.window != r.stride or n != length * r.stride for n, r in read)
    fold, grain = options.get("fold"), options.get("grain", 1)
    options["exact"] = bool(options.get("exact") or fold or grain > 1)
    return Tiling(
        int(length), reaches, axes, shifts, run or (None if fold else Tile.bind), **options
    )


class Tile(NamedTuple):
    """The operands and position of one tile, which a rule is given to compute that tile."""

    op: Op
    tiling: Tiling
    operands: Sequence[Any]
    start: Any  # the tile's first index: an int, or a traced int32
    size: int
    first: Any = False  # whether this is the first tile to run: a bool, possibly traced

    def shape(self, result: int = 0) -> Shape:
        full, axis = self.op.outputs[result].shape, self.tiling.outputs[result]
        return full if axis is None else changed(full, axis, self.size)

    def bind(self, *operands: Any, **changes: Any) -> list[Any]:
        """Runs the operation itself, on the tile's operands or on those given."""
        return self.op.apply(operands or self.operands, {**self.op.params, **changes})

    def inside(self, operand: int) -> Any:
        """A mask that is true where an operand's tile lies within the operand's bounds."""
        reach, shape = self.tiling.inputs[operand], self.op.inputs[operand].shape
        assert reach is not None
        begin, size = reach.of(self.start, self.size)
        at = positions(begin, size, reach.axis, len(shape))
        return (at >= 0) & (at < shape[reach.axis])

    def masked(self, operand: int, fill: Any) -> Any:
        """An operand's tile, with `fill` wherever it reaches outside the operand."""
        values = self.operands[operand]
        if not self.tiling.shifts:
            return values
        return jnp.where(self.inside(operand), values, jnp.asarray(fill, values.dtype))


def positions(begin: Any, size: int, axis: int, rank: int) -> Any:
    """An iota of `size` from `begin` along `axis`, with length 1 on the other axes."""
    return lax.broadcasted_iota(np.int32, changed((1,) * rank, axis, size), axis) + begin


def changed(items: Sequence[Any], at: int, item: Any) -> tuple[Any, ...]:
    return (*items[:at], item, *items[at + 1 :])


def untouched(op: Op, touched: Iterable[int] = (), **options: Any) -> Iterator[Tiling]:
    """Elementwise tilings along each axis not in `touched`. Broadcast operands are used whole."""
    skipped = set(touched)
    for axis, size in enumerate(op.outputs[0].shape):
        if axis not in skipped:
            inputs = [axis if v.shape[axis : axis + 1] == (size,) else None for v in op.inputs]
            yield tiling(op, inputs, axis, **options)


Tilings = Callable[[Op], Iterable[Tiling]]


class Rule(NamedTuple):
    tilings: Tilings
    params: frozenset[str]  # the parameters that the rule understands; any other prevents splitting


RULES: dict[str, Rule] = {}


def rule(*names: str, params: str = "") -> Callable[[Tilings], Tilings]:
    def enter(tilings: Tilings) -> Tilings:
        RULES.update(dict.fromkeys(names, Rule(tilings, frozenset(params.split()))))
        return tilings

    return enter


def true_tilings(op: Op) -> list[Tiling]:
    """All the tilings that `op`'s rule gives. Empty with no rule, or with an unknown parameter."""
    found = RULES.get(op.name)
    if found is None or not found.params.issuperset(op.params) or op.has_opaque:
        return []
    return list(found.tilings(op))


def tilings_of(op: Op) -> list[Tiling]:
    """The tilings of `op` that a loop can use, given its effects, sizes and shardings."""
    if op.effectful and op.name != "scan":  # a tiled scan keeps its effects in order
        return []
    return [tiling for tiling in true_tilings(op) if _is_usable(op, tiling)]


def _is_usable(op: Op, tiling: Tiling) -> bool:
    split = [(v, reach.axis) for v, reach in zip(op.inputs, tiling.inputs, strict=True) if reach]
    split += [
        (v, axis) for v, axis in zip(op.outputs, tiling.outputs, strict=True) if axis is not None
    ]
    for value, axis in split:
        is_sharded = value.type.shards(value.type.spec[axis]) > 1
        # A process has only its own shards, so it cannot regroup them into tiles.
        if not value.shape[axis] or (is_sharded and not value.type.is_complete):
            return False
        if (tiling.shifts or tiling.counts) and value.shape[axis] > _LONGEST_COUNTED:
            return False
        if tiling.shifts and value.type.element.is_key:
            return False
    return tiling.length >= 2 * max(tiling.grain, tiling.least)


def along(op: Op, value: Value, axis: int) -> Tiling | None:
    """The tiling of `op` that splits `value` along `axis` with no offset or overlap, if any."""
    for tiling in tilings_of(op):
        axes = (*(reach and reach.axis for reach in tiling.inputs), *tiling.outputs)
        own = {a for v, a in zip(op.inputs + op.outputs, axes, strict=True) if v is value}
        is_plain = not tiling.shifts and all(r.stride == 1 for r in tiling.inputs if r)
        if own == {axis} and is_plain and len(op.outputs) == 1:
            return tiling
    return None


def run_alone(op: Op, tiling: Tiling, operands: Sequence[Any], start: Any, size: int) -> Any:
    """Computes one tile of a single-result operation, without merging it with other tiles."""
    with op.traced():
        if tiling.run is None:
            return op.apply(operands)[0]
        return tiling.run(Tile(op, tiling, operands, start, size))[0]
