"""Schedules a partial update of an array: on the device if resident, else on the host or disk."""

from accelbuf.planning.ir.program import Put
from accelbuf.scheduling.cells import Cell
from accelbuf.scheduling.commands import Patch
from accelbuf.scheduling.device import Device
from accelbuf.tensor_type import TensorType

_MOST_DETACHED = 4  # live views are copied out if they fit 1/4 of the budget; else the array is


def put(device: Device, step: Put, inputs: list[Cell], types: list[TensorType]) -> list[Cell]:
    """Schedules a `Put` and returns the updated array. Consumes a reference to each input."""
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
