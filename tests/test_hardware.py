"""`Hardware` records, and the budgets and plans that follow from them."""

import dataclasses
import functools
import pickle
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accelbuf as ab
from accelbuf.compat import backend
from accelbuf.hardware import hardware_for
from accelbuf.memory import limits
from support import MiB

X = jax.ShapeDtypeStruct((8,), np.float32)


def card(kind="Tesla T4", stats=None):
    return SimpleNamespace(platform="gpu", device_kind=kind, memory_stats=lambda: stats)


@pytest.mark.parametrize("name", ["T4", "L4", "A100", "H100", "v5e", "v6e", "cpu"])
def test_built_in_records_go_by_name_in_any_case(make_pool, name):
    record = make_pool(hardware=name.swapcase()).hardware
    assert record.name == name and record.accelerator == (name != "cpu")
    assert pickle.loads(pickle.dumps(record)) == record == make_pool(hardware=record).hardware
    with pytest.raises(TypeError, match="frozen"):
        record.flops["float32"] = 1


@pytest.mark.parametrize(
    ("kind", "name"),
    [("Tesla T4", "T4"), ("NVIDIA L4", "L4"), ("NVIDIA A100-SXM4-40GB", "A100"),
     ("NVIDIA H100 80GB HBM3", "H100"), ("TPU v5 lite", "v5e"), ("TPU v6 lite", "v6e"),
     ("NVIDIA L40S", "a typical accelerator"), ("NVIDIA RTX A1000", "a typical accelerator")],
)  # fmt: skip
def test_the_default_follows_the_devices_kind(kind, name):
    assert hardware_for(None, card(kind)).name == name


def test_kaggle_is_not_taken_for_colab(monkeypatch):
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
    monkeypatch.delenv("KAGGLE_KERNEL_RUN_TYPE", raising=False)
    assert hardware_for(None, card()).name == "colab"
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    assert hardware_for(None, card()).name == "T4"


@pytest.mark.parametrize("older", ["", "0.5"])
def test_the_advised_memory_setting_is_one_that_jax_reads(monkeypatch, older):
    from jaxlib import xla_client

    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", older)
    monkeypatch.setenv(backend.memory_fraction_variable(), "0.95")
    assert xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"] == 0.95


def test_wrong_records_are_refused(make_pool):
    with pytest.raises(ValueError, match=r"'T5'.*'T4'.*ab\.Hardware"):
        make_pool(hardware="T5")
    t4 = make_pool(hardware="T4").hardware
    for change in ({"link_bandwidth": 0}, {"memory_bytes": "16GB"}, {"flops": {"int8": 1.0}}):
        with pytest.raises(ValueError, match=next(iter(change))):
            dataclasses.replace(t4, **change)


def test_a_gpu_that_hides_its_memory_must_be_given_a_budget():
    for ask in (limits.device_memory, limits.default_budget):
        with pytest.raises(ValueError, match="budget='8GiB'"):
            ask(card(), 0)


def test_a_plans_budget_defaults_to_that_of_the_hardware():
    small = ab.Hardware("small", 400 * MiB, {"float32": 1e12}, 1e11, 1e10, 1e-5, 0.5)
    assert ab.plan(jnp.sin, X, hardware=small).budget == 170 * MiB
    assert ab.plan(jnp.sin, X, hardware=small, budget="50%").budget == 100 * MiB
    assert 9 * 1024 * MiB < ab.plan(jnp.sin, X, hardware="t4").budget < 10 * 1024 * MiB


def test_the_keyword_hardware_is_always_the_plans():
    seen = []

    def named(x, hardware="unset"):
        seen.append(hardware)
        return x

    assert ab.plan(named, X, hardware="T4").hardware.name == "T4"
    ab.plan(functools.partial(named, hardware="mine"), X, hardware="T4")
    assert seen == ["unset", "mine"]
