import json
import os
import pickle
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from test_buffer import DTYPES, every_bit_pattern

import accelbuf as ab
from support import assert_close, assert_same_bits, random, run_python

TENSORS = {
    "a.weight": random(5, 3),
    "b": np.arange(7, dtype=np.uint8),
    "half": random(3, dtype=np.float16),
    "empty": np.zeros((0, 4), np.float32),
    "flag": np.array(True),
}


@pytest.fixture
def path(tmp_path):
    safetensors.numpy.save_file(TENSORS, tmp_path / "model.safetensors", {"format": "pt"})
    return tmp_path / "model.safetensors"


def raw_file(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_files_go_both_ways_with_the_safetensors_package(pool, path, tmp_path, tier):
    loaded = ab.load(path, pool)
    assert {b.residency for b in loaded.values()} == {"disk"} and loaded["b"].name == "b"
    assert pool.stats().device_bytes == pool.stats().disk_bytes == 0
    assert_same_bits(loaded, TENSORS)
    moved = {name: buffer.move_to(tier) for name, buffer in loaded.items()}
    ab.save(tmp_path / "out", {"net": [moved], "view": moved["a.weight"].T[::-1], "f": jnp.sin})
    wanted = {f"net.0.{name}": value for name, value in TENSORS.items()}
    assert_same_bits(
        safetensors.numpy.load_file(tmp_path / "out"), wanted | {"view": random(5, 3).T[::-1]}
    )


def test_every_dtype_comes_back(pool, tmp_path, x64):
    tree = {name: every_bit_pattern(name) for name in DTYPES}
    for values in tree.values():
        if values.itemsize == 1:  # those that the format lacks are stored widened, NaN as NaN
            values[values != values] = 1
    ab.save(tmp_path / "all", tree)
    assert_same_bits(ab.load(tmp_path / "all", pool), tree)
    assert set(safetensors.safe_open(tmp_path / "all", "np").keys()) == set(DTYPES)


def test_a_whole_training_state_comes_back(pool, tmp_path):
    params = {"layers": [{"w": jnp.ones((2, 64), jnp.bfloat16)}]}
    state = {"params": params, "moments": optax.adam(1).init(params), "scale": jnp.asarray(2.0)}
    state |= {"keys": jax.random.split(jax.random.key(1, impl="rbg")), "epoch": 7, "act": jnp.tanh}
    state["packed"] = ab.quantize(random(2, 64), "Q4_0", pool)
    ab.save(tmp_path / "state", pool.put(state))
    loaded = ab.load(tmp_path / "state", pool, like={**state, "epoch": 0})
    assert (loaded.pop("epoch"), loaded.pop("act")) == (state.pop("epoch"), state.pop("act"))
    assert_same_bits(loaded, state)
    assert (
        loaded["keys"].dtype == state["keys"].dtype
        and loaded["packed"].opaque_fact.format == "Q4_0"
    )
    assert loaded["scale"].device_buffer().weak_type


def test_version_1_of_the_metadata_still_loads(pool, tmp_path):
    notes = {
        "k": {"key": "threefry2x32"},
        "n": {"dtype": "int4", "weak": True},
        "q": {"format": "Q8_0"},
    }
    header = {
        "k": {"dtype": "U32", "shape": [2], "data_offsets": [0, 8]},
        "n": {"dtype": "I8", "shape": [1], "data_offsets": [8, 9]},
        "q": {"dtype": "U8", "shape": [34], "data_offsets": [9, 43]},
    }
    data = np.uint32([0, 5]).tobytes() + b"\xfd" + np.float16(2).tobytes() + bytes(range(32))
    for version in (1, 2):
        header["__metadata__"] = {"accelbuf": json.dumps({"version": version, "tensors": notes})}
        (tmp_path / str(version)).write_bytes(raw_file(header, data))
    wanted = {
        "k": jax.random.key(5),
        "n": np.array([-3], jnp.int4),
        "q": np.arange(32, dtype="f") * 2,
    }
    assert_same_bits(ab.load(tmp_path / "1", pool), wanted)
    with pytest.raises(ab.StorageError, match="upgrade"):
        ab.load(tmp_path / "2", pool)


def test_like_and_dtype(pool, path):
    cast = ab.load(path, pool, dtype="bfloat16")
    assert_same_bits(
        [cast["a.weight"][1:, 1], cast["b"]],
        [random(5, 3)[1:, 1].astype(jnp.bfloat16), TENSORS["b"]],
    )
    like = {"a": {"weight": jax.ShapeDtypeStruct((5, 3), np.float16)}}
    assert_same_bits(
        ab.load(path, pool, like=like), {"a": {"weight": random(5, 3, dtype=np.float16)}}
    )
    with pytest.raises(
        ab.AccelbufError,
        match=r"(?s)'a.wieght' is missing.*'a.weight'.*'b' is .*\(7,\), not \(8,\)",
    ):
        ab.load(path, pool, like={"a.wieght": np.ones(1), "b": np.ones(8)})


def test_64_bit_tensors_narrow_or_say_why_not(pool, tmp_path):
    safetensors.numpy.save_file({"ok": np.arange(3), "big": np.array([2**40])}, tmp_path / "f")
    loaded = ab.load(tmp_path / "f", pool)
    assert_same_bits(loaded["ok"], np.arange(3, dtype=np.int32))
    with pytest.raises(ab.DTypeError, match="'big'"):
        ab.jit(jnp.sum)(loaded["big"])


def test_the_users_file_is_never_written_but_may_be_saved_over(pool, path):
    before, loaded = path.read_bytes(), ab.load(path, pool)
    loaded["b"][0] = 9
    ab.inplace(lambda x: (x + 1, None))(loaded["half"])
    assert path.read_bytes() == before
    ab.save(path, loaded)
    assert_same_bits(ab.load(path, pool), loaded)
    assert_same_bits(loaded["a.weight"], TENSORS["a.weight"])
    assert loaded["b"][0] == 9 and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("change", ["deleted", "replaced", "overwritten", "truncated"])
def test_a_file_that_changes_gives_the_old_values_or_an_error(pool, path, change):
    os.utime(path, (0, 0))  # or the change may fall within one tick of the file system's clock
    loaded, size = ab.load(path, pool), path.stat().st_size
    if change in ("deleted", "replaced"):
        path.unlink()
    if change != "deleted":
        path.write_bytes(bytes(10 if change == "truncated" else size))
    if change in ("deleted", "replaced"):
        assert_same_bits(loaded, TENSORS)
        return
    for use in (loaded["b"].to_host, lambda: ab.jit(jnp.sum)(loaded["b"])):
        with pytest.raises(ab.StorageError, match=change):
            use()


def shards(
    folder, names=("model-1-of-2.safetensors", "model-2-of-2.safetensors"), encoding="utf-8"
):
    folder.mkdir(exist_ok=True)
    owners = {tensor: names[at % 2] for at, tensor in enumerate(TENSORS)}
    for name in names:
        file = folder / name.replace("\\", "/")
        file.parent.mkdir(exist_ok=True)
        safetensors.numpy.save_file({t: TENSORS[t] for t in TENSORS if owners[t] == name}, file)
    text = json.dumps({"metadata": {}, "weight_map": owners}, indent=2, ensure_ascii=False)
    (folder / "model.safetensors.index.json").write_bytes(
        text.replace("\n", "\r\n").encode(encoding)
    )
    return folder / "model.safetensors.index.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows(pool, tmp_path, encoding):
    index = shards(tmp_path / "m", (".\\un é.safetensors", "sub\\two.safetensors"), encoding)
    assert_same_bits([ab.load(index, pool), ab.load(index.parent, pool)], [TENSORS] * 2)


def test_ordinary_paths(pool, path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    snapshot = tmp_path / "snapshots" / "my modèle 模型"
    snapshot.mkdir(parents=True)
    (snapshot / "MODEL.SAFETENSORS").symlink_to(
        os.path.relpath(path.rename(tmp_path / "0a1b"), snapshot)
    )
    (snapshot / "._MODEL.SAFETENSORS").write_text("a resource fork")
    assert_same_bits(ab.load("~/snapshots/my modèle 模型", pool), TENSORS)
    ab.save("~/new/folder/x.safetensors", {"x": np.ones(1, np.float32)})
    assert ab.load(tmp_path / "new/folder", pool)["x"] == 1

    index = shards(tmp_path / "sharded")
    index.unlink()
    assert_same_bits(ab.load(index.parent, pool), TENSORS)
    (index.parent / "model-2-of-2.safetensors").unlink()
    with pytest.raises(ab.StorageError, match="missing a shard"):
        ab.load(index.parent, pool)


def test_broken_indexes(pool, tmp_path):
    index = shards(tmp_path / "m")
    (index.parent / "model-2-of-2.safetensors").unlink()
    with pytest.raises(
        FileNotFoundError, match=r"shard 'model-2-of-2\.safetensors', which is missing"
    ):
        ab.load(index, pool)
    for target in ("../x.safetensors", "..\\x", "/etc/passwd", "C:\\x"):
        index.write_text(json.dumps({"weight_map": {"a": target}}))
        with pytest.raises(ab.StorageError, match="outside its folder"):
            ab.load(index, pool)
    for text, cause in [("{}", "weight_map"), ("[" * 10**5, "weight_map"), ("<html>", "HTML")]:
        index.write_text(text)
        with pytest.raises(ab.StorageError, match=cause):
            ab.load(index, pool)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML page"),
        (pickle.dumps(Trap()), "pickle"),
        (b"PK\x03\x04" + bytes(40), "pickle"),
        (b"", "empty"),
        ((2**62).to_bytes(8, "little") + b"{}", "limit is 100,000,000"),
        ((5000).to_bytes(8, "little") + b"{}", "truncated"),
        (
            raw_file({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}, b"1234"),
            "truncated",
        ),
        (
            raw_file({"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}}, bytes(8)),
            "'a'.*does not fill",
        ),
        (raw_file({"a": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}}, b"12"), "after its"),
        (b"\x89HDF\r\n\x1a\n" + bytes(40), "h5py"),
        (raw_file({"a": {"dtype": "F7", "shape": [], "data_offsets": [0, 0]}}), "dtype 'F7'"),
        (b"GGUF\x03\0\0\0" + b"\xff" * 64, "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_checkpoint_is_named(pool, path, content, cause):
    path.write_bytes(content)
    with pytest.raises(ab.StorageError, match=cause):
        ab.load(path, pool)
    with pytest.raises(ab.StorageError, match="does not exist"):
        ab.load(path.with_name("other"), pool)


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.integers()
    | st.floats()
    | st.sampled_from(["F32", "U8", "Q8_0", "rbg", "int4", "prng_key", ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["dtype", "key", "format", "a"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=max(400, settings().max_examples))
@given(data=st.data())
def test_fuzzed_files_load_or_raise_storage_error(tmp_path, data):
    fields = {"dtype": "U8", "shape": [2, 4], "data_offsets": [0, 8], "note": {}}
    fields[data.draw(st.sampled_from(list(fields)))] = data.draw(JSON)
    notes = json.dumps({"version": 1, "tensors": {"a": fields.pop("note")}})
    content = bytearray(raw_file({"a": fields, "__metadata__": {"accelbuf": notes}}, bytes(8)))
    for at, byte in data.draw(
        st.lists(st.tuples(st.integers(0, len(content) - 1), st.integers(0, 255)), max_size=1)
    ):
        content[at] = byte
    (tmp_path / "fuzzed").write_bytes(content)
    with ab.MemoryPool("1MiB") as pool:
        try:
            loaded = ab.load(tmp_path / "fuzzed", pool)
        except ab.StorageError as error:
            assert "fuzzed" in str(error)
        else:
            assert all(buffer.to_host().shape == buffer.shape for buffer in loaded.values())


@pytest.mark.slow
def test_a_killed_save_leaves_the_old_file_whole(pool, path):
    script = f"""
        import os, sys, numpy as np, accelbuf as ab
        os.fsync = lambda descriptor: os.kill(os.getpid(), {signal.SIGKILL})
        print("saving", flush=True)
        ab.save(sys.argv[1], {{"x": np.ones(10**6)}})
    """
    assert run_python(script, path, check=False) == "saving\n"
    assert_same_bits(ab.load(path.parent, pool), TENSORS)


def test_a_tensor_of_an_unknown_type_refuses_only_itself(pool, path):
    header = {
        "odd": {"dtype": "F4", "shape": [4], "data_offsets": [0, 2]},
        "fine": {"dtype": "U8", "shape": [2], "data_offsets": [2, 4]},
    }
    path.write_bytes(raw_file(header, b"\0\0\5\6"))
    loaded = ab.load(path, pool)
    assert loaded["fine"].to_host().tolist() == [5, 6]
    assert ab.load(path, pool, like={"fine": np.ones(2, "u1")})["fine"][1] == 6
    for ask in (
        loaded["odd"].to_host,
        lambda: ab.jit(jnp.sum)(loaded["odd"]),
        lambda: ab.load(path, pool, like={"odd": np.ones(4)}),
        lambda: ab.load(path, pool, like={"x": np.ones(4)}, pick=lambda _, t: t["odd"]),
        lambda: ab.save(path.with_name("copy"), loaded),
    ):
        with pytest.raises(ab.StorageError, match=r"'odd'.*'F4'"):
            ask()


def test_pick_renames_transposes_slices_and_ties(pool, path):
    weight = TENSORS["a.weight"]
    views = {
        "kernel": lambda w: w.T,
        "tied.0": lambda w: w,
        "tied.1": lambda w: w,
        "part": lambda w: w[3:0:-1, 1:],
        "repeated": lambda w: w[2, :, None].T[0, None][:, ::2],
    }
    wanted = {name: view(weight) for name, view in views.items()}
    wanted["part"] = wanted["part"].astype(jnp.bfloat16)
    wanted["tied"] = [wanted.pop("tied.0"), wanted.pop("tied.1")]
    like = jax.eval_shape(lambda: wanted)
    loaded = ab.load(path, pool, like=like, pick=lambda name, t: views[name](t["a.weight"]))
    assert pool.stats().live_buffers == 5
    assert pool.stats().bytes_to_device == pool.stats().disk_bytes == 0
    assert_same_bits(loaded, wanted)

    def change(state):
        return state | {
            "kernel": state["kernel"] * 2,
            "tied": [-state["tied"][0], *state["tied"][1:]],
        }

    ab.inplace(lambda state: (change(state), None))(loaded)
    loaded["part"][0, 0] = wanted["part"][0, 0] = 7
    assert_same_bits(loaded, change(wanted))
    assert_same_bits(ab.load(path, pool), TENSORS)


def test_a_picked_transpose_larger_than_the_budget_is_read_in_tiles(make_pool, path):
    weight, x = random(300, 700), random(2, 700, seed=1)
    ab.save(path, {"w": weight})
    loaded = ab.load(path, make_pool("128KiB"), like=weight.T, pick=lambda _, t: t["w"].T)
    assert_close(ab.jit(jnp.matmul)(x, loaded), x @ weight.T)


@pytest.mark.parametrize(
    ("pick", "message"),
    [
        (None, "'w' is missing(?s:.*)give pick="),
        (lambda name, t: t["a.wieght"], "in vain for 'a.wieght'.*'a.weight'"),
        (lambda name, t: t["a.weight"], r"(?s)What pick chose.*\(5, 3\), not \(3, 5\)"),
        (lambda name, t: [t["a.weight"], t["a.weight"].T], "list of shapes"),
        (lambda name, t: None, "returned None"),
    ],
    ids=["none", "name", "shape", "list", "nothing"],
)
def test_a_wrong_pick_is_explained(pool, path, pick, message):
    with pytest.raises(ab.AccelbufError, match=message):
        ab.load(path, pool, like={"w": np.ones((3, 5), "f")}, pick=pick)


@pytest.mark.parametrize("left", ["index", "shards", "both"])
def test_a_single_file_wins_over_what_a_sharded_save_has_left(pool, tmp_path, left):
    shard, index = "model-00001-of-00002.safetensors", tmp_path / "model.safetensors.index.json"
    ab.save(tmp_path / "model.safetensors", {"w": np.ones(2, "f4")})
    if left != "index":
        ab.save(tmp_path / shard, {"w": np.zeros(2, "f4")})
    if left != "shards":
        index.write_text(json.dumps({"weight_map": {"w": shard}}))
    assert_same_bits(ab.load(tmp_path, pool), {"w": np.ones(2, "f4")})
    ab.save(tmp_path / "more.safetensors", {"v": np.ones(1, "f4")})
    index.write_text(
        json.dumps({"weight_map": {"w": "model.safetensors", "v": "more.safetensors"}})
    )
    assert sorted(ab.load(tmp_path, pool)) == ["v", "w"]
