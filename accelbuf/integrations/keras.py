"""`ab.keras`: Keras 3's own `fit`, `evaluate` and `predict`, with the variables in a pool."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from accelbuf.buffers.buffer import is_array
from accelbuf.errors import UsageError
from accelbuf.integrations import keras_steps
from accelbuf.memory.operations.placing import tier_below
from accelbuf.pool import MemoryPool
from accelbuf.run.jit import inplace, jit

Model = TypeVar("Model")

_STEPS = ("train", "test", "predict")


def keras(model: Model, pool: MemoryPool) -> Model:
    """Moves a Keras 3 model's variables and optimiser into the pool, and returns the model.

    Calling it, and its `fit`, `evaluate`, `predict` and `save`, then run within the budget. It may
    be compiled, or be given LoRA's adapters, before or after. Keras must use its JAX backend. A
    model that shares layers with it joins the pool too.
    """
    import keras

    if not isinstance(model, keras.Model) or not isinstance(pool, MemoryPool):
        raise UsageError(f"ab.keras takes a keras.Model and a pool, not {model!r} and {pool!r}.")
    keras_steps.check_setup(keras)
    if any(getattr(v, "_pool", pool) is not pool for v in model.variables):
        raise UsageError(f"{model.name} is in another pool. Save it, and load it again.")
    _follow_shared_layers(keras.Model)
    _follow_calls(keras)
    _Trainer(model, pool).install()
    return model


@functools.cache
def _follow_shared_layers(base: Any) -> None:
    """Makes any other model that shares a pooled model's layers join that pool before it runs.

    Keras would otherwise copy all of those weights to the device, outside the budget.
    """

    def joining(own: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(own)
        def make_function(model: Any, force: bool = False) -> Any:
            pools = {variable._pool for variable in model.variables if hasattr(variable, "_pool")}
            if len(pools) != 1 or own.__name__ in vars(model):
                return own(model, force)
            _Trainer(model, *pools).install()
            return getattr(model, own.__name__)(force)

        return make_function

    for name in (f"make_{step}_function" for step in _STEPS):
        setattr(base, name, joining(getattr(base, name)))


@functools.cache
def _follow_calls(keras: Any) -> None:
    """Has `model(x)` run in the model's pool, unless something is tracing it."""
    from keras.src.backend.common import stateless_scope, symbolic_scope

    own = keras.Model.__call__

    @functools.wraps(own)
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        pooled = vars(model).get("_call_in_pool")
        is_traced = stateless_scope.in_stateless_scope() or symbolic_scope.in_symbolic_scope()
        if pooled is None or is_traced or not model.built:
            return own(model, *args, **kwargs)
        leaves = jax.tree.leaves((args, kwargs))
        if any(isinstance(leaf, keras.KerasTensor | jax.core.Tracer) for leaf in leaves):
            return own(model, *args, **kwargs)
        return pooled(*args, **kwargs)

    keras.Model.__call__ = call


class _Trainer:
    """Replaces a model's steps with ones that run in the pool, and stops Keras jitting them."""

    def __init__(self, model: Any, pool: MemoryPool) -> None:
        self._model, self._pool = model, pool
        self._calls = inplace(keras_steps.calling(model), pool=pool)

    def install(self) -> None:
        model, kind = self._model, type(self._model)
        for name in _STEPS:
            setattr(model, f"make_{name}_function", functools.partial(self._make_function, name))
            setattr(model, f"{name}_function", None)

        def compile(*args: Any, **kwargs: Any) -> None:
            kind.compile(model, *args, **kwargs)
            self._adopt()

        model.compile, model._get_jax_state = compile, self._state
        model._call_in_pool = self.call
        if hasattr(model, "generate_step"):
            model.make_generate_function, model.generate_function = self._generate_function, None
        self._adopt()

    def _adopt(self) -> None:
        optimiser = getattr(self._model, "optimizer", None)
        for variable in self._variables(*keras_steps.GROUPS):
            _move(variable, self._pool)
        while optimiser is not None:
            # Optimiser state enters the pool as it is made, since it may not all fit the device.
            optimiser.add_variable = functools.partial(self._add_variable, optimiser)
            optimiser = getattr(optimiser, "inner_optimizer", None)

    def _add_variable(self, optimiser: Any, *args: Any, **kwargs: Any) -> Any:
        return _move(type(optimiser).add_variable(optimiser, *args, **kwargs), self._pool)

    def _variables(self, *groups: str) -> list[Any]:
        return [x for group in groups for x in keras_steps.variables(self._model, group)]

    def _state(self, **wanted: bool) -> tuple[list[Any], ...]:
        """The state that Keras passes to a step, as buffers. Metrics are small, and stay arrays."""
        groups = [self._variables(group) for group in keras_steps.GROUPS if wanted.get(group)]
        state = [[_move(variable, self._pool)._value for variable in group] for group in groups]
        if wanted.get("metrics_variables"):
            state.append([variable.value for variable in self._model.metrics_variables])
        return tuple(state)

    def _make_function(self, name: str, force: bool = False) -> None:
        model = self._model
        if getattr(model, f"{name}_function") is not None and not force:
            return
        step = self._predicting() if name == "predict" else self._measuring(name)
        setattr(model, f"{name}_step", step)
        compiles, model.jit_compile = model.jit_compile, False
        try:
            getattr(type(model), f"make_{name}_function")(model, force)
        finally:
            model.jit_compile = compiles

    def _measuring(self, name: str) -> Callable[..., Any]:
        def step(state: Any, data: Any) -> Any:
            # Metrics are always passed as NumPy arrays, or the second step would be planned again.
            found = run(list(state[:-1]), list(map(np.asarray, state[-1])), data)
            logs, metrics = jax.tree.map(np.asarray, found)
            return logs, (*state[:-1], metrics)

        run = inplace(keras_steps.measuring(self._model, name), pool=self._pool)
        return step

    def _predicting(self) -> Callable[..., Any]:
        def step(state: Any, data: Any) -> Any:
            return jax.tree.map(np.asarray, run(state[1], state[0], data)), state[1]

        run = inplace(keras_steps.predicting(self._model), pool=self._pool)
        return step

    def _generate_function(self) -> Callable[..., Any]:
        """The model's `generate_function`, rebuilt whenever KerasHub has reset it to None."""
        model = self._model

        def generate(*args: Any, **options: Any) -> Any:
            static = tuple((k, tuple(x) if isinstance(x, list) else x) for k, x in options.items())
            values = [_move(variable, self._pool)._value for variable in model.variables]
            seeds = keras_steps.seeds_of(model)
            found = run(values, list(map(np.asarray, seeds)), args, static)
            outputs, new = jax.tree.map(np.asarray, found)
            for seed, value in zip(seeds, new, strict=True):
                seed.assign(value)
            return outputs

        if model.generate_function is None:
            run = jit(keras_steps.generating(model), pool=self._pool, static_argnums=3)
            model.generate_function = generate
        function: Callable[..., Any] = model.generate_function
        return function

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Runs `model(x)` in the pool. Returns JAX arrays rather than buffers, as Keras would."""
        trainable, others = self._state(trainable_variables=True, non_trainable_variables=True)
        found = self._calls(others, trainable, args, kwargs)
        return jax.tree.map(lambda x: jnp.asarray(np.asarray(x)) if is_array(x) else x, found)


def _move(variable: Any, pool: MemoryPool) -> Any:
    if not hasattr(variable, "_pool"):
        value = np.asarray(variable.value)
        tier = tier_below(value.nbytes, pool.host_budget)
        variable._buffer = pool.put(value, name=variable.path, residency=tier)
        del variable._value
        variable._pool, variable.__class__ = pool, _pooled(variable.__class__)
    return variable


@functools.cache
def _pooled(base: type) -> type:
    """A subclass of Keras's variable that is stored in a pool. It needs Keras's private hooks."""
    from keras.src.backend.common import stateless_scope, symbolic_scope

    class Variable(base):  # type: ignore[misc]
        """`_value` is always the same buffer. Outside a step, `value` is a temporary copy of it."""

        @property
        def _value(self) -> Any:
            return self._buffer

        @_value.setter
        def _value(self, value: Any) -> None:
            # Keras assigns None while a step holds the value, and the value again afterwards.
            if value is not None and value is not self._buffer:
                self._buffer[...] = value

        @property
        def value(self) -> Any:
            scope = stateless_scope.get_stateless_scope()
            value = scope.get_current_value(self) if scope else None
            if value is None and symbolic_scope.in_symbolic_scope():
                value = jnp.zeros(self._shape, self._dtype)  # Keras is only finding shapes
            return self._maybe_autocast(jnp.asarray(self.numpy()) if value is None else value)

        def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
            return np.asarray(self._value, dtype)

        def _convert_to_tensor(self, value: Any, dtype: Any = None) -> Any:
            if value is self._value or stateless_scope.in_stateless_scope():
                return value if value is self._value else super()._convert_to_tensor(value, dtype)
            return np.asarray(value).astype(dtype or self._dtype, copy=False)

        def _direct_assign(self, value: Any) -> None:
            self._value = value

    return Variable
