"""Divides on-disk arguments between device and host memory, so that each is read only once.

By default the device keeps whatever is needed soonest, so every argument is evicted at some time
and needs a copy on the host. If the host is too small for that, some arguments stay on the device
permanently, and the host caches the others.
"""

from collections.abc import Sequence

from accelbuf.planning.ir.program import Compute, FreeOp, Loop, Program, Put, Take, TensorId
from accelbuf.scheduling.cells import STAYS, Cell
from accelbuf.scheduling.commands import Tier

_PIPELINED = 2  # consecutive steps that are assumed to hold device memory at the same time


def assign(program: Program, inputs: Sequence[Cell], room: int, host_room: int) -> None:
    """Marks file arguments to stay on the device, or be cached in the host's spare `host_room`."""
    whole, read = _used_whole(program), _used_in_full(program)
    arrays: dict[Cell, bool] = {}  # True if a step uploads the array whole
    for id, cell in zip(program.inputs, inputs, strict=True):
        if cell.bands:
            arrays.update((band, True) for _, band in cell.bands)
        elif id in read and cell.array.tier in (Tier.FILE, Tier.CACHED) and not cell.array.owned:
            arrays[cell.array] = arrays.get(cell.array) or (id in whole and cell.base is None)
    if not arrays or host_room <= 0:
        return
    working, total = _working_bytes(program, whole), sum(cell.type.nbytes for cell in arrays)
    if total + working > host_room:
        # The host needs the device to keep at least the overflow, and it can keep at most `most`.
        # Both are estimates, but the host also has to take whatever intermediates spill.
        most = room - working
        wanted = min((max(total - host_room, 0) + 3 * most) // 4, most)
        for cell in sorted(arrays, key=lambda cell: (cell.tier is Tier.CACHED, -cell.priority)):
            if arrays[cell] and room // 1024 < cell.type.device_bytes <= wanted:
                cell.priority, wanted = STAYS, wanted - cell.type.device_bytes
                del arrays[cell]
    # Going by priority spreads the remaining disk reads through the call, so compute hides them.
    for cell in sorted(arrays, key=lambda c: (c.tier is Tier.FILE, arrays[c], -c.priority)):
        cell.may_cache = cell.type.nbytes <= host_room
        host_room -= cell.type.nbytes * cell.may_cache


def _used_in_full(program: Program) -> set[TensorId]:
    """The values that steps read in full, which excludes tables only gathered from or patched."""
    return {id for s in program.work for id in s.inputs[isinstance(s, Take | Put) :]}


def _used_whole(program: Program) -> set[TensorId]:
    found: set[TensorId] = set()
    for step in program.work:
        if isinstance(step, Compute):
            found.update(step.inputs)
        elif isinstance(step, Loop):
            inner = _used_whole(step.body)
            others = (each[step.carried :] for each in (step.inputs, step.body.inputs))
            for id, own, tiles in zip(*others, step.reads, strict=True):
                found.update([id] if tiles is None and own in inner else [])
    return found


def _working_bytes(program: Program, whole: set[TensorId]) -> int:
    """Estimates the call's peak device bytes, apart from arguments that stay resident."""
    inputs = set(program.inputs)
    sizes: dict[TensorId, int] = {}
    live = most = 0
    recent = [0] * _PIPELINED
    for step in program.steps:
        if isinstance(step, FreeOp):
            live -= sum(sizes.pop(id, 0) for id in step.targets)
            continue
        if isinstance(step, Compute):
            given = sum(program.types[id.index].device_bytes for id in inputs & set(step.inputs))
            recent = [*recent[1:], given + step.cost.growth]
        elif peaks := [s.peak_bytes for inner in step.programs for s in inner.computes()]:
            recent = [max(peaks)] * _PIPELINED
        most = max(most, live + sum(recent))
        for id in step.outputs:
            is_resident = isinstance(step, Compute) or id in whole
            sizes[id] = program.types[id.index].device_bytes * is_resident
            live += sizes[id]
    return most
