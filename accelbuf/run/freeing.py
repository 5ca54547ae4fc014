"""`ab.free`."""

from typing import Any

from accelbuf.planning.ir.program import FreeOp


def free(*trees: Any, after: Any = ()) -> None:
    """Frees every buffer in the trees, once the values in `after` have been produced.

    It waits for those values. If one of them failed, it raises and frees nothing.

    >>> x = ab.MemoryPool("1MiB").full(4, 2.0)
    >>> total = ab.jit(jnp.sum)(x)
    >>> ab.free(x, after=total)
    >>> x.residency == "freed", total.item()
    (True, 8.0)
    """
    FreeOp(*trees, after=after).run_on_device()
