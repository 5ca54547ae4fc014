"""`ab.jit(out=...)`."""

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zarr

import accelbuf as ab
from accelbuf.execution.replay import Replay
from support import assert_close, random

X = random(4099, 64)
FUNCTIONS = {
    "rows": lambda x: jnp.tanh(x) * 2,
    "two passes": lambda x: (x - x.mean(0)) / x.std(0),
    "columns": lambda x: jnp.sort(x.T, 1),
    "joined": lambda x: jnp.concatenate([x, x[::-1]]),
    "as it is": lambda x: x,
    "small": lambda x: x.sum(),
    "bfloat16": lambda x: x.astype(jnp.bfloat16),
}


@pytest.mark.parametrize(
    ("budget", "machine"), [("64MiB", "cpu"), ("256KiB", "cpu"), ("256KiB", "T4")]
)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_reach_files_and_arrays(make_pool, tmp_path, name, budget, machine):
    pool, wanted = make_pool(budget, hardware=machine), jax.jit(FUNCTIONS[name])(X)
    x, path = pool.put(X, residency="host"), tmp_path / "a $folder" / "y.npy"
    found = ab.jit(FUNCTIONS[name], out=path)(x)
    assert (found.dtype, found.residency) == (wanted.dtype, "disk")
    assert_close((found, np.load(path)), (wanted, np.float32(wanted)), 1e-4)
    array = np.zeros(wanted.shape)
    assert ab.jit(FUNCTIONS[name], out=array)(x) is array
    np.testing.assert_allclose(array, np.float32(wanted), atol=1e-3)


@pytest.mark.parametrize("kind", ["zarr", "hdf5"])
def test_each_chunk_is_written_once_and_nothing_is_spilled(make_pool, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("accelbuf.memory.tiers.targets.CHUNK", 1)
    pool, written = make_pool("256KiB", host_budget=0), []
    with h5py.File(tmp_path / "y.h5", "w") as file:
        options = {"shape": X.shape, "chunks": (1000, 48), "dtype": "f8"}
        make = zarr.create_array if kind == "zarr" else file.create_dataset
        target = make(str(tmp_path / "y"), **options)
        real = type(target).__setitem__
        monkeypatch.setattr(type(target), "__setitem__", lambda *a: written.append(real(*a)))
        monkeypatch.setattr(
            pool._memory.spill,
            "allocate",
            lambda n, dtype, real=pool._memory.spill.allocate: (
                real(n, dtype) if n < 9999 else 1 / 0
            ),
        )
        found = ab.jit(lambda x: {"y": -x, "n": x.max()}, pool=pool, out={"y": target, "n": None})(
            X
        )
        assert found["y"] is target and found["n"].item() == X.max() and len(written) == 10
        np.testing.assert_array_equal(target[:], -X)


def test_the_target_may_be_an_argument(make_pool, tmp_path):
    pool, array = make_pool("256KiB"), X.copy()
    ab.jit(lambda x: x + x[::-1], pool=pool, out=array)(array)
    np.testing.assert_array_equal(array, X + X[::-1])
    np.save(path := tmp_path / "x.npy", X)
    ab.jit(lambda x: x + x[::-1], out=str(path))(old := ab.load(path, pool))
    np.testing.assert_array_equal(np.load(path), array)
    np.testing.assert_array_equal(old.to_host(), X)


def test_a_file_appears_whole_or_not_at_all(make_pool, tmp_path, monkeypatch):
    pool, real, calls = make_pool("256KiB"), Replay._dispatch, iter(range(999))
    np.save(path := tmp_path / "y.npy", [7])
    monkeypatch.setattr(Replay, "_dispatch", lambda *a: real(*a) if next(calls) < 9 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ab.jit(jnp.sin, pool=pool, out=path)(X)
    assert list(tmp_path.iterdir()) == [path] and np.load(path) == [7]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (("y.npz", None), r"\.npy file"),
        (("y.npy", "./y.npy"), "twice"),
        ("y.npy", "a tree like the result"),
        ((None, None, "y.npy"), "a tree like the result"),
        ((np.zeros(3), None), "has shape"),
        ((3, None), "writable array-like"),
        ((np.broadcast_to(0.0, X.shape), None), "read-only"),
    ],
)
def test_a_bad_target_is_refused_before_anything_runs(pool, tmp_path, monkeypatch, out, message):
    monkeypatch.chdir(tmp_path)
    x = pool.put(X)
    with pytest.raises(ab.AccelbufError, match=message):
        ab.jit(lambda x: (x + 1, x.sum()), donate_argnums=0, out=out)(x)
    assert not list(tmp_path.iterdir()) and x.residency != "freed"
