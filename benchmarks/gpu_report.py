"""The self-test, the tests that bear on a GPU, and its benchmarks, as one report.

It uses no network. Each part is stopped at its limit, and the limits come to under eight minutes.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

TESTS = ("jax_facts", "transfers", "running_out", "pool", "jit", "buffer", "programs")


def parts(backend, out):
    """Each part's title, limit in seconds, and arguments for Python."""
    files = [f"tests/test_{name}.py" for name in TESTS]
    tests = ["-m", "pytest", "-q", "--tb=line", f"--backend={backend}", "-m", "not slow"]
    return [
        ("Self-test", 45, ["-m", "accelbuf", "check"]),
        ("Tests", 180, [*tests, "-k", "not random_programs", *files]),
        ("Round trip", 25, ["-m", "benchmarks", "bandwidth", "--out", out]),
        ("Transformer", 220, ["-m", "benchmarks", "transformer", "--out", out]),
    ]


def run(arguments, limit):
    """What it printed, and how it ended."""
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, "HF_HUB_OFFLINE": "1"}
    try:
        done = subprocess.run(
            [sys.executable, "-u", *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            timeout=limit,
            check=False,
        )
    except subprocess.TimeoutExpired as stopped:
        return (stopped.output or b"").decode(errors="replace"), "STOPPED at its limit"
    return done.stdout.decode(errors="replace"), "FAILED" if done.returncode else "ran"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="gpu", choices=["cpu", "gpu", "tpu"])
    parser.add_argument("--out", type=Path, default=Path("build/gpu-report"))
    options = parser.parse_args(arguments)
    probe = f"import jax; assert jax.default_backend() == {options.backend!r}, jax.devices()"
    printed, outcome = run(["-c", probe], None)
    if outcome != "ran":
        parser.error(f"JAX has no {options.backend} here:\n{printed}")
    sections, passed = [], True
    for title, limit, command in parts(options.backend, options.out):
        start = time.monotonic()
        printed, outcome = run(command, limit)
        seconds, passed = time.monotonic() - start, passed and outcome == "ran"
        sections.append(f"## {title}: {outcome}, {seconds:.0f} s\n\n```\n{printed.strip()}\n```\n")
        print(sections[-1], flush=True)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "report.md").write_text("\n".join(sections), encoding="utf-8")
    print(f"Written to {options.out / 'report.md'}")
    return passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
