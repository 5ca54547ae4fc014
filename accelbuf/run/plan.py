"""`ab.plan`: what `ab.jit` would do, from shapes alone."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from accelbuf.buffers import objects
from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.compat import backend
from accelbuf.errors import DTypeError
from accelbuf.execution.lease import standing
from accelbuf.hardware import Hardware, hardware_for
from accelbuf.memory.allocator.storage import Storage
from accelbuf.memory.budgets import Budgets
from accelbuf.planning.ir.control import open_ended
from accelbuf.planning.ir.program import (
    Compute,
    Cost,
    Row,
    TensorId,
)
from accelbuf.planning.rules.estimate import half_products
from accelbuf.run import remedies
from accelbuf.run.jit import Jitted, jit
from accelbuf.run.out import wanted
from accelbuf.run.plan_record import Estimate, Figures, Plan, repeated_call
from accelbuf.run.programs import Form, Programs
from accelbuf.run.tracing import Trace
from accelbuf.run.views import from_zero, route
from accelbuf.scheduling.cells import Standing
from accelbuf.scheduling.clock import Clock, repeated
from accelbuf.scheduling.commands import Tier
from accelbuf.scheduling.scheduler import Scheduler, Start
from accelbuf.scheduling.streams import Stream
from accelbuf.tensor_type import TensorType, local_devices, placement, spread


def plan(
    fn: Callable[..., Any],
    /,
    *args: Any,
    budget: int | str | None = None,
    device: Any = None,
    hardware: Hardware | str | None = None,
    host_budget: int | str | None = None,
    **kwargs: Any,
) -> Plan:
    """What `ab.jit(fn)(*args)` would do in `budget`. It compiles, but touches no data.

    Arguments may be buffers, arrays or `jax.ShapeDtypeStruct`s. To plan with static or donated
    arguments, pass the `ab.jit` or `ab.inplace` function. `device` may be a compile-only one.
    `hardware` is a name or a `Hardware`. It and both budgets default to those of the buffers'
    pool, or else to the defaults on that hardware.

    A Keras model with `x` stands for a step of `predict`, and with `x` and `y` for one of `fit`.

    >>> x = jax.ShapeDtypeStruct((2**20, 8192), np.float32)  # 32 GiB
    >>> plan = ab.plan(jnp.mean, x, hardware="T4")
    >>> plan.bytes_to_device // 2**30, plan.peak_device_bytes <= plan.budget
    (32, True)
    """
    jitted = fn if isinstance(fn, Jitted) else jit(fn)
    binding = jitted.binding
    tree = objects.split(binding.tree(args, kwargs))
    target = placement(backend.default_device() if device is None else device)
    base = binding.base(tree, target)
    if moved := device is not None and base.device_set != target.device_set:
        base = spread(target)
    first = local_devices(base)[0]
    buffer = next((x for x in jax.tree.leaves(tree) if isinstance(x, TPUTensorBuffer)), None)
    pool = jitted._pool or (buffer._pool if buffer is not None else None)
    if pool is not None and not moved:
        hardware = pool.hardware if hardware is None else hardware
        budget = pool.budget if budget is None else budget
        host_budget = pool.host_budget if host_budget is None else host_budget
    machine = hardware_for(hardware, first)
    budgets = Budgets.for_plan(budget, host_budget, machine, first)
    job = remedies.Job(binding, tree, base, budgets, pool is not None and pool.hardware == machine)
    return _plan(job, out=jax.tree.map(lambda _: True, jitted.out), moved=moved)


def _plan(job: remedies.Job, *, out: Any, moved: bool) -> Plan:
    """Builds the `Plan`. `moved` means that it is for other devices than the buffers are on."""
    programs, given = job.programs(), jax.tree.leaves(job.tree)
    budget, _, hardware = job.budgets
    trace = programs.trace
    if hardware.widens and not job.has_pool:
        _check_algorithms(trace, hardware)
    values = [given[at] for at in trace.stored + trace.plain] + trace.constants
    buffers = {at: x for at, x in enumerate(values) if isinstance(x, TPUTensorBuffer) and not moved}
    forms, uploads = list(map(Form, programs.inputs)), {}
    for at, (value, type) in enumerate(zip(values, programs.inputs, strict=True)):
        if at in buffers:
            value._check()
            forms[at], _, excerpt = route(value, type, trace.absorbed.get(trace.stored[at]), budget)
            is_resident = value._storage.array is not None
            nbytes = 0 if is_resident else forms[at].type.upload_bytes
            uploads[at if excerpt else value._storage] = nbytes
        else:
            uploads[at] = 0 if isinstance(value, int | float) else type.upload_bytes
    stored = tuple(forms[: len(trace.stored)])
    resident_seconds, job = programs.resident_seconds, remedies.of_shapes(job, trace)
    make = functools.partial(
        Plan,
        trace.name,
        budget,
        hardware,
        resident_seconds=resident_seconds,
        open_ended=list(dict.fromkeys(op.place for op in open_ended(trace.graph))),
        find_min_budget=functools.partial(programs.min_budget, stored),
        remedy=lambda estimate: remedies.best(
            job, programs, estimate, lambda other: repeated_call(_plan(other, out=out, moved=moved))
        ),
    )
    start = _start(programs, buffers)
    targets = wanted(out, trace)
    written = {at: programs.outputs[at].nbytes for at in targets}
    if (whole := programs.whole(stored)) is not None:
        ids = list(map(TensorId, range(len(values) + len(programs.outputs))))
        cost = Cost(whole.growth, whole.needs.donated, whole)
        step = Compute(
            tuple(ids[: len(values)]), tuple(ids[len(values) :]), trace.name, trace.graph, cost
        )
        up = sum(type.nbytes for type in programs.inputs[len(stored) :])
        link = up / hardware.link_bandwidth
        storages = {buffer._storage for buffer in buffers.values()}
        lowers = [(s.type.nbytes, s.disk or s.host) for s in storages]
        arrays = list(zip(start.types, start.standings, strict=True))
        on_host, on_disk = (
            sum(type.nbytes for type, standing in arrays if standing.tier in tiers)
            for tiers in ((Tier.HOST, Tier.CACHED), (Tier.DISK, Tier.FILE, Tier.CACHED))
        )
        estimate = Estimate(resident_seconds + link, resident_seconds, link, to_device=up)
        estimate = estimate._replace(peak_host=on_host, peak_disk=on_disk)
        return make(
            [step],
            [Figures(whole.peak_bytes, sum(uploads.values()), 0)],
            peak_spilled_bytes=sum(nbytes for nbytes, lower in lowers if lower and lower.writable),
            estimate=lambda: _then_saved(estimate, sum(written.values()), hardware),
        )
    scheduler = programs.scheduler(programs.cut())
    start = start._replace(targets=tuple(at for at in targets if at in scheduler.written_in_parts))
    saved = sum(nbytes for at, nbytes in written.items() if at not in start.targets)
    schedule = scheduler.schedule(_with_rows(scheduler, start, buffers))
    first, work = Clock(scheduler, schedule), scheduler.program.work
    imagined = (start.arrays[at] for at in range(len(stored)) if at not in buffers)
    unspilled = [start.types[n] for n in imagined if start.standings[n].tier is not Tier.FILE]
    return make(
        scheduler.program.steps,
        [
            Figures(schedule.peaks.get(at, 0), first.to_device[at], first.from_device[at])
            for at in range(len(work) or 1)
        ],
        peak_spilled_bytes=first.peak_spilled - sum(type.nbytes for type in unspilled),
        estimate=lambda: _then_saved(_estimate(scheduler, first), saved, hardware),
        filling_lines=programs.filling_lines,
    )


def _check_algorithms(trace: Trace, hardware: Hardware) -> None:
    """Raises if a matmul names a bfloat16 algorithm, which XLA refuses on hardware without it."""
    for op in half_products(trace.graph):
        if getattr(op.params.get("precision"), "name", "").startswith("BF16"):
            raise DTypeError(
                f"{trace.name} would not compile on {hardware.name}, which has no bfloat16: {op} "
                "asks for it by name, as jax.nn.dot_product_attention does. Use float16."
            )


def _start(programs: Programs, buffers: dict[int, TPUTensorBuffer]) -> Start:
    """The scheduler's initial state. Arrays stand in for buffers; numbers and constants do not."""
    device, host, _ = programs.budgets
    trace, imagined = programs.trace, programs.imagined(host)
    viewed = {buffer._storage for buffer in buffers.values() if buffer._layout}
    given = {buffers[at]._storage: imagined[at] for at in programs.given if at in buffers}
    found: dict[Storage | int, tuple[int, TensorType, Standing]] = {}
    arrays, layouts = [], []
    for at, type in enumerate(programs.inputs):
        layout, number = None, len(found)
        if (buffer := buffers.get(at)) is None:
            entry = found[at] = number, type, imagined[at]
        else:
            storage = buffer._storage
            now = standing(
                storage,
                is_viewed=storage in viewed,
                is_given=storage in given,
                may_forfeit=storage in given and given[storage].forfeited,
            )
            entry = found.setdefault(storage, (number, storage.type, now))
            layout, _ = from_zero(buffer, trace.absorbed.get(trace.stored[at]))
        arrays.append(entry[0])
        layouts.append(layout)
    types = tuple(type for _, type, _ in found.values())
    standings = tuple(each for _, _, each in found.values())
    return Start(device, host, types, standings, tuple(arrays), tuple(layouts))


def _with_rows(scheduler: Scheduler, start: Start, buffers: dict[int, TPUTensorBuffer]) -> Start:
    found: dict[Row, Storage] = {}
    for row in scheduler.kept_rows(start.arrays, start.layouts, start.standings):
        stack = buffers[row.input]._storage if row.input in buffers else None
        own = stack.rows.get(row[1:]) if stack and stack.rows else None
        if stack and own and own.version == stack.version:
            found[row] = own
    return start._replace(
        rows=frozenset(row for row, own in found.items() if own.array is not None),
        cached_rows=frozenset(row for row, own in found.items() if own.host is not None),
    )


def _estimate(scheduler: Scheduler, first: Clock) -> Estimate:
    """Estimates a repeated call from the third one, by when each tier's contents have settled."""
    clocks = first, (second := repeated(scheduler, first)), repeated(scheduler, second)
    last = clocks[-1]
    streams, busy = last.streams, last.streams.busy
    return Estimate(
        streams.seconds,
        busy[Stream.COMPUTE],
        streams.link_seconds,
        max(busy[each] for each in (Stream.HOST, Stream.READER, Stream.WRITER, Stream.STAGER)),
        busy[Stream.DISK],
        last.to_device.total(),
        last.from_device.total(),
        last.disk["read"],
        last.disk["written"],
        max(clock.peak_host for clock in clocks),
        max(clock.peak_disk for clock in clocks),
    )


def _then_saved(estimate: Estimate, nbytes: int, hardware: Hardware) -> Estimate:
    """Adds the cost of writing `nbytes` of results to their files after the call has ended."""
    seconds = nbytes / (hardware.disk_bandwidth or hardware.copy_bandwidth)
    return estimate._replace(
        total=estimate.total + seconds,
        disk=estimate.disk + seconds,
        to_disk=estimate.to_disk + nbytes,
        peak_disk=estimate.peak_disk + nbytes,
    )
