"""Memmaps, and HDF5, Zarr, xarray and Dask arrays: in, out, and never whole in RAM."""

import collections
import contextlib
import threading

import dask.array
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow
import pytest
import scipy.sparse
import xarray
import zarr

import accelbuf as ab
from support import MiB, assert_close, assert_same_bits, ram_within, random

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


class Minimal:
    """Only what an array-like must have. It counts how often each element is read or written."""

    def __init__(self, values, chunks=None):
        self._values, self.shape, self.dtype = values, values.shape, values.dtype
        self.chunks, self.touched = chunks, collections.Counter()

    def __getitem__(self, index):
        self._note(index)
        return np.array(self._values[index])

    def __setitem__(self, index, values):
        self._note(index)
        self._values[index] = values

    def _note(self, index):
        if self.chunks:
            pairs = zip(index, self.chunks, strict=True)
            rows, columns = (range(part.start // n, -(-part.stop // n)) for part, n in pairs)
            self.touched.update((row, column) for row in rows for column in columns)


@pytest.fixture
def on_disk(tmp_path):
    """Stores values in the named way, and gives the array that reads them."""
    with contextlib.ExitStack() as files:

        def store(kind, values, name="x"):
            path, chunks = tmp_path / name, (700, 9)
            if kind == "memmap":
                array = np.lib.format.open_memmap(path, "w+", values.dtype, values.shape)
                array[...] = values
                return array
            if kind == "hdf5":
                file = files.enter_context(h5py.File(path, "w"))
                return file.create_dataset("x", data=values, chunks=chunks, compression="lzf")
            if kind == "zarr":
                return zarr.create_array(path, data=values, chunks=chunks)
            if kind == "xarray":
                xarray.Dataset({"x": (("t", "c"), values)}).to_zarr(path)
                return xarray.open_zarr(path, chunks=None)["x"]
            return dask.array.from_array(values, chunks) if kind == "dask" else Minimal(values)

        yield store


KINDS = ["memmap", "hdf5", "zarr", "xarray", "dask", "minimal"]


@pytest.mark.parametrize("kind", KINDS)
def test_accepted_wherever_a_numpy_array_is(make_pool, on_disk, tmp_path, kind, tier):
    values = random(1500, 32, dtype="f8")
    source, wanted, pool = on_disk(kind, values), values.astype("f"), make_pool()
    assert_same_bits(pool.put({"x": source}, residency=tier), {"x": wanted})
    assert_same_bits(pool.full((2, 1500, 32), source, residency=tier)[1], wanted)
    assert_same_bits(ab.CachedTensor(source, pool), wanted)
    assert_same_bits(ab.quantize(source, "Q8_0", pool), ab.quantize(wanted, "Q8_0", pool))
    assert_same_bits(ab.jit(jnp.negative, pool=pool)(source), -wanted)
    assert ab.plan(jnp.negative, source).bytes_to_device == wanted.nbytes
    tape = ab.Tape(pool)
    assert_same_bits(tape.read(tape.leaf(source)), wanted)
    target = pool.zeros((1502, 32), residency=tier)
    target[1:-1] = source
    assert_same_bits(target, np.pad(wanted, ((1, 1), (0, 0))))
    target[np.arange(1501, 1, -1)] = source
    assert_same_bits(target[:1:-1], wanted)
    ab.save(tmp_path / "saved", {"x": source})
    assert_same_bits(ab.load(tmp_path / "saved", pool, like={"x": source}), {"x": wanted})


@pytest.mark.parametrize("kind", KINDS)
def test_standardised_in_tiles_into_another(make_pool, on_disk, kind):
    values = random(3001, 20, dtype="f8") * 3 + 1
    out = on_disk(kind if kind not in ("xarray", "dask") else "zarr", 0 * values, "out")
    call = ab.jit(lambda x: (x - x.mean(0)) / x.std(0), pool=make_pool("64KiB", host_budget=0))
    assert call(on_disk(kind, values)).to_host(out=out) is out
    assert_close(np.asarray(out[:]), (values - values.mean(0)) / values.std(0))


def test_parts_and_views_of_an_array_like(make_pool):
    def parts(x, rows):
        return x[-4:].sum(), x.T[3], x[rows], x.reshape(-1)[77:9999:3], x[::-2, 1:].max(1)

    values, rows = random(3001, 20), np.array([2999, 5, 5, 1400])
    source = Minimal(values, (700, 9))
    assert_close(ab.jit(parts, pool=make_pool("64KiB"))(source, rows), jax.jit(parts)(values, rows))


def test_each_stored_chunk_is_decoded_once_a_pass_and_written_once(make_pool):
    values, pool = random(2**16, 48), make_pool("1MiB")
    source, target = Minimal(values, (5000, 16)), Minimal(0 * values, (30_000, 7))
    ab.jit(jnp.negative, pool=pool)(source).to_host(out=target)
    assert set(source.touched.values()) == set(target.touched.values()) == {1}
    assert_same_bits(target._values, -values)


@pytest.mark.parametrize("hardware", ["cpu", "T4"])
def test_tiles_are_read_ahead_and_a_failed_read_ends_the_call(make_pool, hardware):
    class Fragile(Minimal):
        def __getitem__(self, index):
            threads.append(threading.current_thread())
            if index[0].stop > readable:
                raise OSError("The share was unmounted.")
            return super().__getitem__(index)

    values, threads, readable = random(2**14, 32), [], 2**14
    negate = ab.jit(jnp.negative, pool=make_pool("256KiB", hardware=hardware))
    assert_same_bits(negate(Fragile(values)), -values)
    assert len(threads) > 8
    assert threading.current_thread() not in threads
    readable //= 2
    with pytest.raises(OSError, match="unmounted"):
        negate(Fragile(values))
    assert not any(thread.is_alive() for thread in threads)
    assert_same_bits(negate(Minimal(values)), -values)


def test_sharded_in_and_out(make_pool, on_disk, devices, tier):
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "d"), jax.P("d"))
    values, pool = random(1500, 32), make_pool(device=rows)
    source = on_disk("hdf5", values)
    buffer = pool.put(source, residency=tier)
    buffer[::-1] = source
    result = ab.jit(jnp.subtract)(buffer, source)
    assert buffer.sharding == rows
    assert_same_bits(result.to_host(out=on_disk("zarr", values, "out"))[:], values[::-1] - values)


def test_a_later_change_to_the_source_changes_no_buffer(pool):
    values = random(5, 3)
    source = Minimal(values)
    results = [pool.put(source, residency="disk"), ab.jit(lambda x: x, pool=pool)(source)]
    values[...] = 0
    assert_same_bits(results, [random(5, 3)] * 2)
    with pytest.raises(ValueError, match="not a buffer"):
        ab.inplace(lambda x: (x + 1, None), pool=pool)(source)


SHAPE = (2**18, 64)  # 64 MiB as float32


def assigned(pool, value, index=slice(None)):
    target = pool.zeros(SHAPE, residency="disk")
    target[index] = value
    return target


ROUTES = {
    "jit": lambda pool, x: ab.jit(lambda x: x[-4:], pool=pool)(x),
    "put": lambda pool, x: pool.put(x, residency="disk"),
    "full": lambda pool, x: pool.full(SHAPE, x, residency="disk"),
    "assign": assigned,
    "assign rows": lambda pool, x: assigned(pool, x[-16:], np.arange(-16, 0)),
    "assign a buffer": lambda pool, x: assigned(pool, pool.put(x, residency="disk")),
    "assign a number": lambda pool, x: assigned(pool, 3),
    "quantize": lambda pool, x: ab.quantize(x, "Q4_0", pool),
    "another pool": lambda pool, x: pool.put(
        ab.MemoryPool("1MiB").put(x, residency="disk"), residency="disk"
    ),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("form", ["<f4", ">f8", "fortran"])
def test_no_route_brings_a_memmap_into_ram(make_pool, tmp_path, route, form):
    is_fortran = form == "fortran"
    dtype = "<f4" if is_fortran else form
    values = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", dtype, SHAPE, is_fortran)
    values[-1] = 3
    pool = make_pool("4MiB", host_budget="4MiB")
    with ram_within(32 * MiB):
        assert ROUTES[route](pool, values)[-1].to_host().tolist() == [3] * 64


def test_a_large_write_may_overlap_its_source(make_pool):
    values = random(3 * 2**19 + 1)
    buffer = make_pool("1MiB", host_budget=0).put(values, residency="disk")
    buffer[1:] = buffer[::-1][1:]
    values[1:] = values[::-1][1:].copy()
    assert_same_bits(buffer, values)


def test_a_large_write_that_fails_changes_nothing(pool, tier):
    values = np.zeros(3 * 2**20)
    values[-1] = 1e300
    buffer = pool.full(values.shape, 7, "float32", residency=tier)
    with pytest.raises(ab.DTypeError, match=r"1e\+300"):
        buffer[:] = values
    assert (buffer.to_host() == 7).all() and pool.stats().live_buffers == 1


def test_a_disk_that_fails_late_in_a_large_write_changes_nothing(make_pool, monkeypatch):
    from accelbuf.memory.tiers.spill import Extent

    pool, values = make_pool(host_budget=0), random(3 * 2**20)
    buffer, write, failures = pool.put(values, residency="disk"), Extent.write_run, [OSError()]

    def failing(self, start, part):
        write(self, start, part)
        if self is buffer._storage.disk and start and failures:
            raise failures.pop()

    monkeypatch.setattr(Extent, "write_run", failing)
    with pytest.raises(OSError):
        buffer[:] = 1
    assert_same_bits(buffer, values)
    assert pool.stats().disk_bytes == values.nbytes


def test_a_write_that_cannot_be_undone_says_that_the_buffer_is_lost(make_pool, monkeypatch):
    from accelbuf.memory.tiers.spill import Extent

    pool, write = make_pool(host_budget=0), Extent.write_run
    buffer = pool.put(random(4 * 2**20), residency="disk")

    def broken(*args):
        raise ab.StorageError("The disk has gone.")

    def failing(self, start, part):
        write(self, start, part)
        if self is buffer._storage.disk and start:
            monkeypatch.setattr(Extent, "read_run", broken)
            monkeypatch.setattr(Extent, "write_run", broken)

    monkeypatch.setattr(Extent, "write_run", failing)
    with pytest.raises(ab.StorageError):
        buffer[:] = 1
    monkeypatch.undo()
    with pytest.raises(ab.BufferFreedError, match="could not undo"):
        buffer.to_host()
    assert pool.stats().disk_bytes == 0


def test_out_takes_views_keys_and_other_dtypes(pool, tier):
    buffer = pool.put(random(5, 3), residency=tier)
    assert_same_bits(buffer.T.to_host(out=np.empty((3, 5))), random(5, 3).T.astype("f8"))
    assert buffer[1, 1].to_host(out=np.empty((), ">f4")) == random(5, 3)[1, 1]
    assert pool.put(jax.random.key(5)).to_host(out=np.empty(2, "u4")).tolist() == [0, 5]
    for out, message in [
        (np.empty((3, 5)), r"shape \(3, 5\)"),
        (np.broadcast_to(0.0, (5, 3)), "read-only"),
        ([], "writable array-like"),
        (jnp.zeros((5, 3)), "writable array-like"),
        (np.empty((5, 3), "U4"), "no element type"),
    ]:
        with pytest.raises(ab.AccelbufError, match=message):
            buffer.to_host(out=out)
    with pytest.raises(ab.DTypeError, match="does not fit int8"):
        pool.full(2, 300, residency=tier).to_host(out=np.empty(2, "i1"))


@pytest.mark.parametrize(
    ("value", "conversion"),
    [
        (pd.DataFrame({"a": [1.0]}), r"to_numpy\(\)"),
        (pyarrow.table({"a": [1.0]}), r"to_numpy\(\)"),
        (xarray.Dataset({"a": ("t", [1.0])}), r'dataset\["name"\]'),
        (scipy.sparse.csr_array(np.eye(2)), r"toarray\(\)"),
    ],
    ids=["pandas", "arrow", "dataset", "sparse"],
)
def test_what_needs_converting_names_the_conversion(pool, tmp_path, value, conversion):
    for use in (
        lambda: pool.put({"x": value}),
        lambda: ab.jit(jnp.sum, pool=pool)(value),
        lambda: ab.save(tmp_path / "x", {"x": value}),
    ):
        with pytest.raises(ab.AccelbufError, match=conversion):
            use()
    assert not (tmp_path / "x").exists()


def test_a_timestamp_is_a_setting_and_a_table_can_be_assigned(pool):
    assert pool.put({"t": pd.Timestamp("2020")})["t"].year == 2020
    buffer = pool.zeros((2, 1))
    buffer[...] = pd.DataFrame({"a": [1, 2]})
    assert buffer.to_host().tolist() == [[1], [2]]


class Holder:
    def __init__(self):
        self.weights = {"w": np.ones(2)}


@pytest.mark.parametrize(
    "leaf", [Holder(), b"data", {1.0}, range(3)], ids=lambda x: type(x).__name__
)
def test_a_leaf_that_holds_data_is_never_dropped(tmp_path, leaf):
    with pytest.raises(ab.AccelbufError, match=r"'x'.*cannot be saved"):
        ab.save(tmp_path / "saved", {"x": leaf, "fine": np.ones(1)})


def test_a_masked_slice_is_refused(pool):
    class Masking(Minimal):
        def __getitem__(self, index):
            return np.ma.masked_greater(super().__getitem__(index), 1)

    with pytest.raises(ab.DTypeError, match="masked"):
        pool.put(Masking(np.arange(4.0)))
