"""Guesses the memory of a run of operations, before the compiler is asked."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter

from accelbuf.planning.graph import Op, Value
from accelbuf.planning.splitting.axes import ELEMENTWISE, REDUCTIONS


class Lifetimes:
    """How often each value of some operations is used. Those to `keep` are used afterwards too."""

    def __init__(self, ops: Sequence[Op], keep: Collection[Value]) -> None:
        self.uses = Counter(value for op in ops for value in set(op.inputs))
        self.uses.update(set(keep))
        self.made = {value for op in ops for value in op.outputs}
        readers = {
            v for op in ops if op.name in ELEMENTWISE or op.name in REDUCTIONS for v in op.inputs
        }
        # XLA computes these inside their one reader, if both are in one program.
        self.fusible = {
            value
            for op in ops
            for value in op.outputs
            if (op.glued or op.name in ELEMENTWISE) and self.uses[value] == 1 and value in readers
        }


class Tally:
    """The running total of one step, as operations are added to it."""

    def __init__(
        self, lifetimes: Lifetimes, size: Callable[[Value], int] = attrgetter("nbytes")
    ) -> None:
        self._lifetimes, self._size = lifetimes, size
        self._seen: Counter[Value] = Counter()
        self._inside: set[Value] = set()
        self._live = self._solid = self._peak = 0
        self.inputs = 0
        self.streamed = 0  # inputs that no operation made: likely to be uploaded

    @property
    def need(self) -> int:
        return self.inputs + max(self._peak, self._live)

    def add(self, op: Op) -> None:
        uses, fusible = self._lifetimes.uses, self._lifetimes.fusible
        for value in op.outputs:
            if uses[value] and not op.glued:
                self._inside.add(value)
                self._live += self._size(value)
                self._solid += 0 if value in fusible else self._size(value)
            elif op.glued:
                self._seen[value] = 1 + uses[value]  # neither an input nor ever stored
        if op.name not in ELEMENTWISE:  # which may write over an operand that dies
            self._peak = max(self._peak, self._solid)
        for value in set(op.inputs):
            self._seen[value] += 1
            if value in self._inside:
                if self._seen[value] == uses[value]:
                    self._live -= self._size(value)
                    self._solid -= 0 if value in fusible else self._size(value)
            elif self._seen[value] == 1:
                self.inputs += self._size(value)
                self.streamed += 0 if value in self._lifetimes.made else self._size(value)


def operands(ops: Sequence[Op]) -> list[Value]:
    """What the operations read and do not make, in order of first use."""
    made = {value for op in ops for value in op.outputs}
    return list({v: None for op in ops for v in op.inputs if v not in made and v.literal is None})


def footprint(group: Sequence[Op]) -> int:
    """The least that one operation needs, with what is glued to it: its operands and results."""
    return sum(value.nbytes for value in operands(group) + group[-1].outputs)
