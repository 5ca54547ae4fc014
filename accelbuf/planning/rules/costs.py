"""The planner's cost model. Choices are priced in seconds, from a `Hardware` record.

Time alone cannot decide how to share a budget among things that are on the device at once, so the
few fixed fractions of the budget are here too.
"""

import enum
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from accelbuf.hardware import Hardware
from accelbuf.planning.ir import primitives
from accelbuf.planning.ir.control import graphs_in, inner
from accelbuf.planning.ir.graph import Graph, Op, Recomputed, Value
from accelbuf.planning.rules.collectives import exchanged
from accelbuf.sizes import KiB, MiB

_EFFICIENT_RUN = 4 * KiB  # gathering a shorter contiguous run costs the host as much as this size
# The most that a gather on the host costs, as a multiple of the transfer's own time. That is the
# cost of taking one float32 from each cache line.
_WORST_GATHER = 16
_LEAST_TRANSFER = 256 * KiB  # a smaller transfer gets far less than the link's bandwidth
_CALLS_A_STEP = 1000  # a step's upload need last no longer than this many dispatches
# The price of a spill where none is possible, in passes over memory. It exceeds the cost of
# recomputing any product.
_PROHIBITIVE = 1e5
_DISK_BANDWIDTH = 250e6  # bytes a second, assumed if the hardware record names no disk
DEEP = 1500  # a graph of more operations than this is slow to plan except by blocks
_MOST_TILES = 256  # the most tiles for one operation, unless the budget is at least _AMPLE
_AMPLE = MiB
_LEAST_SPLIT = 4 * KiB

# The time of memory-bound operations, as a number of passes over their results.
_PASSES = {
    **dict.fromkeys(primitives.LIGHT, 0.5),  # about half are fused, and never reach memory
    **dict.fromkeys(("concatenate", "pad"), 0.5),
    **dict.fromkeys(primitives.TRANSCENDENTAL, 2),
    **dict.fromkeys(primitives.HASHES, 4),
}
_FACTORISATIONS = ("cholesky", "eig", "eigh", "lu", "qr", "svd", "triangular_solve")


def compute_seconds(graph: Graph, hardware: Hardware) -> float:
    """The time that the device spends on a graph. A `while` with no known bound runs once."""
    return sum(operation_seconds(op, hardware) for op in graph.ops)


def operation_seconds(op: Op, hardware: Hardware) -> float:
    return _working(op, hardware) + exchanged(op) / hardware.peer_bandwidth


def expected(seconds: Sequence[float], odds: Sequence[float]) -> float:
    """The expected time of a `cond`: its branches weighted by `odds`, or else the longest."""
    return sum(a * b for a, b in zip(seconds, odds, strict=True)) if odds else max(seconds)


def _working(op: Op, hardware: Hardware) -> float:
    if op.name in primitives.CONTROL:
        each = [compute_seconds(graph, hardware) for graph in graphs_in(op)]
        times = op.params.get("length", 1 if op.iterations is None else op.iterations)
        return expected(each, op.odds) if op.name == "cond" else sum(each) * int(times)
    if op.name in primitives.CALLS:
        return compute_seconds(inner(op, op.params["jaxpr"]), hardware)
    if op.name == "unmerged":
        return _working(op.params["merged"], hardware)
    if op.name in primitives.REARRANGEMENTS or not op.outputs:
        return 0.0  # XLA fuses rearrangements into their consumers
    if op.name == "dynamic_update_slice":  # XLA does this in place, so only the update counts
        return 2 * op.inputs[1].type.device_bytes / hardware.memory_bandwidth
    touched = sum(value.type.device_bytes for value in op.outputs)
    if op.name in _PASSES:
        return touched * _PASSES[op.name] / hardware.memory_bandwidth
    if op.name not in ("gather", "dynamic_slice"):
        touched += sum(value.type.device_bytes for value in op.inputs)
    is_product = "dimension_numbers" in op.params
    rate = hardware.rate(op.inputs[0].dtype if is_product else "float32")
    devices = len(op.base.device_set)
    return max(_flops(op) / devices / rate, touched / hardware.memory_bandwidth)


def _flops(op: Op) -> float:
    size = op.outputs[-1].type.size
    if op.name in ("dot_general", "shifted_dot"):
        (contracted, _), _ = op.params["dimension_numbers"]
        return 2 * size * math.prod(op.inputs[0].shape[axis] for axis in contracted)
    if op.name == "conv_general_dilated":
        kernel = op.inputs[1]
        features = kernel.shape[op.params["dimension_numbers"].rhs_spec[0]]
        return 2 * size * kernel.type.size / max(features, 1)
    if op.name in _FACTORISATIONS:
        return op.inputs[-1].type.size * min(op.inputs[0].shape[-2:])
    if op.name in ("sort", "fft"):
        return 5 * size * math.log2(size + 1)
    return size


class Microbatches(enum.Enum):
    """Whether examples run in microbatches, so that their values do not pile up."""

    NEVER = enum.auto()  # no microbatches, which lets repeated layers be planned as blocks
    WHERE_CHEAP = enum.auto()
    ALWAYS = enum.auto()  # even if the weights must then be uploaded for each microbatch


@dataclass(frozen=True)
class Costs:
    hardware: Hardware
    budget: int
    microbatches: Microbatches = Microbatches.WHERE_CHEAP
    in_parts: bool = False  # transfer only the used part of a large array, even if all of it fits
    wary: bool = False  # whether to expect XLA to copy operands that it could use in place
    assembles: bool = (
        False  # whether a loop assembles even large results on the device, if they fit
    )
    skips: bool = True  # whether to skip the work that a mask hides, which takes more memory
    shards: int = 1  # tile sizes are multiples of this shard count where possible

    most_unrolled: ClassVar = 128  # the most stacked layers that are unrolled

    # Times, in seconds.

    def running(self, op: Op) -> float:
        return operation_seconds(op, self.hardware)

    def recomputing(self, op: Op, nbytes: int) -> Recomputed:
        return Recomputed(op.name, op.place, nbytes, self.running(op))

    def moving(self, nbytes: float) -> float:
        return nbytes / self.hardware.link_bandwidth

    def spilling(self, nbytes: float) -> float:
        """The seconds to move `nbytes` off the device and back again."""
        return 2 * self.moving(nbytes)

    def by_disk(self) -> "Costs":
        """The cost model for values that overflow the host, and so move at the disk's speed."""
        slowest = min(self.hardware.link_bandwidth, self.hardware.disk_bandwidth or _DISK_BANDWIDTH)
        return replace(self, hardware=replace(self.hardware, link_bandwidth=slowest))

    def moving_tiles(self, value: Value, axis: int, tiles: float) -> float:
        """The seconds to transfer a value in tiles. The host must gather an inner axis's tiles."""
        runs = math.prod(value.shape[:axis])
        run = value.type.nbytes / max(runs, 1) / tiles
        gathering = min(tiles, _EFFICIENT_RUN / max(run, 1), _WORST_GATHER) if runs > 1 else 0
        copying = value.nbytes / self.hardware.copy_bandwidth if runs > 1 else 0
        return max(self.moving(value.nbytes * (1 + gathering)), copying)

    def moving_rows(self, nbytes: int, rows: int) -> float:
        """The seconds to gather scattered rows on the host, and upload them."""
        return self.moving(max(nbytes, rows * _EFFICIENT_RUN / 16) + nbytes)

    def looping(self, tiles: float, fixed: int, reread: int = 0) -> float:
        """A loop's overhead in seconds: each tile is a call that reads `fixed + reread` bytes."""
        evicted = max(fixed - self.budget // 4, 0) if self.is_tight(fixed) else 0
        each = self.hardware.call_seconds + (fixed + reread) / self.hardware.memory_bandwidth
        steps = evicted / max(self.streamed, 1)  # a body that does not fit is cut, or split again
        each += self.moving(evicted) + steps * self.hardware.call_seconds
        return self.moving(fixed - evicted) + tiles * each

    def exchanging(self, whole: Sequence[Value]) -> float:
        """The seconds an iteration spends on collectives for sharded arrays that it uses whole."""
        others = (value.type.nbytes - value.nbytes for value in whole if value.type.is_sharded)
        return sum(others) / self.hardware.peer_bandwidth

    def most_exchanges(self, running: float, exchanging: float, largest: int) -> float:
        """The most tiles for which collectives add little time, even if the body must be cut.

        But a tile of the `largest` value must fit, or an inner loop would communicate as often.
        """
        return max(2, running / 10 / exchanging, largest / max(self.segment, 1))

    # Sizes, in bytes.

    @property
    def tiny(self) -> int:
        """The size up to which a value is never worth evicting."""
        return self.budget // 1024

    @functools.cached_property
    def negligible(self) -> int:
        """The size up to which a value, or a halo, is not worth any effort to avoid."""
        return self.budget // 64

    @functools.cached_property
    def large(self) -> int:
        """The size from which only a few values fit in the budget at once."""
        return self.budget // 8

    @property
    def segment(self) -> int:
        """The most bytes to recompute at once. The rest is for the work that reads them."""
        return self.budget // 4

    @property
    def dominant(self) -> int:
        """The size above which a value cannot stay resident beside a step of the usual size."""
        return self.budget // 2

    @property
    def roomy(self) -> int:
        """The bytes that can stay resident beside the tiles of a loop."""
        return self.budget - self.segment

    @property
    def usable(self) -> int:
        """The bytes that can stay resident beside the uploads for the next step."""
        return self.budget - self.large

    @property
    def host_room(self) -> int:
        """Host bytes assumed free for spills. A notebook's host is about as large as its device."""
        return self.hardware.memory_bytes // 4

    def disk_room(self, seconds: float) -> int:
        """The bytes that the disk can hold, and can transfer during `seconds` of compute."""
        hidden = seconds * self.by_disk().hardware.link_bandwidth / 2
        return int(min(hidden, (self.hardware.disk_bytes or math.inf) / 2))

    @property
    def streamed(self) -> int:
        """The most bytes that one step should upload.

        The next step's upload overlaps this step, and most of the budget is left to data that stays
        resident from call to call.
        """
        ample = _CALLS_A_STEP * self.hardware.call_seconds * self.hardware.link_bandwidth
        return int(min(self.large // 2, ample))

    @property
    def table(self) -> int:
        """The size above which it pays to transfer only the part of an array that is used."""
        return self.negligible

    @property
    def halo(self) -> int:
        """The most bytes of halo on each side of a stencil's tile, recomputed to save passes."""
        return self.budget // (27 if self.hardware.accelerator else 64)

    def is_part(self, nbytes: int, whole: int) -> bool:
        return whole > self.table and 2 * nbytes <= whole

    def is_tight(self, fixed: float) -> bool:
        """Whether the `fixed` bytes that every tile reads are too many to stay resident."""
        return fixed > self.roomy

    @property
    def assembled(self) -> int:
        """The size up to which a loop's result is assembled on the device, not on the host."""
        return self.large // 2

    def assembly(self, fixed: int) -> int:
        """The total bytes of results that a loop may assemble on the device."""
        return self.roomy - fixed if self.assembles else min(self.assembled, self.dominant - fixed)

    def tile_room(self, fixed: int) -> int:
        """The bytes for one tile, leaving room to upload the next and download the previous."""
        return self.dominant if self.is_tight(fixed) else (self.budget - fixed) // 3

    def tiles(self, fixed: int, working: int, moved: int, assembled: int = 0) -> float:
        """How many tiles for a loop over `working` bytes, of which `moved` cross the link.

        Each tile costs a call, and the first upload and the last download overlap nothing. The
        sum of the two is least at the square root below.
        """
        fitting = working / max(self.tile_room(fixed + assembled), 1)
        each = self.hardware.call_seconds + fixed / self.hardware.memory_bandwidth
        quickest = 0 if self.is_tight(fixed) else math.sqrt(self.moving(moved) / max(each, 1e-6))
        return max(2, fitting, min(quickest, moved / _LEAST_TRANSFER))

    @staticmethod
    def least_to_split(need: int) -> int:
        """The least budget for splitting an operation of `need` bytes, lest dispatch dominate."""
        return min(need, max(_LEAST_SPLIT, min(need // _MOST_TILES, _AMPLE)))


@dataclass(frozen=True)
class OnDevice(Costs):
    """Costs for when nothing can leave the device, so that spilling has a prohibitive price."""

    is_short: bool = False  # whether memory is so short that small values are also priced as spills

    def moving(self, nbytes: float) -> float:
        is_kept = nbytes <= self.large and not self.is_short
        return nbytes / self.hardware.memory_bandwidth * (1 if is_kept else _PROHIBITIVE)

    def by_disk(self) -> "Costs":
        return replace(self, is_short=True)

    def moving_tiles(self, value: Value, axis: int, tiles: float) -> float:
        return self.moving(value.nbytes)

    def looping(self, tiles: float, fixed: int, reread: int = 0) -> float:
        each = self.hardware.call_seconds + (fixed + reread) / self.hardware.memory_bandwidth
        return tiles * each + self.moving(fixed) * self.is_tight(fixed)

    @property
    def host_room(self) -> int:
        return -1

    def disk_room(self, seconds: float) -> int:
        return 0

    @property
    def assembled(self) -> int:
        return 0  # a loop that XLA runs writes all its results in place

    def tile_room(self, fixed: int) -> int:
        """The bytes for one tile: all that is free on an accelerator, half for a CPU's caches."""
        left = self.budget - fixed
        if self.is_tight(fixed):
            return self.dominant
        return left if self.hardware.accelerator else left // 2

    def tiles(self, fixed: int, working: int, moved: int, assembled: int = 0) -> float:
        return max(2, working / max(self.tile_room(fixed), 1))
