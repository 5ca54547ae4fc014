import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accelbuf as ab
from support import LiveBytes, assert_close, compilations, random


def test_gradients_agree_with_jax_grad(pool):
    def model(apply, w, b, x, ids):
        h = apply(jnp.add, apply(jnp.matmul, x, w), b)  # broadcasts
        left, right = apply(jnp.split, h, indices_or_sections=2, axis=1)
        top, _ = apply(jax.lax.top_k, left, k=2)
        rows = apply(lambda a, i: a[i], apply(jnp.multiply, h, h), ids)
        return apply(lambda a, c, d: a.sum() + c.mean() + jnp.sin(d).sum(), top, rows, h), right

    values = random(4, 6), random(6), random(5, 4), np.int32([0, 3, 3])
    tape = ab.Tape(pool)
    ids = [tape.leaf(value, requires_grad=at != 2) for at, value in enumerate(values)]
    stray = tape.leaf(random(2))
    loss, unused = model(tape.apply, *ids)
    wanted = jax.value_and_grad(lambda *a: model(lambda f, *x, **k: f(*x, **k), *a)[0], (0, 1))(
        *values
    )
    for _ in range(2):  # a second pass replaces the gradients
        tape.backward(loss)
        assert_close((tape.read(loss), (tape.read_grad(ids[0]), tape.grad(ids[1]))), wanted)
    assert [tape.read_grad(id) for id in (ids[2], ids[3], stray)] == [None] * 3
    assert tape[unused].shape == (5, 3)
    tape.backward(tape.apply(jnp.sum, stray))
    assert tape.read_grad(ids[0]) is None and tape.read_grad(stray).tolist() == [1, 1]


def test_backward_uses_a_function_as_it_was(pool):
    tape = ab.Tape(pool)
    x = y = tape.leaf(2.0)
    for scale in (3.0, 5.0):
        y = tape.apply(lambda a: a * scale, y)  # noqa: B023
    tape.backward(y)
    assert tape.read_grad(x) == 15


def test_activations_spill_and_backward_frees_them(make_pool):
    def layer(x, w):
        return jnp.tanh(x @ w)

    pool, x, w = make_pool("256KiB", host_budget=0), random(128, 64), random(64, 64) / 8
    tape = ab.Tape(pool)
    h, weight = tape.leaf(x, requires_grad=False), tape.leaf(w)
    for _ in range(24):
        h = tape.apply(layer, h, weight)
    assert pool.stats().disk_bytes > pool.budget
    tape.backward(tape.apply(jnp.sum, h))
    assert pool.stats().live_buffers == 4  # two leaves, the loss and a gradient
    wanted = jax.grad(lambda w: jax.lax.fori_loop(0, 24, lambda _, h: layer(h, w), x).sum())(w)
    assert_close(tape.read_grad(weight), wanted, 1e-3)
    with pytest.raises(ab.BufferFreedError, match="freed by backward"):
        tape.read(h)


def test_ids_and_freeing(pool):
    tape, mine = ab.Tape(pool), pool.put(random(3))
    x = tape.leaf(mine)
    shifted = tape.apply(lambda a: a + 1, x)
    doubled = tape.apply(jnp.add, shifted, shifted)
    loss = tape.apply(lambda a: jnp.sin(a).sum(), doubled)
    assert [int(x), int(loss)] == [0, 3] and len({x, x, loss}) == 2
    tape.free(shifted, after=doubled)  # the derivative of a sum does not read it
    with pytest.raises(ab.BufferFreedError, match=r"TensorId\(1\).*test_tape.py"):
        tape.read(shifted)
    with pytest.raises(ab.AccelbufError, match="backward still needs it"):
        tape.free(doubled)
    with pytest.raises(ab.AccelbufError, match="another tape"):
        ab.Tape(pool).read(x)
    with pytest.raises(ab.LayoutError, match="one element"):
        tape.backward(doubled)
    tape.backward(loss)
    tape.free(x)
    assert_close(tape.read_grad(x), 2 * np.cos(2 * (mine.to_host() + 1)))


def test_a_leaf_that_changed_since_it_was_used_is_refused(pool):
    tape, weight = ab.Tape(pool), pool.put(random(3))
    loss = tape.apply(lambda a: (a * a).sum(), tape.leaf(weight))
    weight[0] = 5
    with pytest.raises(ab.AccelbufError, match="changed"):
        tape.backward(loss)


def test_a_tape_per_step_neither_grows_nor_recompiles(pool):
    live, w, x = LiveBytes(), pool.put(random(8, 8)), random(4, 8)

    def step():
        tape = ab.Tape(pool)
        leaf = tape.leaf(w)
        h = tape.apply(lambda a, b: jnp.tanh(a @ b), tape.leaf(x, requires_grad=False), leaf)
        loss = tape.apply(lambda a: (a**2).mean(), h)
        tape.backward(loss)
        ab.inplace(lambda p, g: (p - g, None))(w, tape.grad(leaf))
        return tape[loss].item()

    first = step()
    with compilations() as count:
        assert [step() for _ in range(10)][-1] < first and count() == 0
    pool.trim()
    assert pool.stats().live_buffers == 1 and live() <= 256
