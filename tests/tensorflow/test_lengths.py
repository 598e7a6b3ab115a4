"""Batches of changing shapes under `fit`, which shares one trace and few plans among them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from keras_checks import train_alike
from keras_models import CLASSES, floats, integers, tower

pytestmark = pytest.mark.kernels


def attention():
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(50, 32)(tokens)
    for _ in range(3):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 8, dropout=0.1)(x, x))
    return keras.Model(tokens, layers.Dense(CLASSES)(x))


def count(plans):
    return len(set(map(id, plans)))


def test_one_plan_serves_many_lengths():
    lengths = [128, 96, 112, 101, 1, 127, 64, 33, 120, 128, 7]
    batches = [(integers(8, each, below=50), integers(8, each)) for each in lengths]
    assert count(train_alike(attention, "12MiB", batches)) <= 4


def test_one_plan_serves_reshapes_that_infer_the_length():
    def in_heads(given):
        heads = tf.reshape(given[0], (tf.shape(given[1])[0], -1, 4, 16))
        return tf.reduce_mean(tf.sin(heads), (1, 2)) * tf.reduce_mean(given[1], 1)

    def make():
        source, target = keras.Input((None, 8)), keras.Input((None, 16))
        x = layers.Lambda(in_heads, output_shape=(16,))([tower(source), target])
        return keras.Model([source, target], layers.Dense(CLASSES)(x))

    sizes = [(16, 128, 9), (15, 96, 7), (16, 128, 8), (9, 101, 1), (1, 1, 1), (16, 77, 8)]
    batches = [([floats(n, s, 8), floats(n, t, 16)], integers(n)) for n, s, t in sizes]
    assert count(train_alike(make, "3MiB", batches)) == 3


def test_one_plan_serves_dilation_and_repeats():
    def make():
        steps = keras.Input((None, 8))
        x = layers.DepthwiseConv1D(3, dilation_rate=4, padding="same")(tower(steps))
        x = layers.UpSampling1D()(x)
        return keras.Model(steps, layers.Dense(CLASSES)(ops.mean(tower(x), 1)))

    batches = [(floats(16, each, 8), integers(16)) for each in (128, 121, 120, 119, 5, 118)]
    assert count(train_alike(make, "8MiB", batches)) == 3


def test_a_smaller_image_whose_gradient_has_a_larger_workspace():
    """The filter's gradient unfolds one image at a side of 112 and two at 110, without oneDNN."""

    def make():
        x = images = keras.Input((None, None, 3))
        for _ in range(8):
            x = ops.sin(layers.Dense(32, dtype="float64")(x))
        x = layers.Conv2D(32, 3, padding="same", dtype="float64")(x)
        return keras.Model(images, layers.Dense(CLASSES)(ops.mean(x, (1, 2))))

    batches = [(floats(1, side, side, 3), integers(1)) for side in (114, 113, 112, 110)]
    train_alike(make, "70MiB", batches)


def test_lengths_that_broadcast_are_not_bounded_apart():
    """A bound of 2 for one and 3 for the other would be sized wrongly, and its probes fail."""

    def make():
        given = [keras.Input((None, 8)) for _ in range(2)]
        one, other = map(tower, given)
        x = ops.sigmoid(layers.Dense(64)(other)) * ops.tanh(one + other)
        return keras.Model(given, layers.Dense(CLASSES)(ops.mean(x, 1)))

    lengths = [(8, 8), (2, 2), (2, 1)]
    batches = [([floats(512, size, 8) for size in each], integers(512)) for each in lengths]
    train_alike(make, "9MiB", batches)


def test_a_recurrence_over_many_lengths():
    def make():
        steps = keras.Input((None, 8))
        return keras.Model(steps, layers.Dense(CLASSES)(layers.LSTM(64)(steps)))

    batches = [(floats(32, each, 8), integers(32)) for each in (100, 90, 95, 3, 60, 99, 81)]
    assert count(train_alike(make, "5MiB", batches)) <= 4


def test_a_tensor_that_grows_as_the_batch_shrinks_is_sized_for_each_length():
    def with_filler(x):
        filler = tf.tile(x[:, :1], (1, 8 * (130 - tf.shape(x)[1]), 1))
        return x + tf.reduce_mean(tf.sin(tf.sin(filler)), 1, keepdims=True)

    def make():
        steps = keras.Input((None, 8))
        x = layers.Lambda(with_filler, output_shape=(None, 64))(tower(steps))
        return keras.Model(steps, layers.Dense(CLASSES)(ops.mean(x, 1)))

    batches = [(floats(16, each, 8), integers(16)) for each in (128, 127, 126, 20)]
    assert count(train_alike(make, "min", batches)) == 4


def test_a_callback_takes_its_shape_from_the_batch():
    def noise(x):
        signs = tf.numpy_function(np.sign, [tf.stop_gradient(x)], tf.float32)
        return x * tf.stop_gradient(tf.ensure_shape(signs, x.shape))

    def make():
        features = keras.Input((16,))
        x = layers.Lambda(noise, output_shape=(64,))(tower(features))
        return keras.Model(features, layers.Dense(CLASSES)(tower(x)))

    train_alike(make, "70%", [(floats(size, 16), integers(size)) for size in (2048, 900, 1000)])
