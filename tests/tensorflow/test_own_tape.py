"""A limited model under the user's own `GradientTape`, and what the limit leaves alone."""

import copy
import gc
import pickle
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import remate
from keras_checks import Trainee, handwritten, mirrored
from keras_models import floats, perceptron
from remate.tensorflow import check_step, compile_step, limit_memory

X = floats(8, 4)


class Halves(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([layers.Dense(4), layers.BatchNormalization()])
        self.head = layers.Dense(2)

    def call(self, x):
        return self.head(self.encoder(x))


def built():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.Dense(2)])
    model.compile("sgd", "mse")
    return model


def gradients_of(model, forward=None):
    with tf.GradientTape() as tape:
        output = (forward or model)(tf.constant(X))
    found = tape.gradient(output, model.trainable_variables)
    return [each.numpy().tobytes() for each in found]


def assert_refused(model, forward=None):
    with pytest.raises(remate.UnsupportedError, match="GradientTape of your own"):
        gradients_of(model, forward)


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "tf.function"])
def test_it_is_refused_with_a_line_that_works(wrap):
    network, x, y = perceptron(layers.BatchNormalization())
    trainee = Trainee(keras.Sequential([keras.Input((16,)), layers.Dropout(0.1), network]), x, y)
    expected = trainee.train_plainly()
    limit_memory(trainee.model, "8MiB")
    before = trainee.state()
    with pytest.raises(remate.UnsupportedError) as caught:
        wrap(handwritten(trainee))(trainee.x, trainee.y)
    assert trainee.state() == before

    (line,) = re.findall(r"^ +@(.*)$", str(caught.value), re.MULTILINE)
    step = eval(line)(handwritten(trainee))
    trainee.assert_promises(step, expected)
    assert step.plan.budget_bytes == 8 * 2**20 < step.plan.plain_peak_bytes


def test_the_limit_follows_the_weights():
    model = built()
    traced = tf.function(model)
    traced(tf.constant(X))
    limit_memory(model, "1MiB")
    first = model.layers[0]
    for forward in (
        first,
        model.call,
        traced,
        keras.Model(model.inputs[0], first.output),
        lambda x: tf.matmul(x, first.kernel),
        lambda x: tf.gather(first.kernel.value, [0]),
    ):
        assert_refused(model, forward)


def test_weights_that_are_made_later_are_followed():
    for part in (lambda model: model, lambda model: model.encoder, lambda model: model.head):
        model = Halves()
        limit_memory(model, "1MiB")
        assert_refused(model, part(model))
    model = built()
    model.layers[0].trainable = False
    limit_memory(model, "1MiB")
    model.layers[1].enable_lora(1)
    assert_refused(model)


def test_replicas_and_mixed_precision_are_followed():
    strategy = mirrored()
    with strategy.scope():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(2, dtype="mixed_float16")])
    limit_memory(model, "1MiB")
    with pytest.raises(remate.UnsupportedError, match="GradientTape of your own"):
        strategy.run(lambda: gradients_of(model))


def test_what_trains_no_weight_runs_as_before():
    model, x = built(), tf.constant(X)

    def saliency(**options):
        with tf.GradientTape(**options) as tape:
            tape.watch(x)
            output = model(x)
        return tape.gradient(output, x)

    def results():
        found = [model(x, training=True), model.predict(X, verbose=0)]
        found += [model.evaluate(X, X[:, :2], verbose=0), saliency(watch_accessed_variables=False)]
        with tf.GradientTape() as tape, tape.stop_recording():
            found.append(model(x))
        model.trainable = False
        found.append(saliency())
        model.trainable = True
        return [np.asarray(each).tobytes() for each in found]

    expected = results()
    limit_memory(model, 1)
    assert results() == expected
    with pytest.raises(remate.UnsupportedError, match="watch_accessed_variables=False"):
        saliency()


def test_a_limited_model_can_be_checked():
    model = built()
    limit_memory(model, "1MiB")
    assert check_step(compile_step(model, "mse", "sgd", "1MiB", verbose=0), X, X[:, :2]).identical


def gradients_of_export(model, path):
    """Grappler rewrites an export, so its last bits may not be those of the eager model."""
    model.export(path, verbose=False)
    exported = tf.saved_model.load(path)
    return gradients_of(exported, exported.serve)


def test_copies_have_no_limit(tmp_path):
    model = built()
    expected = gradients_of(model)
    expected_of_export = gradients_of_export(model, tmp_path / "plain")
    limit_memory(model, 1)
    model.save(tmp_path / "model.keras")
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    clone.compile("sgd", "mse")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for twin in (clone, loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert gradients_of(twin) == expected
        twin.train_on_batch(X, X[:, :2])
        assert gradients_of(twin) != expected
    assert type(copy.deepcopy(model.weights[0].value)) is type(tf.Variable(0.0))

    assert gradients_of_export(model, tmp_path / "limited") == expected_of_export
    checkpoint = tf.train.Checkpoint(model)
    checkpoint.restore(checkpoint.save(tmp_path / "checkpoint")).assert_consumed()
    assert_refused(model)


def test_removing_the_last_limit_on_a_layer_leaves_nothing():
    model = built()
    expected = gradients_of(model)
    outer = keras.Sequential([keras.Input((4,)), model])
    parts = [outer, model, *model.layers, *(weight.value for weight in model.weights)]
    before = [(type(part), set(vars(part))) for part in parts]
    limit_memory(model, "2MiB")
    limits = [limit_memory(each, "1MiB") for each in (model, outer)]
    limits[0].remove()
    assert_refused(model)
    limits[1].remove()
    assert [(type(part), set(vars(part))) for part in parts] == before
    assert gradients_of(model) == expected


def test_a_layer_that_outlives_its_model_is_free():
    model = built()
    outer = Halves()
    outer.encoder = model
    limit_memory(outer, "1MiB")
    assert_refused(model)
    del outer
    gc.collect()
    gradients_of(model)
