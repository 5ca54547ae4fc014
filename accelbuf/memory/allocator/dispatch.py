"""Work that is handed to a device, and how to tell that it has finished."""

from __future__ import annotations

from collections.abc import Sequence

import jax


class Dispatch:
    """A computation sent to the device. JAX reports its end only through its results.

    A result that has been donated cannot be polled, so the `heir` that took it is polled instead.
    """

    # Defaults are class attributes, since most dispatches set few of them.
    name = ""
    arrays: Sequence[jax.Array] = ()  # the computation's results
    heir: Dispatch | None = None
    error: Exception | None = None
    dispatched = done = False
    is_trusted = False  # the call is atomic, and either cannot fail or has already succeeded
    started = seen_running = 0.0  # `perf_counter` times, for the timeline

    def witness(self) -> jax.Array | Dispatch | None:
        """An array whose readiness shows that the work is over, or None if no result is left.

        If this work, or the heir that took its results, has not been sent yet, it returns that.
        """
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
        """Whether the device has finished this work. Stores any `error`, and never waits."""
        while (witness := self.witness()) is not None:
            if isinstance(witness, Dispatch):
                return False
            try:
                if not witness.is_ready():  # type: ignore[attr-defined]
                    return False
                witness.block_until_ready()  # raises if the computation failed
            except Exception as error:
                if witness.is_deleted():
                    continue  # another thread has just donated the array
                self.error = error.with_traceback(None)
            break
        return True
