"""Warns when a user's loop spends most of its time on transfers, and names a budget that fits."""

import warnings
import weakref

from accelbuf.hardware import Hardware
from accelbuf.memory.allocator.state import Memory
from accelbuf.places import stack_level
from accelbuf.run.programs import Programs
from accelbuf.sizes import format_size

_LAPS = 3  # times that the pool's data must have moved to count as a loop, and not as loading

_last_cut: weakref.WeakKeyDictionary[Memory, Programs] = weakref.WeakKeyDictionary()


def note_cut_call(memory: Memory, programs: Programs) -> None:
    _last_cut[memory] = programs


def advise(memory: Memory, hardware: Hardware, growth: int) -> None:
    """Warns, once per pool, if transfers take most of the time and a larger budget would end them.

    It runs before a call, so a warning that is raised as an error harms nothing. `growth` is the
    bytes that the call needs beside its arguments.
    """
    with memory:
        period, cut = memory.history.traffic.take(), _last_cut.pop(memory, None)
        data = sum(storage.type.device_bytes for storage in memory.live)
    if period is None or data > period.nbytes // _LAPS:
        return
    # The host only queues an accelerator's transfers, so estimate their time from the link's rate.
    on_link = period.nbytes / hardware.link_bandwidth if hardware.accelerator else 0
    share = min(max(period.busy, on_link) / period.seconds, 1)
    enough = data + growth if cut is None else cut.estimated_whole
    if share <= 0.5 or enough <= memory.budget:
        return
    size = format_size(enough, round_up=True).replace(" ", "")
    fits = f"the pool's {format_size(data)}" if cut is None else f"all of {cut.trace.name}"
    memory.history.traffic.stop()
    warnings.warn(
        f"This loop spends {share:.0%} of its time moving data to and from the device, in a budget "
        f"of {format_size(memory.budget)}. With budget='{size}', {fits} would fit. If the device "
        "has no room for that, do more in each call, as with a larger batch.",
        RuntimeWarning,
        stacklevel=stack_level() + 1,
    )
