"""From a published checkpoint to someone else's model: picking, stacking and packing."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from test_frameworks import framework

import accelbuf as ab
from accelbuf.hardware import T4
from cutting import check
from support import KiB, MiB, assert_close, assert_same_bits, ram_within, random

LAYERS = [random(64, 96, seed=at).astype(jnp.bfloat16) for at in range(5)]
SCALES = [random(96, seed=at) for at in range(5)]


def shaped(*shape, dtype="f"):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.fixture
def path(tmp_path):
    ab.save(tmp_path / "model.safetensors", {"w": LAYERS, "scale": SCALES})
    return tmp_path / "model.safetensors"


def heads(name, tensors):
    return [tensors[f"w.{at}"].T.reshape(96, 2, 32) for at in range(5)]


HEADS = np.stack([w.T.reshape(96, 2, 32) for w in LAYERS]).astype("f")


@pytest.mark.residency
def test_a_stack_of_views_stays_in_the_file(pool, path):
    stack = ab.load(path, pool, like=shaped(5, 96, 2, 32), pick=heads)
    stats = pool.stats()
    assert (stats.bytes_to_device, stats.peak_host_bytes, stats.disk_bytes) == (0, 0, 0)
    assert_same_bits([stack, stack[1:4, ::-7, 1]], [HEADS, HEADS[1:4, ::-7, 1]])
    stack[2] = 0
    assert not stack[2].to_host().any()
    assert_same_bits(ab.load(path, pool)["w.2"], LAYERS[2])


def test_pick_may_compute_or_make_a_leaf(pool, path):
    own = pool.put(random(3))
    picks = {
        "plus": lambda t: [1 + t[f"scale.{at}"] for at in range(5)],
        "mixed": lambda t: [t["scale.0"], np.zeros(96), jnp.ones(96)],
        "nested": lambda t: [[t["scale.0"][:2], t["scale.1"][:2]]] * 3,
        "own": lambda t: own,
        "key": lambda t: jax.random.key(3),
    }
    wanted = {
        "plus": (1 + np.stack(SCALES)).astype("f2"),
        "mixed": np.float32([SCALES[0], np.zeros(96), np.ones(96)]),
        "nested": np.float32([[SCALES[0][:2], SCALES[1][:2]]] * 3),
        "own": own.to_host(),
        "key": jax.random.key(3),
    }
    found = ab.load(path, pool, like=wanted, pick=lambda name, t: picks[name](t))
    own[0] = 9
    assert_same_bits(found, wanted)


def test_a_leaf_is_packed_as_it_is_read_and_saved_so(pool, path, tmp_path):
    like = ab.quantize({"w": shaped(5, 96, 2, 32), "scale": shaped(96)}, "Q4_0")
    pick = lambda name, t: heads(name, t) if name == "w" else t["scale.1"]  # noqa: E731
    found = ab.load(path, pool, like=like, pick=pick)
    assert found["w"].opaque_fact.format == "Q4_0" and found["scale"].opaque_fact is None
    assert_same_bits(found, {"w": ab.quantize(HEADS, "Q4_0", pool), "scale": SCALES[1]})
    ab.save(tmp_path / "packed.safetensors", found)
    again = ab.load(tmp_path / "packed.safetensors", pool, like=like)
    assert again["w"].size_bytes == HEADS.size * 18 // 32
    assert_same_bits(again, found)
    other = ab.load(tmp_path / "packed.safetensors", pool, like=ab.quantize(like, "Q8_0"))
    assert other["w"].opaque_fact.format == "Q4_0"  # what is packed already is left


def test_packing_takes_no_more_than_the_budgets(make_pool, tmp_path):
    ab.save(tmp_path / "w.safetensors", [np.ones((2**13, 2**11), "f2")] * 2)
    pool, like = make_pool("1MiB", host_budget="1MiB"), shaped(2, 2**13, 2**11)
    with ram_within(48 * MiB):  # of 128 as float32
        stack = ab.load(
            tmp_path / "w.safetensors",
            pool,
            like=ab.quantize(like, "Q4_0"),
            pick=lambda name, t: list(t.values()),
        )
    assert (stack[1, -1].to_host() == 1).all()


@pytest.mark.parametrize("shape", [(2048, 2048), (2048, 32, 64)])
def test_a_transposed_tensor_is_read_once_to_be_packed(pool, tmp_path, monkeypatch, shape):
    ab.save(tmp_path / "w.safetensors", [w := random(2048, 2048)])
    files, sizes = ab.memory.tiers.files, []
    read = files.read_at
    monkeypatch.setattr(files, "read_at", lambda *a: sizes.append(a[2].nbytes) or read(*a))
    like, pick = ab.quantize(shaped(*shape), "Q4_0"), lambda _, t: t["0"].T.reshape(shape)
    found = ab.load(tmp_path / "w.safetensors", pool, like=like, pick=pick)
    assert sum(sizes) < 1.01 * w.nbytes and len(sizes) < 64
    assert_same_bits(found, ab.quantize(w.T.reshape(shape), "Q4_0", pool))


def test_quantize_packs_the_matrices_of_a_tree(pool):
    tree = {"w": random(4, 64), "odd": random(4, 40), "bias": random(64), "text": "relu"}
    tree |= {
        "ids": np.ones((4, 64), "i"),
        "buffer": pool.put(random(2, 32)),
        "shape": shaped(2, 32),
    }
    found = ab.quantize(tree, "Q8_0", pool)
    assert [name for name in tree if found[name] is not tree[name]] == ["w", "buffer", "shape"]
    assert_same_bits(found["w"], ab.quantize(tree["w"], "Q8_0", pool))
    assert ab.quantize(found, "Q4_0", pool)["w"] is found["w"]


def test_a_name_on_the_hub_gets_the_call_that_downloads_it(pool):
    with pytest.raises(FileNotFoundError, match=r"snapshot_download\('someone/Model-1.5B'\)"):
        ab.load("someone/Model-1.5B", pool)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.squeeze(),
        lambda x: x.squeeze((-1,)),
        lambda x: x.swapaxes(0, -2),
        lambda x: x.mT,
        lambda x: x[::-1].ravel(),
        lambda x: x.ravel("F"),
    ],
)
def test_numpys_other_views(pool, view):
    x = random(3, 1, 4, 1)
    assert_same_bits(view(pool.put(x)), np.ascontiguousarray(view(x)))
    with pytest.raises(ab.LayoutError, match="squeeze"):
        pool.put(x).squeeze(0)


@pytest.mark.residency
def test_what_only_passes_through_is_never_written(make_pool):
    def step(state, flag):
        def layer(carry, w):
            return (jnp.tanh(carry[0] @ w), carry[1]), w

        (x, fixed), stack = lax.scan(jax.checkpoint(layer), state[1:], state[0])
        x, stack = lax.cond(flag, lambda: (x, stack), lambda: (-x, stack))
        return (stack, x, fixed), None

    pool, state = make_pool("128KiB", hardware="T4"), (random(16, 64, 64) / 8, *random(2, 4, 64))
    buffers = pool.put(state, residency="host")
    ab.inplace(step)(buffers, True)
    assert pool.stats().bytes_from_device < 4 * KiB
    assert_close(buffers, step(state, True)[0])


def test_values_that_swap_places_are_not_taken_for_unchanged(pool):
    def function(a, b, stack):
        swapped, rows = lax.scan(lambda c, row: ((c[1], c[0]), c[0]), (a, b), stack)
        return swapped, rows, lax.while_loop(lambda c: c[0][0] < c[1][0], lambda c: c[::-1], (a, b))

    check(pool, function, np.zeros(4, "f"), np.ones(4, "f"), random(3, 4))


@pytest.mark.slow
@pytest.mark.residency
def test_an_nnx_model_with_scanned_layers_is_planned_packed_and_tuned(make_pool, path):
    nnx, optax = framework("flax.nnx"), framework("optax")

    class Model(nnx.Module):
        def __init__(self, rngs):
            layer = lambda rngs: nnx.LoRALinear(96, 64, lora_rank=2, use_bias=False, rngs=rngs)  # noqa: E731
            self.layers = nnx.split_rngs(splits=5)(nnx.vmap(layer))(rngs)

        def __call__(self, x):
            each = nnx.remat(lambda x, layer: x.at[:, :64].add(jnp.tanh(layer(x) / 9)))
            return nnx.scan(each, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)

    def step(model, optimiser, x):
        by = nnx.DiffState(0, nnx.LoRAParam)
        loss, gradients = nnx.value_and_grad(lambda model: model(x).var(), argnums=by)(model)
        optimiser.update(model, gradients)
        return loss

    def pick(name, tensors):
        if "lora" in name:
            return random(5, 96, 2) if "lora_a" in name else np.zeros((5, 2, 64))
        return [tensors[f"w.{at}"].T for at in range(5)]

    like = nnx.eval_shape(lambda: Model(nnx.Rngs(0)))
    adapters = nnx.state(like, nnx.LoRAParam)
    like = ab.quantize(like, "Q4_0")
    nnx.update(like, adapters)
    pool, x = make_pool("64KiB", hardware="T4"), random(8, 96)
    assert ab.plan(lambda model, x: model(x), like, x, hardware="colab").bytes_to_device < 32 * KiB
    model = ab.load(path, pool, like=like, pick=pick)
    plain, frozen = (
        jax.tree.map(jnp.asarray, jax.tree.map(np.asarray, model)),
        model.layers.kernel[...]._storage,
    )
    new = functools.partial(nnx.Optimizer, tx=optax.sgd(0.1), wrt=nnx.LoRAParam)
    ours = functools.partial(ab.jit(step, pool=pool), model, new(plain), x)
    theirs = functools.partial(nnx.jit(step), plain, new(plain), x)
    assert_close([ours(), ours()], [theirs(), theirs()])
    assert model.layers.kernel[...]._storage is frozen


def test_a_t4_widens_bfloat16():
    def peak(dtype, hardware=T4):
        x = shaped(4096, 4096, dtype=dtype)
        return ab.plan(jnp.matmul, x, x, hardware=hardware).peak_device_bytes

    able = dataclasses.replace(T4, flops={**T4.flops, "bfloat16": 1e12})
    assert peak("float16") == peak("bfloat16", able) == peak("bfloat16") - 3 * 4096**2 * 4
    q = shaped(1, 64, 2, 32, dtype="bfloat16")
    with pytest.raises(TypeError, match=r"would not compile on T4.*float16"):
        ab.plan(jax.nn.dot_product_attention, q, q, q, hardware="T4")


def test_a_result_class_that_takes_only_arrays_gets_the_remedy(pool):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Output:
        logits: jax.Array

        def __post_init__(self):
            if not isinstance(self.logits, jax.Array):
                raise TypeError("not an array")

    with pytest.raises(ValueError, match=r"output\.logits"):
        ab.jit(lambda x: Output(x + 1))(pool.zeros(3))
