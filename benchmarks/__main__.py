"""Runs the benchmarks on the present backend, and writes their tables and plot."""

import argparse
import gc
import os
import platform
from pathlib import Path

import jax

from benchmarks import (
    accelerator,
    attention,
    bounding,
    buffers,
    changes,
    estimates,
    first_calls,
    host,
    models,
    plans,
    programs,
    startup,
)
from benchmarks.harness import Report

ON_ACCELERATOR = [accelerator.bandwidth]
EVERYWHERE = [
    *(models.inference, models.budgets, models.tokens, models.overlap, models.training),
    *(models.clustering, startup.processes, startup.planning, buffers.reuse, buffers.windows),
    *(changes.sparse_steps, changes.stencil),
    *(bounding.bounded, attention.attention, programs.passes, programs.gradients, programs.growth),
    *(plans.large_model, plans.rewrites, plans.sweeps, plans.refusal, first_calls.first_calls),
    *(estimates.estimates, host.host_work, buffers.calls, buffers.scaling, buffers.loop),
]


def main(arguments=None):
    known = {benchmark.__name__: benchmark for benchmark in ON_ACCELERATOR + EVERYWHERE}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(known)}")
    parser.add_argument("--small", action="store_true", help="only show that they run")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(known):
        parser.error(f"no benchmark is named {', '.join(unknown)}")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # peers need the GPU too
    jax.config.update("jax_default_matmul_precision", "highest")  # or results cannot be checked
    on_cpu = jax.default_backend() == "cpu"
    chosen = EVERYWHERE if on_cpu and not options.small else list(known.values())
    report = Report()
    for benchmark in [known[name] for name in options.names] or chosen:
        benchmark(report, options.small or (on_cpu and benchmark in ON_ACCELERATOR))
        gc.collect()
    options.out.mkdir(parents=True, exist_ok=True)
    machine = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, JAX {jax.__version__}"
    heading = f"{machine}, Python {platform.python_version()}\n\n"
    (options.out / "results.md").write_text(heading + report.markdown(), encoding="utf-8")
    if report.plot:
        report.plot.savefig(options.out / "budget.png", dpi=110)
    print(f"Written to {options.out}")


if __name__ == "__main__":
    main()
