"""`Plan`: the figures of one call, and how they are printed."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from accelbuf.hardware import Hardware
from accelbuf.planning.ir.graph import Recomputed, sources
from accelbuf.planning.ir.program import (
    Branch,
    Compute,
    DeviceLoop,
    FreeOp,
    Join,
    Loop,
    Put,
    Step,
    Take,
    While,
)
from accelbuf.render.table import Table, Tabular
from accelbuf.sizes import format_size

_MOST_NAMED = 3


class Figures(NamedTuple):
    """One step's peak device memory and its transfers, in bytes."""

    peak: int
    to_device: int
    from_device: int


class Estimate(NamedTuple):
    """A repeated call's modelled seconds, in total and per resource, and its traffic in bytes."""

    total: float
    compute: float
    link: float
    host: float = 0  # seconds for which the host's busiest thread works
    disk: float = 0
    to_device: int = 0
    from_device: int = 0
    from_disk: int = 0
    to_disk: int = 0
    peak_host: int = 0  # this and `peak_disk` cover the first calls too
    peak_disk: int = 0

    @property
    def limit(self) -> str:
        busy = {"Compute": self.compute, "The link": self.link}
        busy |= {"The host": self.host, "The disk": self.disk}
        return max(busy, key=busy.__getitem__)


class Plan(Tabular):
    """The steps of one call, and its figures. Arguments that are not buffers start off the device.

    Your `cond` counts as its longest branch, and a `while_loop` up to its counter's bound. If it
    has none, the figures are per iteration. Times are estimates, from the rates in `hardware`.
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
        open_ended: Sequence[str],
        estimate: Callable[[], Estimate],
        find_min_budget: Callable[[], int],
        filling_lines: Callable[[], list[str]] = list,
        remedy: Callable[[Estimate], str] = lambda estimate: "",
    ) -> None:
        self.budget, self.hardware = budget, hardware
        self.steps = tuple(steps)
        self.peak_device_bytes = max(each.peak for each in figures)
        self.peak_spilled_bytes = peak_spilled_bytes
        self.bytes_to_device = sum(each.to_device for each in figures)
        self.bytes_from_device = sum(each.from_device for each in figures)
        self.resident_seconds, self._open_ended = resident_seconds, open_ended
        self._name, self._figures, self._find_min_budget = name, figures, find_min_budget
        self._estimate, self._filling_lines = functools.cache(estimate), filling_lines
        self._remedy = functools.cache(remedy)

    @property
    def seconds(self) -> float:
        """The modelled time of a repeated call, which reuses what the last one left resident."""
        return self._estimate().total

    @property
    def bytes_from_disk(self) -> int:
        """The bytes that a repeated call reads from the user's files and the spill file."""
        return self._estimate().from_disk

    @property
    def bytes_to_disk(self) -> int:
        return self._estimate().to_disk

    @property
    def peak_host_bytes(self) -> int:
        """The most host memory that the call needs, its arguments included."""
        return self._estimate().peak_host

    @property
    def peak_disk_bytes(self) -> int:
        return self._estimate().peak_disk

    @functools.cached_property
    def min_budget(self) -> int:
        """The smallest budget that works. Finding it compiles the function for that budget."""
        return self._find_min_budget()

    def _verdict(self) -> list[str]:
        estimate, hardware = self._estimate(), self.hardware
        needs = [
            ("device memory", self.peak_device_bytes, hardware.memory_bytes),
            ("RAM", estimate.peak_host, hardware.host_bytes),
            ("disk", estimate.peak_disk, hardware.disk_bytes),
        ]
        amounts = [f"{format_size(nbytes)} of {what}" for what, nbytes, _ in needs]
        short = [f"{format_size(has)} of {what}" for what, n, has in needs if has and n > has]
        fits = f"does not fit {hardware.name}, which has {' and '.join(short)}"
        loops = " and ".join(self._open_ended[:_MOST_NAMED])
        per_iteration = f"Times and traffic are per iteration of the while_loop at {loops}."
        return [
            f"{self._name} {fits if short else f'fits {hardware.name}'}: it needs {amounts[0]}, "
            f"{amounts[1]} and {amounts[2]}.",
            f"A repeated call takes about {duration(estimate.total)}, against "
            f"{duration(self.resident_seconds)} if everything fitted. "
            f"{estimate.limit} is the limit.",
            *[per_iteration] * bool(self._open_ended),
            *filter(None, [self._remedy(estimate)]),
        ]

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
        estimate = self._estimate()
        notes = [
            f"The first call uploads {format_size(self.bytes_to_device)} and downloads "
            f"{format_size(self.bytes_from_device)}. It peaks at "
            f"{format_size(self.peak_device_bytes)}, and {format_size(self.peak_spilled_bytes)} "
            "spilled.",
            f"A repeated call uploads {format_size(estimate.to_device)} and downloads "
            f"{format_size(estimate.from_device)}. It reads {format_size(estimate.from_disk)} from "
            f"disk and writes {format_size(estimate.to_disk)}.",
            f"Estimates for {self.hardware.name}: {duration(estimate.compute)} of compute, "
            f"{duration(estimate.link)} on the link, {duration(estimate.host)} on the host"
            + (f", {duration(estimate.disk)} on the disk." if estimate.disk else "."),
        ]
        notes += _traffic(work) if len(work) > 1 else []
        notes += _recomputation([step for step, _ in work], self.hardware)
        notes += [
            f"A gradient that is nearly all zero is made to change every row at {line}, as "
            "momentum and weight decay do. To move only its rows, update them with .at[ids]."
            for line in self._filling_lines()[:1]
        ]
        known = vars(self).get("min_budget")
        least = format_size(known, round_up=True) if known else ".min_budget finds it"
        notes.append(f"Smallest budget: {least}.")
        steps = "1 step" if len(work) == 1 else f"{len(work):,} steps"
        return Table(
            f"Plan for {self._name} in a budget of {format_size(self.budget)}: {steps}",
            [">step", "work", "runs", ">peak", ">upload", ">download"],
            rows,
            notes,
            [figures.peak / self.budget for _, figures in work],
            lead=self._verdict(),
        )


def repeated_call(plan: Plan) -> Estimate:
    """The plan's full `Estimate`, of which `Plan` exposes only some fields."""
    return plan._estimate()  # noqa: SLF001


def _traffic(work: Sequence[tuple[Step, Figures]]) -> list[str]:
    moved: Counter[str] = Counter()
    for step, figures in work:
        weights = _lines(step)
        for line, weight in weights.items():
            moved[line] += (figures.to_device + figures.from_device) * weight // weights.total()
    largest = [f"{format_size(n)} at {line}" for line, n in moved.most_common(_MOST_NAMED) if n]
    return [f"Most traffic: {'; '.join(largest)}."] * bool(largest)


def _lines(step: Step) -> Counter[str]:
    """Weights for sharing a step's traffic among source lines: the bytes each reads and writes."""
    weights = Counter({step.line or step.label: 1})
    if isinstance(step, Compute):
        graph, producer = step.graph, step.graph.producers()
        crossing = {*graph.inputs, *graph.outputs}
        for op in (op for op in graph.ops if not op.remat):
            if values := crossing.intersection((*sources(op, producer), *op.outputs)):
                weights[op.place or step.label] += sum(value.nbytes for value in values)
                crossing -= values
    return weights


def _recomputation(steps: Sequence[Step], hardware: Hardware) -> list[str]:
    found = list(_recomputed(steps, 1))
    sizes: Counter[str] = Counter()
    for each in found:
        sizes[f"{each.name} at {each.place}" if each.place else each.name] += each.nbytes
    if not sizes.total():
        return []
    names = "; ".join(name for name, nbytes in sizes.most_common(_MOST_NAMED) if nbytes)
    moving = 2 * sizes.total() / hardware.link_bandwidth
    return [
        f"Recomputed: {format_size(sizes.total())}, in {duration(sum(x.seconds for x in found))}, "
        f"where storing and reloading it would take {duration(moving)}. Most of it: {names}."
    ]


def _recomputed(steps: Sequence[Step], times: int) -> Iterator[Recomputed]:
    for step in steps:
        yield from (
            x._replace(nbytes=x.nbytes * times, seconds=x.seconds * times) for x in step.recomputes
        )
        each = (step.iterations or 1) if isinstance(step, While) else 1
        for at, program in enumerate(step.programs):
            count = step.count if isinstance(step, Loop) and not at else each
            yield from _recomputed(program.work, times * count)


def duration(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms")
    return f"{seconds * scale:.3g} {unit}"


def _manner(step: Step) -> str:
    if isinstance(step, Loop | DeviceLoop):
        return f"in {step.tiles:,} tiles"
    names = {
        Compute: "whole",
        While: "an iteration at a time",
        Branch: "one branch",
        Take: "by rows",
        Join: "on the host",
        Put: "in part",
    }
    return names.get(type(step), "as a view")
