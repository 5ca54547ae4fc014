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
from accelbuf.execution.dry_run import Figures, Imagined
from accelbuf.execution.executor import standing
from accelbuf.execution.schedule import Place, Schedule
from accelbuf.hardware import Hardware, hardware_for, is_hardware
from accelbuf.memory import limits
from accelbuf.memory.books.storage import Storage
from accelbuf.planning.costs import compute_seconds
from accelbuf.planning.graph import Spared, sources
from accelbuf.planning.program import (
    Branch,
    Compute,
    Cost,
    FreeOp,
    Join,
    Loop,
    Step,
    Take,
    TensorId,
    While,
)
from accelbuf.render.table import Table, Tabular
from accelbuf.run.compiler import Compiler
from accelbuf.run.jit import Jitted, jit
from accelbuf.run.programs import Form, Programs
from accelbuf.run.views import raw_layout, route
from accelbuf.sizes import format_size, parse_size
from accelbuf.tensor_type import local_devices, placement, spread

_MOST_NAMED = 3
_ABSENT: Any = object()  # None is a value that the function's own `hardware` may be given


class _Estimate(NamedTuple):
    """The modelled seconds of a repeated call: in all, and for which each part is busy."""

    total: float
    compute: float
    link: float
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
        figures: dict[Step | None, Figures],
        *,
        peak_spilled_bytes: int,
        resident_seconds: float,
        estimate: Callable[[], _Estimate],
        find_min_budget: Callable[[], int],
    ) -> None:
        self.budget, self.hardware = budget, hardware
        self.steps = tuple(steps)
        self.peak_device_bytes = max(each.peak for each in figures.values())
        self.peak_spilled_bytes = peak_spilled_bytes
        self.bytes_to_device = sum(each.to_device for each in figures.values())
        self.bytes_from_device = sum(each.from_device for each in figures.values())
        self.resident_seconds = resident_seconds
        self._name, self._figures, self._find_min_budget = name, figures, find_min_budget
        self._estimate = functools.cache(estimate)

    @property
    def seconds(self) -> float:
        """The modelled time of a call that finds on the device what the last one left there."""
        return self._estimate().total

    @functools.cached_property
    def min_budget(self) -> int:
        """The smallest budget that works. Finding it compiles the function cut that finely."""
        return self._find_min_budget()

    def _table(self) -> Table:
        work = [(step, self._figures[step]) for step in self.steps if isinstance(step, Step)]
        rows = [
            (
                str(n),
                step.label,
                _manner(step),
                *map(format_size, (f.peak, f.to_device, f.from_device)),
            )
            for n, (step, f) in enumerate(work, 1)
        ]
        total, compute, link, up, down = self._estimate()
        limit = "The link" if link > compute else "Compute"
        notes = [
            f"Peak {format_size(self.peak_device_bytes)}; {format_size(self.bytes_to_device)} to "
            f"the device, {format_size(self.bytes_from_device)} from it; at most "
            f"{format_size(self.peak_spilled_bytes)} spilled.",
            f"A repeated call uploads {format_size(up)} and downloads {format_size(down)}.",
            f"Estimates for {self.hardware.name}: {_duration(total)} for a repeated call, "
            f"{_duration(self.resident_seconds)} if everything fitted. {limit} is the limit: "
            f"{_duration(compute)} of compute, {_duration(link)} on the link.",
        ]
        notes += _traffic(work) if len(work) > 1 else []
        notes += _recomputation([step for step, _ in work], self.hardware)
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
    if isinstance(step, Loop):
        return f"in {step.pieces:,} pieces"
    names = {
        Compute: "whole",
        While: "turn by turn",
        Branch: "one branch",
        Take: "by rows",
        Join: "on the host",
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
    `hardware` is a name or a `Hardware`; by default that of the buffers' pool, or of the device.

    >>> x = jax.ShapeDtypeStruct((2**20, 8192), np.float32)  # 32 GiB
    >>> plan = ab.plan(jnp.mean, x, hardware="T4")
    >>> plan.bytes_to_device // 2**30, plan.peak_device_bytes <= plan.budget
    (32, True)
    """
    binding = (fn if isinstance(fn, Jitted) else jit(fn)).binding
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
    if hardware is None and buffer is not None and not moved:
        hardware = buffer._pool.hardware
    machine = hardware_for(hardware, first)
    nbytes = _budget(budget, first, machine)
    programs = binding.programs(tree, base, nbytes, Compiler(machine), spill_dir=None)
    return _plan(programs, jax.tree.leaves(tree), nbytes, machine, moved=moved)


def _plan(
    programs: Programs, given: list[Any], budget: int, hardware: Hardware, *, moved: bool
) -> Plan:
    """`moved` says that it is for other devices than the buffers are on."""
    trace = programs.trace
    values = [given[at] for at in trace.stored + trace.plain] + trace.constants
    arrays: dict[Storage, Imagined] = {}
    places, forms, uploads, lent = [], [], {}, []
    for position, (value, type) in enumerate(zip(values, programs.inputs, strict=True)):
        if isinstance(value, TPUTensorBuffer) and not moved:
            value._check()
            window = trace.windows.get(trace.stored[position])
            array = arrays.setdefault(value._storage, _imagined(value._storage))
            places.append(Place(array, value._layout and raw_layout(value, window)))
            form, _, excerpt = route(value, type, window, budget)
            uploads[position if excerpt else array] = (
                0 if array.resident else form.type.upload_bytes
            )
        else:
            places.append(Place(Imagined(type)))
            form = Form(type)
            uploads[position] = 0 if isinstance(value, int | float) else type.upload_bytes
            lent += [places[-1].array] * (position >= len(trace.stored))
        forms.append(form)

    stored = tuple(forms[: len(trace.stored)])
    resident_seconds = hardware.call_seconds + compute_seconds(trace.graph, hardware)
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
        up = sum(array.type.nbytes for array in lent)
        link = up / hardware.link_bandwidth
        return make(
            [step],
            {step: Figures(whole.peak_bytes, sum(uploads.values()))},
            peak_spilled_bytes=sum(a.type.nbytes for a in arrays.values() if a.spilled),
            estimate=lambda: _Estimate(resident_seconds + link, resident_seconds, link, up, 0),
        )
    schedule = programs.schedule(programs.cut(budget))
    first = schedule.rehearse(budget, places)
    return make(
        schedule.program.steps,
        first.steps,
        peak_spilled_bytes=first.peak_spilled,
        estimate=lambda: _repeated(schedule, budget, places, lent),
    )


def _imagined(storage: Storage) -> Imagined:
    lower = storage.disk or storage.host
    spilled = lower is not None and lower.writable
    return Imagined.of(storage.type, standing(storage), spilled=spilled)


def _repeated(
    schedule: Schedule, budget: int, places: list[Place], lent: list[Imagined]
) -> _Estimate:
    """The third call. By then what stays resident has settled; what was `lent` never stays."""
    for _ in range(2):
        for array in lent:
            array.resident = False
        run = schedule.rehearse(budget, places)
    streams, steps = run.streams, run.steps.values()
    moved = sum(step.to_device for step in steps), sum(step.from_device for step in steps)
    compute = min(streams.compute_seconds, streams.seconds)  # a short call's cost may be hidden
    return _Estimate(streams.seconds, compute, streams.link_seconds, *moved)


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
