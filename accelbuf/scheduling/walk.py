"""Follows a program's steps, and ranks each value by when it is next needed."""

import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from accelbuf.planning.ir.program import (
    Branch,
    Compute,
    FreeOp,
    Join,
    Loop,
    Program,
    Put,
    Reshape,
    Select,
    Step,
    TensorId,
    While,
)
from accelbuf.scheduling import forks, patching
from accelbuf.scheduling.cells import Cell, share
from accelbuf.scheduling.commands import NOTHING, Seek, Shift, Tier
from accelbuf.scheduling.device import Device
from accelbuf.scheduling.loops import LOOKAHEAD, Iterations
from accelbuf.tensor_type import TensorType

_FARTHEST = 16  # how many steps ahead to look for evicted values to prefetch again


class Walk:
    def __init__(self, device: Device, priorities: Mapping[TensorId, int]) -> None:
        """`priorities` has the `Cell.priority` for each output that is new state."""
        self._device, self._priorities = device, priorities

    def run(
        self, program: Program, inputs: Sequence[Cell], into: Mapping[TensorId, Cell]
    ) -> list[Cell]:
        """Schedules an entire call. Consumes a reference to each input; outputs never alias."""
        outputs = self._frame(program, inputs, into, depth=0)
        types = [program.types[id.index] for id in program.outputs]
        return forks.owned(self._device, outputs, types, may_share=False)

    def _frame(
        self,
        program: Program,
        inputs: Sequence[Cell],
        into: Mapping[TensorId, Cell] = MappingProxyType({}),
        *,
        depth: int,
    ) -> list[Cell]:
        """Schedules the steps of a program nested `depth` deep, as `loops.Frame` describes."""
        device, release = self._device, self._device.flights.release
        cells = dict(zip(program.inputs, inputs, strict=True))
        for cell, use in sorted(zip(inputs, program.first_use, strict=True), key=lambda p: -p[1]):
            # Ranks start with the depth, so an outer program's values are evicted before these.
            cell.next_needed((-depth, use))
        release(cells.pop(id) for id in program.unused)
        position, work = 0, program.work
        far = 0 if device.reads_ahead and not depth else len(work)
        for step in program.steps:
            if isinstance(step, FreeOp):
                release(cells.pop(id) for id in step.targets if id in cells)
                continue
            if not depth:
                device.listing.position = position
            device.eviction.at((-depth, position), (-depth, len(work)))
            for coming in work[position : position + LOOKAHEAD + 1]:
                self._foresee(coming, cells)
            far = max(far, position + LOOKAHEAD + 1)
            while far < len(work) and self._foresee(work[far], cells, is_far=True):
                far += 1
            if device.stores.has_read_room and not depth:  # prefetch values evicted since then
                later = work[position + LOOKAHEAD + 1 : position + _FARTHEST]
                all(self._foresee(coming, cells, is_far=True) for coming in later)
            position += 1
            operands = [cells[id] for id in step.inputs]
            types = [program.types[id.index] for id in step.outputs]
            if isinstance(step, Compute):
                results = device.compute(step, operands, types)
            else:  # the step takes over operands that die here, so it can free or donate them early
                share(operands)
                release(cells.pop(id) for id in program.last_use[step] if id in cells)
                results = self._other_step(step, operands, types, into, depth + 1)
            cells.update(zip(step.outputs, results, strict=True))
            for id, cell in zip(step.inputs + step.outputs, operands + results, strict=True):
                cell.next_needed((-depth, program.next_use[step][id]))
                cell.untouched = cell.array.untouched = False
                if not depth and id in self._priorities:
                    cell.priority, cell.is_new_state = self._priorities[id], True
        outputs = share([cells[id] for id in program.outputs])
        release(cells.values())
        return outputs

    def _foresee(self, step: Step, cells: Mapping[TensorId, Cell], *, is_far: bool = False) -> bool:
        wanted = [cells[id] for id in step.inputs if id in cells and isinstance(step, Compute)]
        return sum(self._device.foresee(cell, is_far=is_far) for cell in wanted) == len(wanted)

    def _other_step(
        self,
        step: Step,
        inputs: list[Cell],
        types: list[TensorType],
        into: Mapping[TensorId, Cell],
        depth: int,
    ) -> list[Cell]:
        device, frame = self._device, functools.partial(self._frame, depth=depth)
        if isinstance(step, Loop):
            written = step.outputs[step.carried :]
            targets = [
                into.get(id) or self._target(step, at, inputs, types[at], depth)
                for at, id in enumerate(written, step.carried)
            ]
            is_nested = depth > 1 and bool(written) and all(id in into for id in written)
            return Iterations(device, frame, step, inputs, targets, is_nested=is_nested).run()
        if isinstance(step, While | Branch):
            with device.stores.forked():
                if isinstance(step, While):
                    return forks.repeat_while(device, frame, step, inputs, types)
                return forks.branch(device, frame, step, inputs, types)
        if isinstance(step, Put):
            return patching.put(device, step, inputs, types)
        if isinstance(step, Join):
            target = into.get(step.outputs[0]) or self._target(step, 0, inputs, types[0], depth)
            return [self._join(step, inputs, target)]
        (type,), source = types, inputs[0]
        if isinstance(step, Reshape):
            viewed = source.part.layout.reshaped(type.raw_shape)
            part = source.part._replace(layout=viewed or source.part.layout, type=type)
            result = device.view(source, part) if viewed else device.copy_below(source, part)
        elif isinstance(step, Select):
            result = self._select(step, source, inputs[1:], type)
        else:
            result = device.take(source, inputs[1], type)
        device.flights.release(inputs)
        return [result]

    def _select(self, step: Select, source: Cell, starts: list[Cell], type: TensorType) -> Cell:
        device, whole = self._device, source.part
        index = step.index or tuple(slice(0, size) for size in type.shape[: len(starts)])
        view = device.view(source, whole._replace(layout=whole.layout.indexed(index), type=type))
        if starts and not view.moves:
            view.moves = True
            device.listing.add(Shift(view.register, NOTHING))
        for axis, start in enumerate(starts):
            if most := source.type.shape[axis] - type.shape[axis]:
                number, stride = device.fetch(start), whole.layout.strides[axis]
                device.listing.add(Seek(view.register, number, most, stride))
        return view

    def _target(
        self, step: Step, output: int, inputs: list[Cell], type: TensorType, depth: int
    ) -> Cell:
        """Allocates an output that is written in tiles, reusing forfeited state if possible."""
        stores = self._device.stores
        if depth > 1 or step.outputs[output] not in self._priorities:
            return stores.blank(type)
        for cell in map(inputs.__getitem__, _read_in_step(step, output)):
            is_forfeited = cell.is_state and cell.owned and cell.tier in (Tier.HOST, Tier.DISK)
            is_alone = cell.references == 1 and not (cell.is_shared or cell.has_forked)
            if is_forfeited and is_alone and cell.type.kind is type.kind:
                return stores.recycled(cell, type)
        return stores.blank(type, is_new_state=True)

    def _join(self, step: Join, inputs: list[Cell], target: Cell) -> Cell:
        device, type, start = self._device, target.type, 0
        for cell in inputs:
            size = cell.type.shape[step.axis]
            layout = type.raw_layout.narrowed(step.axis, start, size)
            device.outbox.post(cell, device.cells.view(target, layout, cell.type))
            start += size
        device.outbox.store()
        return target


def _read_in_step(step: Step, output: int) -> list[int]:
    """The inputs of a loop whose tiles are read just as the same tiles of `output` are written."""
    if not isinstance(step, Loop):
        return []
    axis, starts = step.writes[output - step.carried]
    found = [
        at
        for at, tiles in enumerate(step.reads, step.carried)
        if tiles and tiles.axis == axis and list(tiles.starts) == list(starts)
    ]
    for body in step.programs:
        made, work = body.outputs[output], body.work
        if len(work) != 1 or not isinstance(work[0], Compute) or made not in work[0].outputs:
            return []
        shape = body.types[made.index].shape
        found = [at for at in found if body.types[body.inputs[at].index].shape == shape]
        found = [at for at in found if body.inputs[at] in work[0].inputs]
        found = [at for at in found if body.inputs[at] not in body.outputs]
    return found
