"""Guesses the memory of a run of operations, before the compiler is asked."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter

from accelbuf.planning.ir.control import graphs_in
from accelbuf.planning.ir.graph import Graph, Op, Value, sources, with_remat
from accelbuf.planning.ir.opening import without_calls
from accelbuf.planning.ir.primitives import CONTROL, HASHES, LIGHT, PRODUCTS, REDUCTIONS
from accelbuf.planning.ir.program import Cost

Size = Callable[[Value], int]
_nbytes: Size = attrgetter("nbytes")
_DECODED_FOR_AN_UPLOAD = 2  # a decoded byte counts half: two steps hold uploads, only one decodes
_FUSED = LIGHT - HASHES


class Lifetimes:
    """How often some operations read each stored value. Those to `keep` are read later too."""

    def __init__(self, ops: Sequence[Op], keep: Collection[Value]) -> None:
        self.producer = {value: op for op in ops for value in op.outputs}
        self.ops = [op for op in ops if not op.remat]
        self.reads = {op: sources(op, self.producer) for op in self.ops}
        self.uses = Counter(value for values in self.reads.values() for value in values)
        self.uses.update(set(keep))
        self.decoded: dict[Op, list[Value]] = {}  # the packed weights that each product reads
        if any(op.name == "decode_blocks" for op in ops):
            for op in (op for op in self.ops if op.name == "dot_general"):
                self.decoded[op] = [v for v in op.inputs if _is_decoded(v, self.producer)]
        fusing = (op for op in self.ops if op.name in _FUSED or op.name in REDUCTIONS)
        readers = {value for op in fusing for value in self.reads[op]}
        # XLA computes these inside their one reader, if both are in one program.
        self.fusible = {
            value
            for op in self.ops
            for value in op.outputs
            if op.name in _FUSED and self.uses[value] == 1 and value in readers
        }

    def alive(self, counted: Callable[[Value], bool] = lambda value: True) -> list[int]:
        """The bytes that are alive after each operation, of the values that the operations make."""
        seen: Counter[Value] = Counter()
        live, profile = 0, []
        for op in self.ops:
            live += sum(v.nbytes for v in op.outputs if self.uses[v] and counted(v))
            for value in self.reads[op]:
                seen[value] += 1
                if value in self.producer and seen[value] == self.uses[value] and counted(value):
                    live -= value.nbytes
            profile.append(live)
        return profile


def _is_decoded(value: Value, producer: Mapping[Value, Op]) -> bool:
    while (op := producer.get(value)) is not None and op.remat and op.inputs:
        if op.name == "decode_blocks":
            return True
        value = op.inputs[0]
    return False


class Tally:
    """The running total of one step, as operations are added to it."""

    def __init__(self, lifetimes: Lifetimes, size: Size = _nbytes) -> None:
        self._lifetimes, self._size = lifetimes, size
        self._seen: Counter[Value] = Counter()
        self._inside: set[Value] = set()
        self._live = self._solid = self._peak = 0
        self._decoded = 0  # XLA decodes all of a step's packed weights before it uses any
        self.inputs = 0
        self.streamed = 0  # inputs that no operation made: likely to be uploaded

    @property
    def need(self) -> int:
        return self.inputs + self._decoded + max(self._peak, self._live)

    @property
    def brought(self) -> int:
        """What a step holds that might otherwise stay resident: uploads, and decoded weights."""
        return self.streamed + self._decoded // _DECODED_FOR_AN_UPLOAD

    def add(self, op: Op) -> int:
        """Returns what the values made so far take while it runs."""
        uses, fusible = self._lifetimes.uses, self._lifetimes.fusible
        for value in op.outputs:
            if uses[value]:
                self._inside.add(value)
                self._live += self._size(value)
                self._solid += 0 if value in fusible else self._size(value)
        during = self._solid
        if op.name not in _FUSED:  # which may write over an operand that dies
            self._peak = max(self._peak, self._solid)
        self._decoded += sum(map(self._size, self._lifetimes.decoded.get(op, ())))
        for value in self._lifetimes.reads[op]:
            self._seen[value] += 1
            if value in self._inside:
                if self._seen[value] == uses[value]:
                    self._live -= self._size(value)
                    self._solid -= 0 if value in fusible else self._size(value)
            elif self._seen[value] == 1:
                self.inputs += self._size(value)
                self.streamed += 0 if value in self._lifetimes.producer else self._size(value)
        return self._solid if op.name in _FUSED else during


def peak(ops: Sequence[Op], keep: Collection[Value], size: Size = _nbytes) -> int:
    """What the operations need as one step."""
    lifetimes = Lifetimes(ops, keep)
    tally = Tally(lifetimes, size)
    for op in lifetimes.ops:
        tally.add(op)
    return tally.need


def whole_peak(graph: Graph) -> int:
    """What a graph needs as one step, with what its loops and branches hold."""
    return peak(graph.ops, graph.outputs) + max(map(held_inside, graph.ops), default=0)


def estimated_cost(graph: Graph, donatable: tuple[int, ...]) -> Cost:
    """What a step takes, with no compiler to ask."""
    inputs = sum(value.nbytes for value in graph.inputs)
    uses = Counter(value for op in graph.ops for value in op.inputs)
    updated = {op.inputs[0] for op in graph.ops if op.name == "dynamic_update_slice"}
    in_place = [
        at for at in donatable if graph.inputs[at] in updated and uses[graph.inputs[at]] == 1
    ]
    reused = sum(graph.inputs[at].nbytes for at in in_place)
    return Cost(max(whole_peak(graph) - inputs - reused, 0), tuple(in_place))


def footprint(op: Op, producer: Mapping[Value, Op]) -> int:
    """The least that one operation needs: its operands and results, and what its body holds."""
    return sum(value.nbytes for value in (*sources(op, producer), *op.outputs)) + held_inside(op)


def with_stored_casts(graph: Graph) -> int:
    """The most that one of the graph's products needs. XLA stores the casts that those read."""
    producer, most = graph.producers(), 0
    for op in graph.ops:
        if op.name == "dot_general" and _sums(op):
            casts = [c for c in with_remat([op], producer) if c.name == "convert_element_type"]
            wider = [c.outputs[0].nbytes for c in casts if c.outputs[0].nbytes > c.inputs[0].nbytes]
            most = max(most, footprint(op, producer) + sum(wider) if wider else 0)
    return most


def held_inside(op: Op) -> int:
    """The most that a loop or a branch holds beside its operands and results."""
    if op.name not in CONTROL:
        return 0
    needs = []
    for graph in graphs_in(op):
        outer = {*graph.inputs, *graph.outputs}
        own = peak(graph.ops, graph.outputs, lambda v: v.nbytes * (v not in outer))  # noqa: B023
        needs.append(own + max(map(held_inside, graph.ops), default=0))
    return max(needs)


def largest_product(graph: Graph) -> int:
    """The largest result of a matrix product or a convolution, which XLA does not fuse away.

    If that exceeds the budget, the function cannot run whole, so need not be compiled to find out.
    The compiler would mislead too: on CPU it does not report what its matrix library takes.
    """
    largest = 0
    for op in without_calls(graph).ops:
        if any(value.opaque for value in op.inputs + op.outputs):
            return 0  # the function cannot be cut, so only the compiler can say
        if op.name in CONTROL:
            largest = max(largest, *map(largest_product, graphs_in(op)))
        elif op.name == "conv_general_dilated" or (op.name == "dot_general" and _sums(op)):
            largest = max(largest, op.outputs[0].nbytes)
    return largest


def half_products(graph: Graph) -> list[Op]:
    """Its products of matrices of 16-bit numbers, at any depth."""
    found = list[Op]()
    for op in without_calls(graph).ops:
        if op.name in CONTROL:
            found += (each for inner in graphs_in(op) for each in half_products(inner))
        elif op.name in PRODUCTS and op.inputs[0].dtype.itemsize == 2:
            found.append(op)
    return found


def widening(products: Sequence[Op]) -> int:
    """The most that one takes more if bfloat16 has to be multiplied as float32, as on a T4."""
    arrays = (op.inputs + op.outputs for op in products if op.inputs[0].dtype.name == "bfloat16")
    narrow = ([value for value in each if value.dtype.itemsize == 2] for each in arrays)
    return max((sum(2 * value.type.device_bytes for value in each) for each in narrow), default=0)


def _sums(product: Op) -> bool:
    (contracted, _), _ = product.params["dimension_numbers"]
    return any(product.inputs[0].shape[axis] > 1 for axis in contracted)
