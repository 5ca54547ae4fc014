"""Oracles that do not depend on accelbuf's own counters."""

import collections
import contextlib
import gc
import os
import subprocess
import sys
import textwrap
import threading
import tracemalloc
import weakref
from pathlib import Path

import jax
import numpy as np

import accelbuf as ab

KiB, MiB = 2**10, 2**20
PATIENCE = 1800  # seconds; it only ends a hang, so it is far beyond what the slowest machine needs
ROOT = Path(__file__).parent.parent

_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda name, *_, **__: _compilations.append(1) if "backend_compile" in name else None
)


@contextlib.contextmanager
def compilations():
    """Gives a function that counts XLA's compilations since the block began."""
    start = len(_compilations)
    yield lambda: len(_compilations) - start


def random(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def host(tree):
    def leaf(x):
        if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)
        return np.asarray(x) if ab.is_array(x) else x

    return jax.tree.map(leaf, tree)


def assert_same_bits(got, wanted):
    for a, b in zip(jax.tree.leaves(host(got)), jax.tree.leaves(host(wanted)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert a.tobytes() == b.tobytes()


def assert_close(got, wanted, tolerance=1e-4):
    """Within `tolerance` of each array's largest element."""
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(host(got)), jax.tree.leaves(host(wanted)), strict=True):
        if not isinstance(b, np.ndarray):
            assert a == b
            continue
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if b.dtype.kind in "biu":
            np.testing.assert_array_equal(a, b)
        else:
            wide = np.complex128 if b.dtype.kind == "c" else np.float64
            scale = np.abs(np.nan_to_num(b.astype(wide), posinf=0, neginf=0)).max(initial=1e-3)
            np.testing.assert_allclose(a.astype(wide), b.astype(wide), 0, tolerance * scale)


def address(buffer):
    with buffer.pinned():
        return buffer.as_ptr()


class LiveBytes:
    """Bytes on the fullest device, of the JAX arrays made since this was."""

    def __init__(self):
        gc.collect()
        self._old = {id(array): weakref.ref(array) for array in jax.live_arrays()}

    def __call__(self):
        blocks, earlier = {}, set()  # a new handle on an earlier array takes no memory
        for array in jax.live_arrays():
            old = self._old.get(id(array))
            if array.sharding.memory_kind == "pinned_host":
                continue
            with contextlib.suppress(RuntimeError):  # deleted since it was listed
                single = len(array.devices()) == 1
                for shard in [array] if single else [s.data for s in array.addressable_shards]:
                    block = (*shard.devices(), shard.unsafe_buffer_pointer())
                    blocks[block] = shard.nbytes
                    earlier.update([block] if old and old() is array else [])
        totals = collections.Counter()
        for block in blocks.keys() - earlier:
            totals[block[0]] += blocks[block]
        return max(totals.values(), default=0)


@contextlib.contextmanager
def live_peak(monkeypatch):
    """Gives a list of what `jax.live_arrays()` held after each compiled call."""
    live, seen, call = LiveBytes(), [0], jax.stages.Compiled.__call__

    def watched(self, *args):
        result = call(self, *args)
        seen.append(live())
        return result

    with monkeypatch.context() as patch:
        patch.setattr(jax.stages.Compiled, "__call__", watched)
        yield seen


def spill_file_bytes(pool):
    file = pool._memory.spill._file
    return 0 if file is None else os.fstat(file.fileno()).st_blocks * 512


def run_python(code, *args, timeout=PATIENCE, check=True, env=(), prefix=()):
    """Runs a script in a fresh process, on the CPU, and returns what it printed."""
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    done = subprocess.run(
        [*prefix, sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env={**os.environ, "PYTHONPATH": paths, "JAX_PLATFORMS": "cpu", **dict(env)},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def in_threads(count, work):
    """Runs `work(index)` in threads. Fails on an exception in any, or on a deadlock."""
    errors = []

    def guarded(index):
        try:
            work(index)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=guarded, args=(i,), daemon=True) for i in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
        assert not thread.is_alive(), "deadlock"
    if errors:
        raise errors[0]


@contextlib.contextmanager
def ram_within(nbytes):
    """Fails if Python and NumPy allocate more than `nbytes` at any one time in the block."""
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= nbytes, f"took {peak / MiB:.0f} MiB"
