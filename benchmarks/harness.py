"""Times contenders in turn, so that each sees the same machine, and collects the report."""

import argparse
import statistics
import time
import warnings
from typing import NamedTuple

import jax
import numpy as np

MiB = 2**20


class Timing(NamedTuple):
    median: float
    low: float  # the quartiles
    high: float

    def __str__(self):
        scale, unit = (1e6, "µs") if self.median < 1e-3 else (1e3, "ms")
        median, low, high = (
            np.format_float_positional(x * scale, 3, False, False, "-") for x in self
        )
        return f"{median} {unit} ({low}–{high})"


def race(contenders, *, rounds=9, calls=1, warm=2, tolerance=2e-3):
    """Checks each contender's result against the first's, then times them, interleaved.

    A contender that returns None has no result to check.
    """
    wanted = None
    for name, run in contenders.items():
        for _ in range(warm):
            result = run()
        for got in jax.tree.leaves(result)[:1] if tolerance is not None else ():
            wanted = np.asarray(got, np.float32) if wanted is None else wanted
            np.testing.assert_allclose(
                np.asarray(got, np.float32), wanted, 0, tolerance, err_msg=name
            )
        del result
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            for _ in range(calls):
                result = run()
            jax.block_until_ready(result)
            times[name].append((time.perf_counter() - start) / calls)
            del result
    quartiles = {
        name: statistics.quantiles(each, method="inclusive") for name, each in times.items()
    }
    return {name: Timing(median, low, high) for name, (low, median, high) in quartiles.items()}


class Report:
    def __init__(self):
        self.targets, self.tables, self.plot = [], [], None

    def target(self, what, value, *, most=None, least=None, unit="×", detail=""):
        met = value <= most if least is None else value >= least
        goal = f"≤ {most:g}" if least is None else f"≥ {least:g}"
        figure = f"{value:.4g}" if value >= 100 else f"{value:.3g}"
        row = (what, f"{figure}{unit}", f"{goal}{unit}" + ("" if met else " **missed**"), detail)
        self.targets.append(row)
        print(" | ".join(row), flush=True)

    def ratio(self, what, top, bottom, **goal):
        self.target(what, top.median / bottom.median, detail=f"{top} / {bottom}", **goal)

    def table(self, columns, rows):
        self.tables.append(_markdown(columns, rows))
        print(self.tables[-1], flush=True)

    def markdown(self):
        targets = _markdown(("measure", "result", "target", "from"), self.targets)
        return "\n\n".join([*self.tables, targets]) + "\n"


def run_named(known, description, arguments):
    """A command line that runs some or all of the `known` benchmarks."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(known)}")
    parser.add_argument("--small", action="store_true", help="only show that they run")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(known):
        parser.error(f"no benchmark is named {', '.join(unknown)}")
    warnings.filterwarnings("ignore", "This loop spends")
    report = Report()
    for name in options.names or known:
        known[name](report, options.small)


def _markdown(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
