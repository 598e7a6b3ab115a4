"""Loops and branches, which are planned as single ops or in segments."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import remate
import remate.tensorflow
from keras_checks import Trainee, grappler_off, handwritten, train_alike
from keras_models import CLASSES, floats, integers, perceptron, tower

pytestmark = pytest.mark.kernels


def recurrent(make_layer, *, masked=False):
    tokens = keras.Input((12,), dtype="int32")
    x = layers.Embedding(20, 16, mask_zero=masked)(tokens)
    x = make_layer()(tower(x, 4))
    model = keras.Model(tokens, layers.Dense(CLASSES)(tower(x, 6)[:, -1]))
    return model, integers(256, 12, below=20), integers(256)


@pytest.mark.parametrize(
    ("make_layer", "masked"),
    [
        (lambda: layers.LSTM(32, return_sequences=True, dropout=0.1), False),
        (lambda: layers.Bidirectional(layers.GRU(16, return_sequences=True)), True),
    ],
    ids=["LSTM", "masked GRU"],
)
def test_recurrent_layer(make_layer, masked):
    trainee = Trainee(*recurrent(make_layer, masked=masked))
    step = trainee.compile("80%")
    peak = max(trainee.assert_promises(step, trainee.train_plainly()))
    assert step.plan.peak_bytes < 1.5 * peak


@pytest.mark.parametrize("sequences", [False, True])
def test_a_long_recurrence_is_replayed_in_segments(sequences):
    keras.utils.set_random_seed(0)
    steps = keras.Input((1200, 8))
    x = layers.GRU(96, return_sequences=sequences)(steps)
    model = keras.Model(steps, layers.Dense(CLASSES)(keras.ops.max(x, 1) if sequences else x))
    trainee = Trainee(model, floats(16, 1200, 8), integers(16))
    expected = trainee.train_plainly()
    with grappler_off():
        plain = tf.function(handwritten(trainee))
        plain(trainee.x, trainee.y)
        plain_peak = trainee.peak_of(plain)[0]
    trainee.assert_promises(trainee.compile(int(0.44 * plain_peak)), expected)


def test_segments_of_a_loop_that_ends_early():
    def settle(x):
        def goes_on(i, h):
            return tf.cast(i, tf.float32) < 7 + 0 * tf.reduce_mean(h)

        def body(i, h):
            return i + 1, tf.sin(h) * 0.9 + x

        return tf.while_loop(goes_on, body, (0, x), maximum_iterations=16)[1]

    trainee = Trainee(*perceptron(layers.Lambda(settle, output_shape=(64,))))
    step = trainee.compile("min")
    trainee.assert_promises(step, trainee.train_plainly())
    assert step.plan.peak_bytes < 0.6 * step.plan.plain_peak_bytes


def branch(x):
    return tf.cond(
        tf.reduce_mean(x) > -9, lambda: tf.tanh(tf.sin(x) * x), lambda: tf.exp(x[:1]) + x
    )


def switch(x):
    index = tf.cast(tf.reduce_max(x) > 0, tf.int32)
    return tf.switch_case(index, [lambda: x, lambda: tf.sin(tf.sin(x)), lambda: -x])


def counted_loop(x):
    return tf.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, tf.tanh(h) + x), (0, x))[1]


def loop_until_small(x):
    def is_large(h):
        return tf.reduce_max(h) > 0.3

    return tf.while_loop(is_large, lambda h: [tf.sin(h) * 0.7], [x], maximum_iterations=4)[0]


def nested(x):
    def body(i, h):
        return i + 1, tf.cond(i > 0, lambda: counted_loop(h), lambda: branch(h))

    return tf.while_loop(lambda i, h: i < 2, body, (0, x))[1]


def mapped(x):
    return tf.reshape(tf.map_fn(tf.sin, tf.reshape(x, (8, -1))), tf.shape(x))


@pytest.mark.parametrize("block", [branch, switch, counted_loop, loop_until_small, nested, mapped])
def test_block(block):
    Trainee(*perceptron(layers.Lambda(block, output_shape=(64,)))).check("min")


def test_loop_that_writes_a_variable_runs_once():
    class Warming(layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight((4096, 64), "ones", trainable=False)

        def call(self, x):
            def body(i, h):
                self.gain.assign(self.gain * 1.01)
                return i + 1, h * self.gain

            return tf.while_loop(lambda i, h: i < 3, body, (0, x))[1]

    Trainee(*perceptron(Warming())).check("min")


def test_ctc_loss():
    """Its loops call functions of TensorFlow 1's kind."""

    def make():
        steps = keras.Input((24, 8))
        return keras.Model(steps, layers.Dense(CLASSES)(tower(steps)))

    batch = floats(64, 24, 8), 1 + integers(64, 5, below=CLASSES - 1)
    train_alike(make, "min", [batch] * 2, keras.losses.CTC())


def test_gradient_accumulation():
    optimizer = keras.optimizers.Adam(gradient_accumulation_steps=2)
    Trainee(*perceptron(), optimizer).check()


def test_loop_needs_no_bound_if_it_keeps_nothing():
    def halve_until_small(x):
        while tf.reduce_max(x) > 1:
            x /= 2
        return x

    planned = remate.tensorflow.function(halve_until_small, "1MiB", verbose=0)
    assert planned(np.array([3.0, 12.0])).numpy().tolist() == [0.1875, 0.75]


def unbounded_gradient(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.while_loop(lambda h: tf.reduce_max(h) > 1, lambda h: [tf.sqrt(h)], [x], name="roots")
    return tape.gradient(y, x)


def growing_tensor(x):
    def body(i, h):
        return i + 1, tf.concat([h, x], 0)

    invariants = (tf.TensorShape(()), tf.TensorShape([None]))
    return tf.while_loop(lambda i, h: i < 9, body, (0, x), invariants, name="longer")


def growing_array(x):
    items = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    for i in tf.range(3):
        items = items.write(i, x)
    return items.stack()


@pytest.mark.parametrize(
    ("unsized", "message"),
    [
        (unbounded_gradient, r"'roots'.*maximum_iterations"),
        (growing_tensor, r"'longer'.*grows"),
        (growing_array, r"TensorListSetItem.*dynamic_size=False"),
    ],
)
def test_loop_of_unknown_size_is_refused_by_name(unsized, message):
    with pytest.raises(remate.UnsupportedError, match=message):
        remate.tensorflow.function(unsized, "1GiB")(floats(8))
