"""`Stats`, a pool's memory and transfer counters, and the table that shows a pool."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, fields

from accelbuf.render.table import Table
from accelbuf.sizes import format_size

_LARGEST = 10


@dataclass(frozen=True, repr=False)
class Stats:
    device_bytes: int  # resident buffers, idle blocks and running calls
    peak_device_bytes: int
    idle_bytes: int
    host_bytes: int
    peak_host_bytes: int
    disk_bytes: int  # in the spill file; users' own files do not count
    bytes_to_device: int
    bytes_from_device: int
    reuse_hits: int
    reuse_misses: int
    live_buffers: int  # views do not count

    def _pairs(self) -> list[tuple[str, str]]:
        values = [(field.name, getattr(self, field.name)) for field in fields(self)]
        return [(name, format_size(n) if "bytes" in name else f"{n:,}") for name, n in values]

    def __repr__(self) -> str:
        return f"Stats({', '.join(map('='.join, self._pairs()))})"

    def _repr_html_(self) -> str:
        return Table("Stats", ["figure", ">value"], self._pairs()).html()


def pool_table(
    budget: int, host_budget: int, stats: Stats | None, held: Sequence[tuple[str, str, int, str]]
) -> Table:
    """A table of a pool's largest buffers. `held` has names, types, sizes and residencies.

    `stats` is None for a closed pool.
    """
    if stats is None:
        return Table("MemoryPool (closed)")
    largest = heapq.nsmallest(_LARGEST, held, key=lambda row: (-row[2], len(row[0]), row))
    return Table(
        f"MemoryPool: device {format_size(stats.device_bytes)} of {format_size(budget)}, host "
        f"{format_size(stats.host_bytes)} of {format_size(host_budget)}, disk "
        f"{format_size(stats.disk_bytes)}, {stats.live_buffers:,} buffers",
        ["name", "type", ">size", "residency"],
        [(name, type, format_size(size), tier) for name, type, size, tier in largest],
        shares=[row[2] / max(largest[0][2], 1) for row in largest],
        total_rows=len(held),
    )
