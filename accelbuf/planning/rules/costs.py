"""The one cost model. Choices are made in seconds, from a `Hardware` record.

Seconds cannot say how a budget is shared between work that runs at once, so those few shares are
here too.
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

_EFFICIENT_RUN = 4 * KiB  # a shorter run of a strided tile costs the host as much as this one
_WORST_GATHER = 16  # times the link's own time, as for one float32 from each cache line
_LEAST_TRANSFER = 256 * KiB  # a link is far below its rate for less
_CALLS_A_STEP = 1000  # a step whose upload lasts as long as so many calls gains nothing by growing
_PROHIBITIVE = 1e5  # times a pass over memory; more than any product takes to make a value again
_DISK_BANDWIDTH = 250e6  # for a record that names no disk
DEEP = 1500  # operations; to plan a longer graph as a whole is slow
_MOST_TILES = 256  # for one operation, unless the budget is at least _AMPLE
_AMPLE = MiB
_LEAST_SPLIT = 4 * KiB

# Light work is bound by memory. These take as long as so many passes over their results.
_PASSES = {
    **dict.fromkeys(primitives.LIGHT, 0.5),  # about half never leave the kernel they are fused into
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
    """Of branches. The longest counts, unless their odds are known."""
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
        return 0.0  # XLA folds these into their readers
    if op.name == "dynamic_update_slice":  # which is done in place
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

    NEVER = enum.auto()  # so layers that repeat are planned as blocks
    WHERE_CHEAP = enum.auto()
    ALWAYS = enum.auto()  # even if the weights then move for each


@dataclass(frozen=True)
class Costs:
    hardware: Hardware
    budget: int
    microbatches: Microbatches = Microbatches.WHERE_CHEAP
    in_parts: bool = False  # a small part of a large array moves by itself, even if the whole fits
    wary: bool = False  # whether to expect XLA to copy what it could use where it lies
    assembles: bool = (
        False  # whether a loop's results stay on the device if they can, however large
    )
    skips: bool = True  # whether what a mask hides is skipped, which takes XLA more memory
    shards: int = 1  # tiles are multiples of this where they can be

    most_unrolled: ClassVar = 128  # layers

    # Seconds.

    def running(self, op: Op) -> float:
        return operation_seconds(op, self.hardware)

    def recomputing(self, op: Op, nbytes: int) -> Recomputed:
        return Recomputed(op.name, op.place, nbytes, self.running(op))

    def moving(self, nbytes: float) -> float:
        return nbytes / self.hardware.link_bandwidth

    def spilling(self, nbytes: float) -> float:
        """To leave the device, and to come back."""
        return 2 * self.moving(nbytes)

    def by_disk(self) -> "Costs":
        """The costs of what the host has no room for."""
        slowest = min(self.hardware.link_bandwidth, self.hardware.disk_bandwidth or _DISK_BANDWIDTH)
        return replace(self, hardware=replace(self.hardware, link_bandwidth=slowest))

    def moving_tiles(self, value: Value, axis: int, tiles: float) -> float:
        """Along an inner axis a tile is many short runs, which the host has to gather."""
        runs = math.prod(value.shape[:axis])
        run = value.type.nbytes / max(runs, 1) / tiles
        gathering = min(tiles, _EFFICIENT_RUN / max(run, 1), _WORST_GATHER) if runs > 1 else 0
        copying = value.nbytes / self.hardware.copy_bandwidth if runs > 1 else 0
        return max(self.moving(value.nbytes * (1 + gathering)), copying)

    def moving_rows(self, nbytes: int, rows: int) -> float:
        """To gather scattered rows on the host, and upload them."""
        return self.moving(max(nbytes, rows * _EFFICIENT_RUN / 16) + nbytes)

    def looping(self, tiles: float, fixed: int, reread: int = 0) -> float:
        """What a loop pays for its tiles: a call for each, and `fixed` and `reread` bytes."""
        evicted = max(fixed - self.budget // 4, 0) if self.is_tight(fixed) else 0
        each = self.hardware.call_seconds + (fixed + reread) / self.hardware.memory_bandwidth
        steps = evicted / max(self.streamed, 1)  # a body that does not fit is cut, or split again
        each += self.moving(evicted) + steps * self.hardware.call_seconds
        return self.moving(fixed - evicted) + tiles * each

    def exchanging(self, whole: Sequence[Value]) -> float:
        """Each iteration of a loop gathers the sharded arrays that it reads whole, or sums into."""
        others = (value.type.nbytes - value.nbytes for value in whole if value.type.is_sharded)
        return sum(others) / self.hardware.peer_bandwidth

    def most_exchanges(self, running: float, exchanging: float, largest: int) -> float:
        """Tiles stay so few that collectives add little, even if a body must then be cut.

        But a tile of the `largest` value must fit, or a loop inside would exchange as often.
        """
        return max(2, running / 10 / exchanging, largest / max(self.segment, 1))

    # Sizes.

    @property
    def tiny(self) -> int:
        """A value that is never worth evicting."""
        return self.budget // 1024

    @functools.cached_property
    def negligible(self) -> int:
        """A value, or a halo, that is not worth any effort to avoid."""
        return self.budget // 64

    @functools.cached_property
    def large(self) -> int:
        """A value of which only a few fit at once."""
        return self.budget // 8

    @property
    def segment(self) -> int:
        """What is recomputed at once. The rest of the budget is for the work that needs it."""
        return self.budget // 4

    @property
    def dominant(self) -> int:
        """A value that cannot stay resident beside a step of the usual size."""
        return self.budget // 2

    @property
    def roomy(self) -> int:
        """What can stay resident beside the tiles of a loop."""
        return self.budget - self.segment

    @property
    def usable(self) -> int:
        """What can stay resident beside the uploads for the next step."""
        return self.budget - self.large

    @property
    def host_room(self) -> int:
        """For waiting values. A hosted notebook has about as much host memory as device memory."""
        return self.hardware.memory_bytes // 4

    def disk_room(self, seconds: float) -> int:
        """For more of them: what the disk can take behind so much compute, and still hold."""
        hidden = seconds * self.by_disk().hardware.link_bandwidth / 2
        return int(min(hidden, (self.hardware.disk_bytes or math.inf) / 2))

    @property
    def streamed(self) -> int:
        """What one step uploads. The next step's share is uploaded while it runs, and most of the
        budget is left to data that stays resident from call to call."""
        ample = _CALLS_A_STEP * self.hardware.call_seconds * self.hardware.link_bandwidth
        return int(min(self.large // 2, ample))

    @property
    def table(self) -> int:
        """An array that is worth the host's time to move only a part of."""
        return self.negligible

    @property
    def halo(self) -> int:
        """For each side of a stencil's tile. It is computed twice, to spare whole passes."""
        return self.budget // (27 if self.hardware.accelerator else 64)

    def is_part(self, nbytes: int, whole: int) -> bool:
        return whole > self.table and 2 * nbytes <= whole

    def is_tight(self, fixed: float) -> bool:
        """Whether what every tile reads is too much to stay resident beside the tiles."""
        return fixed > self.roomy

    @property
    def assembled(self) -> int:
        """A result that a loop always puts together on the device, rather than on the host."""
        return self.large // 2

    def assembly(self, fixed: int) -> int:
        """For all such results of a loop."""
        return self.roomy - fixed if self.assembles else min(self.assembled, self.dominant - fixed)

    def tile_room(self, fixed: int) -> int:
        """For one tile, while the next is uploaded and the one before is downloaded."""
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
        """The smallest budget in which an operation is split. Below it, dispatch takes for ever."""
        return min(need, max(_LEAST_SPLIT, min(need // _MOST_TILES, _AMPLE)))


@dataclass(frozen=True)
class OnDevice(Costs):
    """Where nothing can leave the device. A value that would have to gets a prohibitive price."""

    is_short: bool = False  # whether small values are too many to keep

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
        """An accelerator is quickest on the largest tiles. A CPU's caches favour smaller ones."""
        left = self.budget - fixed
        if self.is_tight(fixed):
            return self.dominant
        return left if self.hardware.accelerator else left // 2

    def tiles(self, fixed: int, working: int, moved: int, assembled: int = 0) -> float:
        return max(2, working / max(self.tile_room(fixed), 1))
