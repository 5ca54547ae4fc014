"""The host and the disk: a small Colab, with its file traffic counted by Linux."""

import dataclasses
import functools
import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import accelbuf as ab
from accelbuf import hardware
from accelbuf.execution.replay import Replay
from accelbuf.memory import limits
from accelbuf.sizes import GiB, KiB, MiB
from support import assert_close, assert_same_bits, random, run_python

WIDTH, LAYER = 128, 64 * KiB
X = random(8, WIDTH)
counts_files = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc/self/io")


@pytest.fixture
def colab(make_pool):
    return make_pool(40 * LAYER, host_budget=36 * LAYER, hardware="colab")


def stack(count):
    return random(count, WIDTH, WIDTH) / 16


def loss(weights, x):
    if isinstance(weights, list):
        return functools.reduce(lambda x, w: x + jnp.tanh(x @ w), weights, x).var()
    return lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, weights)[0].var()


def file_traffic(call, warm=2):
    """The bytes that one call reads and writes."""

    def counts():
        lines = Path("/proc/self/io").read_text(encoding="ascii").splitlines()
        return np.array([int(line.split()[1]) for line in lines[:2]])

    for _ in range(warm):
        call()
    before = counts()
    call()
    return counts() - before


def adam_step(state, x):
    value, gradients = jax.value_and_grad(loss)(state[0], x)
    updates, moments = optax.adam(1e-3, eps=1e-2).update(gradients, state[1])
    return (optax.apply_updates(state[0], updates), moments), value


def adam_state(count):
    weights = list(stack(count))
    return jax.tree.map(np.asarray, (weights, optax.adam(1e-3).init(weights)))


@counts_files
@pytest.mark.residency
@pytest.mark.parametrize("form", ["a list", "a stack", "spilled", "four bits"])
@pytest.mark.slow
def test_weights_that_fit_both_memories_are_read_once(colab, tmp_path, form):
    values = stack(56)
    if form == "four bits":  # seven times as many, in the same bytes
        values = random(46, 7, WIDTH, WIDTH) / 64
        packed = [ab.quantize(w.reshape(-1, WIDTH), "Q4_0", colab) for w in values]
        values, given = [w.to_host() for w in packed], packed
    else:
        values = given = values if form == "a stack" else list(values)
    if form == "spilled":
        weights = colab.put(values, residency="disk")
    else:
        ab.save(tmp_path / "w.safetensors", {"w": given})
        ab.free(given)
        found = list(ab.load(tmp_path / "w.safetensors", colab).items())
        found.sort(key=lambda item: int(item[0][2:] or 0))
        weights = found[0][1] if form == "a stack" else [w for _, w in found]

    def wide(weights, x):
        return functools.reduce(lambda x, w: x + jnp.tanh(x @ w.T)[:, ::7], weights, x).var()

    gradient = jax.grad(wide if form == "four bits" else loss, 1)
    assert file_traffic(lambda: ab.jit(gradient)(weights, X)).sum() < LAYER
    assert ab.plan(gradient, weights, X).bytes_from_disk == 0
    assert_close(ab.jit(gradient)(weights, X), jax.jit(gradient)(values, X), 1e-3)


@counts_files
@pytest.mark.residency
@pytest.mark.parametrize(("layers", "atomic"), [(18, False), (18, True), (30, False)])
@pytest.mark.slow
def test_a_plan_from_shapes_foresees_the_disk(colab, layers, atomic):
    step, wanted = ab.inplace(adam_step, atomic=atomic), adam_state(layers)
    state = colab.put(wanted, residency="host")
    measured = file_traffic(lambda: step(state, X), warm=3)
    budgets = {"budget": colab.budget, "host_budget": colab.host_budget}
    plan = ab.plan(step, wanted, X, hardware="colab", **budgets)
    planned = np.array([plan.bytes_from_disk, plan.bytes_to_disk])
    np.testing.assert_allclose(planned, measured, rtol=0.15, atol=2 * LAYER)
    assert (measured.sum() < 2 * LAYER) == (layers == 18 and not atomic)
    assert plan.seconds >= planned.sum() / plan.hardware.disk_bandwidth
    assert (
        colab.stats().peak_host_bytes <= plan.peak_host_bytes + LAYER <= colab.host_budget + LAYER
    )
    for _ in range(4):
        wanted = jax.jit(adam_step)(wanted, X)[0]
    assert_close(state, wanted, 1e-3)


@counts_files
@pytest.mark.residency
@pytest.mark.parametrize("stored", ["float64", "float16"])
def test_a_plan_counts_a_files_own_bytes_when_it_is_cast(make_pool, tmp_path, stored):
    np.save(tmp_path / "x.npy", random(4096, WIDTH).astype(stored))
    pool = make_pool("256KiB", host_budget=0, hardware="colab")
    x, total = ab.load(tmp_path / "x.npy", pool, dtype="float32"), ab.jit(jnp.sum)
    read = file_traffic(lambda: total(x))[0]
    assert ab.plan(total, x).bytes_from_disk == pytest.approx(read, rel=0.02)


def _scaled(state, x):
    return jax.tree.map(lambda a: jnp.tanh(a) + x[0, 0], state), None


def _swapped(state, x):
    return (state[1], state[0] * x[0, 0]), state[0].sum()


def _patched(state, x):
    return (state[0].at[np.arange(8) * 99].add(x), state[1][::-1]), state[0][:3]


def _looped(state, x):
    def turn(carry):
        return carry[0] + 1, carry[2] / 2, carry[1] + carry[2].mean(0)

    return lax.while_loop(lambda carry: carry[0] < 3, turn, (0, *state))[1:], None


def _smoothed(state, x):
    return (
        state[0] + jnp.roll(state[0], 1, 0),
        lax.cond(x[0, 0] > 0, jnp.sin, abs, state[1]),
    ), None


PAIR = random(2048, WIDTH), random(2048, WIDTH, seed=1)  # 1 MiB each


@pytest.mark.parametrize("machine", ["cpu", "colab"])
@pytest.mark.parametrize("function", [_scaled, _swapped, _patched, _looped, _smoothed])
def test_state_that_is_given_up_gives_the_same_answer(make_pool, function, machine):
    pool, step = make_pool("512KiB", host_budget="1.5MiB", hardware=machine), jax.jit(function)
    state, wanted = pool.put(PAIR, residency="host"), PAIR
    for _ in range(2):
        wanted, aux = step(wanted, X)
        assert_close((ab.inplace(function, atomic=False)(state, X), state), (aux, wanted), 1e-5)


@pytest.mark.residency
def test_one_large_array_is_written_over_itself(make_pool):
    pool = make_pool("256KiB", hardware="T4")
    ab.inplace(_scaled, atomic=False)(pool.put(PAIR, residency="host"), X)
    assert pool.stats().peak_host_bytes == 2 * MiB


@pytest.mark.residency
@pytest.mark.parametrize("machine", ["cpu", "T4"])
def test_a_stack_that_the_forward_pass_reads_is_written_over_itself(make_pool, machine):
    def descend(weights, x):
        return weights - jax.grad(loss)(weights, x), None

    pool, wanted = make_pool(16 * LAYER, hardware=machine), stack(160)
    weights = pool.put(wanted, residency="host")
    for _ in range(2):
        ab.inplace(descend, atomic=False)(weights, X)
        wanted = jax.jit(descend)(wanted, X)[0]
    assert pool.stats().peak_host_bytes < 1.5 * wanted.nbytes
    assert_close(weights, wanted, 1e-3)


@pytest.mark.parametrize("fault", ["interrupt", "error"])
@pytest.mark.parametrize("function", [adam_step, _scaled, _patched])
def test_a_fault_leaves_the_state_old_new_or_said_to_be_lost(
    make_pool, monkeypatch, function, fault
):
    pool = make_pool("640KiB", host_budget="1.25MiB", hardware="colab")
    old = adam_state(6) if function is adam_step else PAIR
    new, step = jax.jit(function)(old, X)[0], ab.inplace(function, atomic=False)
    real, outcomes = Replay._dispatch, set()
    for point in range(0, 99, 2):
        state, calls = pool.put(old, residency="host"), iter(range(10**6))

        def failing(*args, point=point, calls=calls):
            if next(calls) == point:
                os.kill(os.getpid(), signal.SIGINT) if fault == "interrupt" else 1 / 0
            real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(Replay, "_dispatch", failing)
            try:
                step(state, X)
                break
            except (KeyboardInterrupt, ZeroDivisionError) as error:
                is_lost = "atomic=False" in str(getattr(error, "__notes__", ""))
        outcomes.add(is_lost)
        for buffer in jax.tree.leaves(state) if is_lost else ():
            with pytest.raises(ab.BufferFreedError, match="atomic=False"):
                buffer.to_host()
        if not is_lost:
            assert_close(state, new, 1e-4) if fault == "interrupt" else assert_same_bits(state, old)
        ab.free(state)
    assert outcomes == {False} if fault == "interrupt" else outcomes
    assert len(outcomes) == 2 or (function, fault) != (adam_step, "error")


def test_a_call_that_cannot_fit_the_disk_is_refused_before_it_starts(make_pool):
    machine = dataclasses.replace(hardware.COLAB, disk_bytes=3 * MiB)
    pool = make_pool("256KiB", host_budget=0, hardware=machine)
    state, step = pool.put(PAIR, residency="disk"), ab.inplace(_scaled)
    with pytest.raises(ab.StorageError, match=r"needs 2 MiB more of the disk.*Nothing has run"):
        step(state, X)
    assert pool.stats().bytes_to_device == 0
    assert_same_bits(state, PAIR)
    verdict = str(ab.plan(step, state, X))
    assert "does not fit colab, which has 3 MiB of disk" in verdict and "atomic=False" in verdict
    ab.inplace(_scaled, atomic=False)(state, X)


def _layers(count, size, dtype):
    return [jax.ShapeDtypeStruct((size, size), dtype)] * count


@pytest.mark.parametrize(
    ("weights", "rows", "options", "limit", "remedy"),
    [
        (_layers(4, 4096, "bfloat16"), 4096, {}, "Compute", "multiplying in float16"),
        (_layers(12, 2**15, "float16"), 8, {}, "The disk", "four-bit weights"),
        (
            _layers(12, 4096, "float16"),
            8,
            {"budget": "256MiB", "hardware": "T4"},
            "The link",
            "budget='",
        ),
        (_layers(2, 2**16, "float16"), 8, {"hardware": "T4"}, "The link", "a batch of 16"),
    ],
)
def test_a_plan_starts_with_a_verdict(weights, rows, options, limit, remedy):
    x = jax.ShapeDtypeStruct((rows, weights[0].shape[0]), weights[0].dtype)

    def forward(weights, x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w.astype(x.dtype)), weights, x)

    lines = str(ab.plan(forward, weights, x, **{"hardware": "colab"} | options)).splitlines()
    assert "of device memory" in lines[0] and "of RAM" in lines[0]
    assert f"{limit} is the limit" in lines[1] and remedy in lines[2]


def test_a_functions_own_host_budget_is_given_by_partial():
    scaled = functools.partial(lambda x, host_budget: x * host_budget, host_budget=3)
    plan = ab.plan(scaled, X, host_budget="1GiB", hardware="T4")
    assert plan.bytes_from_disk == plan.peak_disk_bytes == 0


def test_packed_shapes_plan_as_packed_buffers_do(make_pool):
    pool, weights = make_pool("256KiB", hardware="T4"), list(stack(40))
    real = [ab.quantize(w, "Q4_0", pool) for w in weights]
    for each in real:
        each.move_to("host")
    shapes = [ab.quantize(jax.ShapeDtypeStruct(w.shape, "bfloat16"), "q4_0") for w in weights]
    plans = [ab.plan(loss, w, X, budget=pool.budget, hardware="T4") for w in (real, shapes)]
    assert plans[0].bytes_to_device == plans[1].bytes_to_device < 40 * LAYER / 6
    shape = ab.quantize(jax.ShapeDtypeStruct((4, 256), "float32"), "Q4_K")
    assert ab.plan(jnp.sum, shape).bytes_to_device == 4 * 144
    with pytest.raises(ab.AccelbufError, match="only a shape"):
        ab.jit(jnp.sum, pool=pool)(shape)
    with pytest.raises(ab.AccelbufError, match="needs a pool"):
        ab.quantize(weights[0], "Q4_0")


def test_colabs_defaults_use_its_memory_and_leave_room_for_both_page_locked_allocators():
    free = limits.host_memory_on(hardware.COLAB)
    budget = limits.default_host_budget_on(hardware.COLAB)
    allocators = 2 * limits.page_locked_limit(free, budget) + limits.staging_bytes(free)
    assert limits.staging_bytes(free) == 2 * GiB and 0.99 * free < budget + allocators <= free


@pytest.mark.slow
@counts_files
def test_the_defaults_keep_within_a_real_memory_limit(tmp_path):
    script = """
        import resource, sys, jax.numpy as jnp, psutil, accelbuf as ab
        with ab.MemoryPool("1MiB") as pool:  # so that all threads exist
            ab.jit(jnp.tanh)(pool.full((512, 1024), 1.0, residency="host"))
        limit = psutil.Process().memory_info().data + 2**30
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        pool = ab.MemoryPool(spill_dir=sys.argv[1])
        state = [pool.full((1024, 4096), 1.0, residency="host") for _ in range(80)]  # 1.25 GiB
        for _ in range(2):
            ab.inplace(lambda state: ([2 * x for x in state], None))(state)
        print(pool.budget + pool.host_budget, int(state[-1][5, 5].item()))
    """
    budgets, value = map(int, run_python(script, tmp_path).split())
    assert 0.7 * GiB < budgets < GiB and value == 4


@pytest.mark.slow
@counts_files
def test_an_accelerators_host_budget_keeps_within_a_real_memory_limit(tmp_path):
    script = """
        import resource, sys, jax.numpy as jnp, psutil, accelbuf as ab
        from accelbuf.memory import limits
        def train(pool, count, rows):
            state = [pool.full((rows, 1024), 1.0, residency="host") for _ in range(count)]
            for _ in range(2):
                ab.inplace(lambda state: ([2 * x for x in state], None))(state)
            return int(state[-1][5, 5].item())
        with ab.MemoryPool("1MiB", host_budget="1MiB", hardware="colab") as pool:
            train(pool, 16, 64)  # so that all threads exist
        limit = psutil.Process().memory_info().data + 2**30
        budget = 128 * 2**20  # a real device has this beside the host's memory
        resource.setrlimit(resource.RLIMIT_DATA, (limit + budget,) * 2)
        host = int(2**30 * limits._HOST_SHARE)
        pool = ab.MemoryPool(budget, host_budget=host, spill_dir=sys.argv[1], hardware="colab")
        print(train(pool, 256, 1024), pool.stats().peak_host_bytes / host)
    """
    # A GPU's arrays, and its page-locked ones, do not pass through glibc's heaps as a CPU's do.
    printed = run_python(script, tmp_path, env={"MALLOC_MMAP_THRESHOLD_": "1048576"})
    value, fullness = map(float, printed.split())
    assert value == 4 and fullness > 0.95


def passes(x):
    centred = x - x.mean(0)
    return jnp.tanh(centred @ (centred.T @ centred) / len(x)).max(0)


@counts_files
@pytest.mark.residency
@pytest.mark.parametrize("form", ["a file", "spilled"])
def test_one_array_is_shared_between_both_memories(make_pool, tmp_path, form):
    pool, x = make_pool("10MiB", host_budget="9MiB", hardware="colab"), random(115_001, 32)
    np.save(tmp_path / "x.npy", x)
    data = ab.load(tmp_path / "x.npy", pool) if form == "a file" else pool.put(x, residency="disk")
    assert file_traffic(lambda: ab.jit(passes)(data)).sum() < LAYER
    assert ab.plan(passes, data).bytes_from_disk == 0
    assert_close(ab.jit(passes)(data), passes(x))
    data[70_000:70_002] = x[70_000:70_002] = 50  # which no band may hide
    assert_close(ab.jit(passes)(data), passes(x))


@counts_files
@pytest.mark.residency
def test_a_field_that_one_memory_holds_is_updated_without_the_disk(make_pool):
    def relaxed(u):
        sides = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return u.at[1:-1, 1:-1].set(sides / 4), None

    pool, wanted = make_pool("10MiB", host_budget="9MiB", hardware="colab"), random(1536, 1024)
    field = pool.put(wanted, residency="host")
    assert file_traffic(lambda: ab.inplace(relaxed)(field)).sum() < LAYER
    for _ in range(3):
        wanted = relaxed(jnp.asarray(wanted))[0]
    assert_close(field, wanted)
