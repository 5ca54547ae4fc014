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
    "masks": lambda x: ((x > 0) & ~(abs(x) >= 1) | (x < -2)).sum(axis=1),
    "powers": lambda x: (-x) ** 3 + 2**x + abs(x) ** 0.5,
    "integers": lambda x: (x * 9).astype("int32") // 2 % 3,
    "positions": lambda x: x.argmax(1) - x[::-1].argmin(axis=1),
    "shapes": lambda x: x.reshape(-1, 4, 12).min((0, 2), keepdims=True).reshape([4]),
    "truth": lambda x: (x > 3).any(1) ^ (x > -3).all(1),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_array_larger_than_the_device_computes(make_pool, name):
    found = EXPRESSIONS[name](make_pool("128KiB").put(X, residency="host"))
    assert isinstance(found, ab.TPUTensorBuffer)
    assert_close(found, jnp.asarray(EXPRESSIONS[name](X)), 1e-4)


def test_what_was_released_keeps_its_meaning(pool):
    x, one = pool.put(X), pool.put(np.float32([1.5]))
    assert [one + 1, 2 * one, -one, one + one, one < 2] == [2.5, 3.0, -1.5, 3.0, True]
    assert type(one + 1) is float and type(np.ones(3) * one) is np.ndarray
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
