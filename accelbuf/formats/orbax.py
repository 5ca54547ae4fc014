"""`ab.orbax_handler`. Orbax is an extra, so it is imported only when that is called."""

from typing import Any

from accelbuf.pool import MemoryPool


def orbax_handler(pool: MemoryPool) -> Any:
    """An Orbax `PyTreeCheckpointHandler` that saves buffers, and restores arrays into `pool`.

    Values pass a few megabytes at a time, and the checkpoints are ordinary ones. A save returns
    once the buffers have been read, even an asynchronous one, so they may be changed at once.

    >>> import os
    >>> import orbax.checkpoint as ocp
    >>> pool = ab.MemoryPool("1MiB")
    >>> checkpointer = ocp.Checkpointer(ab.orbax_handler(pool))
    >>> checkpointer.save(os.path.abspath("run"), {"w": pool.zeros((2, 3))})
    >>> checkpointer.restore(os.path.abspath("run"))
    {'w': <TPUTensorBuffer 'w' float32[2,3], 24 B, ...>}
    """
    from accelbuf.formats.orbax_arrays import tree_handler

    return tree_handler(pool)
