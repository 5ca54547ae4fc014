"""Wrote the files beside it, when run with release a7d5a8d of accelbuf on JAX 0.7.2."""

import pickle
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
from release_0_1.write import BLOCKS, MATRIX, values

import accelbuf as ab


def plain():
    """What every format can hold."""
    return {"w": MATRIX, "half": MATRIX.astype("bfloat16"), "ids": np.arange(5, dtype=np.int32)}


if __name__ == "__main__":
    folder, pool = Path(__file__).absolute().parent, ab.MemoryPool("1MiB")
    tree = pool.put(values())
    tree |= {format: ab.quantize(block, format, pool) for format, block in BLOCKS.items()}
    ab.save(folder / "state.safetensors", tree)
    (folder / "state.pickle").write_bytes(pickle.dumps(tree))
    ab.save(folder / "state.npz", pool.put(plain()))
    ab.save(folder / "w.npy", pool.put(MATRIX).T)
    with ocp.Checkpointer(ab.orbax_handler(pool)) as checkpointer:
        checkpointer.save(folder / "orbax", pool.put(plain()))
