"""GGUF files, against the `gguf` package."""

import pickle
import struct

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import export

import accelbuf as ab
from accelbuf.layout.element import Element
from support import assert_close, assert_same_bits, random

KINDS = gguf.GGMLQuantizationType
# For each, the bytes at which its float16 scales start.
PACKED = dict.fromkeys(("Q4_0", "Q8_0", "Q5_0", "IQ4_NL", "IQ4_XS"), (0,))
PACKED |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))
PACKED |= {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": ()}


def blocks(kind, rows, columns, seed=0):
    """Arbitrary bytes, but for the float16 scales, which are kept small and finite."""
    size, width = gguf.GGML_QUANT_SIZES[KINDS[kind]]
    rng = np.random.default_rng(seed)
    data = rng.integers(0, 256, (rows, columns // size, width), np.uint8)
    for at in PACKED.get(kind, [0]):
        data[..., at : at + 2] = rng.normal(0, 0.01, (*data.shape[:2], 1)).astype("<f2").view("u1")
    if kind == "MXFP4":  # its exponent
        data[..., 0] %= 140
    return data.reshape(rows, -1)


def write(path, tensors, *, fields=lambda writer: None, **options):
    """A tensor is an array, or a pair of a type's name and its bytes."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    fields(writer)
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind and KINDS[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", [*PACKED, "IQ2_XXS"])
def test_quantised_tensors_decode_as_the_reference_does(pool, tmp_path, kind):
    data = blocks(kind, 6, 512)
    wanted = gguf.dequantize(data, KINDS[kind])
    buffer = ab.load(write(tmp_path / "m.gguf", {"w": (kind, data)}), pool)["w"]
    assert buffer.size_bytes == (data.nbytes if kind in PACKED else wanted.nbytes)
    assert_same_bits(buffer.to_host(out=np.empty_like(wanted)), wanted)
    # The device may fuse a product and a difference, which rounds once instead of twice.
    on_device = ab.jit(lambda *w: [x + 0 for x in w])(buffer, buffer[1:3, 256:], buffer.T[5:99])
    assert_close(on_device, [wanted, wanted[1:3, 256:], wanted.T[5:99]], 1e-6)
    assert_close(buffer.device_buffer(), wanted, 1e-6)
    ab.save(tmp_path / "again", {"w": buffer})
    for copy in (ab.load(tmp_path / "again", pool)["w"], pickle.loads(pickle.dumps(buffer))):
        assert copy.opaque_fact == buffer.opaque_fact
        assert_same_bits(copy, wanted)


@pytest.mark.parametrize("kind", PACKED)
def test_packed_formats_lower_for_tpus(kind):
    decode = jax.jit(Element(np.dtype("f"), format=kind).decode)
    assert export.export(decode, platforms=["tpu"])(blocks(kind, 3, 512)).out_avals[0].shape == (
        3,
        512,
    )


def test_plain_tensors_and_metadata_of_every_kind(pool, tmp_path):
    def fields(writer):
        writer.add_token_list([f"tokén {at}" for at in range(150_000)])
        writer.add_token_scores([0.5] * 1000)
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_bool("flag", True)
        writer.add_custom_alignment(64)

    tensors = {name: (random(3, 5) * 9).astype(name) for name in ("f2", "f4", "i1", "i2", "i4")}
    values = random(2, 32).astype(jnp.bfloat16)
    path = write(tmp_path / "m", tensors | {"b": ("BF16", values.view("u1"))}, fields=fields)
    assert_same_bits(ab.load(path, pool), tensors | {"b": values})


@pytest.mark.residency
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "Q6_K", "IQ4_NL"])
def test_packed_weights_that_fit_upload_nothing_on_a_second_call(make_pool, tmp_path, kind):
    """Each is far too large for the budget once decoded."""
    tensors = {f"w{at}": (kind, blocks(kind, 1024, 1024, at)) for at in range(3)}
    size = sum(data.nbytes for _, data in tensors.values())
    pool = make_pool(size * 3 // 2)
    weights, x = ab.load(write(tmp_path / "m.gguf", tensors), pool), random(1, 1024)

    def model(weights, x):
        for w in weights.values():
            x = jnp.tanh(x @ w.T / 100)
        return x

    plain = {name: gguf.dequantize(data, KINDS[kind]) for name, (_, data) in tensors.items()}
    resident = pool.put(x)
    assert_close(ab.jit(model)(weights, resident), jax.jit(model)(plain, x), 1e-3)
    pool.reset_stats()
    ab.jit(model)(weights, resident).block_until_ready()
    assert pool.stats().bytes_to_device == 0


@pytest.mark.residency
def test_the_decoded_matrices_of_a_step_do_not_push_out_the_packed_ones(make_pool):
    def model(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x

    pool = make_pool("24MiB")
    weights = [ab.quantize(random(768, 768) / 30, "Q8_0", pool) for _ in range(30)]  # 18 MiB
    x = pool.put(random(4, 768))
    for _ in range(2):
        pool.reset_stats()
        ab.jit(model)(weights, x).block_until_ready()
    assert pool.stats().bytes_to_device == 0


def test_pick_keeps_whole_blocks_packed_and_decodes_the_rest(pool, tmp_path):
    data = blocks("Q4_K", 4, 512)
    values = gguf.dequantize(data, KINDS.Q4_K)
    views = {"rows": lambda w: w[1:3], "columns": lambda w: w[:, 256:], "kernel": lambda w: w.T}
    wanted = {name: view(values) for name, view in views.items()}
    path = write(tmp_path / "m.gguf", {"w": ("Q4_K", data)})
    loaded = ab.load(path, pool, like=wanted, pick=lambda name, t: views[name](t["w"]))
    assert_same_bits(loaded, wanted)
    assert [name for name in views if loaded[name].opaque_fact] == ["rows", "columns"]
    with pytest.raises(ab.AccelbufError, match="packed"):
        ab.load(path, pool)["w"].T[0] = 1


def test_a_split_file_loads_whole_or_names_the_missing_part(pool, tmp_path):
    tensors = {f"t{at}": random(32, seed=at) for at in range(5)}
    write(tmp_path / "m.gguf", tensors, split_max_tensors=2)
    parts = sorted(tmp_path.glob("*.gguf"))
    assert len(parts) == 3
    for path in (*parts, tmp_path):
        assert_same_bits(ab.load(path, pool), tensors)
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(ab.StorageError, match="is not part 2"):
        ab.load(parts[0], pool)
    parts[1].unlink()
    for path in (parts[0], tmp_path):
        with pytest.raises(FileNotFoundError, match=r"m-00002-of-00003\.gguf is missing"):
            ab.load(path, pool)
    with pytest.raises(ab.StorageError, match="one of 3 parts"):
        ab.load(parts[0].rename(tmp_path / "renamed.gguf"), pool)


@pytest.mark.parametrize("code", [999, KINDS.Q8_K.value])
def test_a_type_that_cannot_be_read_refuses_only_itself(pool, tmp_path, code):
    path = write(tmp_path / "m.gguf", {"odd": random(256), "fine": random(3)})
    entry = b"odd" + struct.pack("<IQ", 1, 256)
    path.write_bytes(path.read_bytes().replace(entry + bytes(4), entry + struct.pack("<I", code)))
    loaded = ab.load(path, pool)
    assert_same_bits(loaded["fine"], random(3))
    with pytest.raises(ab.StorageError, match="'odd'"):
        loaded["odd"].to_host()


def test_truncated_and_big_endian_files_are_named(pool, tmp_path):
    whole = write(tmp_path / "m.gguf", {"w": random(64)}).read_bytes()
    for size in (10, 60, len(whole) - 1):
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(ab.StorageError, match="truncated"):
            ab.load(tmp_path / "cut", pool)
    write(tmp_path / "big", {"w": random(64)}, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ab.StorageError, match="big-endian"):
        ab.load(tmp_path / "big", pool)


@given(changes=st.lists(st.tuples(st.integers(4, 130), st.integers(0, 255)), max_size=3))
def test_a_damaged_header_loads_or_raises_storage_error(tmp_path, changes):
    content = bytearray(write(tmp_path / "m", {"w": ("Q8_0", blocks("Q8_0", 2, 64))}).read_bytes())
    for at, byte in changes:
        content[at] = byte
    (tmp_path / "damaged").write_bytes(content)
    with ab.MemoryPool("1MiB") as pool:
        try:
            loaded = ab.load(tmp_path / "damaged", pool)
        except ab.StorageError as error:
            assert "damaged" in str(error)
        else:
            assert all(
                len(b.get_bytes_slice(0, b.size_bytes)) == b.size_bytes for b in loaded.values()
            )
