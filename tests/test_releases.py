"""What each release saved still opens. The files, and what wrote them, are in `release_*/`."""

import pickle
from pathlib import Path

import jax
import numpy as np
from release_0_1.write import BLOCKS, MATRIX, values
from test_frameworks import framework

import accelbuf as ab
from support import assert_same_bits

FOLDER = Path(__file__).with_name("release_0_1")
LATER = Path(__file__).absolute().with_name("release_a7d5a8d")
PLAIN = {"w": MATRIX, "half": MATRIX.astype("bfloat16"), "ids": np.arange(5, dtype=np.int32)}


def assert_is_the_saved_tree(tree):
    assert_same_bits(tree, values())
    assert [tree[format].opaque_fact.format for format in BLOCKS] == list(BLOCKS)
    assert [tree[name].dtype for name in ("key", "keys")] == [
        values()[name].dtype for name in ("key", "keys")
    ]
    assert tree["weak"].device_buffer().weak_type


def test_its_saved_files_open(pool):
    loaded = ab.load(FOLDER / "state.safetensors", pool, like=values() | {"step": 0})
    assert loaded.pop("step") == 7
    assert_is_the_saved_tree(loaded)
    assert_same_bits(ab.load(FOLDER / "safetensors_inside.npy", pool)[""], values()["view"])


def test_its_pickles_open():
    tree = pickle.loads((FOLDER / "state.pickle").read_bytes())
    assert_is_the_saved_tree(tree)
    assert ab.jit(jax.numpy.sum)(tree["Q8_0"]) == BLOCKS["Q8_0"].sum()
    assert tree["layers"][0]["w"].name == "layers.0.w"


def test_the_second_releases_files_open(pool):
    assert_is_the_saved_tree(ab.load(LATER / "state.safetensors", pool, like=values()))
    assert_is_the_saved_tree(pickle.loads((LATER / "state.pickle").read_bytes()))
    assert_same_bits(ab.load(LATER / "state.npz", pool, like=PLAIN), PLAIN)
    assert_same_bits(ab.load(LATER / "w.npy", pool), MATRIX.T)


def test_its_orbax_checkpoint_opens(pool):
    with framework("orbax.checkpoint").Checkpointer(ab.orbax_handler(pool)) as checkpointer:
        assert_same_bits(checkpointer.restore(LATER / "orbax"), PLAIN)
