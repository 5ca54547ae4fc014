"""Pauses Python's garbage collector while a function is traced or planned."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Tracing and planning make few cycles, yet would spend a quarter of their time collecting."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
