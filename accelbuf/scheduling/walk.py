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
from accelbuf.scheduling.commands import NOTHING, Seek, Shift
from accelbuf.scheduling.device import Device
from accelbuf.scheduling.loops import LOOKAHEAD, Turns
from accelbuf.tensor_type import TensorType


class Walk:
    def __init__(self, device: Device, priorities: Mapping[TensorId, int]) -> None:
        """`priorities` are those of the outermost program's outputs. See `Cell.priority`."""
        self._device, self._priorities = device, priorities

    def run(self, program: Program, inputs: Sequence[Cell]) -> list[Cell]:
        """The outputs, each an array of its own. Takes one reference to each input."""
        outputs = self._frame(program, inputs, depth=0)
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
        """See `Frame`."""
        device, release = self._device, self._device.flights.release
        cells = dict(zip(program.inputs, inputs, strict=True))
        for cell, use in sorted(zip(inputs, program.first_use, strict=True), key=lambda p: -p[1]):
            # What an outer frame holds is needed later than any of ours.
            cell.next_needed((-depth, use))
        release(cells.pop(id) for id in program.unused)
        position, work = 0, program.work
        for step in program.steps:
            if isinstance(step, FreeOp):
                release(cells.pop(id) for id in step.targets if id in cells)
                continue
            if not depth:
                device.listing.position = position
            device.eviction.at((-depth, position), (-depth, len(work)))
            for coming in work[position : position + LOOKAHEAD + 1]:
                for id in coming.inputs if isinstance(coming, Compute) else ():
                    if id in cells:
                        device.foresee(cells[id])
            position += 1
            operands = [cells[id] for id in step.inputs]
            types = [program.types[id.index] for id in step.outputs]
            if isinstance(step, Compute):
                results = device.compute(step, operands, types)
            else:  # it takes over what dies here, and so can free or donate that early
                share(operands)
                release(cells.pop(id) for id in program.last_use[step] if id in cells)
                results = self._other_step(step, operands, types, into, depth + 1)
            cells.update(zip(step.outputs, results, strict=True))
            for id, cell in zip(step.inputs + step.outputs, operands + results, strict=True):
                cell.next_needed((-depth, program.next_use[step][id]))
                cell.untouched = cell.array.untouched = False
                if not depth:
                    cell.priority = self._priorities.get(id, cell.priority)
        outputs = share([cells[id] for id in program.outputs])
        release(cells.values())
        return outputs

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
            return Turns(device, frame, step, inputs, types, into).run()
        if isinstance(step, While):
            return forks.repeat_while(device, frame, step, inputs, types)
        if isinstance(step, Branch):
            return forks.branch(device, frame, step, inputs, types)
        if isinstance(step, Put):
            return patching.put(device, step, inputs, types)
        if isinstance(step, Join):
            return [self._join(step, inputs, types[0])]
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

    def _join(self, step: Join, inputs: list[Cell], type: TensorType) -> Cell:
        device = self._device
        target, start = device.stores.blank(type), 0
        for cell in inputs:
            size = cell.type.shape[step.axis]
            layout = type.raw_layout.narrowed(step.axis, start, size)
            device.outbox.post(cell, device.cells.view(target, layout, cell.type))
            start += size
        device.outbox.store()
        return target
