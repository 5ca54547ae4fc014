"""Memory and transfers over time, as a plot or as a trace for Perfetto."""

import io
import json
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from accelbuf.sizes import MiB, format_size

_TRANSFERS = {"upload": "#4285f4", "download": "#e8710a", "spill": "#9334e6"}
_ROWS = {"compute": "#188038", **_TRANSFERS}
_TIERS = {"device": "#4285f4", "host": "#e8710a", "disk": "#9334e6"}


class Event(NamedTuple):
    """One entry of a timeline, in `time.perf_counter()` seconds, with each tier's bytes at its end.

    A "run" is the handing of a call to the device. Its "compute" lasts for as long as the device
    was seen to be working on it.
    """

    kind: str  # "run", "compute", "upload", "download", "spill" or "free"
    name: str
    start: float
    end: float
    nbytes: int
    device_bytes: int
    host_bytes: int
    disk_bytes: int


@dataclass(frozen=True, repr=False)
class Timeline:
    budget: int
    events: tuple[Event, ...]

    def plot(self) -> Any:
        """A matplotlib figure: each tier's memory against the budget, compute and transfers."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 4), layout="constrained", facecolor="white")
        memory, moves = figure.subplots(2, sharex=True, height_ratios=(5, 2))
        origin = min((event.start for event in self.events), default=0.0)
        samples = [event for event in self.events if event.kind != "compute"]
        times = [event.end - origin for event in samples]
        for tier, colour in _TIERS.items():
            sizes = [getattr(event, f"{tier}_bytes") / MiB for event in samples]
            if tier == "device" or any(sizes):
                memory.step(times, sizes, where="post", color=colour, label=tier, linewidth=1.2)
        memory.axhline(
            self.budget / MiB, color="#d93025", linestyle="--", linewidth=1, label="budget"
        )
        memory.set(ylabel="MiB", ylim=(0, None))
        memory.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False)
        for row, (kind, colour) in enumerate(_ROWS.items()):
            spans = [(e.start - origin, e.end - e.start) for e in self.events if e.kind == kind]
            moves.broken_barh(spans, (row - 0.35, 0.7), color=colour, linewidth=0.3)
        labels = ["compute", *(f"{kind}, {self._total(kind)}" for kind in _TRANSFERS)]
        moves.set_yticks(range(len(_ROWS)), labels)
        moves.set(xlabel="seconds", ylim=(len(_ROWS) - 0.5, -0.5))
        for axes in (memory, moves):
            axes.spines[["top", "right"]].set_visible(False)
        return figure

    def export(self, path: str | PathLike[str]) -> None:
        """Writes a JSON trace that ui.perfetto.dev and chrome://tracing open."""
        origin = min((event.start for event in self.events), default=0.0)
        lanes = {kind: lane for lane, kind in enumerate(("run", *_ROWS, "free"), 1)}
        trace: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": lane, "args": {"name": kind}}
            for kind, lane in lanes.items()
        ]
        for event in self.events:
            start, end = ((time - origin) * 1e6 for time in (event.start, event.end))
            tiers = {tier: getattr(event, f"{tier}_bytes") for tier in _TIERS}
            span = {
                "ph": "X",
                "name": event.name,
                "cat": event.kind,
                "ts": start,
                "dur": end - start,
            }
            trace.append(
                {**span, "pid": 1, "tid": lanes[event.kind], "args": {"bytes": event.nbytes}}
            )
            counters = {**tiers, "budget": self.budget}
            if event.kind != "compute":
                trace.append({"ph": "C", "name": "bytes", "pid": 1, "ts": end, "args": counters})
        Path(path).expanduser().write_text(json.dumps({"traceEvents": trace}), encoding="utf-8")

    def _total(self, kind: str) -> str:
        return format_size(sum(event.nbytes for event in self.events if event.kind == kind))

    def __repr__(self) -> str:
        totals = ", ".join(f"{kind} {self._total(kind)}" for kind in _TRANSFERS)
        return f"Timeline({len(self.events):,} events: {totals})"

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.plot().savefig(image, format="png", dpi=100)
        return image.getvalue()
