"""A Keras model's steps as functions for `ab.inplace`, which updates their first argument."""

from collections.abc import Callable
from typing import Any

from accelbuf.errors import UsageError

GROUPS = ("trainable_variables", "non_trainable_variables", "optimizer_variables")
_LEAST_VERSION = (3, 11)


def check_setup(keras: Any) -> None:
    if tuple(map(int, keras.__version__.split(".")[:2])) < _LEAST_VERSION:
        raise UsageError(
            f"ab.keras needs Keras 3.11 or later, and this is {keras.__version__}. "
            "Run `pip install --upgrade keras`."
        )
    if keras.backend.backend() != "jax":
        raise UsageError("Keras is not using JAX. Set KERAS_BACKEND=jax before importing it.")
    if keras.distribution.distribution() is not None or keras.config.is_nnx_enabled():
        raise UsageError(
            "ab.keras works without a keras.distribution, and without Keras's NNX mode."
        )


def variables(model: Any, group: str) -> list[Any]:
    if group == "optimizer_variables":
        return list(getattr(getattr(model, "optimizer", None), "variables", []))
    return list(getattr(model, group))


def measuring(model: Any, name: str) -> Callable[..., Any]:
    """The step of `fit` (`name` is "train") or of `evaluate` ("test"): those that have metrics."""
    own = getattr(type(model), f"{name}_step")

    def keras_step(variables: Any, metrics: Any, data: Any) -> Any:
        logs, (*variables, metrics) = own(model, (*variables, metrics), data)
        return list(map(list, variables)), (logs, metrics)

    return keras_step


def predicting(model: Any) -> Callable[..., Any]:
    def keras_step(others: Any, trainable: Any, data: Any) -> Any:
        outputs, others = type(model).predict_step(model, (trainable, others), data)
        return list(others), outputs

    return keras_step


def calling(model: Any) -> Callable[..., Any]:
    def keras_call(others: Any, trainable: Any, args: Any, kwargs: Any) -> Any:
        outputs, others = model.stateless_call(trainable, others, *args, **kwargs)
        return list(others), outputs

    return keras_call


def generating(model: Any) -> Callable[..., Any]:
    """KerasHub's step of `generate`. It also gives the new seeds of the model's sampler."""
    import keras

    def keras_generate(values: Any, seeds: Any, args: Any, options: Any) -> Any:
        own = seeds_of(model)
        mapping = [*zip(model.variables, values, strict=True), *zip(own, seeds, strict=True)]
        with keras.StatelessScope(state_mapping=mapping) as scope:
            outputs = model.generate_step(*args, **dict(options))
        return outputs, list(map(scope.get_current_value, own))

    return keras_generate


def seeds_of(model: Any) -> list[Any]:
    return list(getattr(getattr(model, "sampler", None), "variables", []))
