"""`ab.plan`, which also takes a Keras model in place of a function."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax

from accelbuf.errors import UsageError
from accelbuf.integrations import keras_steps
from accelbuf.run import plan as planning
from accelbuf.run.jit import inplace
from accelbuf.run.plan_record import Plan


@functools.wraps(planning.plan)
def plan(fn: Any, /, *args: Any, **options: Any) -> Plan:
    keras = sys.modules.get("keras")
    if keras is None or not isinstance(fn, keras.Model):
        return planning.plan(fn, *args, **options)
    keras_steps.check_setup(keras)
    if not 1 <= len(args) <= 3:
        raise UsageError("To plan a Keras model, give x for predict, or x and y for fit.")
    if len(args) > 1 and getattr(fn, "optimizer", None) is None:
        raise UsageError(f"To plan fit, compile {fn.name} with an optimizer first.")
    with _built(keras, fn, args):
        groups = [keras_steps.variables(fn, group) for group in keras_steps.GROUPS]
        trainable, others, moments = jax.tree.map(_stand_in, groups)
        if len(args) == 1:
            step = inplace(keras_steps.predicting(fn))
            return planning.plan(step, others, trainable, args, **options)
        step = inplace(keras_steps.measuring(fn, "train"))
        metrics = list(map(_stand_in, fn.metrics_variables))
        return planning.plan(step, [trainable, others, moments], metrics, args, **options)


def _stand_in(variable: Any) -> Any:
    is_pooled = hasattr(variable, "_pool")
    return variable._value if is_pooled else jax.ShapeDtypeStruct(variable.shape, variable.dtype)


@contextlib.contextmanager
def _built(keras: Any, model: Any, batch: tuple[Any, ...]) -> Iterator[None]:
    """Builds the model without making weights. An unbuilt optimiser gets a temporary stand-in."""
    from keras.src.backend.common import global_state

    own = passing = getattr(model, "optimizer", None)
    if own is not None and not own.built:
        model.optimizer = passing = type(own).from_config(own.get_config())
    try:
        with keras.StatelessScope(initialize_variables=False):
            if len(batch) > 1:
                model._symbolic_build(data_batch=batch)
            elif not model.built:
                model(
                    keras.tree.map_structure(
                        lambda x: keras.KerasTensor(x.shape, x.dtype), batch[0]
                    )
                )
            yield
    finally:
        if passing is not own:
            model.optimizer = own
        # Keras initialises every variable on this list when the next `StatelessScope` ends.
        waiting = global_state.get_global_attribute("uninitialized_variables", [])
        for variable in model.metrics_variables:
            if variable._value is None:
                variable._deferred_initialize()
        metrics = set(map(id, model.metrics_variables))
        gone = set(map(id, passing.variables)) if passing and passing is not own else set()
        waiting[:] = [v for v in waiting if id(v) not in gone | metrics]
