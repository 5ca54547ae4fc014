"""Divides a large argument that loops read in tiles into bands of rows.

An array is resident, or cached on the host, only as a whole. Each band is an array of its own, so a
file that fits neither memory can be shared between the two.
"""

from collections import defaultdict
from collections.abc import Iterator

from accelbuf.planning.ir.program import Branch, Loop, Program, Row, TensorId, While

_SHARES = 16  # a band takes about 1/16 of the device's budget


def bands_of(program: Program, position: int, room: int) -> list[Row]:
    """Divides an input into bands that each hold whole tiles. Bands overlap if tilings differ."""
    type = program.types[program.inputs[position].index]
    if type.is_sharded or not type.shape or type.nbytes * _SHARES <= 2 * room:
        return []
    tiles = set(_tiles(program, program.inputs[position]))
    tallest = max((end - start for start, end in tiles), default=1)
    height = max(room * type.shape[0] // (_SHARES * type.nbytes * tallest), 1) * tallest
    grouped = defaultdict[int, list[int]](list)
    for start, end in tiles:
        grouped[start // height] += start, end
    return [Row(position, min(x), max(x) - min(x)) for _, x in sorted(grouped.items())]


def _tiles(program: Program, id: TensorId) -> Iterator[tuple[int, int]]:
    """Yields the half-open row range of each tile of a value, in loops at any depth."""
    for step in program.work:
        for at in (at for at, each in enumerate(step.inputs) if each == id):
            if isinstance(step, Loop) and at >= step.carried:
                yield from _in_loop(step, at)
            elif isinstance(step, Branch) and at:
                for branch in step.branches:
                    yield from _tiles(branch, branch.inputs[at - 1])
            elif isinstance(step, While) and at < len(step.inputs) - len(step.outputs):
                tested = len(step.test.inputs) - len(step.outputs)
                inner, own = (step.test, at) if at < tested else (step.body, at - tested)
                yield from _tiles(inner, inner.inputs[own])


def _in_loop(step: Loop, at: int) -> Iterator[tuple[int, int]]:
    tiles = step.reads[at - step.carried]
    for body in step.programs:
        if tiles is None:
            yield from _tiles(body, body.inputs[at])
        elif tiles.axis == 0:
            height = body.types[body.inputs[at].index].shape[0]
            starts = tiles.starts[: step.count] if body is step.body else tiles.starts[-1:]
            yield from ((start, start + height) for start in starts)
