"""Describes dynamic slices, updates, gathers and scatters alike: by a window and its starts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from accelbuf.dtypes import Shape
from accelbuf.planning.ir.folding import Array, Constants
from accelbuf.planning.ir.graph import Op
from accelbuf.planning.passes.canonical.runs import OUTSIDE
from accelbuf.planning.rules.splits import RULES
from accelbuf.planning.rules.splits.indexing import MODES, SCATTERS, Mode

READS = ("dynamic_slice", "gather")
WRITES = ("dynamic_update_slice", *SCATTERS)


class Access(NamedTuple):
    op: Op
    window: Shape  # the size of the slice along each axis of the indexed array
    indexed: Sequence[int]  # the axes that the indices give a start for, in the indices' order
    clamps: bool  # whether an out-of-bounds window is clamped, rather than filled in or dropped

    def starts(self, axis: int, constants: Constants) -> Array | None:
        """The windows' starts along `axis`, by iteration and index. None if not constant."""
        at, op = self.indexed.index(axis), self.op
        if op.name.startswith("dynamic"):
            found = constants.of(op.inputs[at - len(self.indexed)])
        else:
            found = constants.column(op.inputs[1], at)
        if found is None or found.dtype == np.uint64:
            return None
        found, last = found.astype(np.int64), op.inputs[0].shape[axis] - self.window[axis]
        for each in (a for a, size in enumerate(found.shape) if size > 1):
            if (found == (first := found.take([0], each))).all():
                found = first
        clamped = found.clip(0, last)
        return clamped if self.clamps else np.where(clamped == found, found, OUTSIDE)

    def starting(self, operands: Sequence[Any], axis: int, start: int) -> list[Any]:
        """The operands, with the indices changed so that each window has `start` along `axis`."""
        changed, at = list(operands), self.indexed.index(axis)
        if self.op.name.startswith("dynamic"):
            at -= len(self.indexed)
            changed[at] = np.array(start, self.op.inputs[at].dtype)
        else:
            is_own = np.arange(len(self.indexed)) == at
            changed[1] = jnp.where(is_own, np.array(start, self.op.inputs[1].dtype), operands[1])
        return changed


def access_of(op: Op) -> Access | None:
    """Describes an indexed read or write. None for other operations, or unsupported forms."""
    if op.name not in READS + WRITES or not RULES[op.name].params.issuperset(op.params):
        return None
    if op.inputs[0].type.element.is_key:
        return None
    if not all(value.type.size for value in op.inputs + op.outputs):
        return None
    if op.name.startswith("dynamic"):
        window = (op.outputs[0] if op.name in READS else op.inputs[1]).shape
        return Access(op, window, range(len(window)), True)
    numbers, mode = op.params["dimension_numbers"], op.params["mode"]
    if mode not in MODES:
        return None
    if op.name == "gather":
        indexed = list(map(int, numbers.start_index_map))
        return Access(op, op.params["slice_sizes"], indexed, mode != Mode.FILL_OR_DROP)
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = iter(op.inputs[2].shape[axis] for axis in numbers.update_window_dims)
    window = tuple(1 if axis in gone else next(sizes) for axis in range(len(op.inputs[0].shape)))
    indexed = list(map(int, numbers.scatter_dims_to_operand_dims))
    return Access(op, window, indexed, mode == Mode.CLIP)
