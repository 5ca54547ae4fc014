"""Moves transfers earlier in a finished list of commands, so that they overlap compute.

It changes only the order, so the same bytes move.
"""

import itertools
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from accelbuf.scheduling import commands as c
from accelbuf.scheduling.commands import Command, Register

_MOVABLE = (c.Run, c.Slice, c.Wait, c.Download, c.Finish, c.Free, c.Drop, c.Read, c.Shift, c.Locate)
_OUTSIDE_BUDGETS = 8  # weight of a download to disk, whose host staging no budget counts


class Line(NamedTuple):
    command: Command
    change: int  # the command's change to the bytes held on each device
    level: int  # the bytes held on each device after the command
    on_host: int


def with_early_downloads(lines: list[Line], most_bytes: int, host_room: int) -> list[Line]:
    """Moves each eviction's download up to just after the command that produces the array.

    The copy takes host memory from then on, so at most `most_bytes` are started ahead of need, and
    none before the host has room.
    """
    on_host = np.array([line.on_host for line in lines], np.int64)
    made: dict[Register, int] = {}
    waiting: deque[tuple[int, int]] = deque()  # (end line, weight) of the latest downloads
    placed: dict[int, list[Line]] = {-1: []}  # each line, and what has been moved to follow it
    floor, ahead = -1, 0
    for at, line in enumerate(lines):
        placed[at] = [line]
        match line.command:
            case c.Rename() | c.Repeat() | c.While() | c.Branch() | c.Patch():
                floor = at
            case c.Run(outputs=targets) | c.Drop(targets):
                made.update(dict.fromkeys(targets, at))
            case c.Slice(target=register):
                made[register] = at
            case c.Upload(loads):
                made.update((load.target, at) for load in loads)
            case c.Download(source, target, _, tier) if tier is not None:
                weight = target.type.nbytes * (1 if tier is c.Tier.HOST else _OUTSIDE_BUDGETS)
                ahead += weight
                while waiting and ahead > most_bytes:
                    end, nbytes = waiting.popleft()
                    floor, ahead = max(floor, end), ahead - nbytes
                waiting.append((at + 1, weight))  # the download's `Finish` is the next line
                after = max(floor, made.get(source, -1))
                if tier is c.Tier.HOST:
                    first = max(after, 0)
                    full = np.flatnonzero(on_host[first:at] > host_room - target.type.nbytes)
                    after = first + int(full[-1]) + 1 if full.size else after
                    on_host[max(after, 0) : at] += target.type.nbytes
                placed[after].append(placed[at].pop())
    return _leveled([line for group in placed.values() for line in group], lines)


def with_early_uploads(lines: list[Line], room: int, host_room: int) -> list[Line]:
    """Moves uploads ahead of steps, since an upload waits for every step dispatched before it.

    Where the host would dispatch several steps, wait for them all and then upload, the last step is
    moved behind the upload, if there is room for both. The upload then overlaps that step.
    """
    done: list[Line] = []
    start = 0  # the first line after the last upload, or after the last unmovable command
    for line in lines:
        done.append(line)
        if isinstance(line.command, c.Upload):
            window = done[start:]
            before, after = _divided(window)
            moved = _leveled(before + after, window) if after else window
            is_host_tight = line.on_host + room > host_room and _delays_a_drop(window, after)
            if max(each.level for each in moved) <= room and not is_host_tight:
                done[start:] = moved
                start = len(done) - len(after)
                continue
        if not isinstance(line.command, _MOVABLE):
            start = len(done)
    return done


def _delays_a_drop(lines: list[Line], late: list[Line]) -> bool:
    """Whether delaying the `late` lines puts a download before the `Drop` that makes its room."""
    drops = {id(line) for line in late if isinstance(line.command, c.Drop)}
    rest = itertools.dropwhile(lambda line: id(line) not in drops, lines)
    return any(isinstance(x := line.command, c.Download) and x.tier is c.Tier.HOST for line in rest)


def _divided(lines: list[Line]) -> tuple[list[Line], list[Line]]:
    """Splits lines that end in an upload into those that stay, and those to move after it."""
    commands = [line.command for line in lines]
    dispatches = [at for at, x in enumerate(commands) if isinstance(x, c.Run | c.Slice)]
    waits = [(at, x) for at, x in enumerate(commands) if isinstance(x, c.Wait)]
    if not (waits and dispatches and waits[-1][1].is_last and waits[-1][0] > dispatches[-1]):
        return lines, []
    last_wait, count = waits[-1][0], waits[-1][1].dispatches
    if len(dispatches) <= count:
        return lines, []
    before, after, late = lines[: dispatches[-count]], list[Line](), set[Register]()
    for at in range(dispatches[-count], len(lines)):
        touched = set(_touched(commands[at]))
        is_late = at in dispatches or at == last_wait or not late.isdisjoint(touched)
        # Delaying a download would delay the room that later uploads need.
        if is_late and isinstance(commands[at], c.Upload | c.Download):
            return lines, []
        (after if is_late else before).append(lines[at])
        late.update(touched if is_late else ())
    return before, after


def _leveled(lines: list[Line], original: list[Line]) -> list[Line]:
    level = original[0].level - original[0].change if original else 0
    return [Line(x, change, level := level + change, on_host) for x, change, _, on_host in lines]


def _touched(command: Command) -> Iterable[Register]:
    """The registers that a command reads or changes."""
    match command:
        case c.Run(_, inputs, outputs):
            found = [*inputs, *outputs]
        case c.Upload(loads):
            found = [r for target, part, _ in loads for r in (target, *_named(part))]
        case c.Slice(target, part) | c.Read(target, part):
            found = [target, *_named(part)]
        case c.Download(source, part, ticket):
            found = [source, ticket, *_named(part)]
        case c.Finish(ticket, _, source):
            found = [ticket, source]
        case c.Free(targets) | c.Drop(targets):
            found = list(targets)
        case c.Shift(target, source):
            found = [target, source]
        case c.Locate(target, source, counter):
            found = [target, source, counter]
        case _:
            found = []
    return filter(None, found)


def _named(part: c.Part) -> tuple[Register, ...]:
    return part.array, part.shift, part.rows
