"""`ab.keras`, against the same model under Keras alone."""

import gc
import os

import jax
import numpy as np
import pytest
from test_frameworks import framework

import accelbuf as ab
from accelbuf.compat import backend
from support import LiveBytes, assert_close, compilations, random

pytestmark = pytest.mark.slow
X, Y = random(48, 32), np.arange(48, dtype=np.int32) % 3


@pytest.fixture(scope="module")
def keras(tmp_path_factory):
    os.environ["KERAS_HOME"] = str(tmp_path_factory.mktemp("keras"))
    return framework("keras")


def small(keras):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    hidden = [layers.Dense(160, "gelu"), layers.BatchNormalization(), layers.Dropout(0.1)]
    return keras.Sequential([keras.Input((32,)), *hidden, layers.Dense(160), layers.Dense(3)])


def outside_the_pool(pool):
    gc.collect()
    arrays = [x for x in jax.live_arrays() if x.sharding.memory_kind != backend.PAGE_LOCKED]
    return sum(x.nbytes for x in arrays) - pool.stats().device_bytes


def trained(keras, model, folder, **options):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-2, epsilon=1e-3), loss, metrics=["acc"], **options)
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2),
        keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(folder / "best.weights.h5", save_weights_only=True),
    ]
    fitted = model.fit(X, Y, 16, 2, 0, callbacks, validation_data=(X, Y), shuffle=False)
    model.save(folder / "model.keras")
    found = fitted.history, model.evaluate(X, Y, 16, verbose=0), model.predict(X, 16, verbose=0)
    return jax.tree.map(np.float32, (found, model.get_weights(), np.asarray(model(X[:2]))))


@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 3}], ids=str)
@pytest.mark.every_jax
def test_fit_evaluate_predict_and_save(keras, make_pool, tmp_path, options):
    wanted, pool = trained(keras, small(keras), tmp_path, **options), make_pool("256KiB")
    before, model = outside_the_pool(pool), ab.keras(small(keras), pool)
    found = trained(keras, model, tmp_path, **options)
    assert_close(found, wanted, 2e-3)
    assert pool.stats().bytes_from_device > 0 and outside_the_pool(pool) - before < 16 * 1024
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded.get_weights(), found[1], 0)
    assert loaded.optimizer.iterations.numpy() == 6


@pytest.mark.parametrize("lora", [False, True])
def test_an_application(keras, make_pool, lora):
    images, labels = random(4, 32, 32, 3), np.eye(8, dtype="f")[:4]

    def losses(pool):
        keras.utils.set_random_seed(0)
        options = {"alpha": 0.25, "weights": None, "classes": 8, "dropout": 0}
        whole = keras.applications.MobileNet((32, 32, 3), **options)
        features = whole.get_layer("conv_pw_5_relu").output
        top = keras.layers.Dense(8, "softmax", name="top")(keras.layers.Flatten()(features))
        model = keras.Model(whole.input, top)
        model = ab.keras(model, pool) if pool else model
        for layer in model.layers if lora else ():
            if layer.name == "top" or isinstance(layer, keras.layers.Conv2D):
                layer.enable_lora(2)
            else:
                layer.trainable = False
        model.compile(keras.optimizers.SGD(1e-3, 0.9), "categorical_crossentropy")
        return model.fit(images, labels, 4, 3, 0, shuffle=False).history["loss"]

    pool = make_pool("192KiB")
    np.testing.assert_allclose(losses(pool), losses(None), 5e-3)
    assert pool.stats().bytes_to_device > 3 * pool.budget // 2


def test_misuse_is_named(keras, make_pool):
    with pytest.raises(ab.AccelbufError, match=r"takes a keras\.Model"):
        ab.keras(len, make_pool())
    with pytest.raises(ab.AccelbufError, match="another pool"):
        ab.keras(ab.keras(small(keras), make_pool()), make_pool())


@pytest.mark.every_jax
def test_a_model_that_shares_pooled_layers_joins_the_pool(keras, make_pool):
    def script(pool):
        model = ab.keras(small(keras), pool) if pool else small(keras)
        features = keras.Model(model.inputs[0], model.layers[3].output)
        tuned = keras.Sequential([keras.Input((32,)), features, keras.layers.Dense(1)])
        tuned.compile("sgd", "mse")
        seen = [features.predict(X, verbose=0), tuned.train_on_batch(X, Y)]
        seen += tuned.fit(X, Y, 16, verbose=0, shuffle=False).history["loss"]
        seen += [model.predict(X, verbose=0), model.get_weights()]
        return jax.tree.map(np.float32, seen), tuned

    wanted, pool = script(None)[0], make_pool("256KiB")
    before, (found, tuned) = outside_the_pool(pool), script(pool)
    assert_close(found, wanted, 2e-3)
    assert tuned.built and outside_the_pool(pool) - before < 16 * 1024


def test_an_older_keras_is_told_the_least_version(keras, pool, monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.10.0")
    with pytest.raises(ab.AccelbufError, match=r"3\.11 or later"):
        ab.keras(small(keras), pool)


def test_the_second_step_of_fit_is_not_planned_again(keras, make_pool):
    model = ab.keras(small(keras), make_pool("256KiB"))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["acc"])
    model.train_on_batch(X, Y)
    with compilations() as count:
        model.train_on_batch(X, Y)
    assert count() == 0


@pytest.mark.every_jax
def test_calling_a_model_keeps_to_its_pool(keras, make_pool):
    def script(model):
        found = [model(X, training=True), model(X), jax.grad(lambda x: model(x).sum())(X)]
        return [*found, *map(np.asarray, model.non_trainable_variables)]

    wanted, pool = script(small(keras)), make_pool("64KiB")
    model = ab.keras(small(keras), pool)
    assert_close(script(model), wanted)
    pool.reset_stats()
    assert isinstance(model(X[:2]), jax.Array)
    assert pool.stats().bytes_to_device > 160 * 160 * 4 - pool.budget


@pytest.mark.every_jax
def test_a_plan_needs_no_values_and_changes_nothing(keras, make_pool):
    def compiled(model):
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["acc"])
        return model

    with keras.StatelessScope(initialize_variables=False):
        dense = [keras.layers.Dense(2**15) for _ in range(4)]  # 16 GiB
        huge = keras.Sequential([keras.Input((2**15,)), *dense])
    x, before = jax.ShapeDtypeStruct((8, 2**15), "f"), LiveBytes()
    predict, fit = (ab.plan(compiled(huge), *b, hardware="colab") for b in [(x,), (x, Y[:8])])
    keras.backend.clear_session()
    assert before() < 2**20
    assert 16 <= predict.bytes_to_device / 2**30 < 17 and fit.bytes_from_device > 32 * 2**30

    wanted = compiled(small(keras)).train_on_batch(X, Y)
    model = compiled(small(keras))
    ab.plan(model, X, Y, budget="256KiB")
    assert not model.optimizer.built
    found = ab.keras(model, make_pool("256KiB")).train_on_batch(X, Y)
    assert_close(np.float32(found), np.float32(wanted))
    assert ab.plan(model, X, Y).budget == 256 * 1024


@pytest.mark.model_zoo
def test_generate_keeps_to_the_pool(keras, make_pool):
    models = pytest.importorskip("keras_hub").models

    def script(pool):
        keras.utils.set_random_seed(0)
        sizes = {"num_query_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
        backbone = models.GemmaBackbone(512, 2, hidden_dim=64, intermediate_dim=256, **sizes)
        model = models.GemmaCausalLM(backbone, preprocessor=None)
        model = ab.keras(model, pool) if pool else model
        backbone.enable_lora(2)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(1.0), loss, sampler="greedy")
        ids = np.arange(32, dtype="i").reshape(2, 16)
        batch = {"token_ids": ids, "padding_mask": ids % 16 < 5}
        losses = model.fit(batch, ids + 1, epochs=2, verbose=0, shuffle=False).history["loss"]
        if pool:
            pool.reset_stats()
        return np.float32(losses), model.generate(batch, stop_token_ids=[1])["token_ids"]

    pool = make_pool("256KiB")
    assert_close(script(pool), script(None), 1e-3)
    assert pool.stats().bytes_to_device > pool.budget
