import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import accelbuf as ab
from accelbuf.hardware import T4
from cutting import layers, mlp
from support import KiB, LiveBytes, assert_close, assert_same_bits, live_peak, random, run_python


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def on(request, devices):
    mesh = Mesh(np.reshape(devices, (2, 2)), ("x", "y"), axis_types=(request.param,) * 2)
    return lambda *spec: NamedSharding(mesh, P(*spec))


def same(buffer, sharding):
    return buffer.sharding.is_equivalent_to(sharding, buffer.ndim)


@pytest.mark.residency
@pytest.mark.parametrize("spec", [("x", "y"), (None, ("x", "y")), ("y",), ()])
@pytest.mark.parametrize("rows", [8, 2048], ids=["small", "reused"])
def test_shards_spill_and_return(make_pool, on, spec, rows):
    live, values, sharding = LiveBytes(), random(rows, 512), on(*spec)
    shard = 4 * np.prod(sharding.shard_shape(values.shape))
    pool = make_pool(int(shard))
    first = pool.put(values, device=sharding)
    second = pool.full(values.shape, 2.0, device=sharding)
    assert first.residency == "host" and pool.stats().host_bytes == values.nbytes  # replicas once
    assert live() == pool.stats().device_bytes == shard and first.device_id == 0
    with first.move_to("disk").pinned() as array:
        assert same(array, sharding)
        assert_same_bits(array, values)
    assert_same_bits([first[1:3, ::5], second], [values[1:3, ::5], np.full_like(values, 2)])


def test_trees_of_shardings_moves_and_writes(pool, on, tmp_path):
    tree = {"w": random(8, 8), "b": [random(8), np.float32(1)]}
    places = {"w": on("x", "y"), "b": on()}
    ab.save(tmp_path / "f", pool.put(tree, device=places))
    loaded = ab.load(tmp_path / "f", pool, like=tree, device=places)
    assert same(loaded["w"], on("x", "y")) and same(loaded["b"][0], on())
    w = loaded["w"].move_to(on(None, "x"))
    w[2:5, 1] = tree["w"][2:5, 1] = 7
    assert same(w.device_buffer(), on(None, "x"))
    assert_same_bits(
        [w, w[[1, 4]], w.move_to(jax.devices()[2])], [tree["w"], tree["w"][[1, 4]], tree["w"]]
    )
    assert same(pool.put(jax.device_put(tree["w"], on("y"))), on("y"))
    with pytest.raises(ab.LayoutError, match="cannot be sharded"):
        pool.zeros(3, device=on("x"))


def test_load_reads_each_shards_part_only(pool, on, tmp_path, monkeypatch):
    ab.save(tmp_path / "f", {"w": random(64, 64)})
    w, sizes, read = (
        ab.load(tmp_path / "f", pool, device=on(("x", "y")))["w"],
        [],
        ab.memory.tiers.files.read_at,
    )
    monkeypatch.setattr(
        ab.memory.tiers.files, "read_at", lambda *a: sizes.append(a[2].nbytes) or read(*a)
    )
    w.move_to("device")
    assert sizes == [4 * KiB] * 4


def test_calls_and_views_keep_shardings(pool, on, tier):
    values = random(8, 16)
    x = pool.put(values, device=on("x", "y"), residency=tier)
    for view, mirror, spec in [
        (x, values, ("x", "y")),
        (x.T, values.T, ("y", "x")),
        (x[2], values[2], ("y",)),
    ]:
        result = ab.jit(lambda a, s: a * s)(view, 2)
        assert same(view, on(*spec)) and same(result, on(*spec))
        assert_same_bits(result, mirror * 2)
    ab.inplace(lambda a: (a - a.mean(0), None))(x)
    assert same(x, on("x", "y"))
    assert_close(x, values - values.mean(0))


def test_a_single_device_call_under_an_ambient_mesh(pool, on):
    x = pool.put(np.arange(5.0))
    with jax.set_mesh(on().mesh):
        x[1] = 7
        sharded = pool.put(np.arange(4.0), device=on("x"))
        assert ab.jit(lambda a: (a + jnp.ones(4)).sum())(sharded) == 10
    assert x.to_host().tolist() == [0, 7, 2, 3, 4]


def test_arrays_larger_than_the_joint_budget_run_in_tiles(make_pool, on):
    pool, values = make_pool("32KiB"), random(3002, 64)
    x = pool.put(values, device=on("x", "y"), residency="disk")
    doubled, total = ab.jit(lambda a: (a * 2, a.sum(0)))(x)
    assert same(doubled, on("x", "y"))
    assert_close((doubled, total), (values * 2, values.sum(0)))


def train_both_ways(pool, mesh):
    """AdamW on a state of 4 times the joint budget of four devices, against `jax.jit`."""
    rows = NamedSharding(mesh, P("x"))
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2, eps=1e-4))

    def init():
        weights = [jnp.sin(jnp.arange(4096.0).reshape(64, 64) ** 2 + i) / 6 for i in range(16)]
        weights = jax.lax.with_sharding_constraint(weights, rows)
        moments = adam.init(weights)
        return weights, jax.tree.map(
            lambda m: jax.lax.with_sharding_constraint(m, rows) if m.ndim else m, moments
        )

    def step(state, x):
        def loss_of(weights, h=x):
            for w in weights:
                h = jnp.tanh(h @ w) + h
            return (h**2).mean()

        loss, grads = jax.value_and_grad(loss_of)(state[0])
        updates, moments = adam.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), loss

    state, expected = ab.jit(init, pool=pool)(), jax.jit(init)()
    assert sum(b.size_bytes for b in jax.tree.leaves(state)) >= 16 * pool.budget
    x, reference = pool.put(random(8, 64), device=rows), jax.jit(step)
    for _ in range(3):
        expected, loss = reference(expected, random(8, 64))
        np.testing.assert_allclose(ab.inplace(step)(state, x).item(), loss, rtol=1e-3)
        if jax.process_index():  # residency may differ between processes
            state[0][3].move_to("disk"), state[0][5].move_to("device")
    assert all(same(w, rows) for w in state[0])
    assert pool.stats().peak_device_bytes <= pool.budget
    return state


def spill_activations(pool, mesh):
    """A step whose sharded batch leaves far more to its backward pass than the devices hold."""
    rows, values = NamedSharding(mesh, P("x")), (layers(12, 32), random(256, 32))

    def step(weights, x):
        loss, grads = jax.value_and_grad(lambda ws: mlp(ws, x).var())(weights)
        return [w - g for w, g in zip(weights, grads, strict=True)], loss

    weights, x = pool.put(values, device=rows)
    for _ in range(2):
        pool.reset_stats()
        new, loss = step(*values)
        np.testing.assert_allclose(ab.inplace(step)(weights, x).item(), loss, rtol=1e-3)
        assert pool.stats().bytes_from_device > 0
        values = new, values[1]


@pytest.mark.slow
def test_sharded_training(make_pool, devices, monkeypatch):
    train_both_ways(make_pool("48KiB"), Mesh(devices, ("x",)))


def _per_device(swap, x, w):
    def turn(total, rows):
        return total + jnp.tanh(rows @ w).sum(0), None

    looped, _ = lax.scan(turn, x[0] * 0, x.reshape(4, -1, 32))
    scores = jax.nn.logsumexp(x @ x.T / 8, 1) + lax.axis_index("x")
    onward = swap(x.max(0))
    return lax.pmean(scores.mean(), "x"), jnp.tanh(x @ w) + onward, lax.psum(looped, "x")


def _tensor_parallel(x, w):
    hidden = jnp.tanh(x @ lax.all_gather(w, "x", tiled=True))
    return lax.psum_scatter(hidden @ hidden.T, "y", scatter_dimension=1, tiled=True).sum(1)


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.slow
@pytest.mark.every_jax
def test_the_body_of_shard_map_runs_in_tiles(make_pool, on, checked):
    pool, mesh = make_pool("96KiB"), on().mesh
    mapping = functools.partial(jax.shard_map, mesh=mesh, check_vma=checked)
    swap = functools.partial(lax.ppermute, axis_name="x", perm=[(0, 1), (1, 0)])
    body = functools.partial(_per_device, swap)
    by_rows = mapping(body, in_specs=(P("x"), P()), out_specs=(P(), P("x"), P()))
    both = mapping(_tensor_parallel, in_specs=(P("x"), P("x", "y")), out_specs=P(("x", "y")))
    cases = [
        (by_rows, 2048, P()),
        (jax.grad(lambda x, w: by_rows(x, w)[1].var(), 1), 2048, P()),
        (both, 512, P("x", "y")),
    ]
    for function, rows, spec in cases:
        places, values = (on("x"), on(*spec)), (random(rows, 32), random(32, 32) / 6)
        buffers = pool.put(values, device=places, residency="host")
        with jax.set_mesh(mesh):
            wanted = jax.jit(function)(*jax.device_put(values, places))
            assert_close(ab.jit(function)(*buffers), wanted, 1e-3)


def _scanned_loss(w, xs):
    last, _ = lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs)
    return last.var()


def _attention(q, k):
    return jax.nn.softmax(q @ k.T) @ k


@pytest.mark.slow
def test_sharded_programs_recompute_and_stream_too(make_pool, on):
    pool = make_pool("128KiB", hardware="T4")
    cases = [
        (jax.grad(_scanned_loss), (random(32, 32) / 6, random(96, 64, 32)), (on(), on(None, "x"))),
        (_attention, (random(64, 8), random(2**14, 8)), (on("x"), on())),
    ]
    for function, values, places in cases:
        buffers = pool.put(values, device=places, residency="host")
        with jax.set_mesh(on().mesh):
            pool.reset_stats()
            found = ab.jit(function)(*buffers)
        assert pool.stats().bytes_from_device < sum(x.nbytes for x in values)
        assert_close(found, jax.jit(function)(*values), 1e-3)


def test_collectives_have_a_price(devices):
    mesh, slow = Mesh(devices, ("x",)), dataclasses.replace(T4, peer_bandwidth=1e6)
    nbytes = 256 * 256 * 4

    def sent(*specs):
        shardings = (NamedSharding(mesh, spec) for spec in specs)
        matrices = [jax.ShapeDtypeStruct((256, 256), "float32", sharding=s) for s in shardings]
        return 1e6 * ab.plan(jnp.matmul, *matrices, hardware=slow).resident_seconds

    assert sent(P("x"), P()) < nbytes / 100
    assert sent(P("x"), P("x")) == pytest.approx(nbytes * 3 / 4, rel=0.01)  # an all-gather
    assert sent(P(None, "x"), P("x")) == pytest.approx(2 * nbytes * 3 / 4, rel=0.01)  # all-reduce


def test_no_device_goes_over_its_budget(make_pool, on, monkeypatch):
    pool, values = make_pool("40KiB"), [random(64, 64, seed=i) for i in range(40)]
    with live_peak(monkeypatch) as live:
        buffers = pool.put(values, device=on("x", "y"))
        results = ab.jit(lambda ws: [w * w.max() for w in ws])(buffers)
    assert max(live) <= pool.budget and same(results[7], on("x", "y"))
    assert_close(results, [w * w.max() for w in values])


WORKER = """
import os, sys, jax, numpy as np, pytest
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    "127.0.0.1:7777", 2, int(sys.argv[1]), coordinator_bind_address="127.0.0.1:7777",
    cluster_detection_method="deactivate",
)
import accelbuf as ab, test_sharding
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(jax.devices(), ("x",))
with ab.MemoryPool("48KiB", host_budget="100KiB") as pool:
    weights, _ = test_sharding.train_both_ways(pool, mesh)
    with pytest.raises(ab.AccelbufError, match="other processes"):
        weights[0].to_host()
    values = np.arange(4000 * 16.0, dtype="f").reshape(4000, 16) % 7
    large = pool.put(values, device=NamedSharding(mesh, P(None, "x")), residency="disk")
    assert ab.jit(lambda a: (a + 1).sum())(large) == (values + 1).sum()
    test_sharding.spill_activations(pool, mesh)
os.write(1, f"agrees {sys.argv[1]}".encode())  # one write, or the workers' words interleave
"""


@pytest.mark.slow
def test_two_processes_of_two_devices(isolated):
    both = """
        import subprocess, sys
        workers = [subprocess.Popen([sys.executable, "-c", sys.argv[1], str(i)]) for i in (0, 1)]
        try:
            sys.exit(max(abs(worker.wait(240)) for worker in workers))
        finally:
            for worker in workers:
                worker.kill()
    """
    printed = run_python(both, WORKER, prefix=isolated)
    assert "agrees 0" in printed and "agrees 1" in printed


def annotated(table, ids, stack):
    """As a model is written for an explicit mesh. JAX makes the lookup's gradient automatic."""

    def layer(x, w):
        wide = jnp.matmul(x, w, out_sharding=P("x"))
        return jnp.tanh(jax.sharding.reshard(wide, P("x")) + jnp.roll(x, 1, 1)), None

    x = table.at[ids].get(out_sharding=P("x"))
    x = x + jax.random.normal(jax.random.key(0), x.shape, out_sharding=P("x"))
    return lax.scan(jax.checkpoint(layer), x, stack)[0].var()


@pytest.mark.slow
@pytest.mark.every_jax
@pytest.mark.parametrize(("count", "is_placed"), [(1, False), (1, True), (4, True)])
def test_a_function_that_passes_out_sharding_is_cut(make_pool, devices, count, is_placed):
    mesh = jax.make_mesh((count,), ("x",), (AxisType.Explicit,), devices=devices[:count])
    args = random(64, 32), np.arange(4096, dtype="i") % 64, random(3, 32, 32) / 6
    function, pool = annotated, make_pool("128KiB")
    if is_placed:  # JAX 0.7 has no gradient by arguments that are off the mesh
        function = jax.value_and_grad(annotated, (0, 2))
        args = jax.device_put(args, tuple(NamedSharding(mesh, x) for x in (P(), P("x"), P())))
    with jax.set_mesh(mesh):
        wanted = jax.jit(function)(*args)
        assert_close(ab.jit(function)(*pool.put(args)), wanted)
        assert_close(jax.jit(ab.bounded(function, f"{2048 // count}KiB"))(*args), wanted)


@pytest.mark.slow
@pytest.mark.every_jax
@pytest.mark.parametrize(("count", "is_set"), [(1, False), (1, True), (4, True)])
def test_an_explicit_mesh_that_shards_nothing_does_not_stop_tiling(
    make_pool, devices, count, is_set
):
    """The argument is on no mesh, but values that the function makes have one in their types."""
    mesh = jax.make_mesh((count,), ("x",), (AxisType.Explicit,), devices=devices[:count])

    def function(x):
        scores = jax.sharding.reshard(x @ x.T, NamedSharding(mesh, P()))
        return jnp.tanh(scores + jnp.arange(len(x)) / len(x)) @ x

    x = random(1001, 4)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        wanted = jax.jit(function)(x)
        assert_close(ab.jit(function)(make_pool("1MiB").put(x)), wanted, 1e-4)
        assert_close(jax.jit(ab.bounded(function, "1MiB"))(x), wanted, 1e-4)


@pytest.mark.parametrize("count", [1, 4])
def test_a_call_that_fits_runs_off_the_explicit_mesh_that_is_set(pool, devices, count):
    x = random(8, 4)
    buffer = pool.put(x)
    with jax.set_mesh(Mesh(devices[:count], ("x",), axis_types=(AxisType.Explicit,))):
        assert_close(ab.jit(lambda x: x + jnp.arange(4))(buffer), x + np.arange(4, dtype="f"))
        assert_close(ab.jit(lambda x: x.T @ x)(buffer.T), x @ x.T)


def test_shapes_on_an_abstract_mesh_are_loaded_and_planned(pool, devices, tmp_path):
    """`jax.eval_shape` gives such shapes under `jax.set_mesh`."""
    mesh = Mesh(devices, ("x",), axis_types=(AxisType.Explicit,))
    ab.save(path := tmp_path / "w.safetensors", {"w": (w := random(8, 4))})

    def like(*spec):
        sharding = NamedSharding(mesh.abstract_mesh, P(*spec))
        return {"w": jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=sharding)}

    with jax.set_mesh(mesh):
        loaded = ab.load(path, pool, like=like("x"))["w"]
        assert loaded.sharding.is_equivalent_to(NamedSharding(mesh, P("x")), 2)
        assert_close(loaded, w)
        plans = [ab.plan(jnp.sin, x, budget="1MiB") for x in (like("x")["w"], loaded)]
        assert plans[0].min_budget == plans[1].min_budget
    assert_close(ab.load(path, pool, like=like()), {"w": w})
    with pytest.raises(ValueError, match="a mesh of devices"):
        ab.load(path, pool, like=like("x"))


def test_arguments_that_are_not_on_the_mesh_are_refused(pool, devices):
    args = random(64, 32), np.arange(64, dtype="i"), random(3, 32, 32)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=devices)
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="Place them on the mesh"):
        ab.jit(annotated, pool=pool)(*args)
