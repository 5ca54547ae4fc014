"""Progress bars for long work. They show only to a person: in a terminal or a notebook."""

import sys
from typing import Any

from tqdm import tqdm

_DELAY = 2.0  # seconds; quicker work shows nothing


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm would otherwise leave a thread running


def progress(description: str, total: int | None = None, *, unit: str = "B") -> Any:
    watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    return _Bar(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        unit_divisor=1024,
        delay=_DELAY,
        leave=False,
        disable=not watched,
    )
