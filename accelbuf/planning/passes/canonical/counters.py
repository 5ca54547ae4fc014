"""Rewrites a loop that indexes a table (a large array) by its counter as a `scan` over the table.

Each iteration touches only a window of a few rows, which slides along the table. The rows that
enter it become a scanned operand, and those that leave it a stacked result. Where one window
overlaps the next, as in `h.at[t].set(f(h[t - 1]))`, the shared rows are carried.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from accelbuf.planning.ir.control import Scan, While
from accelbuf.planning.ir.counting import is_only_counted
from accelbuf.planning.ir.folding import Array, Constants
from accelbuf.planning.ir.graph import Graph, Op, Value, read
from accelbuf.planning.ir.patterns import made_by, number_in
from accelbuf.planning.passes.canonical.accesses import READS, Access, access_of
from accelbuf.planning.passes.canonical.runs import OUTSIDE, Run, runs_of, taken, updated
from accelbuf.planning.passes.rewriting import Match, Rewrites
from accelbuf.planning.passes.splicing import spliced
from accelbuf.planning.rules.costs import Costs
from accelbuf.planning.rules.tilings import changed

COUNTERS = Rewrites()

_LEAST_WINDOWS = 4  # a table is scanned only if it is at least this many windows long


class _Rows(NamedTuple):
    """The `width` rows of a table that each iteration of a loop reads or writes."""

    runs: list[Run]
    width: int
    descend: bool  # whether the rows descend, in which case `runs` lists the last iteration first

    @staticmethod
    def of(starts: Array, width: int) -> "_Rows | None":
        descend = bool(np.median(np.diff(starts)) < 0)
        runs = runs_of((starts[::-1] if descend else starts)[:, None] + np.arange(width))
        return None if runs is None else _Rows(runs, width, descend)

    def stacked(self, table: Any, axis: int) -> Any:
        rows = taken(table, self.runs, axis)
        rows = rows.reshape(*rows.shape[:axis], -1, self.width, *rows.shape[axis + 1 :])
        return jnp.moveaxis(jnp.flip(rows, axis) if self.descend else rows, axis, 0)

    def written(self, table: Any, stack: Any, axis: int) -> Any:
        rows = jnp.moveaxis(jnp.flip(stack, 0) if self.descend else stack, 0, axis)
        return updated(table, {axis: self.runs}, rows.reshape(changed(table.shape, axis, -1)))


class _Window(NamedTuple):
    operand: int  # the table's position among the loop's operands
    axis: int
    size: int
    offsets: dict[Op, tuple[Access, int]]  # where in the window each access starts
    entering: _Rows
    leaving: _Rows | None  # the rows that each iteration writes back; None for a read-only table
    is_forward: bool  # whether the window slides towards higher rows
    ends: tuple[int, int]  # the first of the carried rows, before the loop and after it

    @property
    def shared(self) -> int:
        return self.size - self.entering.width

    def joined(self, shared: Any, entering: Any) -> Any:
        return lax.concatenate([shared, entering][:: 1 if self.is_forward else -1], self.axis)

    def parted(self, rows: Any) -> list[Any]:
        """Splits the window's rows into those carried to the next iteration, and the rest."""
        cut = self.entering.width if self.is_forward else self.shared
        ends = (0, cut), (cut, self.size)
        parts = [lax.slice_in_dim(rows, *pair, axis=self.axis) for pair in ends]
        return parts[::-1] if self.is_forward else parts


@COUNTERS.of(made_by("scan"))
def _over_tables(match: Match) -> list[Op] | None:
    return _scanned(match.op, match.around.constants, match.around.costs)


@COUNTERS.of(made_by("while", where=lambda op: (op.iterations or 0) > 1))
def _counted(match: Match) -> list[Op] | None:
    """Rewrites a `while` that tests only its counter as a `scan` over the tables it indexes."""
    op, loop, costs = match.op, While.of(match.op), match.around.costs
    if op.effectful or not is_only_counted(loop.test) or not _has_table(op, costs.large):
        return None
    as_scan = Scan(loop.body, loop.shared, len(op.outputs), op.iterations or 0, False)

    def run(*arrays: Any) -> list[Any]:
        return as_scan.run(*as_scan.parts(arrays), as_scan.length)[0]

    ops = spliced(run, op.inputs[loop.tested :], op.outputs, replace(op, iterations=None))
    constants = Constants({**match.around.producer, **Graph((), ops, ()).producers()})
    found = {x: new for x in ops if x.name == "scan" and (new := _scanned(x, constants, costs))}
    return [each for x in ops for each in found.get(x, [x])] if found else None


def _has_table(op: Op, large: int) -> bool:
    values = op.inputs + op.outputs
    return any(v.nbytes > large for v in values) and not any(v.opaque for v in values)


def _scanned(op: Op, outside: Constants, costs: Costs) -> list[Op] | None:
    """Rewrites a `scan` to scan the tables that it indexes by its counter. None if it has none.

    Under `costs.in_parts` a carried table stays a carry, because it is then updated in place.
    """
    if op.params["length"] < 2 or not _has_table(op, costs.large):
        return None
    scan, (body, constants) = Scan.of(op), outside.inside(op)
    windows, zeros = list[_Window](), dict[Op, _Window]()
    for at in range(scan.shared + (0 if costs.in_parts else scan.carried)):
        if op.inputs[at].nbytes > costs.large:
            for accesses in _accesses(body, scan, at):
                if window := _window(at, accesses, scan, constants):
                    windows.append(window)
                    zeros.update({x.op: window for x in accesses if _is_zero(x.op.inputs[0], body)})
    if not windows:
        return None
    return spliced(_Sliding(scan._replace(body=body), windows, zeros), op.inputs, op.outputs, op)


def _is_zero(value: Value, body: Graph) -> bool:
    return bool(number_in(value, body.producers()) == 0)


def _accesses(body: Graph, scan: Scan, at: int) -> Iterator[list[Access]]:
    """Groups the body's accesses to loop operand `at`. Each group must share a sliding window.

    Each read of a constant is a group. All accesses to a carry are one group, if the body touches
    only rows of it. That includes a gradient's adding of an array that is zero but for one row.
    """
    table, producer = body.inputs[at], body.producers()
    if at < scan.shared:
        reads = (op for op in body.ops if op.name in READS and op.inputs[0] is table)
        yield from ([access] for access in map(access_of, reads) if access)
        return
    versions, found = {table}, list[Access]()
    for op in (op for op in body.ops if not versions.isdisjoint(op.inputs)):
        source = op
        if op.name in ("add", "add_any") and all(v.shape == table.shape for v in op.inputs):
            term = op.inputs[op.inputs[0] in versions]
            source = producer.get(term, op)
            if term in versions or source.name in READS or not source.inputs:
                return
            if not _is_zero(source.inputs[0], body):
                return
            versions.add(term)
        if (access := access_of(source)) is None or not versions.isdisjoint(source.inputs[1:]):
            return
        found.append(access)
        versions.update(() if op.name in READS else op.outputs)
    readers = {op for op in body.ops if not versions.isdisjoint(op.inputs)}
    is_private = all(op.outputs[0] in versions or op.name in READS for op in readers)
    leaving = [position for position, value in enumerate(body.outputs) if value in versions]
    if found and is_private and leaving == [at - scan.shared]:
        yield found


def _window(
    at: int, accesses: Sequence[Access], scan: Scan, constants: Constants
) -> _Window | None:
    for axis in accesses[0].indexed:
        each = [x.starts(axis, constants) if axis in x.indexed else None for x in accesses]
        known = [x.reshape(-1) for x in each if x is not None and x.size == len(x) == scan.length]
        if len(known) < len(accesses) or any((x == OUTSIDE).any() for x in known):
            continue
        lowest = np.min(known, 0)
        if any(np.ptp(x - lowest) for x in known):
            continue
        offsets = {a.op: (a, int(x[0] - lowest[0])) for a, x in zip(accesses, known, strict=True)}
        size = max(offset + access.window[axis] for access, offset in offsets.values())
        if size * _LEAST_WINDOWS <= accesses[0].op.inputs[0].shape[axis]:
            return _sliding(at, axis, size, offsets, lowest, scan)
    return None


def _sliding(
    at: int, axis: int, size: int, offsets: dict[Op, Any], lowest: Array, scan: Scan
) -> _Window | None:
    in_order = lowest[::-1] if scan.reverse else lowest
    steps, is_written = np.diff(in_order), at >= scan.shared
    step = int(steps[0]) if not np.ptp(steps) and 0 < abs(steps[0]) < size else size
    if is_written and step == size and np.diff(np.sort(lowest)).min() < size:
        return None  # a written row would re-enter the window, with its stale value
    width, is_forward = abs(step), step > 0
    back, front = (_Rows.of(lowest + offset, width) for offset in (size - width, 0))
    if back is None or front is None or any(not run.step for run in back.runs):
        return None
    entering, leaving = (back, front) if is_forward else (front, back)
    ends = int(in_order[0]) + width * (not is_forward), int(in_order[-1]) + width * is_forward
    return _Window(
        at, axis, size, offsets, entering, leaving if is_written else None, is_forward, ends
    )


class _Sliding:
    """The rewritten `scan`, as a JAX function. `zeros` holds the updates of all-zero arrays."""

    def __init__(self, scan: Scan, windows: Sequence[_Window], zeros: dict[Op, _Window]) -> None:
        self._scan, self._windows, self._zeros = scan, windows, zeros
        self._written = {w.operand - scan.shared: w for w in windows if w.leaving}

    def __call__(self, *arrays: Any) -> list[Any]:
        scan, windows = self._scan, self._windows
        constants, carry, stacked = scan.parts(arrays)
        entering = [w.entering.stacked(arrays[w.operand], w.axis) for w in windows]
        shared = [
            lax.slice_in_dim(arrays[w.operand], w.ends[0], w.ends[0] + w.shared, axis=w.axis)
            for w in windows
        ]
        others = [None if at in self._written else x for at, x in enumerate(carry)]

        def iteration(state: Any, items: Any) -> Any:
            return self._iteration(constants, *state, *items)

        (finals, shared), (made, left) = lax.scan(
            iteration, (others, shared), (stacked, entering), scan.length, scan.reverse
        )
        for w, kept, stack in zip(windows, shared, left, strict=True):
            if w.leaving:
                table = w.leaving.written(arrays[w.operand], stack, w.axis)
                runs = {w.axis: [Run(0, w.ends[1], 1, w.shared)] if w.shared else []}
                finals[w.operand - scan.shared] = updated(table, runs, kept)
        return [*finals, *made]

    def _iteration(self, constants: Any, carry: Any, shared: Any, items: Any, entering: Any) -> Any:
        scan, body, windows = self._scan, self._scan.body, self._windows
        known = dict(zip(body.inputs, [*constants, *carry, *items], strict=True))
        rows = list(map(_Window.joined, windows, shared, entering))
        owner = {op: at for at, window in enumerate(windows) for op in window.offsets}
        known.update(
            (body.inputs[w.operand], x) for w, x in zip(windows, rows, strict=True) if w.leaving
        )
        for op in body.ops:
            operands = read(known, op.inputs)
            if (at := owner.get(op)) is not None:
                window = windows[at]
                if op in self._zeros or not window.leaving:
                    operands[0] = rows[at] if op.name in READS else jnp.zeros_like(rows[at])
                access, offset = window.offsets[op]
                operands = access.starting(operands, window.axis, offset)
            known.update(zip(op.outputs, op.apply(operands), strict=True))
        results = read(known, body.outputs)
        parts = [
            w.parted(results[w.operand - scan.shared] if w.leaving else x)
            for w, x in zip(windows, rows, strict=True)
        ]
        carry = [None if at in self._written else x for at, x in enumerate(results[: scan.carried])]
        left = [x if w.leaving else None for w, (_, x) in zip(windows, parts, strict=True)]
        return (carry, [x for x, _ in parts]), (results[scan.carried :], left)
