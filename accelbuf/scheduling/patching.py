"""Schedules an update of a part: on the device if the array is there, and else where it lies."""

from accelbuf.planning.ir.program import Put
from accelbuf.scheduling.cells import Cell
from accelbuf.scheduling.commands import Patch
from accelbuf.scheduling.device import Device
from accelbuf.tensor_type import TensorType

_MOST_DETACHED = 4  # as a share of the room; for larger views, the array is copied instead


def put(device: Device, step: Put, inputs: list[Cell], types: list[TensorType]) -> list[Cell]:
    """Takes a reference to each input."""
    table, starts, windows = inputs
    if table.certain and step.kernel is not None:
        results = device.compute(step.kernel, inputs, types)
        device.flights.release(inputs)
        return results
    parts = device.fetch(starts), device.fetch(windows)
    device.flights.release([starts, windows])
    device.outbox.store()
    views = [cell for cell in device.cells.live if cell.base is table]
    nbytes = sum(view.type.device_bytes for view in views)
    is_last_use = table.base is None and table.references == 1 + len(views)
    can_change = is_last_use and (table.owned or table.is_state) and not table.pinned
    if can_change and all(v.owned for v in views) and nbytes * _MOST_DETACHED <= device.cells.room:
        for view in views:
            device.detach(view)
        device.drain()
        target = device.below_only(table)
    else:
        views, target = [], device.copy_below(table, table.part._replace(type=types[0]))
        device.flights.release([table])
    uploads = tuple(view.register for view in views)
    device.listing.add(Patch(target.register, types[0], *parts, step.axes, step.combine, uploads))
    return [target]
