"""Layers that call XLA by themselves."""

import keras
import pytest
import tensorflow as tf
from keras import layers

from keras_checks import CROSS_ENTROPY, Trainee, assert_fits_alike, twins
from keras_models import CLASSES, floats, integers, perceptron
from remate.tensorflow import limit_memory

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(("policy", "groups"), [("mixed_float16", 1), ("float32", 4)])
def test_fit_with_a_partial_batch(policy, groups):
    def make():
        x = images = keras.Input((16, 16, 16))
        for _ in range(6):
            x = layers.Conv2D(16, 1, groups=groups, activation="tanh", dtype=policy)(x)
        pooled = layers.GlobalAveragePooling2D(dtype=policy)(x)
        model = keras.Model(images, layers.Dense(CLASSES)(pooled))
        model.compile("sgd", CROSS_ENTROPY)
        return model

    plain, limited = twins(make)
    data = tf.data.Dataset.from_tensor_slices((floats(120, 16, 16, 16), integers(120))).batch(64)
    assert_fits_alike(
        plain, limited, limit_memory(limited, "min", verbose=0), data, recomputes=False
    )


def test_a_compiled_layer_that_reads_its_weights_is_recomputed():
    class Gated(layers.Layer):
        def build(self, shape):
            self.kernel = self.add_weight((64, 64))

        @tf.function(jit_compile=True)
        def call(self, x):
            return x * tf.sigmoid(tf.tanh(x @ self.kernel) @ self.kernel)

    Trainee(*perceptron(Gated(), Gated(), Gated())).check("min")
