"""`ab.plan`: what `ab.jit` would do, from shapes alone."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.compat import backend
from accelbuf.compat.backend import Device
from accelbuf.execution.lease import standing
from accelbuf.hardware import Hardware, hardware_for, is_hardware
from accelbuf.memory import limits
from accelbuf.memory.books.storage import Storage
from accelbuf.planning.ir.graph import Spared, sources
from accelbuf.planning.ir.program import (
    Branch,
    Compute,
    Cost,
    FreeOp,
    Join,
    Loop,
    Put,
    Row,
    Staged,
    Step,
    Take,
    TensorId,
    While,
)
from accelbuf.render.table import Table, Tabular
from accelbuf.run.compiler import Compiler
from accelbuf.run.jit import Jitted, jit
from accelbuf.run.programs import ENDLESS, Form, Programs
from accelbuf.run.views import from_zero, raw_layout, route
from accelbuf.scheduling.cells import Standing
from accelbuf.scheduling.clock import Clock, repeated
from accelbuf.scheduling.commands import Tier
from accelbuf.scheduling.scheduler import Scheduler, Start
from accelbuf.scheduling.streams import Stream
from accelbuf.sizes import format_size, parse_size
from accelbuf.tensor_type import TensorType, local_devices, placement, spread

_MOST_NAMED = 3
_ABSENT: Any = object()  # None is a value that the function's own `hardware` may be given


class Figures(NamedTuple):
    """The bytes of one step."""

    peak: int
    to_device: int
    from_device: int


class _Estimate(NamedTuple):
    """The modelled seconds of a repeated call: in all, and for which each part is busy."""

    total: float
    compute: float
    link: float
    host: float  # its busiest thread
    to_device: int  # and its bytes
    from_device: int


class Plan(Tabular):
    """The steps of one call, and its figures. Arguments that are not buffers start off the device.

    A `cond` counts as its longest branch, and a `while_loop` as one turn. Times are estimates, from
    the rates in `hardware`.
    """

    def __init__(
        self,
        name: str,
        budget: int,
        hardware: Hardware,
        steps: Sequence[Step | FreeOp],
        figures: Sequence[Figures],
        *,
        peak_spilled_bytes: int,
        resident_seconds: float,
        estimate: Callable[[], _Estimate],
        find_min_budget: Callable[[], int],
        filling_lines: Callable[[], list[str]] = list,
    ) -> None:
        self.budget, self.hardware = budget, hardware
        self.steps = tuple(steps)
        self.peak_device_bytes = max(each.peak for each in figures)
        self.peak_spilled_bytes = peak_spilled_bytes
        self.bytes_to_device = sum(each.to_device for each in figures)
        self.bytes_from_device = sum(each.from_device for each in figures)
        self.resident_seconds = resident_seconds
        self._name, self._figures, self._find_min_budget = name, figures, find_min_budget
        self._estimate, self._filling_lines = functools.cache(estimate), filling_lines

    @property
    def seconds(self) -> float:
        """The modelled time of a call that finds on the device what the last one left there."""
        return self._estimate().total

    @functools.cached_property
    def min_budget(self) -> int:
        """The smallest budget that works. Finding it compiles the function cut that finely."""
        return self._find_min_budget()

    def _table(self) -> Table:
        work = list(
            zip((s for s in self.steps if isinstance(s, Step)), self._figures, strict=False)
        )
        rows = [
            (
                str(n),
                step.label,
                _manner(step),
                *map(format_size, (f.peak, f.to_device, f.from_device)),
            )
            for n, (step, f) in enumerate(work, 1)
        ]
        total, compute, link, host, up, down = self._estimate()
        limit = max((compute, "Compute"), (link, "The link"), (host, "The host"))[1]
        notes = [
            f"Peak {format_size(self.peak_device_bytes)}; {format_size(self.bytes_to_device)} to "
            f"the device, {format_size(self.bytes_from_device)} from it; at most "
            f"{format_size(self.peak_spilled_bytes)} spilled.",
            f"A repeated call uploads {format_size(up)} and downloads {format_size(down)}.",
            f"Estimates for {self.hardware.name}: {_duration(total)} for a repeated call, "
            f"{_duration(self.resident_seconds)} if everything fitted. {limit} is the limit: "
            f"{_duration(compute)} of compute, {_duration(link)} on the link, "
            f"{_duration(host)} on the host.",
        ]
        notes += _traffic(work) if len(work) > 1 else []
        notes += _recomputation([step for step, _ in work], self.hardware)
        notes += [
            f"A gradient that is nearly all zero is made to change every row at {line}, as "
            "momentum and weight decay do. To move only its rows, update them with .at[ids]."
            for line in self._filling_lines()[:1]
        ]
        known = vars(self).get("min_budget")
        notes.append(
            f"Smallest budget: {format_size(known, round_up=True) if known else 'see .min_budget'}."
        )
        steps = "1 step" if len(work) == 1 else f"{len(work):,} steps"
        return Table(
            f"Plan for {self._name} in a budget of {format_size(self.budget)}: {steps}",
            [">step", "work", "runs", ">peak", ">upload", ">download"],
            rows,
            notes,
            [figures.peak / self.budget for _, figures in work],
        )


def _traffic(work: Sequence[tuple[Step, Figures]]) -> list[str]:
    moved: Counter[str] = Counter()
    for step, figures in work:
        weights = _lines(step)
        for line, weight in weights.items():
            moved[line] += (figures.to_device + figures.from_device) * weight // weights.total()
    largest = [f"{format_size(n)} at {line}" for line, n in moved.most_common(_MOST_NAMED) if n]
    return [f"Most traffic: {'; '.join(largest)}."] * bool(largest)


def _lines(step: Step) -> Counter[str]:
    """The lines that a step's traffic is put down to, by the bytes that they read and give."""
    weights = Counter({step.line or step.label: 1})
    if isinstance(step, Compute):
        graph, producer = step.graph, step.graph.producers()
        crossing = {*graph.inputs, *graph.outputs}
        for op in (op for op in graph.ops if not op.free):
            if values := crossing.intersection((*sources(op, producer), *op.outputs)):
                weights[op.place or step.label] += sum(value.nbytes for value in values)
                crossing -= values
    return weights


def _recomputation(steps: Sequence[Step], hardware: Hardware) -> list[str]:
    found = list(_spared(steps, 1))
    sizes: Counter[str] = Counter()
    for each in found:
        sizes[f"{each.name} at {each.place}" if each.place else each.name] += each.nbytes
    if not sizes.total():
        return []
    names = "; ".join(name for name, nbytes in sizes.most_common(_MOST_NAMED) if nbytes)
    moving = 2 * sizes.total() / hardware.link_bandwidth
    return [
        f"Recomputed: {format_size(sizes.total())}, in {_duration(sum(x.seconds for x in found))}, "
        f"where storing and reloading it would take {_duration(moving)}. Most of it: {names}."
    ]


def _spared(steps: Sequence[Step], times: int) -> Iterator[Spared]:
    for step in steps:
        yield from (
            x._replace(nbytes=x.nbytes * times, seconds=x.seconds * times) for x in step.recomputes
        )
        for at, program in enumerate(step.programs):
            yield from _spared(
                program.work, times * (step.count if isinstance(step, Loop) and not at else 1)
            )


def _duration(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms")
    return f"{seconds * scale:.3g} {unit}"


def _manner(step: Step) -> str:
    if isinstance(step, Loop | Staged):
        return f"in {step.pieces:,} pieces"
    names = {
        Compute: "whole",
        While: "turn by turn",
        Branch: "one branch",
        Take: "by rows",
        Join: "on the host",
        Put: "in part",
    }
    return names.get(type(step), "as a view")


def plan(
    fn: Callable[..., Any],
    /,
    *args: Any,
    budget: int | str | None = None,
    device: Any = None,
    hardware: Any = _ABSENT,
    **kwargs: Any,
) -> Plan:
    """What `ab.jit(fn)(*args)` would do in `budget`. It compiles, but touches no data.

    Arguments may be buffers, arrays or `jax.ShapeDtypeStruct`s. To plan with static or donated
    arguments, pass the `ab.jit` or `ab.inplace` function. `device` may be a compile-only one.
    `hardware` is a name or a `Hardware`. It and `budget` default to those of the buffers' pool, or
    else of the device.

    >>> x = jax.ShapeDtypeStruct((2**20, 8192), np.float32)  # 32 GiB
    >>> plan = ab.plan(jnp.mean, x, hardware="T4")
    >>> plan.bytes_to_device // 2**30, plan.peak_device_bytes <= plan.budget
    (32, True)
    """
    jitted = fn if isinstance(fn, Jitted) else jit(fn)
    binding = jitted.binding
    if hardware is _ABSENT:
        hardware = None
    elif _takes_hardware(binding.function, len(args), hardware):
        kwargs["hardware"], hardware = hardware, None
    tree = binding.tree(args, kwargs)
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
    machine = hardware_for(hardware, first)
    nbytes = _budget(budget, first, machine)
    programs = binding.programs(
        tree, base, nbytes, Compiler(machine, is_for_plan=True), spill_dir=None
    )
    return _plan(programs, jax.tree.leaves(tree), nbytes, machine, moved=moved)


def _plan(
    programs: Programs, given: list[Any], budget: int, hardware: Hardware, *, moved: bool
) -> Plan:
    """`moved` says that it is for other devices than the buffers are on."""
    trace = programs.trace
    values = [given[at] for at in trace.stored + trace.plain] + trace.constants
    buffers = {at: x for at, x in enumerate(values) if isinstance(x, TPUTensorBuffer) and not moved}
    forms, uploads = list(map(Form, programs.inputs)), {}
    for at, (value, type) in enumerate(zip(values, programs.inputs, strict=True)):
        if at in buffers:
            value._check()
            forms[at], _, excerpt = route(value, type, trace.windows.get(trace.stored[at]), budget)
            is_resident = value._storage.array is not None
            nbytes = 0 if is_resident else forms[at].type.upload_bytes
            uploads[at if excerpt else value._storage] = nbytes
        else:
            uploads[at] = 0 if isinstance(value, int | float) else type.upload_bytes
    stored = tuple(forms[: len(trace.stored)])
    resident_seconds = programs.resident_seconds
    make = functools.partial(
        Plan,
        trace.name,
        budget,
        hardware,
        resident_seconds=resident_seconds,
        find_min_budget=functools.partial(programs.min_budget, stored),
    )
    if (whole := programs.whole(stored, budget)) is not None:
        ids = list(map(TensorId, range(len(values) + len(programs.outputs))))
        cost = Cost(whole.growth, whole.needs.donated, whole)
        step = Compute(
            tuple(ids[: len(values)]), tuple(ids[len(values) :]), trace.name, trace.graph, cost
        )
        up = sum(type.nbytes for type in programs.inputs[len(stored) :])
        link = up / hardware.link_bandwidth
        storages = {buffer._storage for buffer in buffers.values()}
        lowers = [(s.type.nbytes, s.disk or s.host) for s in storages]
        return make(
            [step],
            [Figures(whole.peak_bytes, sum(uploads.values()), 0)],
            peak_spilled_bytes=sum(nbytes for nbytes, lower in lowers if lower and lower.writable),
            estimate=lambda: _Estimate(resident_seconds + link, resident_seconds, link, 0, up, 0),
        )
    scheduler = programs.scheduler(programs.cut(budget))
    schedule = scheduler.schedule(_with_rows(scheduler, _start(programs, buffers, budget), buffers))
    first, work = Clock(scheduler, schedule), scheduler.program.work
    imagined = [type for at, type in enumerate(programs.inputs[: len(stored)]) if at not in buffers]
    return make(
        scheduler.program.steps,
        [
            Figures(schedule.peaks.get(at, 0), first.to_device[at], first.from_device[at])
            for at in range(len(work) or 1)
        ],
        peak_spilled_bytes=first.peak_spilled - sum(type.nbytes for type in imagined),
        # By the third call, what stays resident has settled.
        estimate=lambda: _estimate(repeated(scheduler, first, 2)),
        filling_lines=functools.partial(programs.filling_lines, budget),
    )


def _start(programs: Programs, buffers: dict[int, TPUTensorBuffer], budget: int) -> Start:
    """Any other array stands for a buffer on the host. Numbers and constants are the caller's."""
    trace = programs.trace
    viewed = {buffer._storage for buffer in buffers.values() if buffer._layout}
    found: dict[Storage | int, tuple[int, TensorType, Standing]] = {}
    arrays, layouts = [], []
    for at, type in enumerate(programs.inputs):
        layout, number = None, len(found)
        if (buffer := buffers.get(at)) is None:
            tier = Tier.HOST if at < len(trace.stored) else Tier.LENT
            entry = found[at] = number, type, Standing(tier=tier)
        else:
            storage = buffer._storage
            now = standing(storage, is_viewed=storage in viewed)
            entry = found.setdefault(storage, (number, storage.type, now))
            if buffer._layout is not None:
                layout = from_zero(raw_layout(buffer, trace.windows.get(trace.stored[at])))[0]
        arrays.append(entry[0])
        layouts.append(layout)
    types = tuple(type for _, type, _ in found.values())
    standings = tuple(each for _, _, each in found.values())
    host_room = min((buffer._pool.host_budget for buffer in buffers.values()), default=ENDLESS)
    return Start(budget, host_room, types, standings, tuple(arrays), tuple(layouts))


def _with_rows(scheduler: Scheduler, start: Start, buffers: dict[int, TPUTensorBuffer]) -> Start:
    def is_resident(row: Row) -> bool:
        stack = buffers[row.input]._storage if row.input in buffers else None
        found = stack.rows.get(row.number) if stack and stack.rows else None
        return bool(stack and found and found.array is not None and found.version == stack.version)

    kept = scheduler.kept_rows(start.arrays, start.layouts)
    return start._replace(rows=frozenset(filter(is_resident, kept)))


def _estimate(clock: Clock) -> _Estimate:
    streams, busy = clock.streams, clock.streams.busy
    host = max(busy[Stream.HOST], busy[Stream.READER], busy[Stream.WRITER])
    moved = clock.to_device.total(), clock.from_device.total()
    return _Estimate(streams.seconds, busy[Stream.COMPUTE], streams.link_seconds, host, *moved)


def _takes_hardware(function: Callable[..., Any], positional: int, value: object) -> bool:
    """Whether the keyword `hardware` is meant for the function rather than for `plan`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # some built-ins have no signature
        return False
    for at, parameter in enumerate(parameters):
        if parameter.name == "hardware":
            is_open = parameter.kind is parameter.POSITIONAL_OR_KEYWORD and at >= positional
            return is_open or parameter.kind is parameter.KEYWORD_ONLY
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return takes_any and value is not None and not is_hardware(value)


def _budget(given: int | str | None, device: Device, hardware: Hardware) -> int:
    """A default or a share is of the device's own memory, if that is the machine planned for."""
    is_rehearsal = hardware.accelerator and backend.is_host_memory(device)
    if backend.can_run(device) and not is_rehearsal and hardware == hardware_for(None, device):
        given = limits.default_budget(device, 0) if given is None else given
        return parse_size(given, "budget", lambda: limits.device_memory(device))
    given = limits.default_budget_on(hardware) if given is None else given
    return parse_size(given, "budget", lambda: limits.memory_on(hardware))
