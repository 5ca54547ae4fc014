"""Where an array's values really lie, whatever name, link or handle it was opened by."""

import contextlib
import math
import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from accelbuf.compat import backend
from accelbuf.memory.tiers.boxed import alone

_MAPPINGS = Path("/proc/self/maps")
_MEMORY = "the process's own memory"


class Identity(NamedTuple):
    """Where an array lies: a file, a folder or process memory, and a byte range or a dataset."""

    container: Hashable
    start: int = 0
    end: float = math.inf
    dataset: Hashable = None

    def overlaps(self, other: "Identity") -> bool:
        # Libraries name a file's datasets differently, so only names of one type are compared.
        is_other = type(self.dataset) is type(other.dataset) and self.dataset != other.dataset
        is_near = self.start < other.end and other.start < self.end
        return self.container == other.container and is_near and not is_other


def file_identity(file: int | str | os.PathLike[str]) -> Hashable:
    """The device and inode numbers of a path or a file descriptor."""
    status = os.stat(file)
    return status.st_dev, status.st_ino


def identities_of(array: Any) -> list[Identity] | None:
    """The files or memory that hold `array`. None if unknown, when it may alias any other array."""
    if isinstance(array, np.ndarray):
        return _of_numpy(array)
    if isinstance(array, jax.Array):
        return _of_jax(array)
    find = _LIBRARIES.get(type(array).__module__.partition(".")[0])
    # Any error from the library, such as for a store with no files, means the place is unknown.
    with alone(array), contextlib.suppress(Exception):
        return find(array) if find else None
    return None


def _of_numpy(array: np.ndarray[Any, Any]) -> list[Identity] | None:
    if not array.size:
        return []
    start, end = np.lib.array_utils.byte_bounds(array)
    owner: Any = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    if isinstance(owner, np.ndarray) and owner.flags.owndata:
        return [Identity(_MEMORY, start, end)]
    return _at_address(start, end)


def _of_jax(array: jax.Array) -> list[Identity] | None:
    """The host memory behind a JAX array, which on a CPU may be a NumPy array's own."""
    found: list[Identity] = []
    for shard in array.addressable_shards:
        if shard.data.size and backend.is_host_memory(shard.device):
            start = shard.data.unsafe_buffer_pointer()
            if (more := _at_address(start, start + shard.data.nbytes)) is None:
                return None
            found += more
    return found


def _at_address(start: int, end: int) -> list[Identity] | None:
    """The file or anonymous memory at these addresses, from /proc, which follows renamed files."""
    with contextlib.suppress(OSError):
        for line in _MAPPINGS.read_bytes().split(b"\n")[:-1]:
            span, _, offset, _, inode, *name = line.split(maxsplit=5)
            first, last = (int(address, 16) for address in span.split(b"-"))
            if first <= start < last:
                if not int(inode):
                    return [Identity(_MEMORY, start, end)]
                shift = int(offset, 16) - first
                return [Identity(file_identity(os.fsdecode(name[0])), start + shift, end + shift)]
    return None


def _of_hdf5(dataset: Any) -> list[Identity] | None:
    if dataset.is_virtual or dataset.external or dataset.file.driver != "sec2":
        return None
    # h5py's ids are equal for one dataset, by any link and through any handle on its file.
    return [Identity(file_identity(dataset.file.id.get_vfd_handle()), dataset=dataset.id)]


def _of_zarr(array: Any) -> list[Identity]:
    return [Identity(file_identity(array.store.root / array.path))]


def _of_tensorstore(array: Any) -> list[Identity] | None:
    store = array.kvstore
    is_local = store.url.startswith("file://") and "|" not in store.url
    return [Identity(file_identity(store.path))] if is_local else None


def _of_netcdf(variable: Any) -> list[Identity] | None:
    path, name = Path(variable.group().filepath()), (variable.group().path, variable.name)
    # A relative path cannot be trusted, since the working directory may have changed.
    return [Identity(file_identity(path), dataset=name)] if path.is_absolute() else None


_LIBRARIES = {
    "h5py": _of_hdf5,
    "netCDF4": _of_netcdf,
    "tensorstore": _of_tensorstore,
    "zarr": _of_zarr,
}
