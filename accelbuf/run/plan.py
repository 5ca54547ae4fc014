"""`ab.plan`: what `ab.jit` would do, from shapes alone."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.compat import backend
from accelbuf.compat.backend import Device
from accelbuf.execution.dry_run import DryRun, Figures, Imagined
from accelbuf.execution.walk import Walk
from accelbuf.hardware import Hardware, hardware_for, is_hardware
from accelbuf.memory import limits
from accelbuf.planning.program import (
    Branch,
    Compute,
    Cost,
    FreeOp,
    Loop,
    Step,
    Take,
    TensorId,
    While,
)
from accelbuf.render.table import Table, Tabular
from accelbuf.run.call import imagined, make_cells
from accelbuf.run.compiler import Compiler
from accelbuf.run.jit import Jitted, jit
from accelbuf.run.programs import Form
from accelbuf.run.views import raw_layout, route
from accelbuf.sizes import format_size, parse_size
from accelbuf.tensor_type import local_devices, placement, spread

_ABSENT: Any = object()  # None is a value that the function's own `hardware` may be given


class Plan(Tabular):
    """The steps of one call, and its figures. Arguments that are not buffers start off the device.

    A `cond` counts as its longest branch, and a `while_loop` as one turn.
    """

    def __init__(
        self,
        name: str,
        budget: int,
        steps: Sequence[Step | FreeOp],
        figures: dict[Step | None, Figures],
        find_min_budget: Callable[[], int],
    ) -> None:
        self.budget = budget
        self.steps = tuple(steps)
        self.peak_device_bytes = max(each.peak for each in figures.values())
        self.bytes_to_device = sum(each.to_device for each in figures.values())
        self.bytes_from_device = sum(each.from_device for each in figures.values())
        self._name, self._figures, self._find_min_budget = name, figures, find_min_budget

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
        notes = [
            f"Peak {format_size(self.peak_device_bytes)}; {format_size(self.bytes_to_device)} to "
            f"the device, {format_size(self.bytes_from_device)} from it."
        ]
        if len(work) > 1:
            step, most = max(work, key=lambda item: item[1].to_device + item[1].from_device)
            moved = format_size(most.to_device + most.from_device)
            notes.append(f"Most traffic: {moved}, for {step.label}.")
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


def _manner(step: Step) -> str:
    if isinstance(step, Loop):
        return f"in {step.pieces:,} pieces"
    names = {Compute: "whole", While: "turn by turn", Branch: "one branch", Take: "by rows"}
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
    programs = binding.programs(tree, base, nbytes, Compiler(machine), planning=True)
    trace = programs.trace

    given = jax.tree.leaves(tree)
    values = [given[at] for at in trace.stored + trace.plain] + trace.constants
    arrays: dict[Any, Imagined] = {}
    places, forms, uploads = [], [], {}
    for position, (value, type) in enumerate(zip(values, programs.inputs, strict=True)):
        if isinstance(value, TPUTensorBuffer) and not moved:
            value._check()
            window = trace.windows.get(trace.stored[position])
            array = arrays.setdefault(value._storage, imagined(value._storage))
            places.append((array, value._layout and raw_layout(value, window)))
            form, _, excerpt = route(value, type, window, nbytes)
            uploads[position if excerpt else array] = (
                0 if array.resident else form.type.upload_bytes
            )
        else:
            fixed = trace.graph.inputs[position].fixed
            places.append((Imagined(type, resident=fixed, pinned=fixed), None))
            form = Form(type)
            uploads[position] = 0 if fixed or isinstance(value, int | float) else type.upload_bytes
        forms.append(form)

    stored = tuple(forms[: len(trace.stored)])
    least = functools.partial(programs.min_budget, stored)
    if (whole := programs.whole(stored, nbytes)) is not None:
        ids = list(map(TensorId, range(len(values) + len(programs.outputs))))
        cost = Cost(whole.growth, whole.needs.donated, whole)
        step = Compute(
            tuple(ids[: len(values)]), tuple(ids[len(values) :]), trace.name, trace.graph, cost
        )
        figures = Figures(whole.peak_bytes, sum(uploads.values()))
        return Plan(trace.name, nbytes, [step], {step: figures}, least)
    program, dry_run = programs.cut(nbytes), DryRun()
    cells, inputs = make_cells(places, programs.inputs, lambda array: array)
    Walk(dry_run, nbytes, cells).run(program, inputs)
    return Plan(trace.name, nbytes, program.steps, dry_run.steps, least)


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
    if backend.can_run(device) and hardware == hardware_for(None, device):
        given = limits.default_budget(device, 0) if given is None else given
        return parse_size(given, "budget", lambda: limits.device_memory(device))
    given = limits.default_budget_on(hardware) if given is None else given
    return parse_size(given, "budget", lambda: limits.memory_on(hardware))
