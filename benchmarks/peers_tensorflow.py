"""The ways to save memory in TensorFlow, and the Keras models of the benchmark."""

import gc
import hashlib
import itertools
import os
from collections.abc import Callable
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")  # it reports small blocks too

import keras
import tensorflow as tf
from keras import layers

import remate.tensorflow

Step = Callable[[], object]
Setup = tuple[keras.Model, list[Any], Any, Any]
"""A model, the tensors between its blocks, and a batch."""

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def application(make: Callable[..., keras.Model], ends_block: Callable[[str], bool]) -> Setup:
    model = make(input_shape=(128, 128, 3), weights=None, classes=10, classifier_activation=None)
    cuts = [layer.output for layer in model.layers if ends_block(layer.name)]
    return model, cuts, tf.random.normal((8, 128, 128, 3)), tf.random.uniform([8], 0, 10, tf.int32)


def transformer() -> Setup:
    tokens = keras.Input((256,), dtype="int32")
    cuts = [x := layers.Embedding(1000, 128)(tokens)]
    for _ in range(4):
        normed = layers.LayerNormalization()(x)
        x += layers.Dropout(0.1)(layers.MultiHeadAttention(4, 32)(normed, normed))
        hidden = layers.Dense(512, activation="gelu")(layers.LayerNormalization()(x))
        x += layers.Dropout(0.1)(layers.Dense(128)(hidden))
        cuts.append(x)
    batch = tf.random.uniform((2, 8, 256), 0, 1000, tf.int32)
    return keras.Model(tokens, layers.Dense(1000)(x)), cuts, *batch


MODELS: dict[str, Callable[[], Setup]] = {
    "ResNet-50": lambda: application(
        keras.applications.ResNet50, lambda name: name.endswith(("_out", "pool1_pool"))
    ),
    "MobileNetV2": lambda: application(
        keras.applications.MobileNetV2,
        lambda name: name.endswith("_add") or name == "expanded_conv_project_BN",
    ),
    "transformer": transformer,
}


class Subject:
    is_language_model = False

    def __init__(self, name: str, _device: str) -> None:
        keras.utils.set_random_seed(0)
        self._model, self._cuts, self._x, self._y = MODELS[name]()
        self._optimizer = keras.optimizers.Adam(1e-4)
        self._optimizer.build(self._model.trainable_variables)
        self._variables = self._model.variables + self._optimizer.variables
        self._start = [variable.numpy() for variable in self._variables]

    def reset(self) -> None:
        for variable, value in zip(self._variables, self._start, strict=True):
            variable.assign(value)

    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(each.numpy().tobytes() for each in self._variables)).digest()

    def _held_bytes(self) -> int:
        return sum(each.nbytes for each in (*self._start, self._x.numpy(), self._y.numpy()))

    def floor_bytes(self) -> int:
        weights = self._model.trainable_variables
        return self._held_bytes() + sum(each.numpy().nbytes for each in weights)

    def peak_of(self, step: Step) -> int:
        gc.collect()
        return self._held_bytes() + remate.tensorflow.measure(step).added_bytes

    def _loop(self, forward: Callable[[Any], Any], *, grappler: bool) -> Step:
        @tf.function
        def train(x: Any, y: Any) -> Any:
            with tf.GradientTape() as tape:
                loss = LOSS(y, forward(x))
            weights = self._model.trainable_variables
            self._optimizer.apply(tape.gradient(loss, weights), weights)
            return loss

        def step() -> float:
            tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not grappler})
            return float(train(self._x, self._y))

        return step

    def _forward(self, x: Any) -> Any:
        return self._model(x, training=True)

    def plain(self) -> Step:
        return self._loop(self._forward, grappler=False)

    def _rematerialised(self) -> Step:
        ends = [self._model.input, *self._cuts, self._model.output]
        blocks = [keras.Model(first, last) for first, last in itertools.pairwise(ends)]

        def forward(x: Any) -> Any:
            x = blocks[0](x, training=True)
            for block in blocks[1:-1]:
                x = keras.remat(lambda x, block=block: block(x, training=True))(x)
            return blocks[-1](x, training=True)

        return self._loop(forward, grappler=True)

    def peers(self) -> dict[str, Callable[[], Step]]:
        return {
            "tf.function with Grappler": lambda: self._loop(self._forward, grappler=True),
            "checkpoint every block": self._rematerialised,
        }

    def remate(self, budget: int | str) -> tuple[Step, Any]:
        step = remate.tensorflow.compile_step(self._model, LOSS, self._optimizer, budget, verbose=0)
        return lambda: float(step(self._x, self._y)), step
