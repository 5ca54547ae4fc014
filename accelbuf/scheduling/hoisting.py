"""Moves transfers earlier in a list, now that all that follows them is known."""

from collections import deque
from typing import NamedTuple

from accelbuf.scheduling.commands import (
    Branch,
    Command,
    Download,
    Finish,
    Register,
    Rename,
    Repeat,
    Run,
    Slice,
    Upload,
    While,
)

_BARRIERS = (Rename, Repeat, While, Branch)


class Line(NamedTuple):
    command: Command
    level: int  # the bytes held on each device once it has been issued


def hoisted(lines: list[Line], peak: int, room: int) -> list[Command]:
    return [line.command for line in _with_early_downloads(lines, room // 2)]


def _with_early_downloads(lines: list[Line], most_bytes: int) -> list[Line]:
    """An array that will be evicted starts down as soon as it exists.

    Its copy takes host memory from then on, so at most `most_bytes` are started ahead of need.
    """
    made: dict[Register, int] = {}
    finished: deque[tuple[int, int]] = deque()  # where the latest downloads end, and their bytes
    early: dict[int, list[Command]] = {}  # what goes after each line
    moved, floor, ahead = set(), -1, 0
    for at, (command, _) in enumerate(lines):
        if isinstance(command, _BARRIERS):
            floor = at
        elif isinstance(command, Run):
            made.update(dict.fromkeys(command.outputs, at))
        elif isinstance(command, Slice):
            made[command.target] = at
        elif isinstance(command, Upload):
            made.update((load.target, at) for load in command.loads)
        elif isinstance(command, Download) and command.tier is not None:
            assert isinstance(lines[at + 1].command, Finish)
            ahead += command.target.type.nbytes
            while finished and ahead > most_bytes:
                end, nbytes = finished.popleft()
                floor, ahead = max(floor, end), ahead - nbytes
            finished.append((at + 1, command.target.type.nbytes))
            early.setdefault(max(floor, made.get(command.source, -1)), []).append(command)
            moved.add(at)
    result = [Line(command, 0) for command in early.get(-1, ())]
    for at, line in enumerate(lines):
        if at not in moved:
            result.append(line)
        result += [Line(command, line.level) for command in early.get(at, ())]
    return result
