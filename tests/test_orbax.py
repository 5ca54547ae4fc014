"""Buffers in Orbax checkpoints, against Orbax's own handlers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from test_frameworks import framework

import accelbuf as ab
from support import MiB, assert_same_bits, ram_within, random


@pytest.fixture
def ocp():
    return framework("orbax.checkpoint")


def training_state():
    params = {"w": jnp.asarray(random(5, 3)), "half": jnp.ones(4, jnp.bfloat16)}
    keys = jax.random.split(jax.random.key(3))
    return {"params": params, "moments": optax.adam(1).init(params), "keys": keys, "step": 7}


def test_a_manager_saves_the_values_of_the_moment_and_restores_buffers(ocp, pool, tmp_path, tier):
    wanted = training_state()
    state = pool.put(wanted, residency=tier) | {"params": pool.put(wanted["params"])}
    with ocp.CheckpointManager(tmp_path / "run", item_handlers=ab.orbax_handler(pool)) as manager:
        manager.save(0, args=ocp.args.PyTreeSave(state))
        state["params"]["w"][...] = 0
        manager.wait_until_finished()
        restored = manager.restore(0, args=ocp.args.PyTreeRestore(state))
    assert restored.pop("step") == wanted.pop("step")
    assert jax.tree.structure(restored) == jax.tree.structure(wanted)
    assert all(isinstance(leaf, ab.TPUTensorBuffer) for leaf in jax.tree.leaves(restored))
    assert_same_bits(restored, wanted)
    assert restored["keys"].dtype == wanted["keys"].dtype


def test_plain_orbax_reads_ours_and_we_read_its(ocp, pool, tmp_path):
    wanted, ours = training_state(), ocp.Checkpointer(ab.orbax_handler(pool))
    del wanted["step"]
    with ocp.StandardCheckpointer() as plain:
        ours.save(tmp_path / "ours", pool.put(wanted))
        assert_same_bits(plain.restore(tmp_path / "ours", wanted), wanted)
        plain.save(tmp_path / "theirs", wanted)
    restored = ours.restore(tmp_path / "theirs", ocp.args.PyTreeRestore(wanted))
    assert_same_bits(restored, wanted)
    assert restored["keys"].dtype == wanted["keys"].dtype
    with pytest.raises(ab.StorageError, match="orbax_handler"):
        ab.load(tmp_path / "theirs", pool)


def test_views_packed_buffers_and_restore_arguments(ocp, pool, tmp_path, devices):
    packed, checkpointer = ab.quantize(random(4, 64), "Q8_0", pool), ab.orbax_handler(pool)
    checkpointer = ocp.Checkpointer(checkpointer)
    checkpointer.save(tmp_path / "x", {"view": pool.put(random(3, 4)).T, "packed": packed})
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "d"), jax.P("d"))

    def restore(**options):
        args = {"view": ocp.ArrayRestoreArgs(**options), "packed": ocp.RestoreArgs()}
        return checkpointer.restore(tmp_path / "x", ocp.args.PyTreeRestore(restore_args=args))

    restored = restore(sharding=rows, dtype=np.float16)
    assert_same_bits(restored, {"view": random(3, 4).T.astype("f2"), "packed": packed})
    assert restored["view"].sharding == rows
    with pytest.raises(ab.LayoutError, match=r"\(4, 3\) in the checkpoint"):
        restore(global_shape=(3, 4))
    with pytest.raises(ab.LayoutError, match="empty"):
        checkpointer.save(tmp_path / "y", {"x": pool.zeros((0, 2))})


def test_a_buffer_far_larger_than_the_budgets_goes_both_ways(ocp, make_pool, tmp_path):
    pool = make_pool("1MiB", host_budget=0)
    buffer = pool.full((300_007, 64), np.arange(64.0), residency="disk")
    buffer[-1] = 5
    checkpointer = ocp.Checkpointer(ab.orbax_handler(pool))
    with ram_within(32 * MiB):
        checkpointer.save(tmp_path / "x", {"x": buffer})
        restored = checkpointer.restore(tmp_path / "x")["x"]
    assert_same_bits(restored, buffer)
    assert checkpointer.metadata(tmp_path / "x").item_metadata["x"].storage.chunk_shape[0] <= 2**14


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.parametrize("saver", ["Orbax", "accelbuf"])
def test_shardings_are_restored_as_orbax_restores_them(ocp, pool, tmp_path, devices, saver):
    mesh, values = jax.sharding.Mesh(np.array(devices), "d"), random(8, 4)
    rows, columns = jax.NamedSharding(mesh, jax.P("d")), jax.NamedSharding(mesh, jax.P(None, "d"))
    ours, plain = ocp.Checkpointer(ab.orbax_handler(pool)), ocp.PyTreeCheckpointer()
    state = {"w": jax.device_put(values, rows), "b": jnp.ones(3)}
    plain.save(tmp_path / "Orbax", state)
    ours.save(tmp_path / "accelbuf", pool.put(state))
    target = state | {"w": jax.ShapeDtypeStruct((8, 4), "f4", sharding=columns)}
    by_mesh = ocp.ArrayRestoreArgs(mesh=mesh, mesh_axes=columns.spec)
    for options in (
        {},
        {"item": target},
        {"restore_args": ocp.checkpoint_utils.construct_restore_args(target)},
        {"restore_args": {"w": by_mesh, "b": ocp.RestoreArgs()}},
    ):
        wanted = plain.restore(tmp_path / "Orbax", ocp.args.PyTreeRestore(**options))
        got = ours.restore(tmp_path / saver, ocp.args.PyTreeRestore(**options))
        assert_same_bits(got, wanted)
        assert got["w"].sharding.is_equivalent_to(wanted["w"].sharding, 2)


def test_a_checkpoint_from_more_devices_opens_on_the_pools_own(ocp, pool, tmp_path, devices):
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "d"), jax.P("d"))
    ocp.PyTreeCheckpointer().save(tmp_path / "x", {"w": jax.device_put(random(8), rows)})
    file = tmp_path / "x" / "_sharding"
    file.write_text(file.read_text().replace("[4]", "[8]").replace(": 3}", ": 77}"))
    restored = ocp.Checkpointer(ab.orbax_handler(pool)).restore(tmp_path / "x")["w"]
    assert_same_bits(restored, random(8))
    assert len(restored.sharding.device_set) == 1
