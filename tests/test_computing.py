"""Operators and methods on buffers, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accelbuf as ab
from support import assert_close, random

X = random(2051, 48)
EXPRESSIONS = {
    "standardise": lambda x: (x - x.mean(0)) / x.std(0),
    "a scalar buffer": lambda x: x.max() - x * x.var(),
    "arrays on the left": lambda x: X[:5, :48] @ x.T + X[:5, :1] * x[:, 0],
    "a JAX array on the left": lambda x: jnp.ones(48) - x,
    "a list of axes": lambda x: x.max(axis=[0, 1] if isinstance(x, ab.TPUTensorBuffer) else None),
    "masks": lambda x: ((x > 0) & ~(abs(x) >= 1) | (x < -2)).sum(axis=1),
    "powers": lambda x: (-x) ** 3 + 2**x + abs(x) ** 0.5,
    "integers": lambda x: (x * 9).astype("int32") // 2 % 3,
    "positions": lambda x: x.argmax(1) - x[::-1].argmin(axis=1),
    "shapes": lambda x: x.reshape(-1, 4, 12).min((0, 2), keepdims=True).reshape([4]),
    "equality": lambda x: (x.argmax(1) == X.argmin(1)) | (X[::-1] != x).all(1) ^ (x[:, 0] == 0),
    "a list": lambda x: (x[:, :2] > 0) == [True, False],
    "shifts": lambda x: +(abs(x * 9).astype("int32") << 3 >> 1),
    "one element": lambda x: ~(x[:1, :1] > 0) ^ (x[0, :1] * x[:, :3] < -x[1, 1]),
    "truth": lambda x: (x > 3).any(1) ^ (x > -3).all(1),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_array_larger_than_the_device_computes(make_pool, name):
    found = EXPRESSIONS[name](make_pool("128KiB").put(X, residency="host"))
    assert isinstance(found, ab.TPUTensorBuffer)
    assert_close(found, jnp.asarray(EXPRESSIONS[name](X)), 1e-4)


def _through_views(x):
    rows = x[::-2].T
    rows *= x[0, 0]
    x[1:] += x[:-1]
    x[[3, 5]] /= 2
    return x


def _whole(x):
    same = x
    same -= 1
    same += same[::-1]
    same **= 2
    same @= np.eye(48, k=1, dtype="f4")
    return x


def _no_axes(x):
    first = old = x[0, 0]
    first += 1
    x[1, 1] += first
    return x * old


@pytest.mark.parametrize("budget", ["128KiB", "8MiB"])
@pytest.mark.parametrize("update", [_through_views, _whole, _no_axes])
def test_augmented_assignment_is_in_place_as_in_numpy(make_pool, update, budget):
    x, mirror = make_pool(budget).put(X, residency="host"), X.copy()
    assert_close((update(x), x), (update(mirror), mirror))


def test_what_numpy_refuses_in_place_changes_nothing(pool):
    counts = pool.put(np.arange(3, dtype="u1"))
    for other, error in (0.5, ab.DTypeError), (np.ones((2, 3), "u1"), ab.LayoutError):
        with pytest.raises(error, match="x = x \\+ y"):
            counts += other
    with pytest.raises(ab.DTypeError, match="256 does not fit uint8"):
        counts += 256
    assert counts.tolist() == [0, 1, 2] and 2 in counts and "2" not in counts
    assert not (counts == 257).any() and (counts > -1).all()


def test_numpys_functions_give_numpys_values(pool):
    x = pool.put(X)
    for function in (
        np.mean,
        np.sum,
        np.max,
        np.argmax,
        np.std,
        np.all,
        lambda x: np.reshape(x, -1),
    ):
        np.testing.assert_array_equal(found := function(x), function(X))
        assert type(found) is type(function(X))
    with pytest.raises(TypeError, match="unsupported operand"):
        x + "text"


def test_values_show(pool):
    small, large = pool.put(np.arange(3)), pool.put(X)
    assert (str(small), f"{small}", small.tolist()) == ("[0 1 2]", "[0 1 2]", [0, 1, 2])
    assert (str(small.sum()), str(large), large[::2].nbytes) == ("3", repr(large), X[::2].nbytes)
    small.free()
    assert "freed" in str(small)


@pytest.mark.parametrize(
    "function", [jnp.isnan, jax.jit(abs), jax.lax.sin, lambda x: jnp.stack([x, x])]
)
def test_jaxs_refusal_gives_the_remedy(pool, function):
    with pytest.raises(TypeError, match=r"ab\.jit\(function\)\(buffer\)"):
        function(pool.put(np.float32(1)))


def test_at_says_what_to_write_instead(pool):
    with pytest.raises(AttributeError, match=r"buffer\[index\] = value"):
        pool.zeros(3).at[0].set(1)
