"""What release 0.1 showed and wrote still works. Its code and files are in `release_0_1/`."""

import pickle
from pathlib import Path

import jax
import pytest
from release_0_1.write import BLOCKS, values
from test_manual import run_page

import accelbuf as ab
from support import assert_same_bits

FOLDER = Path(__file__).with_name("release_0_1")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["guide.md", "recipes.md"])
def test_its_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "ab" in run_page(FOLDER / page)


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
