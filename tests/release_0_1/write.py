"""Wrote the files beside it, when run with release 0.1 of accelbuf on JAX 0.7.2."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import accelbuf as ab

MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4) / 7
# Whole multiples of their block's scale, which the format holds exactly.
BLOCKS = {"Q4_0": np.arange(64) % 16 - 8.0, "Q8_0": np.r_[127.0, :31], "Q8_1": np.r_[-127.0, :31]}


def values():
    dtypes = ["bfloat16", "int4", "float8_e4m3fnuz", "bool", "complex64"]
    return {
        "layers": [{"w": MATRIX}, {"w": np.zeros((0, 2), np.int8)}],
        "view": MATRIX.T[::-2],
        "weak": jnp.asarray(2.0),
        "key": jax.random.key(5),
        "keys": jax.random.wrap_key_data(np.arange(8, dtype="u4").reshape(2, 4), impl="rbg"),
        "cached": MATRIX,
        **{name: np.arange(5).astype(name) for name in dtypes},
        **{format: block.astype(np.float32) for format, block in BLOCKS.items()},
    }


if __name__ == "__main__":
    folder, pool = Path(__file__).parent, ab.MemoryPool("1MiB")
    tree = pool.put(values())
    tree |= {"view": tree["layers"][0]["w"].T[::-2], "cached": ab.CachedTensor(MATRIX, pool)}
    tree |= {format: ab.quantize(block, format, pool) for format, block in BLOCKS.items()}
    ab.save(folder / "state.safetensors", tree | {"step": 7})
    ab.save(folder / "safetensors_inside.npy", tree["view"])
    (folder / "state.pickle").write_bytes(pickle.dumps(tree))
