"""`model.fit` under `limit_memory`, against the same fit with Grappler off."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import remate
from keras_checks import CROSS_ENTROPY, assert_fits_alike, twins
from keras_models import CLASSES, floats, integers, perceptron, tower
from remate.tensorflow import limit_memory
from remate.tensorflow._compat.private import uses_onednn


def batches_of(x, y, size):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(size)


@pytest.mark.kernels
def test_numpy_input_with_metrics_weights_validation_and_callbacks():
    plain, limited = twins(lambda: perceptron(layers.BatchNormalization(), layers.Dropout(0.2))[0])
    limit = limit_memory(limited, "8MiB", verbose=0)
    for model in (plain, limited):
        model.compile("adam", CROSS_ENTROPY, metrics=["accuracy"], weighted_metrics=["accuracy"])
    x, y, ends = floats(8000, 16), integers(8000), []
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 / (1 + epoch)),
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: ends.append(batch)),
    ]
    assert_fits_alike(
        *(plain, limited, limit, x, y),
        dataset_bytes=x.nbytes + 2 * y.nbytes,
        batch_size=4096,
        class_weight={0: 3.0, 1: 0.5},
        validation_data=(x[:4096], y[:4096], np.abs(x[:4096, 0])),
        callbacks=callbacks,
    )
    assert ends == [0, 1] * 4


@pytest.mark.kernels
def test_images_of_unknown_size_in_several_steps_per_execution():
    def make():
        x = images = keras.Input((None, None, 3))
        for _ in range(8):
            x = layers.Conv2D(16, 1, activation="relu")(x)
        model = keras.Model(images, layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x)))
        model.compile("sgd", CROSS_ENTROPY, steps_per_execution=2)
        return model

    plain, limited = twins(make)
    small, large = (
        batches_of(floats(n, side, 32, 3), integers(n), 16) for n, side in [(16, 24), (32, 32)]
    )
    # Without oneDNN, a convolution's gradient takes 14 MiB of workspace.
    limit = limit_memory(limited, "7MiB" if uses_onednn() else "21MiB", verbose=0)
    assert_fits_alike(plain, limited, limit, small.concatenate(large))


class Contrarian(keras.Model):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x, training=True))
        gradients = tape.gradient(loss, self.trainable_variables)
        self.optimizer.apply([tf.sign(each) for each in gradients], self.trainable_variables)
        return {"loss": loss, "norm": tf.linalg.global_norm(gradients)}


@pytest.mark.kernels
def test_custom_train_step_and_another_compile_after_unfreezing():
    def make():
        features = keras.Input((16,))
        model = Contrarian(features, layers.Dense(CLASSES)(tower(features, 10)))
        model.layers[1].trainable = False
        model.compile("sgd", CROSS_ENTROPY)
        return model

    plain, limited = twins(make)
    limit = limit_memory(limited, "8MiB", verbose=0)
    data = batches_of(floats(4096, 16), integers(4096), 4096)
    assert_fits_alike(plain, limited, limit, data)
    frozen = limited.layers[1].kernel.numpy()
    for model in (plain, limited):
        model.layers[1].trainable = True
        model.compile("adam", CROSS_ENTROPY)
    assert_fits_alike(plain, limited, limit, data)
    assert not np.array_equal(limited.layers[1].kernel.numpy(), frozen)


@pytest.mark.kernels
def test_mixed_precision_with_loss_scaling():
    def make():
        model = perceptron(dtype="mixed_float16")[0]
        scaling = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**25)
        model.compile(scaling, CROSS_ENTROPY)
        return model

    plain, limited = twins(make)
    limit = limit_memory(limited, "80%", verbose=0)
    data = batches_of(floats(2048, 16), integers(2048), 2048).repeat(8)
    assert_fits_alike(plain, limited, limit, data)
    assert 0 < int(limited.optimizer.inner_optimizer.iterations) < 16  # some steps overflowed


def small_model():
    return keras.Sequential([keras.Input((4,)), layers.Dense(2)])


def test_saved_model_loads_without_remate(tmp_path):
    model = small_model()
    limit_memory(model, "1MiB", verbose=0)
    model.compile("adam", "mse")
    model.train_on_batch(floats(8, 4), floats(8, 2))
    model.save(tmp_path / "model.keras")
    script = (
        "import sys; sys.modules['remate'] = None; import keras, numpy;"
        "print(keras.saving.load_model(sys.argv[1])(numpy.ones((1, 4))).numpy().tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.keras"])
    assert printed.decode().strip() == str(model(np.ones((1, 4))).numpy().tolist())


def test_impossible_budget_changes_nothing_until_the_limit_is_removed():
    model = small_model()
    model.compile("sgd", "mse")
    limit = limit_memory(model, 1000)
    before = model.get_weights()[0]
    with pytest.raises(remate.BudgetError):
        model.fit(floats(8, 4), floats(8, 2), verbose=0)
    assert np.array_equal(model.get_weights()[0], before)
    assert model.evaluate(floats(8, 4), floats(8, 2), verbose=0) > 0
    limit.remove()
    model.fit(floats(8, 4), floats(8, 2), verbose=0)
    assert not np.array_equal(model.get_weights()[0], before)


def test_xla_is_turned_off_aloud_or_refused(monkeypatch, capsys):
    model = small_model()
    model.compile("sgd", "mse", jit_compile=True)
    with pytest.raises(remate.UnsupportedError, match=r"XLA.*erase"):
        limit_memory(model, "1MiB")

    model = small_model()
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda self: True)  # as on a GPU
    limit_memory(model, "1MiB")
    model.compile("sgd", "mse")
    assert model.jit_compile is False
    assert 'jit_compile="auto" off' in capsys.readouterr().out
    limit_memory(model, "2MiB")
    assert model.jit_compile is False
    with pytest.raises(remate.UnsupportedError, match=r"XLA.*erase"):
        model.compile("sgd", "mse", jit_compile=True)
    with pytest.raises(remate.UnsupportedError, match="run_eagerly=False"):
        model.compile("sgd", "mse", run_eagerly=True)


@pytest.mark.slow
def test_another_backend_is_told_what_to_do():
    script = (
        "import keras, remate.tensorflow;"
        "remate.tensorflow.limit_memory(keras.Sequential([keras.layers.Dense(1)]), '1GiB')"
    )
    environment = {**os.environ, "KERAS_BACKEND": "torch"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"UnsupportedError: Keras is running on torch" in result.stderr
    assert b"KERAS_BACKEND=tensorflow" in result.stderr
