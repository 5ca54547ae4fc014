"""Work that is handed to a device, and how to tell that it is over."""

from __future__ import annotations

from collections.abc import Sequence

import jax


class Dispatch:
    """JAX reports the end of a computation only through its results.

    A result that has been donated can no longer be asked. Then the `heir` that took it is.
    """

    # The defaults are the class's, since most dispatches set few of them.
    name = ""
    arrays: Sequence[jax.Array] = ()  # its results
    heir: Dispatch | None = None
    error: Exception | None = None
    dispatched = done = False
    is_trusted = False  # it updates state, and was found unable to fail
    started = seen_running = 0.0  # times, for the timeline

    def witness(self) -> jax.Array | Dispatch | None:
        """An array whose readiness shows that the work is over, or a dispatch that has none yet."""
        dispatch: Dispatch | None = self
        while dispatch is not None:
            if not dispatch.dispatched:
                return dispatch
            for array in dispatch.arrays:
                if not array.is_deleted():
                    return array
            dispatch = dispatch.heir
        return None

    def poll(self) -> bool:
        """Whether the device has finished it. Notes a failure, and never waits."""
        while (witness := self.witness()) is not None:
            if isinstance(witness, Dispatch):
                return False
            try:
                if not witness.is_ready():  # type: ignore[attr-defined]
                    return False
                witness.block_until_ready()  # a failed array is ready too
            except Exception as error:
                if witness.is_deleted():
                    continue  # another thread donated it just now
                self.error = error.with_traceback(None)
            break
        return True
