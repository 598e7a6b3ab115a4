"""The manual's TensorFlow samples run, and the public names are those that were released."""

import keras
import pytest
import tensorflow as tf
from tensorflow.python.ops import gradients

import remate.checkmate
import remate.tensorflow
from keras_checks import CROSS_ENTROPY
from keras_models import CLASSES, floats, integers, tower
from samples import python_samples
from surface import assert_is_as_released


@pytest.mark.parametrize("sample", python_samples("tensorflow"))
def test_sample(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gradients, "gradients", gradients.gradients)  # one sample replaces it
    features = keras.Input((16,))
    model = keras.Model(features, keras.layers.Dense(CLASSES)(tower(features, 3)))
    model.compile("sgd", CROSS_ENTROPY)
    x, y = tf.constant(floats(32, 16)), tf.constant(integers(32))

    @tf.function(input_signature=[tf.TensorSpec([None, 16])])
    def differentiate(x):
        return tf.gradients(model(x), [weight.value for weight in model.trainable_variables])

    given = {name: getattr(remate.checkmate, name) for name in remate.checkmate.__all__}
    given |= {"remate": remate, "tf": tf, "model": model, "x": x, "y": y, "loss": CROSS_ENTROPY}
    given |= {"images": floats(4, 32, 32, 3), "labels": integers(4)}
    given["optimizer"] = keras.optimizers.SGD()
    given["data"] = tf.data.Dataset.from_tensors((x, y)).repeat(3)
    given["concrete"] = differentiate.get_concrete_function()
    exec(sample, given)


@pytest.mark.parametrize("module", [remate.tensorflow, remate.checkmate])
def test_public_names_are_as_released(module):
    assert_is_as_released(module)
