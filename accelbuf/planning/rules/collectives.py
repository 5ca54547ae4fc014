"""Estimates the traffic between the devices of a mesh, for the cost model."""

from typing import Any

from accelbuf.planning.ir.graph import Op
from accelbuf.planning.ir.primitives import CONTROL
from accelbuf.planning.rules.splits import true_tilings
from accelbuf.tensor_type import axis_names


def exchanged(op: Op) -> float:
    """The bytes that each device sends in the collectives that XLA has to add for an operation.

    An operand's sharded axis costs nothing if it becomes an equally sharded axis of a result. If it
    is reduced, the partial results are exchanged. Otherwise the operand is all-gathered.
    """
    sharded = [at for at, v in enumerate(op.inputs) if v.type.is_sharded and any(v.type.spec)]
    if not sharded or op.name in CONTROL or not (tilings := true_tilings(op)):
        return 0
    kept = {name for v in op.outputs for entry in v.type.spec for name in axis_names(entry)}
    gathered, summed = 0.0, dict[Any, float]()
    for at, value in ((at, op.inputs[at]) for at in sharded):
        for axis, entry in enumerate(value.type.spec):
            others = value.type.shards(entry) - 1
            along = [w for w in tilings if others and (r := w.inputs[at]) and r.axis == axis]
            made = (
                pair for tiling in along for pair in zip(op.outputs, tiling.outputs, strict=True)
            )
            specs = [None if to is None else (result.type.spec[to],) for result, to in made]
            peers = (
                pair for tiling in along for pair in zip(op.inputs, tiling.inputs, strict=True)
            )
            if None in specs and all(v.type.spec[r.axis] == entry for v, r in peers if r):
                share = others if kept.issuperset(axis_names(entry)) else 2 * others / (others + 1)
                summed[entry] = share * sum(result.nbytes for result in op.outputs)
            elif (entry,) not in specs:
                gathered += others * value.nbytes
    return gathered + sum(summed.values())
