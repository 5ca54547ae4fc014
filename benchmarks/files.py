"""Standardises a float64 array on disk into another, beside Dask, and opens a large GGUF header.

Each contender runs in a process of its own, so its time includes compiling, and its growth is that
of the process's peak resident memory. The source has just been written, so it is in the page cache.
Dask reads and writes `.npy` through memory maps, whose pages count in its growth.
"""

import argparse
import contextlib
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import dask
import dask.array
import gguf
import h5py
import jax
import numpy as np
import psutil
import zarr

import accelbuf as ab
from benchmarks.harness import MiB, Report

COLUMNS, CHUNK_ROWS = 256, 2048  # a stored chunk has 4 MiB
FORMATS = ("npy", "hdf5", "zarr")


def standardise(x):
    return (x - x.mean(0)) / x.std(0)


@contextlib.contextmanager
def opened(kind, path, shape=None, dtype=None):
    """The array at `path`, which is made if a shape is given."""
    chunks = (CHUNK_ROWS, COLUMNS)
    if kind == "npy":
        array = np.lib.format.open_memmap(path, "w+" if shape else "r", dtype, shape)
        yield array
        array.flush()  # as `ab.save` does
    elif kind == "zarr" and shape:
        yield zarr.create_array(path, shape=shape, dtype=dtype, chunks=chunks, overwrite=True)
    elif kind == "zarr":
        yield zarr.open_array(path, mode="r")
    else:
        with h5py.File(path, "w" if shape else "r") as file:
            yield file.create_dataset("x", shape, dtype, chunks=chunks) if shape else file["x"]


def with_accelbuf(kind, source, target, dtype):
    with ab.MemoryPool("64MiB", host_budget="64MiB") as pool:
        if kind == "npy":
            ab.jit(standardise, out=target)(ab.load(source, pool))
            return
        with opened(kind, source) as x, opened(kind, target, x.shape, dtype) as out:
            ab.jit(standardise, pool=pool, out=out)(x)


def with_dask(kind, source, target, dtype):
    """The moments are computed first. In one expression, Dask would hold the whole array."""
    with opened(kind, source) as stored, opened(kind, target, stored.shape, dtype) as out:
        x = dask.array.from_array(stored, (4 * CHUNK_ROWS, COLUMNS), name=False)
        mean, deviation = dask.compute(x.mean(0), x.std(0))
        ((x - mean) / deviation).astype(dtype).store(out, lock=kind == "hdf5")


def measured(job, kind, source, target, dtype):
    """Seconds, and the bytes by which this process grew."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    jax.jit(abs)(1.0).block_until_ready()  # starts the backend
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    job(kind, source, target, dtype)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak * (1 if sys.platform == "darwin" else 1024) - before


def make_source(kind, path, rows):
    """Writes the data, and returns its last rows as they should be once standardised."""
    rng, sums = np.random.default_rng(0), np.zeros((2, COLUMNS))
    with opened(kind, path, (rows, COLUMNS), "float64") as x:
        for at in range(0, rows, CHUNK_ROWS):
            x[at : at + CHUNK_ROWS] = part = rng.random((CHUNK_ROWS, COLUMNS)) * 5 + 3
            sums += part.sum(0), (part**2).sum(0)
    mean, square = sums / rows
    return (part - mean) / np.sqrt(square - mean**2)


def check_result(kind, path, wanted):
    with opened(kind, path) as out:
        np.testing.assert_allclose(out[-len(wanted) :], wanted, atol=1e-4)


def apart(function, *args):
    """A child inherits its parent's peak, so the parent leaves all large work to children."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(function, *args).result()


def standardising(report, kind, options):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, f"in.{kind}")
        wanted = apart(make_source, kind, source, options.rows)
        runs = {with_accelbuf: [], with_dask: []}
        for _ in range(options.rounds):
            for job, results in runs.items():
                os.sync()  # or one contender pays for the other's writes
                with tempfile.TemporaryDirectory() as empty:
                    target = Path(empty, f"out.{kind}")
                    results.append(apart(measured, job, kind, source, target, options.dtype))
                    check_result(kind, target, wanted)
    (ours, grown), (theirs, dask_grown) = (
        (statistics.median(seconds for seconds, _ in results), max(n for _, n in results) / MiB)
        for results in runs.values()
    )
    what = f"Standardising {options.rows * COLUMNS * 8 // MiB:,} MiB, {kind}, as {options.dtype}"
    report.target(f"{what}: growth", grown, most=256, unit=" MiB", detail=f"Dask {dask_grown:.0f}")
    detail = f"{ours:.1f} s / {theirs:.1f} s"
    report.target(f"{what}: time against Dask", ours / theirs, most=0.9, detail=detail)


def opening(report):
    with tempfile.TemporaryDirectory() as folder, ab.MemoryPool("1MiB") as pool:
        writer = gguf.GGUFWriter(path := Path(folder, "model.gguf"), "llama")
        writer.add_token_list([f"token{at}" for at in range(150_000)])
        writer.add_token_merges([f"token {at}" for at in range(150_000)])
        writer.add_tensor("w", np.ones(32, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        start = time.perf_counter()
        ab.load(path, pool)
        seconds = time.perf_counter() - start
    report.target("Opening a GGUF file of 150,000 tokens and merges", seconds, most=1, unit=" s")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=FORMATS)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="only show that it runs")
    options = parser.parse_args(arguments)
    options.rows = 2 * CHUNK_ROWS if options.small else 2**20
    report = Report()
    opening(report)
    for kind in options.formats:
        standardising(report, kind, options)


if __name__ == "__main__":
    main()
