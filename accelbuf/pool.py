"""`MemoryPool`: a budget, and the buffers that live under it."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable
from os import PathLike
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from accelbuf.buffers import array_likes, intake, objects
from accelbuf.buffers.buffer import TPUTensorBuffer, created
from accelbuf.buffers.owner import Owner
from accelbuf.buffers.scope import Scope
from accelbuf.compat import backend
from accelbuf.compat.backend import Device
from accelbuf.dtypes import HostArray, canonical
from accelbuf.errors import UsageError
from accelbuf.hardware import Hardware, hardware_for
from accelbuf.layout.element import Element
from accelbuf.layout.strided import Layout, checked_shape
from accelbuf.memory.allocator.state import Memory, everywhere
from accelbuf.memory.allocator.storage import Residency, Storage
from accelbuf.memory.budgets import Budgets
from accelbuf.memory.device import kernels
from accelbuf.memory.device.launch import launch
from accelbuf.memory.interrupts import deferred
from accelbuf.memory.operations import placing, reading
from accelbuf.memory.tiers.media import Source
from accelbuf.memory.tiers.page_locked import allowance
from accelbuf.memory.tiers.spill import SpillFile
from accelbuf.places import call_site
from accelbuf.render.progress import counted
from accelbuf.render.stats import Stats, pool_table
from accelbuf.render.table import Table, Tabular
from accelbuf.render.timeline import Event, Timeline
from accelbuf.tensor_type import local_devices, placement, spread, tensor_type
from accelbuf.trees import dotted

_pools: weakref.WeakValueDictionary[str, MemoryPool] = weakref.WeakValueDictionary()


class MemoryPool(Owner, Tabular):
    """Keeps its buffers within `budget` on each device, spilling to the host and then to disk.

    Sizes are bytes, or text such as "200MiB" or "50%". `budget=None` takes a safe share of what
    the device has free, and `host_budget=0` spills straight to disk. `device` is the default
    placement. `hardware` is the machine to plan for, by default the device's own kind; on a CPU, an
    accelerator's is a rehearsal. A pool is thread-safe, and a context manager that closes it.

    >>> with ab.MemoryPool("200MiB", host_budget="1GiB") as pool:
    ...     ab.jit(jnp.sum)(pool.put(np.ones(4))).item()
    4.0
    """

    def __init__(
        self,
        budget: int | str | None = None,
        *,
        host_budget: int | str | None = None,
        spill_dir: str | PathLike[str] | None = None,
        device: Device | Sharding | None = None,
        hardware: Hardware | str | None = None,
    ) -> None:
        default = placement(backend.default_device() if device is None else device)
        first = local_devices(default)[0]
        others = sum(memory.ledger.used_on(first) for memory in list(everywhere))
        budgets = Budgets.for_pool(
            budget, host_budget, hardware_for(hardware, first), first, others
        )
        super().__init__(Memory(budgets, SpillFile(spill_dir)), default)
        if budgets.hardware.accelerator:
            allowance.leave_room(sum(m.host.budget - m.host.used for m in list(everywhere)))
        self._token = uuid.uuid4().hex
        _pools[self._token] = self
        # Buffers keep their pool alive, so none is left when this finaliser runs.
        weakref.finalize(self, self._memory.close, "was dropped").atexit = False

    def put(
        self,
        tree: Any,
        *,
        name: str | None = None,
        device: Any = None,
        residency: str = "device",
        donate: bool = False,
    ) -> Any:
        """The same pytree with its arrays copied into buffers. May evict others.

        `device` is a device, a sharding, or a tree of them. With `donate`, JAX arrays are taken
        over without a copy, and are deleted once every leaf is in. This pool's own buffers, and
        leaves that are not arrays, stay as they are.

        >>> pool = ab.MemoryPool("1MiB")
        >>> pool.put({"w": np.ones((2, 3))}, residency="host")
        {'w': <TPUTensorBuffer 'w' float32[2,3], 24 B, host>}
        """
        tier = placing.tier_named(residency)
        self._check_usable("put")
        pure = objects.split(tree)
        paths, structure = jax.tree.flatten_with_path(pure)
        leaves = [leaf for _, leaf in paths]
        made: dict[int, Storage] = {}
        donors: dict[int, jax.Array] = {}
        with deferred:
            with placing.abandoning(made.values()):
                places = objects.per_leaf(device, tree, pure, "device")
                for at, place in enumerate(counted(places, "Putting arrays")):
                    leaf, label = leaves[at], dotted(paths[at][0], name) or None
                    array_likes.check_not_table(leaf, f"Leaf {label!r}" if label else "The value")
                    if intake.is_foreign_array(leaf) and getattr(leaf, "_pool", None) is not self:
                        given = donate and isinstance(leaf, jax.Array) and id(leaf) not in donors
                        made[at] = self._store(leaf, label, place, tier, borrow=given)
                        donors.update({id(leaf): leaf} if given else {})
                        deferred.check()
            for at, storage in made.items():
                leaves[at] = TPUTensorBuffer(self, storage)
            placing.finish_donation(made.values(), donors.values())
            pooled = jax.tree.unflatten(structure, leaves)
            return pooled if pure is tree else objects.merge(pooled)

    def _store(
        self, leaf: Any, name: str | None, place: Any, tier: Residency, *, borrow: bool
    ) -> Storage:
        what, own = f"Array {name!r}" if name else "The array", getattr(leaf, "sharding", None)
        if place is None and isinstance(own, NamedSharding):
            place = own
        if isinstance(leaf, TPUTensorBuffer):
            name, storage = name or leaf.name, leaf._use()
            type = self._type(leaf.shape, storage.type.element, place, tier, name)
            if tier is Residency.DEVICE:
                # Reading may wait for room in the other pool, which an upload here must not do.
                source = Source.of(reading.to_host(storage, leaf._raw))
            else:
                source = Source(reading.in_chunks(storage, leaf._raw))
        elif array_likes.is_read_in_parts(leaf):
            values = array_likes.sliced(leaf, what, most_kept=self.host_budget // 2)
            type = self._type(values.shape, Element(values.dtype), place, tier, name)
            source = Source.reading(values, values.whole)
        else:
            raw, shape, element = intake.raw_array(leaf, what)
            type, source = self._type(shape, element, place, tier, name), Source.of(raw)
            if borrow and tier is Residency.DEVICE and placing.can_borrow(raw, type):
                return placing.borrow(self._memory, type, raw, name)  # type: ignore[arg-type]
        return placing.create(self._memory, type, source, tier, name)

    def zeros(
        self,
        shape: Any,
        dtype: Any = "float32",
        *,
        name: str | None = None,
        device: Any = None,
        residency: str = "device",
    ) -> TPUTensorBuffer:
        """A buffer of zeros, created directly in the tier that `residency` names.

        >>> pool = ab.MemoryPool("1MiB")
        >>> pool.zeros((1024, 1024), residency="disk")
        <TPUTensorBuffer float32[1024,1024], 4 MiB, disk>
        """
        return self.full(shape, 0, dtype, name=name, device=device, residency=residency)

    def full(
        self,
        shape: Any,
        value: Any,
        dtype: Any = None,
        *,
        name: str | None = None,
        device: Any = None,
        residency: str = "device",
    ) -> TPUTensorBuffer:
        """A buffer of `value`, created in the tier `residency`. Off the device it may be any size.

        >>> pool = ab.MemoryPool("1MiB")
        >>> pool.full(3, 7, "int8").to_host()
        array([7, 7, 7], dtype=int8)
        """
        tier, shape = placing.tier_named(residency), checked_shape(shape)
        self._check_usable("full")
        if array_likes.is_read_in_parts(value):
            dtype = None if dtype is None else canonical(dtype)
            values = array_likes.sliced(value, "The fill value", dtype=dtype)
            layout = Layout.dense(intake.fitted(values.shape, shape)).broadcast(shape)
            type = self._type(shape, Element(values.dtype), device, tier, name)
            return created(self, type, Source.reading(values, layout), tier, name)
        element = Element(canonical(np.asarray(value).dtype if dtype is None else dtype))
        fill = np.array(intake.assigned(value, element, "The fill value"))
        fill = fill.reshape(intake.fitted(fill.shape, shape))
        type = self._type(shape, element, device, tier, name)
        with deferred:
            on_device = tier is Residency.DEVICE and type.size and not type.is_sharded
            if on_device and backend.can_rearrange(type.devices[0], type.raw_dtype):
                kernel = kernels.fill(type, kernels.beside(type, fill.shape, fill.dtype))
                if kernel.peak_bytes <= self.budget:
                    (storage,) = launch(self._memory, kernel, [], [fill])
                    storage.name = name
                    return TPUTensorBuffer(self, storage)
            return created(self, type, Source.of(np.broadcast_to(fill, shape)), tier, name)

    def scope(self) -> Scope:
        """A context manager that frees the buffers made inside, but for `scope.keep(tree)`.

        >>> pool = ab.MemoryPool("1MiB")
        >>> with pool.scope() as scope:
        ...     scratch, kept = pool.zeros(4), scope.keep(pool.zeros(4))
        >>> scratch.residency == "freed", kept.residency == "freed"
        (True, False)
        """
        return Scope(self._memory)

    def stats(self, device: Device | None = None) -> Stats:
        """The pool's figures now. Device figures are of the fullest device unless one is named.

        >>> pool = ab.MemoryPool("1MiB")
        >>> buffer = pool.put(np.ones(256, np.float32))
        >>> pool.stats().bytes_to_device
        1024
        """
        memory = self._memory
        if device is not None and not isinstance(device, jax.Device):
            raise UsageError(f"{device!r} is not a device. Give one of jax.devices().")
        with memory:
            pass  # so that the disk space of dropped buffers is back before it is counted
        with memory:
            known = memory.ledger.accounts.items()
            accounts = [account for d, account in known if device is None or d == device]
            fullest = max(accounts, key=lambda account: account.used, default=None)
            return Stats(
                device_bytes=fullest.used if fullest else 0,
                peak_device_bytes=max((account.peak for account in accounts), default=0),
                idle_bytes=memory.idle.bytes_on[fullest.device] if fullest else 0,
                host_bytes=memory.host.used,
                peak_host_bytes=memory.host.peak,
                disk_bytes=memory.spill.used,
                bytes_to_device=sum(account.to_device for account in accounts),
                bytes_from_device=sum(account.from_device for account in accounts),
                reuse_hits=memory.ledger.reuse_hits,
                reuse_misses=memory.ledger.reuse_misses,
                live_buffers=len(memory.live),
            )

    def reset_stats(self) -> None:
        """Zeroes the counters, and restarts the peaks and the timeline."""
        with self._memory:
            self._memory.reset_figures()

    def timeline(self) -> Timeline:
        """Memory in each tier, and transfers, over time. Holds the latest 20,000 events.

        >>> pool = ab.MemoryPool("1MiB")
        >>> buffer = pool.put(np.ones(256, np.float32))
        >>> pool.timeline().events[0].kind
        'upload'
        """
        with self._memory:
            return Timeline(self.budget, tuple(map(Event._make, self._memory.history.events)))

    def trim(self) -> None:
        """Waits for running calls, then gives idle blocks back."""
        self._memory.drain()
        with self._memory:
            self._memory.idle.clear()
            self._memory.host.trim()

    def close(self) -> None:
        """Frees every buffer, and the disk space. Waits for running calls."""
        self._memory.close(f"was freed when its pool was closed at {call_site()}")
        self._uploader.shutdown(wait=not self._memory.forked, cancel_futures=True)

    def __enter__(self) -> Self:
        self._memory.check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _table(self) -> Table:
        with self._memory:
            held = [
                (s.name or "", str(s.type), s.type.nbytes, s.residency.value)
                for s in self._memory.live
            ]
        state = None if self._memory.closed else self.stats()
        return pool_table(self.budget, self.host_budget, state, held)

    def _pickled(self, buffer: TPUTensorBuffer) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        element = buffer._storage.type.element
        raw = reading.to_host(buffer._use(), buffer._raw)
        impl = element.key_impl if element.is_key else None
        described = buffer.shape, element.weak, element.format, impl, buffer.name
        return _unpickle, (self._token, self.budget, raw, *described)


def _unpickle(
    token: str,
    budget: int,
    raw: HostArray,
    shape: tuple[int, ...],
    weak: bool,
    format: str | None,
    key_impl: Any,
    name: str | None,
) -> TPUTensorBuffer:
    """Rebuilds a pickled buffer. Pickles hold this name and signature, so neither may change.

    The buffer joins its old pool if that is open in this process, or else a new one of that budget.
    """
    pool = _pools.get(token)
    if pool is None or pool._memory.closed or pool._memory.forked:
        pool = _pools[token] = MemoryPool(budget)
    dtype = np.dtype(np.float32) if format else raw.dtype
    if key_impl is not None:
        dtype = Element.of_key(key_impl).dtype
    type = tensor_type(shape, Element(dtype, weak, format), spread(pool._placement))
    return created(pool, type, Source.of(raw), None, name)
