"""Names places in the user's code, for errors and plans."""

import sys
from typing import Any


def call_site() -> str:
    """The file and line from which accelbuf was called."""
    frame = sys._getframe(stack_level())
    return with_cell_named(f"{frame.f_code.co_filename}:{frame.f_lineno}")


def stack_level() -> int:
    """How many stack frames lie between this function's caller and the user's code."""
    frame: Any = sys._getframe(1)
    level, inside = 0, ("accelbuf", "contextlib", "functools")
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in inside:
        frame, level = frame.f_back, level + 1
    return level


def with_cell_named(place: str) -> str:
    """Replaces the generated file name of a notebook cell in `place`, to give `In[2]:3`."""
    ipython = shell()
    name = getattr(ipython and ipython.compile, "format_code_name", None)  # IPython 7 has none
    file, suffix, rest = place.rpartition(".py:")
    cell = name and name(f"{file}.py")
    return f"{cell[1]}:{rest}" if cell and suffix else place


def shell() -> Any:
    """The running IPython shell, if there is one."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()
