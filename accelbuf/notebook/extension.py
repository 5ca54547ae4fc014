"""`%load_ext accelbuf`."""

import sys
from dataclasses import replace
from typing import Any

from accelbuf.compat import backend
from accelbuf.errors import OutOfBudgetError
from accelbuf.notebook.report import Report, report

_REMEDY = (
    "Delete what you no longer need with `del`. To keep it and still make room, move it to a pool, "
    "which spills to the host and to disk: `x = ab.MemoryPool().put(x, donate=True)`."
)


def load_ipython_extension(ipython: Any) -> None:
    """Adds `%accelbuf`, and lists what holds most device memory after an out-of-memory error."""
    ipython.register_magic_function(_magic, "line", "accelbuf")
    if _explain not in ipython.events.callbacks["post_run_cell"]:
        ipython.events.register("post_run_cell", _explain)


def _magic(line: str) -> Report:
    """Shows what holds device memory."""
    return report()


def _explain(result: Any) -> None:
    error = result and result.error_in_exec
    if isinstance(error, OutOfBudgetError) or (error and backend.is_out_of_memory(error)):
        table = report()._table(most=5)
        table = replace(table, notes=[*table.notes, _REMEDY])
        forms = {"text/plain": table.text(), "text/html": table.html()}
        sys.modules["IPython.display"].display(forms, raw=True)
