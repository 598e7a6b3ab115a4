"""Seeded random networks keep the promises. REMATE_TEST_SEEDS sets how many."""

import os
import random

import keras
import pytest
from keras import layers, ops

from keras_checks import Trainee
from keras_models import CLASSES, floats, integers

pytestmark = pytest.mark.kernels
WIDTH = 16

LAYERS = [
    lambda: layers.Conv2D(WIDTH, 3, padding="same", use_bias=False),
    lambda: layers.Conv2D(WIDTH, 1, activation="relu"),
    lambda: layers.DepthwiseConv2D(3, padding="same", use_bias=False),
    lambda: layers.Dense(WIDTH, activation="gelu", kernel_regularizer="l2"),
    lambda: layers.Dropout(0.2),
    lambda: layers.GaussianNoise(0.1),
    lambda: layers.AveragePooling2D(3, 1, "same"),
    lambda: layers.MaxPooling2D(3, 1, "same"),
    lambda: layers.Activation("silu"),
    layers.BatchNormalization,
    layers.LayerNormalization,
    layers.Softmax,
]
JOINS = [
    lambda x, y: x + y,
    lambda x, y: x * ops.sigmoid(y),
    lambda x, y: ops.swapaxes(x, 1, 2) - y,
    lambda x, y: ops.concatenate([x[..., :5], y[..., 5:]], -1),
    lambda x, y: ops.where(x > 0, x, y),
    lambda x, y: ops.matmul(ops.softmax(x), y),
]


def random_network(dice):
    """Each layer's result may be joined with any earlier one. A layer may be used twice."""
    count = dice.randint(8, 12)
    pool = [dice.choice(LAYERS)() for _ in range(count)]
    dice.choice(pool).trainable = False
    images = keras.Input((WIDTH,) * 3)
    made = [LAYERS[0]()(images)]
    for _ in range(count):
        x = dice.choice(pool)(made[-1])
        made.append(dice.choice(JOINS)(x, dice.choice(made)) if dice.random() < 0.5 else ops.sin(x))
    return keras.Model(images, layers.Dense(CLASSES)(ops.mean(made[-1], (1, 2))))


@pytest.mark.parametrize("seed", range(int(os.environ.get("REMATE_TEST_SEEDS", 4))))
def test_budget_holds_and_training_is_unchanged(seed):
    dice = random.Random(seed)
    keras.utils.set_random_seed(seed)
    # With fewer images, a convolution's workspace sets the peak and nothing is recomputed.
    batch = floats(128, WIDTH, WIDTH, WIDTH), integers(128)
    trainee = Trainee(random_network(dice), *batch, dice.choice(["adam", "sgd", "rmsprop"]))
    expected = trainee.train_plainly()
    smallest = trainee.compile("min")
    trainee.assert_promises(smallest, expected)

    budget = dice.randint(smallest.plan.peak_bytes, smallest.plan.plain_peak_bytes)
    assert trainee.peak_of(trainee.compile(budget))[0] <= budget


def test_the_unused_gradient_of_the_batch_is_not_probed():
    """Without oneDNN that op needs more than the whole plan."""
    batch = floats(32, WIDTH, WIDTH, WIDTH), integers(32)
    trainee = Trainee(random_network(random.Random(2)), *batch, "sgd")
    step = trainee.compile("min")
    assert trainee.peak_of(step)[0] <= step.plan.peak_bytes
