"""Suggests the one change that would speed a call up most, by planning each likely change."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax.sharding import Sharding

from accelbuf.buffers.packed_shape import PackedShape
from accelbuf.compat import backend
from accelbuf.dtypes import is_float, is_number
from accelbuf.layout.blocks import FORMATS
from accelbuf.memory import limits
from accelbuf.memory.budgets import Budgets
from accelbuf.run.binding import Binding, Tree
from accelbuf.run.plan_record import Estimate, duration
from accelbuf.run.programs import Programs
from accelbuf.run.tracing import Trace
from accelbuf.sizes import suggest_size

_WORTH_SAYING = 0.9  # a change is suggested only if it cuts the time to this fraction or less
_MOST_OF_CARD = 0.95  # the largest fraction of a device's memory that JAX can be told to take
_NEARLY_ALL = 0.95  # a larger budget is not tried if the current one is this fraction of it
_FEWEST_WEIGHTS = 3  # matrices needed to suggest quantising; fewer are more likely data


@dataclass(frozen=True)
class Job:
    """Everything that `ab.plan` needs to make a plan: function, arguments, devices and budgets."""

    binding: Binding
    tree: Tree
    base: Sharding
    budgets: Budgets
    has_pool: bool

    def programs(self) -> Programs:
        return self.binding.programs(
            self.tree, self.base, self.budgets, spill_dir=None, is_rehearsed=self.has_pool
        )

    def changed(self, **budgets: Any) -> "Job":
        return replace(self, budgets=self.budgets._replace(**budgets))


class _Change(NamedTuple):
    words: str
    job: Job
    least: float  # a lower bound on the call's seconds after the change
    calls: int = 1  # how many of the current calls one changed call replaces


def best(job: Job, programs: Programs, now: Estimate, planned: Callable[[Job], Estimate]) -> str:
    """Describes the best change, if any. Times are rough; a full search could only beat them.

    A change is skipped if it raises, as the user's function may when given other shapes or types.
    """
    disk = job.budgets.hardware.disk_bytes or limits.ENDLESS
    found, bar = "", now.total * _WORTH_SAYING
    for change in _changes(job, programs, now):
        with contextlib.suppress(Exception):
            if now.peak_disk > disk:
                if (then := planned(change.job)).peak_disk <= disk:
                    return (
                        f"To make it fit: {change.words}. A call then takes {duration(then.total)}."
                    )
            elif change.least < bar:
                seconds = change.job.programs().rough_seconds(programs.chosen)
                if seconds / change.calls < bar:
                    bar = seconds / change.calls * _WORTH_SAYING
                    found = (
                        f"What would help most: {change.words}. A call then takes "
                        f"{duration(seconds)}."
                    )
    return found


def _changes(job: Job, programs: Programs, now: Estimate) -> Iterator[_Change]:
    """Yields the changes to try, easiest first. A later one must be clearly faster to win."""
    hardware, least = job.budgets.hardware, programs.resident_seconds
    if programs.trace.updated and job.binding.atomic and now.to_disk:
        binding = replace(job.binding, atomic=False)
        yield _Change("ab.inplace(..., atomic=False)", replace(job, binding=binding), least)
    host = limits.default_host_budget_on(hardware)
    if now.from_disk and hardware.host_bytes and job.budgets.host < host * _WORTH_SAYING:
        yield _Change(f"host_budget={suggest_size(host)}", job.changed(host=host), least)
    yield from _larger_budgets(job, programs.estimated_whole, least)
    fastest = hardware.rate("float16")
    slow = [name for name in ("float32", "bfloat16") if hardware.rate(name) * 2 <= fastest]
    if slow and now.compute > now.total * (1 - _WORTH_SAYING):
        quick = replace(hardware, flops={**hardware.flops, **dict.fromkeys(slow, fastest)})
        if (floor := programs.seconds_on(quick)) < least * _WORTH_SAYING:
            yield _Change("multiplying in float16", job.changed(hardware=quick), floor)
    if now.limit != "Compute":
        yield from _larger_batch(job, programs, least)
    if now.to_device:
        yield from _four_bits(job, programs, least)


def _larger_budgets(job: Job, enough: int, least: float) -> Iterator[_Change]:
    hardware = job.budgets.hardware
    usual = limits.default_budget_on(hardware)
    if job.budgets.device < usual * _WORTH_SAYING:
        budget, how = min(usual, enough), ""
    else:
        larger = replace(hardware, allocator_share=max(hardware.allocator_share, _MOST_OF_CARD))
        budget = min(limits.default_budget_on(larger), enough)
        how = f", with {backend.memory_fraction_variable()}={_MOST_OF_CARD} set before JAX starts"
    if job.budgets.device < budget * _NEARLY_ALL:
        yield _Change(f"budget={suggest_size(budget)}{how}", job.changed(device=budget), least)


def _larger_batch(job: Job, programs: Programs, least: float) -> Iterator[_Change]:
    """Proposes doubling the batch, taken to be the last positional argument if that is small."""
    trace, last = programs.trace, len(job.tree[0]) - 1
    batch = {at: x.type for at, x in enumerate(trace.leaves) if x.argument == last and x.type}
    sizes = {type.shape[:1] for type in batch.values()}
    total = sum(type.nbytes for type in programs.inputs)
    if len(sizes) != 1 or () in sizes or sum(t.nbytes for t in batch.values()) * 8 > total:
        return
    ((size,),) = sizes
    doubled = {at: type.resized(0, 2 * size).struct() for at, type in batch.items()}
    words = f"a batch of {2 * size:,}, for half as many calls"
    yield _Change(words, _with_leaves(job, doubled), least, calls=2)


def _four_bits(job: Job, programs: Programs, least: float) -> Iterator[_Change]:
    """Proposes quantising the weights, taken to be the matrices of the largest read-only input."""
    trace, block = programs.trace, FORMATS["Q4_0"].size
    groups: dict[int | str, dict[int, Any]] = {}
    for position, at in enumerate(trace.stored):
        type = trace.leaves[at].type
        assert type is not None
        is_matrix = len(type.shape) > 1 and not type.shape[-1] % block and not type.element.format
        if is_matrix and is_float(type.element.dtype) and position not in programs.given:
            groups.setdefault(trace.leaves[at].argument, {})[at] = type
    weights = max(groups.values(), key=lambda g: sum(t.nbytes for t in g.values()), default={})
    nbytes = sum(type.nbytes for type in weights.values())
    is_trained = sum(type.nbytes for type in programs.outputs) * 2 > nbytes
    if len(weights) >= _FEWEST_WEIGHTS and not is_trained:
        packed = {at: PackedShape(type.shape, "Q4_0") for at, type in weights.items()}
        words = "four-bit weights, from ab.quantize(weight, 'Q4_0', pool)"
        yield _Change(words, _with_leaves(job, packed), least)


def of_shapes(job: Job, trace: Trace) -> Job:
    """Replaces the job's arrays with their shapes, so that a plan does not keep data alive."""
    values = jax.tree.leaves(job.tree)
    shapes = {
        at: PackedShape(type.shape, type.element.format) if type.element.format else type.struct()
        for at, (leaf, value) in enumerate(zip(trace.leaves, values, strict=True))
        if (type := leaf.type) is not None and not is_number(value)
    }
    return _with_leaves(job, shapes)


def _with_leaves(job: Job, new: dict[int, Any]) -> Job:
    leaves, structure = jax.tree.flatten(job.tree)
    return replace(
        job, tree=jax.tree.unflatten(structure, [new.get(*x) for x in enumerate(leaves)])
    )
