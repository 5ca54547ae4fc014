"""The registry of decompositions, by primitive name."""

from collections.abc import Callable
from typing import NamedTuple

from accelbuf.planning.ir.graph import Function, Op
from accelbuf.planning.rules.costs import Costs

Chooser = Callable[[Op, Costs], Function | None]
"""Gives the function to run in place of an operation, or None if it has none for this one."""


class Decomposition(NamedTuple):
    choose: Chooser
    params: frozenset[str]  # the primitive's parameters that the decomposition understands


DECOMPOSITIONS: dict[str, Decomposition] = {}


def decomposition(*names: str, params: str = "") -> Callable[[Chooser], Chooser]:
    def enter(choose: Chooser) -> Chooser:
        DECOMPOSITIONS.update(
            dict.fromkeys(names, Decomposition(choose, frozenset(params.split())))
        )
        return choose

    return enter
