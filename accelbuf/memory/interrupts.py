"""Holds Ctrl-C back while a pool's allocator state is half written, and lets it end a compile.

Python may raise `KeyboardInterrupt` between any two bytecodes, even inside a `finally`, so no
arrangement of handlers is safe from it. Instead every operation runs inside `with deferred:`, and
long ones call `deferred.check()` at points where an exception is safe.
"""

# The `signal` module's wrappers convert to enums, which costs as much as a small JAX call.
import _signal  # type: ignore[import-not-found]
import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class _Deferral:
    def __init__(self) -> None:
        self._main = threading.main_thread().ident
        self._depth = 0
        self._handler: Any = None
        self.is_pending = self._is_sealed = False
        self._noter = self._note  # one bound method, to compare by identity

    def __enter__(self) -> None:
        if threading.get_ident() != self._main:  # signals reach the main thread only
            return
        # `_depth` is positive only while `_note` is the handler, so Ctrl-C cannot leave it stuck.
        if not self._depth and (handler := _signal.getsignal(_signal.SIGINT)) is not self._noter:
            self._handler, self.is_pending = handler, False
            if callable(handler):
                _signal.signal(_signal.SIGINT, self._noter)
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        if threading.get_ident() != self._main:
            return
        self._depth -= 1
        if not self._depth and callable(self._handler):
            _signal.signal(_signal.SIGINT, self._handler)
            if self.is_pending:
                self.check()

    def check(self) -> None:
        """Delivers a Ctrl-C that was held back, if there is one."""
        if self.is_pending and not self._is_sealed and threading.get_ident() == self._main:
            self.is_pending = False
            self._handler(_signal.SIGINT, None)

    @contextlib.contextmanager
    def sealed(self) -> Iterator[None]:
        """Disables `check` around work that would lose data if Ctrl-C stopped it halfway."""
        is_main = threading.get_ident() == self._main
        seals = is_main and not self._is_sealed
        self._is_sealed |= seals
        try:
            yield
        finally:
            self._is_sealed &= not seals

    def _note(self, *signal: object) -> None:
        self.is_pending = True


deferred = _Deferral()


def interruptible(call: Callable[[], T]) -> T:
    """Runs `call` on a worker thread, since Ctrl-C cannot interrupt a thread in XLA's compiler."""
    worker = ThreadPoolExecutor(1, "accelbuf-compile")
    future = worker.submit(call)
    try:
        return future.result()
    finally:
        worker.shutdown(wait=future.done())
