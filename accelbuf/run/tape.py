"""`Tape`: eager reverse-mode differentiation, over buffers that spill like any other."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from accelbuf.buffers import intake
from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.dtypes import HostArray
from accelbuf.errors import BufferFreedError, DTypeError, LayoutError, StateError, UsageError
from accelbuf.places import call_site
from accelbuf.planning.ir.importing import graph_of
from accelbuf.planning.ir.program import FreeOp, TensorId
from accelbuf.pool import MemoryPool
from accelbuf.run.jit import jit
from accelbuf.tensor_type import TensorType, spread

_owners = itertools.count(1)


@dataclass
class _Tensor:
    buffer: TPUTensorBuffer | None
    type: TensorType
    tracked: bool  # whether a gradient can flow from it to a leaf
    node: "_Node | None" = None
    fate: str = ""
    gradient: TPUTensorBuffer | None = None


@dataclass(eq=False)
class _Node:
    name: str
    function: Callable[..., list[Any]]
    inputs: list[int]
    versions: dict[int, int]  # each input buffer's version when the function ran
    outputs: list[int]
    spent: bool = False  # whether a backward pass has been through it


class Tape:
    """Runs JAX functions at once and records them, so that `backward` can differentiate.

    The tape saves each function's inputs, and `backward` runs the function again to get its
    derivative. A tape is for one thread.

    >>> tape = ab.Tape(ab.MemoryPool("1MiB"))
    >>> x = tape.leaf(np.float32([1, 2]))
    >>> tape.backward(tape.apply(lambda x: (x**2).sum(), x))
    >>> tape.read_grad(x).tolist()
    [2.0, 4.0]
    """

    def __init__(self, pool: MemoryPool) -> None:
        if not isinstance(pool, MemoryPool):
            raise UsageError(f"A Tape takes an ab.MemoryPool, not {pool!r}.")
        self._pool, self._owner = pool, next(_owners)
        self._tensors: list[_Tensor] = []
        self._steps: list[_Node | FreeOp] = []

    def leaf(self, value: Any, *, requires_grad: bool = True) -> TensorId:
        """Records an array, or a buffer, which the tape then shares and never frees."""
        given = value if intake.is_foreign_array(value) else np.asarray(value)
        large = getattr(given, "nbytes", 0) > self._pool.budget
        buffer = self._pool.put(given, residency="disk" if large else "device")
        buffer._check()
        tracked = requires_grad and jnp.issubdtype(buffer.dtype, jnp.inexact)
        return self._record(_Tensor(buffer, buffer._type, tracked))

    def apply(self, fn: Callable[..., Any], /, *ids: TensorId, **static: Any) -> Any:
        """Runs `fn` on the tensors. Returns an id, or a tuple of ids for several results."""
        inputs = [self[id] for id in ids]
        name = getattr(fn, "__name__", type(fn).__name__)
        recorded: list[Any] = []

        def function(*arrays: Any) -> list[Any]:
            # Traced once, so that `backward` sees the function as it is now, closure and all.
            if not recorded:
                call = functools.partial(fn, **static)
                recorded.extend(jax.make_jaxpr(call, return_shape=True)(*arrays))
            return list(jaxpr_as_fun(recorded[0])(*arrays))

        function.__name__ = name
        results = jit(function, pool=self._pool)(*inputs)
        several = isinstance(recorded[1], tuple | list)
        if not all(
            isinstance(x, jax.ShapeDtypeStruct) for x in (recorded[1] if several else [recorded[1]])
        ):
            raise UsageError(f"On a tape, {name} must return an array or a tuple of arrays.")
        versions = {id.index: x._storage.version for id, x in zip(ids, inputs, strict=True)}
        node = _Node(name, function, [id.index for id in ids], versions, [])
        tracked = any(self._tensors[at].tracked for at in node.inputs)
        made = [
            self._record(
                _Tensor(x, x._type, tracked and jnp.issubdtype(x.dtype, jnp.inexact), node)
            )
            for x in results
        ]
        node.outputs = [id.index for id in made]
        self._steps.append(node)
        return tuple(made) if several else made[0]

    def backward(self, loss: TensorId) -> None:
        """Replaces the leaves' gradients with those of a one-element `loss`.

        Each saved value and gradient is freed at its last use. A later pass through the same
        functions computes the saved values again.
        """
        seed = self._tensor(loss)
        if seed.type.size != 1:
            raise LayoutError(
                f"backward needs a loss of one element, not {seed.type}. Sum it first."
            )
        if not jnp.issubdtype(seed.type.element.dtype, jnp.floating):
            raise DTypeError(f"backward needs a floating-point loss, not {seed.type}.")
        path, _ = self._upstream([loss.index], lambda tensor: tensor.tracked)
        saved = {node: self._saved(node) for node in path}
        self._restore([at for node in path for at in saved[node]])
        for node in path:
            self._check_unchanged(node, saved[node])
        # The backward pass last uses a value at the earliest function that saved it, if any did.
        last = {at: node for node in path for at in saved[node]}
        dying: dict[_Node | None, list[int]] = {}
        elsewhere = {at for n in self._nodes() if n not in saved and not n.spent for at in n.inputs}
        for at in {at for node in path for at in node.inputs} - elsewhere:
            if self._tensors[at].node is not None:
                dying.setdefault(last.get(at), []).append(at)
        fate = f"was freed by backward at {call_site()}, after its last use"
        self._drop(dying.get(None, ()), fate)
        gradients: dict[int, TPUTensorBuffer] = {}
        if seed.tracked:
            place = spread(seed.type.sharding)
            gradients[loss.index] = self._pool.full(
                seed.type.shape, 1, seed.type.element.dtype, device=place
            )
        for node in path:
            self._pull_back(node, saved[node], gradients)
            self._drop(dying.get(node, ()), fate)
        for node in path:
            node.spent = True
        for at, tensor in enumerate(self._tensors):
            tensor.gradient = gradients.get(at)

    def read(self, id: TensorId) -> HostArray:
        return self[id].to_host()

    def read_grad(self, id: TensorId) -> HostArray | None:
        """A leaf's gradient, or None if the last `backward` did not reach it."""
        gradient = self.grad(id)
        return None if gradient is None else gradient.to_host()

    def __getitem__(self, id: TensorId) -> TPUTensorBuffer:
        tensor = self._tensor(id)
        if tensor.buffer is None:
            raise BufferFreedError(f"{id} ({tensor.type}) {tensor.fate}.")
        return tensor.buffer

    def grad(self, id: TensorId) -> TPUTensorBuffer | None:
        return self._tensor(id).gradient

    def free(self, *ids: TensorId, after: Any = ()) -> None:
        """Records and runs a `FreeOp`. Refuses a value that `backward` would still need."""
        step = FreeOp(*ids, after=after)
        tensors = {id.index: self._tensor(id) for id in ids}
        for node in self._nodes():
            if not node.spent and not tensors.keys().isdisjoint(node.inputs):
                for at in tensors.keys() & set(self._saved(node)):
                    raise StateError(
                        f"{TensorId(at)} cannot be freed yet: backward still needs it, for the "
                        f"derivative of {node.name}. backward frees it; or make the leaves with "
                        "requires_grad=False."
                    )
        waited = [self._tensor(x).buffer if isinstance(x, TensorId) else x for x in step.after]
        own = [tensor.buffer for tensor in tensors.values() if tensor.node is not None]
        FreeOp(*own, after=waited).run_on_device()
        self._drop(list(tensors), f"was freed at {call_site()}")
        self._steps.append(step)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<Tape of {len(self)} tensors and {len(self._steps)} steps>"

    def _record(self, tensor: _Tensor) -> TensorId:
        self._tensors.append(tensor)
        return TensorId(len(self._tensors) - 1, self._owner)

    def _tensor(self, id: TensorId) -> _Tensor:
        if not isinstance(id, TensorId):
            raise UsageError(
                f"A tape takes TensorIds, not {type(id).__name__}. Record an array with tape.leaf, "
                "and pass other arguments to apply by keyword."
            )
        if id.owner != self._owner:
            raise UsageError(
                f"{id} belongs to another tape. Record its buffer here with tape.leaf."
            )
        return self._tensors[id.index]

    def _nodes(self) -> list[_Node]:
        return [step for step in self._steps if isinstance(step, _Node)]

    def _drop(self, indices: Sequence[int], fate: str) -> None:
        for tensor in (self._tensors[at] for at in indices):
            if tensor.buffer is not None:
                tensor.buffer, tensor.fate = None, fate

    def _upstream(
        self, ends: list[int], is_followed: Callable[[_Tensor], bool]
    ) -> tuple[list[_Node], set[int]]:
        """The functions, last first, and the tensors that lead to `ends` by followed tensors."""
        reached, path = {at for at in ends if is_followed(self._tensors[at])}, []
        for node in reversed(self._nodes()):
            if not reached.isdisjoint(node.outputs):
                path.append(node)
                reached.update(at for at in node.inputs if is_followed(self._tensors[at]))
        return path, reached

    def _derivative(self, node: _Node) -> tuple[list[int], list[int], Callable[..., list[Any]]]:
        """Returns a node's differentiable inputs, its differentiable outputs, and its VJP."""
        sources = [at for at in dict.fromkeys(node.inputs) if self._tensors[at].tracked]
        results = [at for at in node.outputs if self._tensors[at].tracked]
        types = {at: self._tensors[at].type for at in node.inputs + results}

        def derivative(values: dict[int, Any], gradients: dict[int, Any]) -> list[Any]:
            def given(known: dict[int, Any], at: int) -> Any:
                return (
                    known[at]
                    if at in known
                    else jnp.zeros(types[at].shape, types[at].element.dtype)
                )

            def forward(*varied: Any) -> list[Any]:
                known = values | dict(zip(sources, varied, strict=True))
                outputs = node.function(*(given(known, at) for at in node.inputs))
                return [outputs[node.outputs.index(at)] for at in results]

            _, pull = jax.vjp(forward, *(given(values, at) for at in sources))
            return list(pull([given(gradients, at) for at in results]))

        return sources, results, derivative

    def _saved(self, node: _Node) -> list[int]:
        """The inputs whose values the node's derivative reads. For a sum, say, there are none."""
        sources, results, derivative = self._derivative(node)
        if not sources or not results:
            return []
        inputs = sorted(set(node.inputs))
        structs = [
            {at: self._tensors[at].type.struct() for at in group} for group in (inputs, results)
        ]
        graph = graph_of(
            jax.make_jaxpr(derivative)(*structs), spread(self._pool._placement)
        ).pruned()
        used = graph.used()
        return [at for at, value in zip(inputs, graph.inputs, strict=False) if value in used]

    def _pull_back(
        self, node: _Node, saved: list[int], gradients: dict[int, TPUTensorBuffer]
    ) -> None:
        sources, results, derivative = self._derivative(node)

        def backward(
            values: dict[int, Any], incoming: dict[int, Any], so_far: dict[int, Any]
        ) -> Any:
            pairs = zip(sources, derivative(values, incoming), strict=True)
            return {at: new + so_far[at] if at in so_far else new for at, new in pairs}

        values = {at: self[TensorId(at, self._owner)] for at in saved}
        incoming, so_far = (
            {at: gradients[at] for at in group if at in gradients} for group in (results, sources)
        )
        gradients.update(
            jit(backward, donate_argnums=(1, 2), pool=self._pool)(values, incoming, so_far)
        )
        for at in incoming:
            del gradients[at]

    def _check_unchanged(self, node: _Node, inputs: list[int]) -> None:
        for at in inputs:
            if self[TensorId(at, self._owner)]._storage.version != node.versions[at]:
                raise StateError(
                    f"{TensorId(at)} was changed in place after {node.name} used it, so its "
                    "derivative would be wrong. Call backward first, or record a clone()."
                )

    def _restore(self, wanted: list[int]) -> None:
        """Recomputes the `wanted` values that an earlier backward pass freed."""
        replay, missing = self._upstream(wanted, lambda tensor: tensor.buffer is None)
        for node in reversed(replay):
            self._check_unchanged(node, node.inputs)
            inputs = [self[TensorId(at, self._owner)] for at in node.inputs]
            for at, buffer in zip(
                node.outputs, jit(node.function, pool=self._pool)(*inputs), strict=True
            ):
                if at in missing:
                    self._tensors[at].buffer = buffer
