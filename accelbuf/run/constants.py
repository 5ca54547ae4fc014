"""Closed-over arrays. As under `jax.jit`, calls see the values that they had when traced."""

import mmap
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from accelbuf.dtypes import HostArray
from accelbuf.memory.tiers.media import Medium, chunks
from accelbuf.memory.tiers.spill import SpillFile
from accelbuf.planning.ir.graph import IDENTITY, Graph, Value
from accelbuf.planning.ir.sampling import is_index
from accelbuf.tensor_type import TensorType

_LARGEST_EMBEDDED = 4096  # bytes; a larger closed-over array becomes an input, within the budget


def lifted(graph: Graph) -> tuple[Graph, list[Any]]:
    """Turns large closed-over arrays into trailing inputs, and embeds copies of small ones."""
    inputs: dict[int, Value] = {}
    arrays, ops = [], []
    renamed: dict[Value, Value] = {}
    for op in graph.ops:
        source = op.inputs[0] if op.name == IDENTITY else None
        if source is None or source.literal is None or source.opaque:
            ops.append(op.reading(renamed))
        elif source.type.nbytes <= _LARGEST_EMBEDDED and not source.type.element.is_key:
            ops.append(replace(op, inputs=(replace(source, literal=np.array(source.literal)),)))
        else:
            data, type = source.literal, source.type
            if id(data) not in inputs:
                if (
                    isinstance(data, jax.Array)
                    and data.sharding.device_set == type.sharding.device_set
                ):
                    type = type.shaped(type.shape, tuple(getattr(data.sharding, "spec", ())))
                is_plain = (
                    is_index(source)
                    and not isinstance(data, jax.core.Tracer)
                    and not type.is_sharded
                    and type.is_complete
                )
                samples = np.array(data)[None].copy if is_plain else None  # for analysing masks
                inputs[id(data)] = Value(type, samples=samples)
                arrays.append(data)
            renamed[op.outputs[0]] = inputs[id(data)]
    outputs = [renamed.get(value, value) for value in graph.outputs]
    return Graph([*graph.inputs, *inputs.values()], ops, outputs), arrays


def snapshot(data: Any, type: TensorType, budget: int, folder: Path) -> Any:
    """Freezes a closed-over array's values. A mapped file over the budget is copied to disk."""
    if isinstance(data, jax.Array):
        return type.element.encode(data)
    values = np.asarray(data)
    is_large = type.device_bytes > budget
    return _on_disk(values, type, folder) if is_large and _is_mapped(values) else np.array(values)


def _is_mapped(values: Any) -> bool:
    while isinstance(values, np.ndarray):
        values = values.base
    return isinstance(values, mmap.mmap)


def _on_disk(values: HostArray, type: TensorType, folder: Path) -> Medium:
    file = SpillFile(folder)
    extent = file.allocate(type.nbytes, type.raw_dtype)
    weakref.finalize(extent, file.close)
    for box in chunks(values.shape, values.itemsize):
        extent.write(type.raw_layout.indexed(box), values[box])
    return extent
