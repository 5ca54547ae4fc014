"""`Plan.seconds`, under a record that was measured here, against the time that a call takes."""

import jax
import jax.numpy as jnp
import numpy as np

import accelbuf as ab
from accelbuf.selftest.measuring import measured_hardware
from benchmarks import models
from benchmarks.harness import MiB, race
from examples import checkpoint, gpt2

ONE_PASS = {
    "`tanh(x * 2 + 1)`": lambda x: jnp.tanh(x * 2 + 1),
    "column sums": lambda x: x.sum(0),
    "`x.T @ x`": lambda x: x.T @ x,
}


def estimates(report, small):
    hardware = None if small else measured_hardware(jax.devices()[0])

    def compare(name, function, budget, arguments):
        with ab.MemoryPool(budget, hardware=hardware) as pool:
            given = arguments(pool)
            runs = {name: lambda: function(*given)}
            measured = race(runs, rounds=5, warm=3, tolerance=None)[name]
            planned = ab.plan(function, *given, budget=budget).seconds
        error, detail = abs(planned / measured.median - 1), f"{planned * 1e3:.0f} ms; {measured}"
        what = f"Error of `Plan.seconds`: {name}"
        report.target(what, 100 * error, most=25, unit="%", detail=detail)

    model = checkpoint.fetch(small)
    for length in (1, 128):
        ids = np.ones((1, length), np.int32)
        name, budget = f"GPT-2, 1×{length}", 4 * MiB if small else models.BUDGET
        compare(name, ab.jit(gpt2.forward), budget, lambda pool, ids=ids: (model.load(pool), ids))
    step, state, x, budget = models.training_step(small)
    compare("AdamW", ab.inplace(step), budget, lambda pool: (pool.put(state, residency="host"), x))
    table = np.random.default_rng(0).random((2**13 if small else 2**20, 256), np.float32)
    for name, function in ONE_PASS.items():
        budget = table.nbytes // 8
        compare(name, ab.jit(function), budget, lambda pool: [pool.put(table, residency="host")])
