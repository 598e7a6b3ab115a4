"""Layers whose outputs are added share a gradient, and oneDNN pairs their filters and biases."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import remate.tensorflow
from keras_checks import CROSS_ENTROPY, Trainee, grappler_off, state_of, twins, was_recomputed
from keras_models import CLASSES, floats, integers

pytestmark = pytest.mark.kernels

KINDS = {
    "conv": lambda: layers.Conv2D(16, 3, padding="same"),
    "bare": lambda: layers.Conv2D(16, 1, use_bias=False),
    "frozen": lambda: layers.Conv2D(16, 1, trainable=False),
    "dense": lambda: layers.Dense(16),
    "fixed": lambda: layers.Dense(16, trainable=False),
}
SUMS = ["conv dense", "dense conv", "dense frozen", "fixed conv", "bare dense", "conv dense conv"]
# At some sizes, the fused kernel and the lone one happen to add in the same order.
X, Y = floats(47, 15, 15, 16), integers(47)


def network(sums=SUMS):
    images = keras.Input(X.shape[1:])
    x = layers.Dense(16)(images)
    for kinds in sums:
        first, *rest = (KINDS[kind]()(x) for kind in kinds.split())
        x = keras.ops.sin(sum(rest, first))
    model = keras.Model(images, layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x)))
    model.compile("sgd", CROSS_ENTROPY)
    return model


def test_a_step_has_the_bits_of_the_plain_one():
    Trainee(network(), X, Y, "sgd").check("80%")


def test_bfloat16_is_fused_only_on_a_cpu_that_has_it():
    images = keras.Input(X.shape[1:])
    x = images
    for _ in range(8):
        x = layers.Conv2D(16, 1, activation="tanh", dtype="mixed_bfloat16")(x)
    model = keras.Model(images, layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x)))
    Trainee(model, X, Y, "sgd").check("min")


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_fit_has_them_where_keras_leaves_the_batch_size_open(steps_per_execution):
    plain, limited = twins(lambda: network(["dense conv", "bare dense"] * 2))
    limit = remate.tensorflow.limit_memory(limited, "min", verbose=0)
    for model in (plain, limited):
        model.compile("sgd", CROSS_ENTROPY, steps_per_execution=steps_per_execution)
        with grappler_off():
            model.fit(X, Y, batch_size=25, epochs=2, verbose=0)
    assert was_recomputed(limit.plan)
    assert state_of(limited) == state_of(plain)


def test_gradients_has_them():
    model = network()
    weights = [weight.value for weight in model.trainable_variables]

    def run(differentiate):
        traced = tf.function(lambda x: differentiate(CROSS_ENTROPY(Y, model(x)), weights))
        with grappler_off():
            results = [each.numpy() for each in traced(X)]
        return results, traced.get_concrete_function(X).graph.get_operations()

    results, ops = run(remate.tensorflow.gradients_memory)
    assert any(op.name.startswith("recomputed/") and op.type == "BiasAdd" for op in ops)
    assert list(map(np.array_equal, results, run(tf.gradients)[0])) == [True] * len(weights)
