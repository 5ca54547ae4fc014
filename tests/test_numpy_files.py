"""`.npy` and `.npz` files, against NumPy."""

import os
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import accelbuf as ab
from support import MiB, assert_close, assert_same_bits, ram_within, random

SAVERS = {
    "npy": np.save,
    "npz": lambda file, x: np.savez(file, x=x, other=np.ones(3)),
    "compressed": lambda file, x: np.savez_compressed(file, other=np.ones(3), x=x),
}


def saved(path, kind, values, pool):
    with path.open("wb") as file:
        SAVERS[kind](file, values)
    loaded = ab.load(path, pool)
    return loaded if kind == "npy" else loaded["x"]


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize("order", "CF")
def test_any_dtype_byte_order_and_shape_whatever_the_suffix(pool, tmp_path, kind, order):
    for at, dtype in enumerate(["?", "u1", ">i2", "<i8", ">u8", "f2", ">f4", "f8", ">f8", ">c16"]):
        for shape in [(), (0, 3), (7,), (3, 4, 5)]:
            values = np.asarray(abs(random(*shape)) * 9).astype(dtype, order)
            buffer = saved(tmp_path / f"{at}{len(shape)}.gguf", kind, values, pool)
            wanted = values.astype(jax.dtypes.canonicalize_dtype(values.dtype.newbyteorder("=")))
            assert_same_bits(buffer, wanted)
        assert_same_bits(buffer[::-2, 1].T, wanted[::-2, 1].T)


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize("order", "CF")
def test_a_file_is_streamed_through_a_small_budget(make_pool, tmp_path, kind, order):
    values = random(3001, 40).astype(">f8", order)
    buffer = saved(tmp_path / "x", kind, values, make_pool("64KiB", host_budget=0))
    ab.save(tmp_path / "y.npy", ab.jit(lambda x: x - x.mean(0))(buffer))
    assert_close(np.load(tmp_path / "y.npy"), (values - values.mean(0)).astype("f"))


@pytest.mark.parametrize(("kind", "order"), [("npy", "F"), ("compressed", "C")])
def test_a_large_file_never_lies_in_ram(make_pool, tmp_path, kind, order):
    values = np.zeros((2**18, 64), order=order)
    values[-1] = np.arange(64)
    buffer = saved(tmp_path / "x", kind, values, make_pool("8MiB", host_budget="8MiB"))
    with ram_within(32 * MiB):
        ab.save(tmp_path / "y.npz", {"y": ab.jit(lambda x: x + 1)(buffer)})
    with np.load(tmp_path / "y.npz") as archive:
        assert np.array_equal(archive["y"], values + 1)


def test_numpy_reads_what_is_saved(pool, tmp_path, tier):
    values, packed = random(4, 64), ab.quantize(random(4, 64), "Q8_0", pool)
    buffer, half = pool.put([values, values.astype(jnp.bfloat16)], residency=tier)
    cases = [
        (buffer.T[::-2], values.T[::-2]),
        (buffer[0, 0], values[0, 0]),
        (buffer[:0], values[:0]),
        (half, values.astype(jnp.bfloat16).astype("f")),  # NumPy has no bfloat16
        (packed, packed.to_host()),
        (pool.put(jax.random.key(5)), np.uint32([0, 5])),
        (np.arange(3, dtype=">i8"), np.arange(3)),
        (2.5, np.float64(2.5)),
    ]
    for value, wanted in cases:
        ab.save(tmp_path / "x.npy", value)
        assert_same_bits(np.load(tmp_path / "x.npy"), wanted)
    ab.save(tmp_path / "x.NPZ", {"all": [value for value, _ in cases]})
    with np.load(tmp_path / "x.NPZ") as archive:
        assert_same_bits([archive[f"all.{at}"] for at in range(8)], [w for _, w in cases])


def test_a_file_may_be_saved_over_from_its_own_buffer(pool, tmp_path):
    np.save(tmp_path / "x.npy", random(5, 3))
    buffer = ab.load(tmp_path / "x.npy", pool, like=jax.ShapeDtypeStruct((5, 3), np.float32))
    ab.save(tmp_path / "x.npy", buffer.T)
    assert_same_bits([np.load(tmp_path / "x.npy"), buffer], [random(5, 3).T, random(5, 3)])


def test_a_failed_save_leaves_the_old_file(pool, tmp_path):
    np.save(tmp_path / "x.npy", np.array([1, 2**40]))
    with pytest.raises(ab.DTypeError, match="does not fit int32"):
        ab.save(tmp_path / "x.npy", ab.load(tmp_path / "x.npy", pool))
    assert np.load(tmp_path / "x.npy")[1] == 2**40 and os.listdir(tmp_path) == ["x.npy"]


def test_safetensors_under_a_numpy_name_still_go_both_ways(pool, tmp_path):
    with pytest.warns(UserWarning, match="holds one array"):
        ab.save(tmp_path / "x.npy", {"a": random(2)})
    assert_same_bits(safetensors.numpy.load_file(tmp_path / "x.npy"), {"a": random(2)})
    assert_same_bits(ab.load(tmp_path / "x.npy", pool), {"a": random(2)})


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.array([Trap()]), "never unpickles"),
        (np.zeros(2, [("a", "f4"), ("b", "i4")]), r"fields \('a', 'b'\)"),
        (np.array(["text"]), "JAX lacks"),
        (np.array(["2020-01-01"], "M8[D]"), "JAX lacks"),
    ],
    ids=["objects", "records", "text", "dates"],
)
def test_what_is_not_numbers_refuses_only_itself(pool, tmp_path, values, cause):
    with pytest.raises(ab.StorageError, match=cause):
        saved(tmp_path / "one", "npy", values, pool)
    with pytest.raises(ab.StorageError, match=cause):
        saved(tmp_path / "two", "npz", values, pool).to_host()
    assert_same_bits(ab.load(tmp_path / "two", pool)["other"], np.ones(3, "f"))


@pytest.mark.parametrize("kind", SAVERS)
def test_a_truncated_file_is_named(pool, tmp_path, kind):
    saved(tmp_path / "x", kind, random(99), pool)
    for size in (40, -30):
        (tmp_path / "cut").write_bytes((tmp_path / "x").read_bytes()[:size])
        with pytest.raises(ab.StorageError, match=r"truncated|cannot be read"):
            ab.load(tmp_path / "cut", pool)


def test_a_damaged_compressed_member_is_named(pool, tmp_path):
    saved(tmp_path / "x", "compressed", random(99_999), pool)
    content = bytearray((tmp_path / "x").read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / "x").write_bytes(content)
    with pytest.raises(ab.StorageError, match="damaged"):
        ab.load(tmp_path / "x", pool)["x"].to_host()


def test_arrays_zipped_by_hand_on_a_mac(pool, tmp_path):
    np.save(tmp_path / "é.npy", random(3))
    with zipfile.ZipFile(tmp_path / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "é.npy", "data/é.npy")
        archive.writestr("__MACOSX/data/._é.npy", "a resource fork")
    assert_same_bits(ab.load(tmp_path / "data.zip", pool), {"data/é": random(3)})


@pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
@pytest.mark.parametrize("index", [np.s_[:], np.s_[:5], np.s_[-5:]], ids=["all", "start", "end"])
def test_a_flipped_bit_in_an_archive_is_never_read_as_data(pool, tmp_path, method, index):
    values = random(40_000)
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w", method) as archive,
        archive.open("x.npy", "w") as member,
    ):
        np.save(member, values)
    assert_same_bits(ab.load(tmp_path / "a.npz", pool)["x"][index], values[index])
    data = np.fromfile(tmp_path / "a.npz", np.uint8)
    data[len(data) // 2] ^= 64
    data.tofile(tmp_path / "b.npz")
    with pytest.raises(ab.StorageError, match=r"b\.npz is (a )?damaged"):
        ab.load(tmp_path / "b.npz", pool)["x"][index].to_host()
