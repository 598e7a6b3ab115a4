"""The manual's TensorFlow samples run, and the public names are those that were released."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import gradients

import remate.checkmate
import remate.tensorflow
from keras_checks import CROSS_ENTROPY
from keras_models import CLASSES, floats, integers, tower
from samples import (
    assert_is_documented,
    assert_is_sound,
    budget_named_in,
    python_samples,
    run_sample,
)
from surface import assert_is_as_released

MODULES = remate.tensorflow, remate.checkmate


def assert_works(result, sample, scope):
    model, x, y = scope["model"], scope["x"], scope["y"]
    if isinstance(result, remate.tensorflow.Limit):
        model.train_on_batch(x, y)
        assert result.plan.budget_bytes == budget_named_in(sample)
    elif isinstance(result, remate.tensorflow.Step | remate.tensorflow.PlannedFunction):
        if "edit_graph" in sample:
            for pair in zip(result(x), scope["concrete"](x), strict=True):
                np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5)
        else:
            assert result.plan or result(x, y) > 0
            assert result.plan.budget_bytes == budget_named_in(sample)
    elif isinstance(result, remate.checkmate.ScheduledResult):
        assert_is_sound(result.plan)
    elif isinstance(result, remate.checkmate.DFGraph):
        assert_is_sound(result.graph)
    elif isinstance(result, keras.Model):
        assert result.output_shape == (None, 10)
    elif isinstance(result, dict):
        assert result["/cpu:0"] >= 4_000_000
    elif isinstance(result, list):
        assert result[0].shape == x.shape
    else:
        assert_is_sound(result)


@pytest.mark.parametrize("sample", python_samples("tensorflow", *MODULES))
def test_sample(sample, tmp_path, monkeypatch, capsys):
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
    given |= {"tf": tf, "model": model, "x": x, "y": y, "loss": CROSS_ENTROPY}
    given |= {"images": floats(4, 32, 32, 3), "labels": integers(4)}
    given["optimizer"] = keras.optimizers.SGD()
    given["data"] = tf.data.Dataset.from_tensors((x, y)).repeat(100)
    given["concrete"] = differentiate.get_concrete_function()
    results = run_sample(sample, given, *MODULES)
    if "MemoryLogger" in sample:
        assert "peak" in capsys.readouterr().out
    elif "gradients.gradients =" in sample:
        assert gradients.gradients.__wrapped__ is remate.tensorflow.gradients_memory
    elif "@remate.tensorflow.function" in sample:
        assert_works(given["step"], sample, given)
    else:
        assert results
        for result in filter(None, results):
            assert_works(result, sample, given)


@pytest.mark.parametrize("module", MODULES)
def test_public_names_are_as_released_and_documented(module):
    assert_is_documented(module)
    assert_is_as_released(module)
