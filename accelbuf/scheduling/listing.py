"""The list of commands being built, with the device memory that is held after each command."""

from collections import defaultdict

from accelbuf.scheduling.commands import Command, Run
from accelbuf.scheduling.hoisting import Line, with_early_downloads, with_early_uploads


class Listing:
    def __init__(self, room: int, host_room: int) -> None:
        self._room, self._host_room = room, host_room
        self._lines: list[Line] = []
        self.level = self.on_host = 0
        self.position = 0  # the index of the outermost step that is being scheduled
        self.peaks: defaultdict[int, int] = defaultdict(int)  # peak bytes, by outermost step

    def add(self, command: Command, change: int = 0) -> None:
        self.level += change
        self._lines.append(Line(command, change, self.level, self.on_host))

    def add_since(self, command: Command, level: int) -> None:
        """Adds a loop or branch command. `level` is the device bytes that were held before it."""
        self._lines.append(Line(command, self.level - level, self.level, self.on_host))

    def restart(self, level: int) -> None:
        self.level = level
        self.peaks[self.position] = max(self.peaks[self.position], level)

    def mark(self) -> int:
        return len(self._lines)

    def take(self, mark: int) -> list[Line]:
        """Removes the lines since `mark`, which `resume` can put back."""
        taken, self._lines[mark:] = self._lines[mark:], []
        return taken

    def resume(self, lines: list[Line]) -> None:
        self._lines += lines

    def close(self, mark: int) -> list[Command]:
        """Removes the lines since `mark`, hoists their transfers, and returns their commands."""
        lines = with_early_downloads(self.take(mark), self._room // 2, self._host_room)
        lines, position = with_early_uploads(lines, self._room, self._host_room), self.position
        for command, _, level, _ in reversed(lines):  # uploads count towards the step after them
            position = command.position if isinstance(command, Run) else position
            self.peaks[position] = max(self.peaks[position], level)
        return [line.command for line in lines]
