"""Progress bars for long work. They show only to a person: in a terminal or a notebook."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

_DELAY = 2.0  # seconds before a bar appears, so that quick work shows nothing
_TICK = 0.25  # seconds between redraws


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm would otherwise leave a thread running


def progress(
    description: str, total: int | None = None, *, unit: str = "B", shown: bool = True
) -> Any:
    watched = (
        shown and sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    )
    return _Bar(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        unit_divisor=1024,
        bar_format="{desc}: {elapsed}" if total is None else None,
        delay=_DELAY,
        leave=False,
        disable=not watched,
    )


@contextlib.contextmanager
def waiting(description: str) -> Iterator[None]:
    """Shows the elapsed time, redrawn by a thread, since a compiler reports no progress."""
    done = threading.Event()

    def tick() -> None:
        used = time.process_time()
        while not done.wait(_TICK):
            before, used = used, time.process_time()
            if used - before > _TICK / 10:  # an idle process may be at a debugger's prompt
                bar.update()

    with progress(description) as bar, contextlib.ExitStack() as stack:
        if not bar.disable:
            (thread := threading.Thread(target=tick, daemon=True)).start()
            stack.callback(thread.join)
            stack.callback(done.set)
        yield


def counted(items: Sequence[Any], description: str) -> Iterator[Any]:
    if len(items) < 2:  # making even a hidden bar costs more than a small put
        yield from items
        return
    with progress(description, len(items), unit=" leaves") as bar:
        for item in items:
            yield item
            bar.update()
