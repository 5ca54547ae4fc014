"""Buffers in Orbax checkpoints, through its `TypeHandler` extension point."""

import asyncio
import contextlib
import dataclasses
from base64 import urlsafe_b64encode
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from orbax.checkpoint import type_handlers

from accelbuf.buffers import array_likes
from accelbuf.buffers.buffer import TPUTensorBuffer, created
from accelbuf.dtypes import narrow
from accelbuf.errors import LayoutError, UsageError
from accelbuf.formats.leaves import tensor_of
from accelbuf.layout.element import Element
from accelbuf.memory.allocator.storage import Residency
from accelbuf.memory.tiers.boxed import extent
from accelbuf.memory.tiers.media import CHUNK, Source, chunks
from accelbuf.pool import MemoryPool
from accelbuf.tensor_type import spread


def tree_handler(pool: MemoryPool) -> Any:
    if not isinstance(pool, MemoryPool):
        raise UsageError(f"orbax_handler takes an ab.MemoryPool, not {pool!r}.")
    arrays = _Arrays(pool, "np.ndarray")
    others = [t for t in type_handlers.supported_types() if t not in (np.ndarray, jax.Array)]
    registry = type_handlers.create_type_handler_registry(
        *((kind, type_handlers.get_type_handler(kind)) for kind in others),
        *((kind, arrays) for kind in (TPUTensorBuffer, np.ndarray, jax.Array)),
        (_Arrays, _Arrays(pool, "jax.Array")),  # for checkpoints that Orbax's handler wrote
    )
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)


class _Arrays(type_handlers.TypeHandler):  # type: ignore[misc]
    """Saves and restores buffers. JAX arrays and PRNG keys are saved by Orbax's own handler."""

    def __init__(self, pool: MemoryPool, typestr: str) -> None:
        self._pool, self._typestr = pool, typestr
        self._jax = type_handlers.get_type_handler(jax.Array)

    def __getattr__(self, name: str) -> Any:
        """Delegates to Orbax's handler of JAX arrays, on which it looks up their metadata store."""
        return getattr(type_handlers.get_type_handler(jax.Array), name)

    def memory_size(self, values: Sequence[Any]) -> list[tuple[int, int]]:
        """The bytes written and read for each value, which Orbax logs."""
        sizes = [v.size_bytes if isinstance(v, TPUTensorBuffer) else v.nbytes for v in values]
        return [(size, size) for size in sizes]

    def typestr(self) -> str:
        return self._typestr

    async def metadata(self, infos: Sequence[Any]) -> Any:
        return await type_handlers.get_type_handler(np.ndarray).metadata(infos)

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Any:
        ours: list[tuple[Any, Any, Any]] = []
        theirs: list[tuple[Any, Any, Any]] = []
        for value, info, arg in zip(values, infos, args or [None] * len(infos), strict=True):
            if isinstance(value, TPUTensorBuffer) and Element(value.dtype).is_key:
                value = value.device_buffer()  # noqa: PLW2901
            (theirs if isinstance(value, jax.Array) else ours).append(
                (value, info, arg or ocp.SaveArgs())
            )
        # This future starts once Orbax has made the folder.
        writing = ocp.future.CommitFutureAwaitingContractedSignals(_write(ours), name="accelbuf")
        await asyncio.to_thread(writing.result)
        return await self._jax.serialize(*zip(*theirs, strict=True)) if theirs else []

    async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[Any]:
        pairs = zip(infos, args or [None] * len(infos), strict=True)
        return [await self._read(info, arg) for info, arg in pairs]

    async def _placement(self, info: Any, arg: Any) -> Any:
        """The sharding to restore to: the caller's, else the saved one, else None (the pool's)."""
        mesh, axes = getattr(arg, "mesh", None), getattr(arg, "mesh_axes", None)
        if mesh is not None and axes is not None:
            return jax.NamedSharding(mesh, axes)
        if (given := getattr(arg, "sharding", None)) is not None:
            is_saved = isinstance(given, ocp.metadata.ShardingMetadata)
            return given.to_jax_sharding() if is_saved else getattr(given, "sharding", given)
        # If the saved sharding names devices that are absent here, the pool's default is used.
        with contextlib.suppress(ValueError):
            (found,) = await self._jax.metadata([info])
            saved = found.sharding and found.sharding.to_jax_sharding()
            if isinstance(saved, jax.NamedSharding) and saved.num_devices > 1:
                return jax.NamedSharding(saved.mesh, saved.spec)
        return None

    async def _read(self, info: Any, arg: Any) -> Any:
        pool, what = self._pool, f"Array {info.name!r}"
        spec = type_handlers.get_json_tspec_read(info, use_ocdbt=info.is_ocdbt_checkpoint)
        stored = await tensorstore.open(spec, open=True, context=info.ts_context)
        place, dtype = await self._placement(info, arg), getattr(arg, "dtype", None)
        is_small = stored.size * 4 <= CHUNK
        if stored.dtype == tensorstore.uint32 and is_small and stored.size:  # perhaps PRNG keys
            whole = ocp.ArrayRestoreArgs(sharding=spread(pool._placement))
            (array,) = await self._jax.deserialize([info], [whole])
            if Element.of(array).is_key:
                return pool.put(array, name=info.name, device=place)
        if (shape := getattr(arg, "global_shape", None)) and tuple(shape) != stored.shape:
            raise LayoutError(f"{what} has shape {stored.shape} in the checkpoint, not {shape}.")
        dtype = dtype and jax.dtypes.canonicalize_dtype(dtype)
        values = array_likes.sliced(stored, what, dtype=dtype, most_kept=pool.host_budget // 2)
        type = pool._type(values.shape, Element(values.dtype), place, Residency.DISK, info.name)
        return created(pool, type, Source.reading(values, values.whole), None, info.name)


async def _write(leaves: list[tuple[Any, Any, Any]]) -> None:
    """Writes each array chunk by chunk, finishing one before reading the next, to bound memory."""
    for value, info, arg in leaves:
        what = f"Array {info.name!r}"
        shape, element, read = tensor_of(value, what)
        if 0 in shape:
            raise LayoutError(f"{what} has shape {shape}, and Orbax cannot hold an empty array.")
        dtype = np.dtype(arg.dtype or element.dtype)
        boxes = list(chunks(shape, element.dtype.itemsize))
        spec = type_handlers.get_json_tspec_write(
            info,
            use_ocdbt=info.is_ocdbt_checkpoint,
            global_shape=shape,
            local_shape=extent(boxes[0]),
            dtype=dtype,
            process_index=jax.process_index() if info.is_ocdbt_checkpoint else None,
            arg=dataclasses.replace(arg, dtype=None),
        )
        if jax.process_index() == 0:
            stored = await tensorstore.open(spec, create=True, dtype=dtype, context=info.ts_context)
            for box in boxes:
                await stored[box].write(narrow(element.read_decoded(box, read), dtype, what))
            if isinstance(value, TPUTensorBuffer) and value.sharding.num_devices > 1:
                await _write_sharding(value.sharding, info)


async def _write_sharding(sharding: Any, info: Any) -> None:
    """Records an array's sharding in the `_sharding` file, for which Orbax exports no writer."""
    path, key = (info.parent_dir / "_sharding").as_posix(), urlsafe_b64encode(info.name.encode())
    store = path if "://" in path else {"driver": "file", "path": path}
    spec = {"driver": "json", "kvstore": store, "json_pointer": f"/{key.decode()}"}
    stored = await tensorstore.open(spec, open=True, context=info.ts_context)
    described = ocp.metadata.NamedShardingMetadata.from_jax_sharding(sharding)
    await stored.write(described.to_serialized_string())
