"""What a schedule is made of.

Commands name registers. A register holds one value's copies: on the device, in a lower tier, or on
their way between. Register 0 stays empty, and the program's inputs come next.

After a branch or a loop whose course depends on data, a value may or may not have a certain copy.
So a command that would make a copy that exists, or remove one that does not, does nothing.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from accelbuf.layout.strided import Layout
from accelbuf.planning.ir.program import Compute
from accelbuf.tensor_type import TensorType

Register = int
NOTHING: Register = 0


class Tier(enum.Enum):
    """Where a value's copy off the device lies."""

    HOST = enum.auto()
    DISK = enum.auto()
    FILE = enum.auto()  # on disk since before the call, which does not change it
    CACHED = enum.auto()  # the same, with a copy on the host that can simply be dropped
    LENT = enum.auto()  # memory that is not the pool's
    TARGET = enum.auto()  # where the caller wants a result

    __hash__ = object.__hash__  # `Enum`'s own is Python code, and every call hashes a few hundred


class Part(NamedTuple):
    """The raw `layout` of the value in `array`, as a dense array of `type`.

    The layout is moved by the offset in register `shift`. With `rows`, it is the rows that were
    fetched into that register.
    """

    array: Register
    layout: Layout
    type: TensorType
    shift: Register = NOTHING
    rows: Register = NOTHING


# Between the tiers. `position` is that of the outermost step which the work is put down to.


class Read(NamedTuple):
    """Starts the host's share of an upload that is soon to come: reading, gathering, staging."""

    target: Register
    source: Part


class Load(NamedTuple):
    target: Register
    source: Part
    read_only: bool = False  # no step will overwrite this copy


class Upload(NamedTuple):
    loads: tuple[Load, ...]
    position: int


class Download(NamedTuple):
    """Starts to copy `source` into `target`. Given a `tier`, that is a new copy there."""

    source: Register
    target: Part
    ticket: Register
    tier: Tier | None
    position: int


class Finish(NamedTuple):
    """Waits for a download. If it is `durable`, also until it has been written."""

    ticket: Register
    durable: bool
    source: Register


class Blank(NamedTuple):
    """Makes an unwritten copy in `tier`."""

    target: Register
    type: TensorType
    tier: Tier


class Copy(NamedTuple):
    """Starts a copy between two values off the device."""

    source: Part
    target: Part


class Share(NamedTuple):
    """Gives `target` the very copy that `source` has off the device."""

    target: Register
    source: Register
    hands_over: bool = False  # it is the caller's state, and nothing needs the old values any more


class Recycle(NamedTuple):
    """Gives `target` the lower copy of `source`, to write over each part once it has been read."""

    target: Register
    source: Register


class Patch(NamedTuple):
    """Changes some fetched windows of a value off the device. See `program.Put`."""

    target: Register
    type: TensorType
    starts: Register
    windows: Register
    axes: tuple[int, ...]
    combine: str
    uploads: tuple[Register, ...]  # that may still be reading the old values


class Cache(NamedTuple):
    """From now on, what is read of this value's file stays on the host."""

    target: Register
    type: TensorType


class Uncache(NamedTuple):
    target: Register


class Free(NamedTuple):
    """Gives up device copies, which nothing is using any more."""

    targets: tuple[Register, ...]


class Drop(NamedTuple):
    """Gives up the copies off the device."""

    targets: tuple[Register, ...]


# On the device.


class Run(NamedTuple):
    """Dispatches a step."""

    step: Compute
    inputs: tuple[Register, ...]
    outputs: tuple[Register, ...]
    position: int


class Slice(NamedTuple):
    """Dispatches a copy of a part of an array of type `whole`. It may take `growth` bytes."""

    target: Register
    source: Part
    whole: TensorType
    growth: int


class Wait(NamedTuple):
    """Waits for the oldest `dispatches` that have not been waited for."""

    dispatches: int
    is_last: bool  # whether nothing else has been dispatched


# Positions, and what depends on data.


class Shift(NamedTuple):
    """Sets the offset of `target` to that of `source`, plus `by`."""

    target: Register
    source: Register
    by: int = 0


class Locate(NamedTuple):
    """Shifts to a loop's tile: the one that is `ahead` of the offset in `counter`."""

    target: Register
    source: Register
    counter: Register
    ahead: int
    starts: Sequence[int]
    stride: int


class Fetch(NamedTuple):
    """Waits for a few values, and brings them to the host."""

    target: Register
    source: Part
    position: int


class Seek(NamedTuple):
    """Shifts `target` by a fetched number of strides, clamped to between 0 and `most`."""

    target: Register
    number: Register
    most: int
    stride: int


class Rename(NamedTuple):
    """Moves what each of `sources` holds to its register in `targets`, all at once."""

    sources: tuple[Register, ...]
    targets: tuple[Register, ...]


class Repeat(NamedTuple):
    """Runs `body` so many times, with `between` after each but the last."""

    body: Sequence[Command]
    times: int
    between: Rename


class While(NamedTuple):
    """Runs `body` for as long as `test` fetches a true value into `flag`."""

    test: Sequence[Command]
    flag: Register
    body: Sequence[Command]
    counted: int  # the iterations that a plan counts


class Branch(NamedTuple):
    """Runs the branch whose number was fetched into `choice`."""

    choice: Register
    branches: tuple[Sequence[Command], ...]
    usual: int | None  # the one to count in a plan, if the planner knows their odds


class Refuse(NamedTuple):
    message: str


Command = (
    Read | Upload | Download | Finish | Blank | Copy | Share | Recycle | Patch | Cache | Uncache
    | Free | Drop | Run | Slice | Wait
    | Shift | Locate | Fetch | Seek | Rename | Repeat | While | Branch | Refuse
)  # fmt: skip
