"""The commands so far, with the device memory that is held after each."""

from collections import defaultdict

from accelbuf.scheduling.commands import Command
from accelbuf.scheduling.hoisting import Line, hoisted


class Listing:
    def __init__(self, room: int) -> None:
        self._room = room
        self._lines: list[Line] = []
        self.level = self.peak = 0
        self.position = 0  # of the outermost step that is being scheduled
        self.peaks: defaultdict[int, int] = defaultdict(int)  # by that position

    def add(self, command: Command, change: int = 0) -> None:
        self.level += change
        self._lines.append(Line(command, self.level))
        if change > 0:
            self.note_level(self.position)

    def note_level(self, position: int) -> None:
        self.peak = max(self.peak, self.level)
        self.peaks[position] = max(self.peaks[position], self.level)

    def mark(self) -> int:
        return len(self._lines)

    def take(self, mark: int) -> list[Line]:
        """Removes the lines since `mark`, which `resume` can put back."""
        taken, self._lines[mark:] = self._lines[mark:], []
        return taken

    def resume(self, lines: list[Line]) -> None:
        self._lines += lines

    def close(self, mark: int) -> list[Command]:
        """Removes the lines since `mark`, and gives them as a finished list."""
        return hoisted(self.take(mark), self.peak, self._room)
