"""`ab.bounded`: wraps a function, traces it, and binds the primitive that is planned later."""

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import core

from accelbuf.bounding import primitive
from accelbuf.bounding.lowering import Bound, rewritten
from accelbuf.buffers import objects
from accelbuf.buffers.buffer import TPUTensorBuffer
from accelbuf.compat import backend, effects, jaxprs
from accelbuf.compat.lowering import default_target
from accelbuf.dtypes import is_number
from accelbuf.errors import UsageError
from accelbuf.hardware import Hardware, hardware_for
from accelbuf.memory import limits
from accelbuf.run import variables
from accelbuf.run.arguments import (
    Chosen,
    in_equinox_module,
    is_plain_array,
    name_of,
    with_statics,
    without_statics,
)
from accelbuf.run.jit import Names, Numbers
from accelbuf.sizes import parse_size
from accelbuf.trees import dotted


@jax.tree_util.register_pytree_node_class
class _Mixed:
    """Wraps a pytree for `jax.jit`, making the leaves that are not arrays part of the structure."""

    def __init__(self, arrays: Any, rest: Any) -> None:
        self.arrays, self._rest = list(arrays), rest

    @classmethod
    def of(cls, tree: Any) -> "_Mixed":
        leaves, structure = jax.tree.flatten(tree)
        pairs = zip(leaves, in_equinox_module(structure), strict=True)
        flags = [is_plain_array(x) or (is_number(x) and not is_static) for x, is_static in pairs]
        others = [None if flag else (type(x), x) for x, flag in zip(leaves, flags, strict=True)]
        arrays = [x for x, flag in zip(leaves, flags, strict=True) if flag]
        return cls(arrays, (structure, tuple(others)))

    def tree(self) -> Any:
        (structure, others), arrays = self._rest, iter(self.arrays)
        return jax.tree.unflatten(structure, [next(arrays) if x is None else x[1] for x in others])

    def tree_flatten(self) -> tuple[Any, Any]:
        return self.arrays, self._rest

    @classmethod
    def tree_unflatten(cls, rest: Any, arrays: Any) -> "_Mixed":
        return cls(arrays, rest)


class Bounded:
    def __init__(self, function: Callable[..., Any], bound: Bound, static: Chosen) -> None:
        functools.update_wrapper(self, function, updated=())
        self._bound, self._static = bound, static

        def traced(given: _Mixed) -> _Mixed:
            return _traced(function, bound, given)

        traced.__name__ = bound.name
        self._traced = jax.jit(traced, inline=True)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tree = with_statics(args, kwargs, self._static)
        if not objects.objects_in(tree):
            return self._call(tree, None)
        with objects.updating() as tag:
            return self._call(objects.split(tree, tag), tag)

    def _call(self, tree: Any, tag: Hashable) -> Any:
        leaves = jax.tree.leaves(tree)
        if any(isinstance(leaf, TPUTensorBuffer) for leaf in leaves):
            raise UsageError(
                f"ab.bounded({self._bound.name}) takes JAX arrays, and was given a buffer. "
                "For buffers use ab.jit, which keeps its pool's budget."
            )
        return variables.settled(self._traced(_Mixed.of(tree)).tree(), leaves, tag)

    def __repr__(self) -> str:
        return f"<ab.bounded of {self._bound}>"


def _traced(function: Callable[..., Any], bound: Bound, given: _Mixed) -> _Mixed:
    shapes: list[Any] = []

    def flat(*arrays: Any) -> list[Any]:
        tree = jax.tree.unflatten(jax.tree.structure(given), arrays).tree()
        with variables.inside(tree) as inside:
            args, kwargs = without_statics(*inside.arguments)
            result = inside.outcome(function(*args, **kwargs))
        _refuse_lost_updates(bound.name, inside, result)
        results, structure = jax.tree.flatten(_Mixed.of(result))
        shapes.append(structure)
        return list(results)

    # Under `shard_map`, mark all arguments as equally varying. Otherwise the gradient of a
    # replicated argument would be summed over devices inside the bounded function.
    own = jaxprs.equally_varying(given.arrays)
    jaxpr, constants = jaxprs.with_constants_first(flat, own)
    arrays = [*constants, *own]
    if effects.takes_references(jaxpr):
        results = _planned_at_once(jaxpr, arrays, bound)
    else:
        results = primitive.bind(jaxpr, arrays, bound)
    made: _Mixed = jax.tree.unflatten(shapes[0], results)
    return made


def _planned_at_once(jaxpr: Any, arrays: list[Any], bound: Bound) -> Sequence[Any]:
    """Plans at trace time, not at lowering: only JAX's own primitives may take a mutable `Ref`."""

    def refuse(*_: Any) -> Any:
        raise UsageError(
            f"{bound.name} uses a reference from outside it, so once it has been rewritten to fit "
            "it has no derivative. Put jax.grad inside ab.bounded, or pass the state as arrays."
        )

    if (function := rewritten(jaxpr, bound, default_target())) is None:
        return list(core.jaxpr_as_fun(jaxpr)(*arrays))
    guard: Any = jax.custom_jvp(lambda x: x)
    guard.defjvp(refuse)
    return function(*(guard(x) if is_plain_array(x) else x for x in arrays))


def _refuse_lost_updates(name: str, inside: variables.Inside, result: Any) -> None:
    returned = set(map(id, jax.tree.leaves(result)))
    for path, leaf, _ in inside.strays():
        if is_plain_array(leaf) and id(leaf) not in returned:
            raise UsageError(
                f"{name} changes its argument at {dotted(path[1:])} but does not return it, so "
                "the update would be lost. Return the changed object, or change a copy."
            )


def bounded(
    fn: Callable[..., Any],
    budget: int | str | None = None,
    *,
    hardware: Hardware | str | None = None,
    static_argnums: Numbers = (),
    static_argnames: Names = (),
) -> Any:
    """`fn`, rewritten so that its temporaries fit `budget`. Arguments and results do not count.

    It takes and gives JAX arrays, and is made of JAX operations only. Under `jax.grad`, `jax.jvp`
    or `jax.vmap`, the transformed function keeps the budget. Nothing leaves the device: what would
    have to raises `OutOfBudgetError` when the call is compiled. The default budget is about half
    of what the device has left.

    >>> nearest = ab.bounded(lambda x: abs(x[:, None] - x[None]).sum(1), "1MiB")
    >>> float(jax.grad(lambda x: nearest(x).sum())(jnp.arange(2048.0))[-1])  # 16 MiB as written
    4094.0
    """
    if not callable(fn):
        raise UsageError(f'ab.bounded takes a function, as in ab.bounded(fn, "2GiB"), not {fn!r}.')
    record = None if hardware is None else hardware_for(hardware, None)

    def total() -> int:
        return (
            limits.memory_on(record) if record else limits.device_memory(backend.default_device())
        )

    nbytes = None if budget is None else parse_size(budget, "budget", total)
    if nbytes == 0:
        raise UsageError("ab.bounded needs a budget of more than 0 bytes.")
    static = Chosen.of(fn, static_argnums, static_argnames, "static_argnums/argnames")
    return Bounded(fn, Bound(name_of(fn), nbytes, record), static)
