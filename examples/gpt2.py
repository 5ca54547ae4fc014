"""GPT-2 in plain JAX, over a dict of weights named as in the published checkpoint."""

import jax
import jax.numpy as jnp
import numpy as np

HEAD_WIDTH = 64


def layer_weights(weights):
    """A dict for each layer. The checkpoint's stored attention masks are left out."""
    layers = {}
    for name, value in weights.items():
        if name.startswith("h.") and not name.endswith((".attn.bias", ".attn.masked_bias")):
            _, index, rest = name.split(".", 2)
            layers.setdefault(int(index), {})[rest] = value
    return [layers[index] for index in sorted(layers)]


def _norm(weights, name, x):
    centred = x - x.mean(-1, keepdims=True)
    scaled = centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
    return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _dense(weights, name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def embed(weights, ids, start=0):
    return weights["wte.weight"][ids] + weights["wpe.weight"][start + jnp.arange(ids.shape[1])]


def block(cache, weights, x, start=0):
    """One layer on the tokens from `start` on. Returns the new cache, if any, and the result."""
    batch, length, width = x.shape
    mixed = _dense(weights, "attn.c_attn", _norm(weights, "ln_1", x))
    q, k, v = (part.reshape(batch, length, -1, HEAD_WIDTH) for part in jnp.split(mixed, 3, -1))
    if cache is not None:
        pairs = zip(cache, (k, v), strict=True)
        cache = k, v = tuple(jax.lax.dynamic_update_slice_in_dim(*pair, start, 1) for pair in pairs)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / HEAD_WIDTH**0.5
    visible = jnp.arange(k.shape[1]) <= start + jnp.arange(length)[:, None]
    attention = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(scores.dtype).min))
    attended = jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(batch, length, width)
    x = x + _dense(weights, "attn.c_proj", attended)
    hidden = jax.nn.gelu(_dense(weights, "mlp.c_fc", _norm(weights, "ln_2", x)))
    return cache, x + _dense(weights, "mlp.c_proj", hidden)


def head(weights, x):
    return _norm(weights, "ln_f", x) @ weights["wte.weight"].T


def hidden_states(weights, ids):
    x = embed(weights, ids)
    for layer in layer_weights(weights):
        _, x = block(None, layer, x)
    return x


def forward(weights, ids):
    """The logits of the next token."""
    return head(weights, hidden_states(weights, ids)[:, -1])


def decode(caches, weights, ids, start):
    """`forward` for the tokens from `start` on. Returns the new caches and the logits."""
    x, updated = embed(weights, ids, start), []
    for cache, layer in zip(caches, layer_weights(weights), strict=True):
        new, x = block(cache, layer, x, start)
        updated.append(new)
    return updated, head(weights, x[:, -1])


def loss(weights, ids):
    logits = head(weights, hidden_states(weights, ids[:, :-1]))
    chosen = jnp.take_along_axis(logits, ids[:, 1:, None], -1)[..., 0]
    return (jax.nn.logsumexp(logits, -1) - chosen).mean()


def empty_caches(weights, batch, length):
    shape = (batch, length, weights["wte.weight"].shape[1] // HEAD_WIDTH, HEAD_WIDTH)
    return [(np.zeros(shape, np.float32),) * 2 for _ in layer_weights(weights)]


def shapes(layers=12, width=768, vocabulary=50257, positions=1024):
    """The shape of each weight. The defaults are those of the smallest published model."""
    dense = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    found = {"wte.weight": (vocabulary, width), "wpe.weight": (positions, width)}
    for norm in ["ln_f", *(f"h.{i}.ln_{n}" for i in range(layers) for n in (1, 2))]:
        found[f"{norm}.weight"] = found[f"{norm}.bias"] = (width,)
    for index in range(layers):
        for name, (rows, columns) in dense.items():
            found[f"h.{index}.{name}.weight"] = (rows * width, columns * width)
            found[f"h.{index}.{name}.bias"] = (columns * width,)
    return found


def seeded_weights(**sizes):
    """Yields each name with random values."""
    rng = np.random.default_rng(0)
    for name, shape in shapes(**sizes).items():
        is_gain = "ln_" in name and name.endswith("weight")
        yield name, rng.standard_normal(shape, np.float32) * np.float32(0.02) + is_gain
