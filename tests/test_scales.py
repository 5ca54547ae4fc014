"""Checkpoints of 8-bit weights, with their scales in each published form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accelbuf as ab
from support import assert_close, assert_same_bits, random

FP8 = jnp.float8_e4m3fn
CODES = (random(300, 520) * 50).astype(FP8)
LIKE = {"l": {"weight": jax.ShapeDtypeStruct(CODES.shape, np.float32)}}


def scales(*shape):
    return abs(random(*shape, seed=1)) / 1000 + np.float32(1e-4)


def in_blocks(scale, rows, columns):
    return np.kron(scale, np.ones((rows, columns), "f4"))[:300, :520]


EXPONENTS = np.random.default_rng(0).integers(110, 130, (300, 17), np.uint8)
FORMS = {
    "tensor": ("weight_scale", scales(), scales()),
    "tensor, as a vector": ("scale_weight", scales(1), scales(1)),
    "rows": ("weight_scale", scales(300, 1), scales(300, 1)),
    "rows, as a vector": ("weight_scale", scales(300), scales(300)[:, None]),
    "blocks": ("weight_scale_inv", scales(3, 5), in_blocks(scales(3, 5), 128, 128)),
    "even groups": ("weight_scale", scales(300, 13), in_blocks(scales(300, 13), 1, 40)),
    "exponents": ("weight_scale", EXPONENTS, in_blocks(2 ** (EXPONENTS - np.float32(127)), 1, 32)),
}


@pytest.fixture
def saved(tmp_path):
    def save(codes=CODES, **others):
        others["input_scale"] = np.float32(7)
        ab.save(tmp_path / "f", {"l": {"weight": codes, **others}})
        return tmp_path / "f"

    return save


@pytest.mark.parametrize("form", FORMS)
def test_a_cast_applies_the_scale(make_pool, saved, form):
    name, scale, factors = FORMS[form]
    pool, path, wanted = make_pool("128KiB"), saved(**{name: scale}), CODES.astype("f4") * factors
    weight = ab.load(path, pool, like=LIKE)["l"]["weight"]
    assert_same_bits([weight, weight[130:, 250:261]], [wanted, wanted[130:, 250:261]])
    assert_close(ab.jit(lambda w: w.sum(0))(weight), wanted.sum(0))
    like = {"kernel": jax.ShapeDtypeStruct((520, 299), jnp.bfloat16)}
    picked = ab.load(path, pool, like=like, pick=lambda _, tensors: tensors["l.weight"][1:].T)
    assert_same_bits(picked["kernel"], wanted[1:].T.astype(jnp.bfloat16))


def test_a_program_that_applies_the_scale_itself_stays_right(pool, saved):
    path, wanted = saved(weight_scale=scales(300, 1)), CODES.astype("f4") * scales(300, 1)
    both = {"l": LIKE["l"] | {"weight_scale": scales(300, 1)}}
    asked = {f"l.{name}": x for name, x in ab.load(path, pool, like=both)["l"].items()}
    for found in (ab.load(path, pool), ab.load(path, pool, dtype="float32"), asked):
        weight, scale = (found[name].to_host() for name in ("l.weight", "l.weight_scale"))
        assert_same_bits(weight.astype("f4") * scale, wanted)
    assert_same_bits(ab.load(path, pool, dtype="float32")["l.weight"], wanted)


def test_integers_are_scaled_too_and_a_weight_with_no_scale_is_only_cast(pool, saved):
    codes = (random(300, 520) * 30).astype(np.int8)
    found = ab.load(saved(codes, weight_scale=scales(300, 1)), pool, like=LIKE)
    assert_same_bits(found, [codes * scales(300, 1)])
    assert_same_bits(ab.load(saved(), pool, like=LIKE), [CODES.astype("f4")])


@pytest.mark.parametrize(
    "others",
    [
        {"weight_scale": scales(), "weight_scale_2": scales()},
        {"weight_scale": scales(300, 1), "weight_zero_point": np.zeros((300, 1), "i1")},
        {"weight_scale": scales(7, 7)},
        {"weight_scale": scales(2, 2, 2)},
        {"SCB": scales(300)},
        {"weights_scaling_factor": scales()},
        {"weight_block_scale": scales(3, 5)},
        {"weight_inv_scale": scales()},
        {"weight_scale": scales(300, 13), "weight_g_idx": np.zeros(520, "i4")},
        {"weight_scale": scales(), "pre_quant_scale": scales(520)},
        {"alpha": scales()},
    ],
)
def test_any_other_form_is_refused_by_name(pool, saved, others):
    with pytest.raises(ab.StorageError, match=f"'l.weight'.*'l.{list(others)[-1]}'"):
        ab.load(saved(**others), pool, like=LIKE)
    assert_same_bits(ab.load(saved(**others), pool)["l.weight"], CODES)


def test_what_is_known_to_be_harmless_is_no_reason_to_refuse(pool, tmp_path):
    module = {"gate_proj": CODES, "gate_proj_scale": scales(), "up_proj": CODES, "bias": scales(3)}
    module |= {"up_proj_scale": scales(300, 1), "activation_scaling_factor": scales()}
    images = np.arange(6, dtype="u1").reshape(2, 3)
    ab.save(tmp_path / "f", {"l": module, "data": {"x": images, "y": images[0]}})
    like = {"l": dict.fromkeys(["gate_proj", "up_proj"], CODES.astype("f4"))}
    found = ab.load(tmp_path / "f", pool, like=like | {"data": {"x": images.astype("f4")}})
    wanted = [images.astype("f4"), *(CODES.astype("f4") * s for s in (scales(), scales(300, 1)))]
    assert_same_bits(found, wanted)


def test_taking_only_a_zero_point_does_not_drop_the_scale(pool, saved):
    zeros = np.zeros((300, 1), "i1")
    path = saved(weight_scale=scales(300, 1), weight_zero_point=zeros)
    with pytest.raises(ab.StorageError, match="weight_scale"):
        ab.load(path, pool, like={"l": LIKE["l"] | {"weight_zero_point": zeros}})


def test_a_reshape_in_pick_keeps_the_scale_and_a_copy_is_refused(pool, saved):
    path, wanted = saved(weight_scale=scales(300, 1)), CODES.astype("f4") * scales(300, 1)
    like = jax.ShapeDtypeStruct((4875, 32), np.float32)

    def loaded(change, like=like):
        return ab.load(path, pool, like=like, pick=lambda _, t: change(t["l.weight"].T))

    assert_close(loaded(lambda w: w.reshape(-1, 32)), wanted.T.reshape(-1, 32))
    packed = loaded(lambda w: w.reshape(-1, 32), ab.quantize(like, "Q8_0"))
    assert_same_bits(packed, ab.quantize(wanted.T.reshape(-1, 32), "Q8_0", pool))
    with pytest.raises(ab.StorageError, match="need a scale"):
        loaded(lambda w: w.reshaped((-1, 32)))
