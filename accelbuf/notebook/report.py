"""`ab.report` and `ab.reclaim`: see what holds device memory, and get some of it back."""

import builtins
import contextlib
import gc
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.backend import backends

from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.compat.backend import PAGE_LOCKED
from accelbuf.dtypes import Shape
from accelbuf.memory.allocator.state import everywhere
from accelbuf.notebook import holders
from accelbuf.places import shell
from accelbuf.render.table import Table, Tabular
from accelbuf.sizes import format_size

_UNKNOWN = "(no variable found)"
Blocks = dict[tuple[Any, int], int]  # bytes of each allocation, by device and address


@dataclass(frozen=True)
class Row:
    name: str  # the buffer's name, or the variable path that holds the array
    shape: Shape
    dtype: Any
    size_bytes: int  # on all its devices together
    managed: bool
    variable: str = field(repr=False)


@dataclass(frozen=True, repr=False)
class Report(Tabular):
    """The live device arrays, with `rows` largest first. The table groups them by variable."""

    rows: tuple[Row, ...]

    @property
    def total_bytes(self) -> int:
        return sum(row.size_bytes for row in self.rows)

    def _table(self, most: int | None = None) -> Table:
        groups: dict[str, list[Row]] = {}
        totals: Counter[str] = Counter()
        for row in self.rows:
            groups.setdefault(row.variable, []).append(row)
            totals[row.variable] += row.size_bytes
        lines, shown = [], totals.most_common(most)
        for variable, total in shown:
            top, count = groups[variable][0], len(groups[variable])
            kind = f"{top.dtype}[{','.join(map(str, top.shape))}]"
            largest = kind if top.name == variable else f"{top.name}: {kind}"
            lines.append(
                (
                    variable,
                    format_size(total),
                    f"{count:,}",
                    "yes" if top.managed else "no",
                    largest,
                )
            )
        managed = sum(row.size_bytes for row in self.rows if row.managed)
        old = sum(n for v, n in totals.items() if v == holders.TRACEBACK or v.startswith("Out["))
        hint = (
            f"ab.reclaim() frees the {format_size(old)} that only old outputs and tracebacks hold."
        )
        return Table(
            f"{format_size(self.total_bytes)} of device memory in {len(self.rows):,} arrays, "
            f"{format_size(managed)} of it in pools",
            ["held by", ">size", ">arrays", "pooled", "largest"],
            lines,
            [hint] * bool(old),
            [total / max(shown[0][1], 1) for _, total in shown],
            len(totals),
        )


def report() -> Report:
    """Every live device array of the process, by what holds it. Moves no data and keeps nothing.

    >>> table = jnp.ones((1000, 123))
    >>> [row.size_bytes for row in ab.report().rows if row.shape == table.shape]
    [492000]
    """
    names: dict[Any, tuple[str, str]] = {}
    for variable, path, value in holders.find(holders.roots()):
        keys = [value._storage] if isinstance(value, TPUTensorBuffer) else _blocks(value)
        for key in keys:
            names.setdefault(key, (variable, path))
    arrays: list[tuple[Any, Any, tuple[str, str] | None]] = []
    for memory in list(everywhere):
        with memory:
            for storage in (s for s in memory.live if s.array is not None):
                variable, path = names.get(storage, (_UNKNOWN, _UNKNOWN))
                form = storage.type.shape, storage.type.element.dtype
                arrays.append((storage.array, form, (variable, storage.name or path)))
            arrays += [(x.array, None, ("(idle blocks)", "(idle block)")) for x in memory.idle]
    arrays += [(array, None, None) for array in _live_arrays()]
    rows = []
    counted: set[Any] = set()
    for array, form, label in arrays:
        blocks = {key: size for key, size in _blocks(array).items() if key not in counted}
        if blocks:
            counted.update(blocks)
            variable, name = label or next(
                (names[k] for k in blocks if k in names), (_UNKNOWN,) * 2
            )
            shape, dtype = form or (array.shape, array.dtype)
            rows.append(Row(name, shape, dtype, sum(blocks.values()), label is not None, variable))
    return Report(tuple(sorted(rows, key=lambda row: (-row.size_bytes, row.name))))


def reclaim() -> int:
    """Forgets the notebook outputs that hold device memory, and the last traceback.

    Returns the bytes that this freed. It only drops those references, so whatever a variable also
    holds stays. Pools give up their idle blocks too.

    >>> kept = jnp.ones(3)
    >>> freed = ab.reclaim()  # which never touches what a variable holds
    >>> kept.tolist()
    [1.0, 1.0, 1.0]
    """
    before = _settled_bytes()
    for name in ("last_value", "last_traceback", "last_type", "last_exc"):
        vars(sys).pop(name, None)
    if ipython := shell():
        _forget_outputs(ipython)
    elif _holds_memory(getattr(builtins, "_", None)):  # the plain interpreter's last result
        del builtins._  # type: ignore[attr-defined]
    gc.collect()
    return max(before - _settled_bytes(), 0)


def _forget_outputs(ipython: Any) -> None:
    for name, value in holders.history().items():
        if _holds_memory(value):
            del ipython.user_ns[name]
            ipython.user_ns_hidden.pop(name, None)
    for name in ("_", "__", "___"):
        if _holds_memory(getattr(ipython.displayhook, name)):
            # IPython stops updating these if they differ from its own record of them.
            setattr(ipython.displayhook, name, "")
            ipython.user_ns.setdefault(name, "")
    outputs = ipython.user_ns.get("_oh", {})
    for number in [number for number, value in outputs.items() if _holds_memory(value)]:
        del outputs[number]
    ipython.InteractiveTB.tb = None
    if (last := ipython.last_execution_result) is not None:
        last.result = last.error_in_exec = None


def _holds_memory(value: Any) -> bool:
    return next(holders.find([[("", "", value)]]), None) is not None


def _settled_bytes() -> int:
    for memory in list(everywhere):
        memory.drain()
        with memory:
            memory.idle.clear()
    return sum({k: n for array in _live_arrays() for k, n in _blocks(array).items()}.values())


def _live_arrays() -> list[Any]:
    """Every live device array. Sharded ones come first, so their shards are counted under them."""
    arrays = [array for platform in backends() for array in jax.live_arrays(platform)]
    on_device = [array for array in arrays if array.sharding.memory_kind != PAGE_LOCKED]
    return sorted(on_device, key=lambda array: -len(array.sharding.device_set))


def _blocks(array: Any) -> Blocks:
    blocks: Blocks = {}
    with contextlib.suppress(RuntimeError):  # the array is deleted, or its computation failed
        single = len(array.sharding.device_set) == 1
        for shard in [array] if single else [each.data for each in array.addressable_shards]:
            if shard.size:
                blocks[next(iter(shard.devices())), shard.unsafe_buffer_pointer()] = shard.nbytes
    return blocks
