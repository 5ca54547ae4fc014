"""The other ways to run GPT-2 in a budget. Each is a function from token ids to logits."""

import functools
import importlib.util
import json
import tempfile

import jax
import numpy as np

from examples import gpt2

embed = jax.jit(gpt2.embed)
head = jax.jit(lambda weights, x: gpt2.head(weights, x[:, -1]))
block = jax.jit(lambda weights, x: gpt2.block(None, weights, x)[1])


def _tables(weights):
    return {name: w for name, w in weights.items() if not name.startswith("h.")}


def mapped(path):
    """The weights as NumPy arrays over the file, which is how people read what does not fit."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    data = np.asarray(np.memmap(path, mode="r", offset=8 + length))
    return {
        name: data[slice(*entry["data_offsets"])].view(np.float32).reshape(entry["shape"])
        for name, entry in header.items()
        if name != "__metadata__" and not name.endswith(".attn.bias")
    }


def hand_loop(weights, *, keep_tables=False):
    """Uploads each part with `device_put` just before its use."""
    layers, tables = gpt2.layer_weights(weights), _tables(weights)
    tables = jax.device_put(tables) if keep_tables else tables

    def run(ids):
        x = embed(jax.device_put(tables), ids).block_until_ready()
        for layer in layers:
            x = block(jax.device_put(layer), x).block_until_ready()
        return head(jax.device_put(tables), x)

    return run


def has_pinned_host():
    """On CPU, older JAX cannot compile a move between memory kinds, and may crash trying."""
    return jax.default_backend() != "cpu" or jax.__version_info__ >= (0, 10)


def pinned_host(weights):
    """JAX's own offloading: layers live in `pinned_host`, and move inside the compiled call."""
    tables = jax.device_put(_tables(weights), jax.devices()[0])
    device = tables["wte.weight"].sharding
    layers = jax.device_put(gpt2.layer_weights(weights), device.with_memory_kind("pinned_host"))
    offloaded = jax.jit(
        lambda layer, x: gpt2.block(None, jax.device_put(layer, device), x)[1], out_shardings=device
    )

    def run(ids):
        x = embed(tables, ids)
        for layer in layers:
            x = offloaded(layer, x).block_until_ready()
        return head(tables, x)

    return run


def has_torch():
    return all(map(importlib.util.find_spec, ("torch", "accelerate", "transformers")))


def pytorch(weights, budget=None):
    """Resident; or with a `budget`, under accelerate with the embedding and what else fits kept."""
    import accelerate
    import torch
    import transformers

    layers = gpt2.layer_weights(weights)
    (vocabulary, width), positions = weights["wte.weight"].shape, len(weights["wpe.weight"])
    config = transformers.GPT2Config(
        vocab_size=vocabulary,
        n_positions=positions,
        n_embd=width,
        n_layer=len(layers),
        n_head=width // 64,
    )
    with accelerate.init_empty_weights():
        model = transformers.GPT2Model(config).eval()
    dtype = getattr(torch, weights["wte.weight"].dtype.name)
    tensors = {
        name: torch.tensor(np.asarray(w, np.float32), dtype=dtype) for name, w in weights.items()
    }
    model.load_state_dict(tensors, assign=True)
    device, lower = ("cpu", "disk") if jax.default_backend() == "cpu" else (0, "cpu")
    folder = tempfile.TemporaryDirectory()
    if budget is None:
        model.to(device)
    else:
        room = budget - sum(w.nbytes for w in _tables(weights).values())
        kept = room // sum(w.nbytes for w in layers[0].values()) - 1  # one more is in transit
        places = dict.fromkeys(("wte", "wpe", "drop", "ln_f"), device)
        places |= {f"h.{i}": device if i < kept else lower for i in range(len(layers))}
        accelerate.dispatch_model(model, places, offload_dir=folder.name)

    @torch.inference_mode()
    def run(folder, ids):
        hidden = model(torch.tensor(ids, device=device), use_cache=False).last_hidden_state
        return (hidden[:, -1] @ model.wte.weight.T).float().cpu().numpy()

    return functools.partial(run, folder)
