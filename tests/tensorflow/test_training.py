"""Layers, losses and optimizers that must train as they do plainly."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers
from tensorflow.python.framework import config

import remate.tensorflow
from keras_checks import CROSS_ENTROPY, Trainee, was_recomputed
from keras_models import CLASSES, floats, integers, perceptron, tower


def embedded():
    keras.utils.set_random_seed(0)
    tokens = keras.Input((32,), dtype="int32")
    x = tower(layers.Embedding(2000, 64)(tokens), 8)
    model = keras.Model(tokens, layers.Dense(CLASSES)(x))
    return model, integers(128, 32, below=2000), integers(128, 32)


@pytest.fixture
def deterministic():
    """Or TensorFlow adds the updates of a repeated index in any order, in the plain step too."""
    config.enable_op_determinism()
    yield
    config.disable_op_determinism()


@pytest.mark.kernels
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda: optimizers.SGD(),
        lambda: optimizers.SGD(momentum=0.9),
        lambda: optimizers.RMSprop(clipnorm=1.0),
        lambda: optimizers.AdamW(
            optimizers.schedules.CosineDecay(0.01, 10, warmup_target=0.02, warmup_steps=2),
            global_clipnorm=1.0,
        ),
    ],
    ids=["sparse writes", "assignments", "sizes that depend on data", "schedule and clipping"],
)
def test_embedding_with_optimizer(make_optimizer):
    Trainee(*embedded(), make_optimizer()).check("85%")


def test_a_loss_by_name_heeds_masks_and_weights_as_in_fit():
    tokens = keras.Input((6,), dtype="int32")
    model = keras.Model(tokens, layers.Dense(1)(layers.Embedding(4, 8, mask_zero=True)(tokens)))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    batch = integers(16, 6, below=4), floats(16, 6, 1), floats(16, 6) ** 2
    step = remate.tensorflow.compile_step(model, "mse", model.optimizer, "1MiB", verbose=0)
    assert float(step(*batch)) == pytest.approx(model.train_on_batch(*batch), rel=1e-6)


def test_frozen_layers_and_regularisers():
    model, x, y = perceptron(layers.BatchNormalization(), kernel_regularizer="l2")
    for layer in model.layers[2:5]:
        layer.trainable = False
    Trainee(model, x, y).check()


def test_freezing_a_layer_later_is_noticed():
    trainee = Trainee(*perceptron())
    step = trainee.compile("70%")
    step(trainee.x, trainee.y)
    frozen, free = trainee.model.layers[1:3]
    frozen.trainable = False
    before = frozen.kernel.numpy(), free.kernel.numpy()
    step(trainee.x, trainee.y)
    assert np.array_equal(frozen.kernel.numpy(), before[0])
    assert not np.array_equal(free.kernel.numpy(), before[1])


def test_several_inputs_and_outputs():
    inputs = {"left": keras.Input((16,)), "right": keras.Input((8,))}
    shared = tower(tower(inputs["left"], 3) + tower(inputs["right"], 3), 3)
    outputs = [layers.Dense(CLASSES, name="kind")(shared), layers.Dense(1, name="size")(shared)]
    squared = keras.losses.MeanSquaredError()
    trainee = Trainee(
        keras.Model(inputs, outputs),
        {"left": floats(4096, 16), "right": floats(4096, 8)},
        [integers(4096), floats(4096, 1)],
        loss={"size": squared, "kind": CROSS_ENTROPY},
    )
    trainee.check(plain_loss=lambda y, out: CROSS_ENTROPY(y[0], out[0]) + squared(y[1], out[1]))


@pytest.mark.kernels
def test_convolutions_with_biases_that_share_a_gradient():
    images = keras.Input((32, 32, 3))
    x = layers.Conv2D(16, 3, trainable=False)(layers.ZeroPadding2D()(images))
    for _ in range(5):
        x = layers.ReLU()(layers.Conv2D(16, 1)(x) + layers.Conv2D(16, 1)(x))
    model = keras.Model(images, layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x)))
    Trainee(model, floats(32, 32, 32, 3), integers(32)).check("80%")


class Counting(layers.Layer):
    """Uses the value that a variable had before it was written."""

    def build(self, shape):
        self.scale = self.add_weight((4096, shape[-1]), "ones", trainable=False)

    def call(self, x):
        old = tf.convert_to_tensor(self.scale)
        self.scale.assign_add(old * 0.5)
        return x * old


@tf.function
def inner_function(x):
    return tf.nn.silu(x) + tf.sin(x)


def first_rows_widened(x):
    """A slice of rows would keep the whole of a large tensor alive."""
    return tf.tanh(tf.tile(x, [3, 1])[:4096])


@pytest.mark.kernels
@pytest.mark.parametrize(
    "make_layer",
    [
        Counting,
        lambda: layers.Lambda(inner_function),
        lambda: layers.Lambda(first_rows_widened, output_shape=(64,)),
        lambda: layers.Lambda(lambda x: x * tf.ones_like(x) + tf.fill(tf.shape(x), 0.5)),
        lambda: layers.GaussianNoise(0.1),
    ],
    ids=["stale read", "nested function", "slice", "foldable constants", "noise"],
)
def test_layer(make_layer):
    Trainee(*perceptron(make_layer())).check("80%")


def test_stateful_random_op_runs_once():
    noisy = layers.Lambda(lambda x: x * tf.random.uniform(tf.shape(x), seed=3))
    trainee = Trainee(*perceptron(noisy))
    tf.random.set_seed(1)
    trainee.check("80%")


def test_mixed_precision_with_loss_scaling():
    optimizer = optimizers.LossScaleOptimizer(optimizers.SGD())
    Trainee(*perceptron(dtype="mixed_bfloat16"), optimizer).check("80%")


def test_smaller_and_larger_batches_stay_within_the_budget():
    trainee = Trainee(*perceptron())
    batches = [(trainee.x[:size], trainee.y[:size]) for size in (3000, 700, 4096, 3000)]
    batches = [tuple(tf.constant(part.numpy()) for part in batch) for batch in batches]
    step = trainee.compile("6MiB")
    peaks = trainee.assert_promises(step, trainee.train_plainly(batches), batches)
    assert max(peaks) <= step.plan.budget_bytes == 6 * 2**20


def test_model_that_computes_its_own_loss():
    class Autoencoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = keras.Sequential([layers.Dense(64, "tanh") for _ in range(8)])

        def call(self, features, target):
            return {"loss": tf.reduce_mean((self.body(features) - target) ** 2)}

    step = remate.tensorflow.compile_step(Autoencoder(), None, "adam", "70%", verbose=0)
    x = floats(4096, 64)
    losses = [float(step(features=x, target=x)) for _ in range(3)]
    assert was_recomputed(step.plan)
    assert losses[0] > losses[1] > losses[2]


@pytest.mark.kernels
@pytest.mark.parametrize("window", [2, 16])
def test_max_pools_whose_choices_wait_for_backward(window):
    x = images = keras.Input((32, 32, 8))
    for _ in range(5):
        x = layers.MaxPooling2D(window, 1, "same")(layers.Dense(8, "tanh")(x))
    model = keras.Model(images, layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x)))
    Trainee(model, floats(16, 32, 32, 8), integers(16)).check("min")
