"""Merges equal operations, folds what XLA would, and marks what is rematerialised."""

import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
from jax import lax

from accelbuf.planning.ir import primitives
from accelbuf.planning.ir.folding import Constants
from accelbuf.planning.ir.graph import Graph, Op, Value, identity
from accelbuf.planning.ir.keys import literal_key, operation_key
from accelbuf.planning.ir.nodes import Node
from accelbuf.planning.passes.ordering import tells_layers_apart
from accelbuf.planning.rules.splits import RULES

# Rematerialised along with a block format's decoding: any result is larger than the packed form.
_KEEPS_DECODING = {"convert_element_type", "transpose"}
_MOST_REMADE = 16  # most operations that may be rerun to rematerialise one value
_LEAST_MASK = 2**20  # a mask with at least this many elements is rematerialised, not stored
_MOST_FOLDED = 32  # most elements in an index array that is constant-folded while planning

_KEEP_ZERO = {"broadcast_in_dim", "convert_element_type", "neg", "reshape", "transpose"}
_OPAQUE = primitives.CONTROL | primitives.KERNELS

_known = weakref.WeakKeyDictionary[Graph, Graph]()  # a cache: a search's candidates share graphs


def simplified(graph: Graph) -> Graph:
    if (found := _known.get(graph)) is None:
        plain = with_known_starts(without_zeros(graph.rewritten(_without_empty_parts)))
        found = _known[graph] = with_remat_marked(_merged(plain).pruned())
    return found


def _without_empty_parts(op: Op) -> list[Op] | None:
    """Drops a concatenation's empty operands, which `jnp.pad` adds on each unpadded axis."""
    parts = [value for value in op.inputs if value.type.size] if op.name == "concatenate" else []
    if not 0 < len(parts) < len(op.inputs):
        return None
    return [replace(op, inputs=tuple(parts)) if parts[1:] else identity(parts[0], op.outputs[0])]


def without_zeros(graph: Graph) -> Graph:
    """Folds `w + 0` to `w`, as XLA does. Optax freezes a weight by adding zeros to it."""
    zeros: set[Value] = set()

    def is_zero(value: Value) -> bool:
        return value in zeros or (_is_scalar(value) and bool(np.asarray(value.literal) == 0))

    def is_finite(value: Value) -> bool:
        return _is_scalar(value) and bool(np.isfinite(np.asarray(value.literal)))

    def same(op: Op) -> tuple[Value, ...] | None:
        if op.name in ("add", "add_any", "sub", "mul"):
            a, b = op.inputs
            if op.name == "mul":
                known = (is_zero(a) and is_finite(b)) or (is_zero(b) and is_finite(a))
                zeros.update(op.outputs if known else ())
                return None
            return (a,) if is_zero(b) else (b,) if is_zero(a) and op.name != "sub" else None
        if op.name in _KEEP_ZERO and is_zero(op.inputs[0]):
            zeros.update(op.outputs)
        return op.inputs if op.name == "convert_element_type" else None

    return _forwarded(graph, same)


def _is_scalar(value: Value) -> bool:
    is_number = not (value.shape or value.opaque or value.type.element.is_key)
    return value.literal is not None and is_number


def _merged(graph: Graph) -> Graph:
    """Removes copies, and operations that repeat an earlier one (common subexpressions)."""
    seen: dict[Hashable, Op] = {}

    def same(op: Op) -> tuple[Value, ...] | None:
        if op.name in primitives.COPIES and op.inputs[0].literal is None:
            return op.inputs
        # Only primitives with a splitting rule are known to be pure. Recomputation is deliberate.
        if op.name not in RULES or op.effectful or op.recomputed or op.name in _OPAQUE:
            return None
        inputs = [value if value.literal is None else literal_key(value) for value in op.inputs]
        first = seen.setdefault((operation_key(op), *inputs), op)
        return None if first is op else first.outputs

    return _forwarded(graph, same)


def _forwarded(graph: Graph, same: Callable[[Op], tuple[Value, ...] | None]) -> Graph:
    """Drops each operation for whose results `same` gives earlier values of the same types."""
    names: dict[Value, Value] = {}
    ops = []
    for op in (op.reading(names) for op in graph.ops):
        earlier = same(op)
        pairs = list(zip(op.outputs, earlier or (), strict=False))
        if pairs and all(a.type is b.type and b.literal is None for a, b in pairs):
            names.update(pairs)
        else:
            ops.append(op)
    return Graph(graph.inputs, ops, [names.get(value, value) for value in graph.outputs])


def with_known_starts(graph: Graph) -> Graph:
    """Folds constant start indices of slices and updates to literals, for the splitting rules."""
    constants, ops = Constants(graph.producers(), most=_MOST_FOLDED), []

    def number(value: Value) -> Any:
        found = constants.of(value) if value.type.size <= _MOST_FOLDED else None
        return None if found is None else np.broadcast_to(found[0], value.shape).copy()

    for op in graph.ops:
        if op.name == "dynamic_slice" and all(number(v) is not None for v in op.inputs[1:]):
            ops.append(_as_slice(op, [int(number(value)) for value in op.inputs[1:]]))
            continue
        starts = op.inputs[2:] if op.name == "dynamic_update_slice" else ()
        starts = op.inputs[1:2] if op.name.startswith("scatter") else starts
        known = {v: x for v in starts if v.literal is None and (x := number(v)) is not None}
        ops.append(op.reading({v: replace(v, literal=x) for v, x in known.items()}))
    return Graph(graph.inputs, ops, graph.outputs)


def _as_slice(op: Op, starts: list[int]) -> Op:
    """Turns a `dynamic_slice` at constant `starts`, as older JAX traces `x[3]`, into a `slice`."""
    (table, *_), sizes = op.inputs, op.outputs[0].shape
    first = [
        min(max(x, 0), n - size) for x, n, size in zip(starts, table.shape, sizes, strict=True)
    ]
    limits = tuple(start + size for start, size in zip(first, sizes, strict=True))
    params = {"start_indices": tuple(first), "limit_indices": limits, "strides": None}
    return replace(op, name="slice", primitive=lax.slice_p, inputs=(table,), params=params)


def with_remat_marked(graph: Graph) -> Graph:
    """Marks constants, broadcasts, transposes and the like as rematerialised, so never stored.

    The graph's outputs and a node's operands are stored, so what makes those is not rematerialised.
    """
    copies = {value: identity(value) for value in graph.outputs if value.literal is not None}
    outputs = [copies[value].outputs[0] if value in copies else value for value in graph.outputs]
    stored, constant = set(outputs), set[Value]()
    stored.update(value for op in graph.ops if isinstance(op, Node) for value in op.inputs)
    history: Counter[Value] = Counter()
    ops, decoded, masks = [], set[Value](), set[Value]()
    for op in (*graph.ops, *copies.values()):
        is_constant = all(v.literal is not None or v in constant for v in op.inputs)
        length = 1 + sum(history[value] for value in op.inputs)
        is_light = op.name in primitives.LIGHT and not tells_layers_apart(op)
        is_mask = is_light and _makes_mask(op, masks)
        cheap = _only_rearranges(op) or (is_constant and is_light) or is_mask
        is_decoding = op.name == "decode_blocks" or (
            op.name in _KEEPS_DECODING and op.inputs[0] in decoded
        )
        remat = (
            (cheap or is_decoding)
            and length <= _MOST_REMADE * (1 + 3 * is_mask)
            and len(op.outputs) == 1
        )
        remat = remat and op.outputs[0] not in stored
        if remat:
            history[op.outputs[0]] = length
            constant.update(op.outputs if is_constant else ())
            masks.update(op.outputs if is_mask else ())
            decoded.update(op.outputs if is_decoding else ())
        ops.append(op if op.remat == remat else replace(op, remat=remat))
    return Graph(graph.inputs, ops, outputs)


def _makes_mask(op: Op, masks: Collection[Value]) -> bool:
    """Whether `op` makes a large bool or integer array from far smaller arrays, or from `masks`."""
    size = op.outputs[0].type.size
    if size < _LEAST_MASK or getattr(op.outputs[0].dtype, "kind", "") not in ("b", "i"):
        return False
    return all(value in masks or value.type.size**2 <= 64 * size for value in op.inputs)


def _only_rearranges(op: Op) -> bool:
    if op.name == "convert_element_type":
        return op.outputs[0].nbytes >= op.inputs[0].nbytes
    if op.name == "slice":  # rematerialising a small slice would keep its large operand alive
        return op.outputs[0].nbytes * 2 > op.inputs[0].nbytes
    return op.name in primitives.REARRANGEMENTS
