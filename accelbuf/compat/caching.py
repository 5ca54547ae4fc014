"""Compiles so that JAX's persistent cache, if it is on, keeps all that accelbuf compiles."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jaxlib.version

_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"


class _Threshold:
    """Sets the least compile time that JAX's persistent cache keeps to zero, while compiling.

    By default JAX skips what compiles within a second, as most steps of a cut call do. The setting
    is for the whole process, so the last thread to finish compiling puts it back.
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


def compiled(lowered: jax.stages.Lowered, options: dict[str, Any] | None = None) -> Any:
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return lowered.compile(options)
    with _threshold.lifted():
        return lowered.compile(options)


def temporaries(lowered: jax.stages.Lowered) -> int:
    """The bytes of XLA's temporaries. They do not depend on backend optimisation, so it is off."""
    options = {"xla_backend_optimization_level": 0}
    return int(compiled(lowered, options).memory_analysis().temp_size_in_bytes)


def local_folder() -> Path | None:
    """The folder of JAX's compilation cache. None if the cache is off or in cloud storage."""
    config: Any = jax.config
    folder = config.jax_enable_compilation_cache and config.jax_compilation_cache_dir
    return Path(folder) if folder and "://" not in str(folder) else None


def compiler_settings() -> tuple[str, ...]:
    """The versions, XLA flags and JAX settings that can change compiled code, as text."""
    values = jax.config.values.items()
    own = (f"{name}={x}" for name, x in values if not re.search("cache|log|traceback", name))
    return (
        jax.__version__,
        jaxlib.version.__version__,
        os.environ.get("XLA_FLAGS", ""),
        *sorted(own),
    )
