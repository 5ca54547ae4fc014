"""The self-test, users' jobs against their ideal and their peers, and the tests for a GPU.

It uses no network. Each part is stopped at its limit, and none starts after nine minutes.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from accelbuf.compat.backend import memory_fraction_variable
from benchmarks.harness import Report
from benchmarks.jobs import JOBS
from benchmarks.one_job import memory_fraction

TESTS = ("jax_facts", "transfers", "running_out", "scheduling", "pool", "jit", "buffer")
COLUMNS = ["job", "accelbuf", "ideal", "resident", "`Plan.seconds`", "first call"]
COLUMNS += ["busy: compute", "up", "down", "by hand", "accelerate"]


class Parts:
    """Runs Python processes within one allowance of time, and keeps what they print."""

    def __init__(self, seconds):
        self._end, self.sections, self.passed = time.monotonic() + seconds, [], True

    def run(self, title, limit, arguments, **environment):
        """Gives the last line of JSON that it printed. The report keeps all its other lines."""
        start = time.monotonic()
        environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, **environment}
        try:
            done = subprocess.run(
                [sys.executable, "-u", *map(str, arguments)],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**environment, "HF_HUB_OFFLINE": "1"},
                timeout=max(min(limit, self._end - start), 0),
                check=False,
            )
            printed, outcome = done.stdout, "FAILED" if done.returncode else "ran"
        except subprocess.TimeoutExpired as stopped:
            printed, outcome = stopped.output or b"", "STOPPED at its limit"
        self.passed &= outcome == "ran"
        lines = printed.decode(errors="replace").splitlines()
        figures = [line for line in lines if line.startswith('{"') and line.endswith("}")]
        text = "\n".join(line for line in lines if line not in figures).strip()
        section = f"## {title}: {outcome}, {time.monotonic() - start:.0f} s\n"
        self.sections.append(section + (f"\n```\n{text}\n```\n" if text else ""))
        print(self.sections[-1], flush=True)
        return json.loads(figures[-1]) if figures else {}


def job(parts, report, name, size, limit):
    """Its row of the table. Our side has no more of the card than its budget needs."""
    command = ["-m", "benchmarks.one_job"]
    others = parts.run(f"{name}, resident and peers", limit, [*command, "others", name, size])
    share = (
        {memory_fraction_variable(): f"{memory_fraction(others):.5f}"} if others.get("card") else {}
    )
    ours = parts.run(f"{name}, accelbuf", limit, [*command, "ours", name, size], **share)
    ideal = None
    if "seconds" in ours and "resident" in others:
        ideal = max(others["resident"], others["least_moved"] / others["link"])
        got, wanted = np.array(ours["sample"]), np.array(others["sample"])
        error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
        report.target(f"{name}: difference from `jax.jit`", 100 * error, most=2, unit="%")
        report.target(f"{name}: time, against the ideal", ours["seconds"] / ideal, most=1.1)
        for peer in (peer for peer in ("by hand", "accelerate") if peer in others):
            report.target(f"{name}: speed-up, {peer}", others[peer] / ours["seconds"], least=1)
    if ours.get("peak") and "budget" in others:
        what = f"{name}: the device's own peak, against the budget"
        report.target(what, ours["peak"] / others["budget"], most=1)
    busy = [ours.get("busy", {}).get(stream) for stream in ("compute", "up", "down")]
    seconds = [ours.get("seconds"), ideal, others.get("resident"), ours.get("planned")]
    seconds += [ours.get("first"), *busy, others.get("by hand"), others.get("accelerate")]
    return [name, *("" if each is None else f"{each * 1e3:.0f} ms" for each in seconds)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="gpu", choices=["cpu", "gpu", "tpu"])
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--size", choices=["small", "colab", "large"], help="by default, what fits")
    parser.add_argument("--only-jobs", action="store_true")
    parser.add_argument("--patience", type=float, default=1, help="multiplies every time limit")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-report"))
    options = parser.parse_args(arguments)
    parts, report, backend = Parts(540 * options.patience), Report(), options.backend
    probe = f"import jax; print(jax.devices()); assert jax.default_backend() == {backend!r}"
    parts.run("Devices", 60 * options.patience, ["-c", probe])
    if not parts.passed:
        parser.error(f"JAX has no {backend} here")
    roomy = "large" if psutil.virtual_memory().available > 48 * 2**30 else "colab"
    size = options.size or ("small" if backend == "cpu" else roomy)
    if not options.only_jobs:
        parts.run("Self-test", 45 * options.patience, ["-m", "accelbuf", "check"])
    rows = [job(parts, report, name, size, 75 * options.patience) for name in options.jobs]
    report.table(COLUMNS, rows)
    if not options.only_jobs:
        attention = ["-m", "benchmarks.attention", *["--small"] * (size == "small")]
        parts.run("Causal attention", 60 * options.patience, attention)
        tests = ["-m", "pytest", "-q", "--tb=line", f"--backend={backend}", "-m", "not slow"]
        files = [f"tests/test_{name}.py" for name in TESTS]
        parts.run("Tests", 180 * options.patience, [*tests, *files])
    options.out.mkdir(parents=True, exist_ok=True)
    text = "\n".join([f"# Jobs of size {size}\n", report.markdown(), *parts.sections])
    (options.out / "report.md").write_text(text, encoding="utf-8")
    print(f"Written to {options.out / 'report.md'}")
    return parts.passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
