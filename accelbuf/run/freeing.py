"""`ab.free`."""

from typing import Any

from accelbuf.planning.program import FreeOp


def free(*trees: Any, after: Any = ()) -> None:
    """Frees every buffer in the trees, once the values in `after` have been produced.

    It waits for those values. If one of them failed, it raises and frees nothing.
    """
    FreeOp(*trees, after=after).run_on_device()
