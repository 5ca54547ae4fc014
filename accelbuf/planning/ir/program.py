"""A `Program`, the planner's output: a list of steps that read and write `TensorId`s."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from accelbuf.errors import UsageError
from accelbuf.planning.ir.graph import Graph, Recomputed
from accelbuf.tensor_type import TensorType


@dataclass(frozen=True, slots=True)
class TensorId:
    """Names a tensor of a tape or a plan. `int(id)` is its index there."""

    index: int
    owner: int = 0  # identifies the tape that the tensor belongs to; 0 in a plan

    def __index__(self) -> int:
        return self.index

    def __repr__(self) -> str:
        return f"TensorId({self.index})"


class FreeOp:
    """Frees `targets` once the values in `after` have been produced.

    Both are trees of buffers, or `TensorId`s in a tape or a plan.
    """

    __slots__ = ("after", "targets")

    def __init__(self, *targets: Any, after: Any = ()) -> None:
        self.targets = targets
        self.after = tuple(after) if type(after) in (tuple, list) else (after,)

    def run_on_device(self) -> bool:
        """Waits for `after`, then frees. If a value in `after` failed, nothing is freed."""
        targets, after = jax.tree.leaves(self.targets), jax.tree.leaves(self.after)
        if any(isinstance(leaf, TensorId) for leaf in targets + after):
            raise UsageError("Only its tape can free a TensorId. Call tape.free(*ids, after=...).")
        for value in after:
            if hasattr(value, "block_until_ready"):
                value.block_until_ready()
        for target in targets:
            if hasattr(target, "device_buffer") and hasattr(target, "free"):
                target.free()
        return True

    def __repr__(self) -> str:
        after = f", after={self.after!r}" if self.after else ""
        return f"FreeOp({', '.join(map(repr, self.targets))}{after})"


@dataclass(frozen=True, eq=False)
class Step:
    inputs: tuple[TensorId, ...]
    outputs: tuple[TensorId, ...]
    label: str  # the step's main operation, and its place in the user's code
    line: str = field(default="", kw_only=True)  # the place in the user's code, without the name
    recomputes: tuple[Recomputed, ...] = field(default=(), kw_only=True, repr=False)

    @property
    def programs(self) -> Sequence[Program]:
        return ()


@dataclass(frozen=True)
class Cost:
    """The memory that a compiled step takes on each device, beyond its inputs."""

    growth: int
    donated: tuple[int, ...]  # positions of the inputs whose memory is reused for outputs
    compiled: Any = None


@dataclass(frozen=True, eq=False)
class Compute(Step):
    """A step that is one call of a compiled XLA program."""

    graph: Graph = field(repr=False)
    cost: Cost = field(repr=False)

    @property
    def peak_bytes(self) -> int:
        return sum(value.nbytes for value in self.graph.inputs) + self.cost.growth


@dataclass(frozen=True, eq=False)
class DeviceLoop(Compute):
    """A loop over tiles that XLA runs, since its operands and results all fit."""

    tiles: int


class Tiles(NamedTuple):
    """Where each tile of an array starts on `axis`. The loop body's types give the tile size.

    An input's tiles may overlap, or repeat. An output's cover it exactly.
    """

    axis: int
    starts: Sequence[int]


@dataclass(frozen=True, eq=False)
class Loop(Step):
    """Runs a body on each tile of some inputs, and writes its results side by side.

    The first inputs and outputs are carried from one tile to the next.
    """

    body: Program = field(repr=False)
    last: Program | None = field(repr=False)  # the body for a shorter last tile, if there is one
    count: int  # the number of full-sized tiles
    carried: int
    reads: tuple[Tiles | None, ...] = field(repr=False)  # for each uncarried input; None if whole
    writes: tuple[Tiles, ...] = field(repr=False)
    reverse: bool

    @property
    def tiles(self) -> int:
        return self.count + (self.last is not None)

    @property
    def programs(self) -> Sequence[Program]:
        return (self.body,) if self.last is None else (self.body, self.last)


@dataclass(frozen=True, eq=False)
class While(Step):
    """A `while` loop. Its inputs are the predicate's constants, the body's, then the carry."""

    test: Program = field(repr=False)
    body: Program = field(repr=False)
    iterations: int | None  # the bound on the trip count, if one is known

    @property
    def programs(self) -> Sequence[Program]:
        return self.test, self.body


@dataclass(frozen=True, eq=False)
class Branch(Step):
    """A `cond`: the first input picks a program, which runs on the remaining inputs."""

    branches: tuple[Program, ...] = field(repr=False)
    odds: tuple[float, ...]  # the probability of each branch; empty if unknown

    @property
    def programs(self) -> Sequence[Program]:
        return self.branches


@dataclass(frozen=True, eq=False)
class Select(Step):
    """A view of the first input: sliced by `index`, or else from starts in the other inputs."""

    index: tuple[slice, ...] | None


@dataclass(frozen=True, eq=False)
class Reshape(Step):
    """Gives its input the shape of its output, as a view if strides can express that."""


@dataclass(frozen=True, eq=False)
class Join(Step):
    """Concatenates its inputs along `axis`, into a new array off the device."""

    axis: int


@dataclass(frozen=True, eq=False)
class Refuse(Step):
    """Stands in for a `cond` branch that does not fit the budget. Running it raises `message`."""

    message: str


@dataclass(frozen=True, eq=False)
class Take(Step):
    """Gathers rows of the first input, as `first.at[second].get(mode="clip")` does."""


@dataclass(frozen=True, eq=False)
class Put(Step):
    """Updates windows of the first input. The other inputs are the windows' starts and values.

    See `rules.updates.Update`.
    """

    axes: tuple[int, ...]
    combine: str
    kernel: Compute | None = field(repr=False)  # the update as compiled code, if the array fits


class Row(NamedTuple):
    """One layer of an input that stacks layers on its first axis, or a band of an input's rows."""

    input: int  # the position of the whole array among the inputs
    number: int
    height: int = 0  # the rows in a band; 0 for a single layer, which drops the first axis


class Program:
    """Steps in order, with a `FreeOp` after each value's last use."""

    rows: tuple[Row, ...] = ()  # the layers or bands that the outermost program's last inputs are

    def __init__(
        self,
        inputs: Sequence[TensorId],
        work: Sequence[Step],
        outputs: Sequence[TensorId],
        types: Sequence[TensorType],
        consumed: frozenset[TensorId],
    ) -> None:
        self.inputs, self.outputs, self.types = tuple(inputs), tuple(outputs), tuple(types)
        self.work = list(work)  # the steps without the `FreeOp`s
        # Record when each value is next needed, as a position in `work`. A program is likely to run
        # again, so after its last use an input is next needed at its first use in the next run.
        count = len(work)
        first = {id: at for at, step in reversed(list(enumerate(work))) for id in step.inputs}
        upcoming = {id: count + first.get(id, count) for id in inputs if id not in consumed}
        upcoming.update((id, 2 * count) for id in outputs if id not in upcoming)
        needed = set(outputs)
        steps: list[Step | FreeOp] = []
        self.next_use: dict[Step, dict[TensorId, int]] = {}
        self.last_use: dict[Step, tuple[TensorId, ...]] = {}
        for at, step in reversed(list(enumerate(work))):
            touched = dict.fromkeys(step.inputs + step.outputs)
            self.next_use[step] = {id: upcoming.get(id, 3 * count) for id in touched}
            self.last_use[step] = dying = tuple(id for id in touched if id not in needed)
            steps += [FreeOp(*dying, after=step.outputs), step] if dying else [step]
            upcoming.update((id, at) for id in step.inputs)
            needed.update(step.inputs)
        self.first_use = [upcoming.get(id, 3 * count) for id in inputs]
        self.unused = tuple(id for id in inputs if id not in needed)
        self.steps = tuple(reversed(steps))

    @functools.cached_property
    def direct(self) -> set[TensorId]:
        """The outputs that a loop writes tile by tile, and that no step of this program reads."""
        read = {id for step in self.work for id in step.inputs}
        loops = (step for step in self.work if isinstance(step, Loop))
        written = (id for loop in loops for id in loop.outputs[loop.carried :])
        return {id for id in written if id not in read and self.outputs.count(id) == 1}

    @property
    def refuses(self) -> bool:
        return any(isinstance(step, Refuse) for step in self.steps)

    def computes(self) -> Iterator[Compute]:
        for step in self.work:
            if isinstance(step, Compute):
                yield step
            for program in step.programs:
                yield from program.computes()
