"""The commands that make up a schedule.

Commands name registers. A register holds one value's copies: on the device, in a lower tier, or in
transit. Register 0 stays empty, and the program's inputs come next.

After a data-dependent branch or loop, the scheduler cannot know which copies of a value exist. So a
command that would make a copy that exists, or remove one that does not, does nothing.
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
    FILE = enum.auto()  # on disk since before the call, and not changed by the call
    CACHED = enum.auto()  # like `FILE`, with a clean copy on the host that can be dropped
    LENT = enum.auto()  # memory that belongs to the caller or to another value
    TARGET = enum.auto()  # a destination that the caller gave in `out`

    __hash__ = object.__hash__  # `Enum.__hash__` is slow, and each call hashes hundreds of tiers


class Part(NamedTuple):
    """The region `layout` of the raw value in register `array`, read as a dense array of `type`.

    The offset in register `shift` is added to the layout. If `rows` is set, only the rows whose
    indices were fetched into that register are taken.
    """

    array: Register
    layout: Layout
    type: TensorType
    shift: Register = NOTHING
    rows: Register = NOTHING


# Transfers between tiers. `position` is the index of the outermost step that is charged for one.


class Read(NamedTuple):
    """Prefetches for a coming upload: starts the host's reading, gathering and staging."""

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
    """Starts to copy `source` off the device into `target`, allocating that in `tier` if given."""

    source: Register
    target: Part
    ticket: Register
    tier: Tier | None
    position: int


class Finish(NamedTuple):
    """Waits for a download to leave the device, and if `durable`, to be written to its tier."""

    ticket: Register
    durable: bool
    source: Register


class Blank(NamedTuple):
    """Allocates uninitialised space for `target` in `tier`."""

    target: Register
    type: TensorType
    tier: Tier


class Copy(NamedTuple):
    """Starts a copy between two values off the device."""

    source: Part
    target: Part


class Share(NamedTuple):
    """Makes `target` share the lower copy of `source`, without copying any data."""

    target: Register
    source: Register
    hands_over: bool = False  # `source` is the caller's state, whose old values are now dead


class Recycle(NamedTuple):
    """Reuses the lower copy of `source` for `target`, which overwrites each part after its read."""

    target: Register
    source: Register


class Patch(NamedTuple):
    """Writes fetched windows into a value's lower copy, in place. See `program.Put`."""

    target: Register
    type: TensorType
    starts: Register
    windows: Register
    axes: tuple[int, ...]
    combine: str
    uploads: tuple[Register, ...]  # views whose uploads may still be reading the old values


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
    """Releases the lower copies (host or disk) of `targets`."""

    targets: tuple[Register, ...]


# Commands that run on the device.


class Run(NamedTuple):
    """Dispatches a step."""

    step: Compute
    inputs: tuple[Register, ...]
    outputs: tuple[Register, ...]
    position: int


class Slice(NamedTuple):
    """Copies a part of a resident array of type `whole` on the device, using `growth` bytes."""

    target: Register
    source: Part
    whole: TensorType
    growth: int


class Wait(NamedTuple):
    """Waits for the oldest unfinished dispatches, as many as `dispatches`."""

    dispatches: int
    is_last: bool  # whether no dispatch is left running after this wait


# Offsets of views, and data-dependent control flow.


class Shift(NamedTuple):
    """Sets the offset of `target` to that of `source`, plus `by`."""

    target: Register
    source: Register
    by: int = 0


class Locate(NamedTuple):
    """Sets `target` to the offset of `source` plus that of tile number `counter + ahead`."""

    target: Register
    source: Register
    counter: Register
    ahead: int
    starts: Sequence[int]
    stride: int


class Fetch(NamedTuple):
    """Copies a small value, such as indices or a predicate, to the host and waits for it."""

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
    """Runs `body` `times` times, applying `between` after each iteration but the last."""

    body: Sequence[Command]
    times: int
    between: Rename


class While(NamedTuple):
    """Runs `body` for as long as `test` fetches a true value into `flag`."""

    test: Sequence[Command]
    flag: Register
    body: Sequence[Command]
    counted: int  # the number of iterations that `ab.plan` assumes


class Branch(NamedTuple):
    """Runs the branch whose number was fetched into `choice`."""

    choice: Register
    branches: tuple[Sequence[Command], ...]
    usual: int | None  # the branch that `ab.plan` assumes, if the branches' odds are known


class Refuse(NamedTuple):
    message: str


Command = (
    Read | Upload | Download | Finish | Blank | Copy | Share | Recycle | Patch | Cache | Uncache
    | Free | Drop | Run | Slice | Wait
    | Shift | Locate | Fetch | Seek | Rename | Repeat | While | Branch | Refuse
)  # fmt: skip
