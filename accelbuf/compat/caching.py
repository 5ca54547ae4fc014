"""Has JAX's persistent compilation cache, if it is on, keep all that accelbuf compiles."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax

_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"


class _Threshold:
    """JAX leaves out what compiles within a second. A cut function is many such steps.

    The setting is for the whole process, so the last thread to finish compiling puts it back.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._saved = threading.Lock(), 0, 0.0

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._saved = getattr(jax.config, _THRESHOLD)
                jax.config.update(_THRESHOLD, 0.0)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    jax.config.update(_THRESHOLD, self._saved)


_threshold = _Threshold()


def compiled(lowered: jax.stages.Lowered) -> Any:
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return lowered.compile()
    with _threshold.lifted():
        return lowered.compile()
