"""Estimates the memory that a sequence of operations needs, without compiling it."""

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
_DECODED_FOR_AN_UPLOAD = 2  # a decoded byte counts as half an upload: two steps upload, one decodes
_FUSED = LIGHT - HASHES


class Lifetimes:
    """Counts the reads of each stored value by `ops`. Values in `keep` are also read afterwards."""

    def __init__(self, ops: Sequence[Op], keep: Collection[Value]) -> None:
        self.producer = {value: op for op in ops for value in op.outputs}
        self.ops = [op for op in ops if not op.remat]
        self.reads = {op: sources(op, self.producer) for op in self.ops}
        self.uses = Counter(value for values in self.reads.values() for value in values)
        self.uses.update(set(keep))
        self.decoded: dict[Op, list[Value]] = {}  # the quantised weights that each product decodes
        if any(op.name == "decode_blocks" for op in ops):
            for op in (op for op in self.ops if op.name == "dot_general"):
                self.decoded[op] = [v for v in op.inputs if _is_decoded(v, self.producer)]
        fusing = (op for op in self.ops if op.name in _FUSED or op.name in REDUCTIONS)
        readers = {value for op in fusing for value in self.reads[op]}
        # Values that XLA fuses into their only consumer, if both are in the same step.
        self.fusible = {
            value
            for op in self.ops
            for value in op.outputs
            if op.name in _FUSED and self.uses[value] == 1 and value in readers
        }

    def alive(self, counted: Callable[[Value], bool] = lambda value: True) -> list[int]:
        """The live bytes after each operation, counting only values that the operations produce."""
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
    """A running estimate of one step's memory, as operations are added to the step."""

    def __init__(self, lifetimes: Lifetimes, size: Size = _nbytes) -> None:
        self._lifetimes, self._size = lifetimes, size
        self._seen: Counter[Value] = Counter()
        self._inside: set[Value] = set()
        self._live = self._solid = self._peak = 0
        self._decoded = 0  # XLA decodes all of a step's packed weights before it uses any
        self.inputs = 0
        self.streamed = 0  # bytes of the inputs that no operation produces, so are likely uploads

    @property
    def need(self) -> int:
        return self.inputs + self._decoded + max(self._peak, self._live)

    @property
    def brought(self) -> int:
        """The bytes of a step's uploads and decoded weights, which displace resident data."""
        return self.streamed + self._decoded // _DECODED_FOR_AN_UPLOAD

    def add(self, op: Op) -> int:
        """Adds `op` to the step. Returns the bytes of temporaries that are live while it runs."""
        uses, fusible = self._lifetimes.uses, self._lifetimes.fusible
        for value in op.outputs:
            if uses[value]:
                self._inside.add(value)
                self._live += self._size(value)
                self._solid += 0 if value in fusible else self._size(value)
        during = self._solid
        if op.name not in _FUSED:  # a fused operation may overwrite an operand that dies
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
    """The estimated peak bytes of running `ops` as one step."""
    lifetimes = Lifetimes(ops, keep)
    tally = Tally(lifetimes, size)
    for op in lifetimes.ops:
        tally.add(op)
    return tally.need


def whole_peak(graph: Graph, size: Size = _nbytes) -> int:
    """The estimated peak bytes of a graph as one step, including its loop and branch bodies."""
    return peak(graph.ops, graph.outputs, size) + max(map(held_inside, graph.ops), default=0)


def estimated_cost(graph: Graph, donatable: tuple[int, ...]) -> Cost:
    """A step's memory cost from estimates alone, without compiling it."""
    inputs = sum(value.nbytes for value in graph.inputs)
    uses = Counter(value for op in graph.ops for value in op.inputs)
    updated = {op.inputs[0] for op in graph.ops if op.name == "dynamic_update_slice"}
    in_place = [
        at for at in donatable if graph.inputs[at] in updated and uses[graph.inputs[at]] == 1
    ]
    reused = sum(graph.inputs[at].nbytes for at in in_place)
    return Cost(max(whole_peak(graph) - inputs - reused, 0), tuple(in_place))


def footprint(op: Op, producer: Mapping[Value, Op]) -> int:
    """The least bytes that an operation needs: its operands, results and body's temporaries."""
    return sum(value.nbytes for value in (*sources(op, producer), *op.outputs)) + held_inside(op)


def with_stored_casts(graph: Graph) -> int:
    """The peak bytes of any matrix product with upcast operands, since XLA stores those casts."""
    producer, most = graph.producers(), 0
    for op in graph.ops:
        if op.name == "dot_general" and _sums(op):
            casts = [c for c in with_remat([op], producer) if c.name == "convert_element_type"]
            wider = [c.outputs[0].nbytes for c in casts if c.outputs[0].nbytes > c.inputs[0].nbytes]
            most = max(most, footprint(op, producer) + sum(wider) if wider else 0)
    return most


def held_inside(op: Op) -> int:
    """The peak bytes of the temporaries inside a loop or a branch."""
    return max(map(_temporaries, graphs_in(op))) if op.name in CONTROL else 0


def _temporaries(graph: Graph) -> int:
    outer = {*graph.inputs, *graph.outputs}
    return whole_peak(graph, lambda value: value.nbytes * (value not in outer))


def largest_product(graph: Graph) -> int:
    """The bytes of the largest result of a matrix product or convolution, which XLA must store.

    If that exceeds the budget, the function cannot run whole, so need not be compiled to find out.
    The compiler would mislead too: on CPU it does not report what its matrix library takes.
    """
    largest = 0
    for op in without_calls(graph).ops:
        if op.has_opaque:
            return 0  # the function cannot be cut, so only the compiler can say
        if op.name in CONTROL:
            largest = max(largest, *map(largest_product, graphs_in(op)))
        elif op.name == "conv_general_dilated" or (op.name == "dot_general" and _sums(op)):
            largest = max(largest, op.outputs[0].nbytes)
    return largest


def half_products(graph: Graph) -> list[Op]:
    """The graph's matrix products and convolutions of 16-bit operands, at any depth."""
    found = list[Op]()
    for op in without_calls(graph).ops:
        if op.name in CONTROL:
            found += (each for inner in graphs_in(op) for each in half_products(inner))
        elif op.name in PRODUCTS and op.inputs[0].dtype.itemsize == 2:
            found.append(op)
    return found


def widening(products: Sequence[Op]) -> int:
    """The most extra bytes that a product needs where bfloat16 is upcast to float32, as on a T4."""
    arrays = (op.inputs + op.outputs for op in products if op.inputs[0].dtype.name == "bfloat16")
    narrow = ([value for value in each if value.dtype.itemsize == 2] for each in arrays)
    return max((sum(2 * value.type.device_bytes for value in each) for each in narrow), default=0)


def _sums(product: Op) -> bool:
    (contracted, _), _ = product.params["dimension_numbers"]
    return any(product.inputs[0].shape[axis] > 1 for axis in contracted)
