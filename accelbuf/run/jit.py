"""`ab.jit` and `ab.inplace`."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax

from accelbuf.buffers import intake, objects
from accelbuf.buffers.buffer import TRANSFORMED, TPUTensorBuffer
from accelbuf.buffers.computing import Computing
from accelbuf.cache import Cache
from accelbuf.compat import jaxprs
from accelbuf.errors import UsageError
from accelbuf.pool import MemoryPool
from accelbuf.run.arguments import Chosen, Role, name_of, signature, without_statics
from accelbuf.run.binding import Binding, Tree
from accelbuf.run.call import Specialised
from accelbuf.run.out import check_out
from accelbuf.run.variables import Unpooled, settled, variables_in

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None

_MOST_SIGNATURES = 64
_flatten = jax.tree_util.default_registry.flatten

# As in `jax.jit`, wrapping the same function again reuses its earlier traces.
_caches: weakref.WeakKeyDictionary[Any, dict[Hashable, Cache[Hashable, Specialised | Unpooled]]]
_caches = weakref.WeakKeyDictionary()


class Jitted:
    def __init__(
        self,
        function: Callable[..., Any],
        static: Chosen,
        donate: Chosen,
        pool: MemoryPool | None,
        *,
        inplace: bool,
        atomic: bool = True,
        out: Any = None,
    ) -> None:
        if not callable(function):
            raise UsageError(f"ab.jit and ab.inplace take a function, not {function!r}.")
        if pool is not None and not isinstance(pool, MemoryPool):
            raise UsageError(f"pool must be an ab.MemoryPool, not {pool!r}.")
        functools.update_wrapper(self, function, updated=())
        check_out(out)
        settings = inplace, bool(atomic), bool(jax.tree.leaves(out))
        self.binding = Binding(function, name_of(function), static, donate, *settings)
        self._pool, self.out = pool, out
        self._has_statics = bool(static)
        self._cache: Cache[Hashable, Specialised | Unpooled] = Cache(_MOST_SIGNATURES)
        with contextlib.suppress(TypeError):  # `function` is unhashable, or has no weak references
            shared = _caches.setdefault(function, {})
            self._cache = shared.setdefault((donate, *settings), self._cache)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tree = self.binding.tree(args, kwargs) if self._has_statics else (args, kwargs)
        return self._call(tree, tree, None)

    def _call(self, given: Tree, tree: Tree, tag: Hashable) -> Any:
        """Finds or traces the call, and runs it. `tree` is `given`, or that split under `tag`."""
        seeks_objects = tag is None and objects.nnx() is not None
        leaves, structure = _flatten(tree, objects.is_object if seeks_objects else None)
        pool: Any = self._pool
        signatures: list[Hashable] = []
        for leaf in leaves:
            if type(leaf) is TPUTensorBuffer and leaf._layout is None:
                signatures.append(leaf._storage.type)
            elif seeks_objects and objects.is_object(leaf):
                with objects.updating() as tag:
                    return self._call(given, objects.split(tree, tag), tag)
            else:
                signatures.append(signature(leaf, structure, len(signatures)))
        if pool is None:
            for leaf in leaves:
                if isinstance(leaf, TPUTensorBuffer):
                    pool = leaf._pool
                    break
        if pool is None or intake.tracing.get():
            return self._inline(given, leaves)
        key = (structure, pool._key, jaxprs.config_key(), *signatures)
        try:
            specialised = self._cache.peek(key)
        except TypeError:
            specialised = None  # a leaf is unhashable; `describe` will raise and name it
        if specialised is None:
            if jax.core.Tracer in signatures:
                return self._inline(given, leaves)
            made = self._specialise(pool, tree)
            specialised = self._cache.get(key, lambda: made)
        if isinstance(specialised, Unpooled):
            specialised.remedy(tree, pool)
            return self._call(given, tree, tag)
        if not specialised.has_outcome:
            return specialised(pool, leaves, self.out)
        return specialised(pool, leaves, self.out, lambda made: settled(made, leaves, tag))

    def _specialise(self, pool: MemoryPool, tree: Tree) -> Specialised | Unpooled:
        memory = pool._memory
        memory.check_open()
        base = self.binding.base(tree, pool._placement)
        programs = self.binding.programs(tree, base, memory.budgets, spill_dir=memory.spill.folder)
        trace = programs.trace
        changed = variables_in(tree).keys() & trace.changed if trace.changed else ()
        if plain := sorted(at for at in changed if trace.leaves[at].role is Role.PLAIN):
            return Unpooled(plain)
        return Specialised(programs)

    def _inline(self, tree: Tree, leaves: list[Any]) -> Any:
        """Calls the plain function when JAX is already tracing. Raises if that is not possible."""
        name = self.binding.name
        buffers = [leaf for leaf in leaves if isinstance(leaf, TPUTensorBuffer)]
        if not intake.tracing.get() and not any(isinstance(x, jax.core.Tracer) for x in leaves):
            remedy = (
                "Put its state in one with pool.put"
                if self.binding.inplace
                else f"Put an argument in one with pool.put, or write ab.jit({name}, pool=pool)"
            )
            raise UsageError(f"{name} was given no buffer, so it has no pool to run in. {remedy}.")
        if buffers:
            raise buffers[0]._closed_over() if intake.tracing.get() else UsageError(TRANSFORMED)
        if self.binding.inplace:
            raise UsageError(
                f"ab.inplace({name}) was called while JAX traces, where its state has no "
                "buffers to update. Call the plain function there."
            )
        if jax.tree.leaves(self.out):
            raise UsageError(f"ab.jit({name}, out=...) cannot write its results while JAX traces.")
        args, kwargs = without_statics(*tree)
        return self.binding.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<ab.{'inplace' if self.binding.inplace else 'jit'} of {self.binding.name}>"


def jit(
    fn: Callable[..., Any] | None = None,
    *,
    static_argnums: Numbers = None,
    static_argnames: Names = None,
    donate_argnums: Numbers = None,
    donate_argnames: Names = None,
    pool: MemoryPool | None = None,
    out: Any = None,
) -> Any:
    """`jax.jit` over pytrees of buffers, arrays and numbers. Also a decorator.

    The call brings its inputs to the device, and may evict other buffers. Donated buffers are
    freed. `pool` is needed only if no argument is a buffer.

    A function that fits the budget returns once it is dispatched, as under `jax.jit`, after waiting
    for any uploads. It also waits for its results on its first run, and on an accelerator if it
    takes a large part of a crowded budget: a run that finds no memory can then be repeated.

    One that does not fit is cut into steps that do. It returns when its results are finished, and
    they may lie in any tier. Until then, other threads wait to use its arguments.

    Flax NNX objects end as under `nnx.jit`, with buffers in the variables that have changed.

    `out` is a tree like the results, of None, `.npy` paths and writable array-likes. Tiles go
    straight there, and that result is a buffer over the file, or the array-like itself. A file
    appears whole or not at all; a call that fails may leave an array-like partly written.

    >>> pool = ab.MemoryPool("1MiB")
    >>> x = pool.put(np.ones((4096, 256), np.float32), residency="host")  # 4 MiB
    >>> ab.jit(lambda x: (x * x).sum(0))(x)[0].item()
    4096.0
    """

    def wrap(function: Callable[..., Any]) -> Jitted:
        static = Chosen.of(function, static_argnums, static_argnames, "static_argnums/argnames")
        donate = Chosen.of(function, donate_argnums, donate_argnames, "donate_argnums/argnames")
        return Jitted(function, static, donate, pool, inplace=False, out=out)

    return wrap if fn is None else wrap(fn)


def inplace(
    fn: Callable[..., Any] | None = None,
    *,
    static_argnums: Numbers = None,
    static_argnames: Names = None,
    pool: MemoryPool | None = None,
    atomic: bool = True,
) -> Any:
    """`jit` for `fn(state, *args) -> (new_state, aux)`. Also a decorator.

    The call stores the new state in the same buffers, all or none, and returns `aux`.

    So a call that does not fit holds the old state beside the new. With `atomic=False` it gives up
    each old value as it goes. Then Ctrl-C lets it finish, and a failure may lose the state.

    >>> state = ab.MemoryPool("1MiB").put({"w": np.float32([1, 2])})
    >>> double = ab.inplace(lambda s: ({"w": 2 * s["w"]}, s["w"].sum()))
    >>> double(state).item(), state["w"].to_host().tolist()
    (3.0, [2.0, 4.0])
    """

    def wrap(function: Callable[..., Any]) -> Jitted:
        static = Chosen.of(function, static_argnums, static_argnames, "static_argnums/argnames")
        return Jitted(function, static, Chosen(), pool, inplace=True, atomic=atomic)

    return wrap if fn is None else wrap(fn)


Computing._jit, Computing._inplace = staticmethod(jit), staticmethod(inplace)  # noqa: SLF001
