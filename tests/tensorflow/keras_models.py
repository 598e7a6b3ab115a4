"""Small versions of real networks, each with a batch."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

CLASSES = 10


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def integers(*shape, below=CLASSES):
    return np.random.default_rng(1).integers(below, size=shape, dtype="int32")


def application(make):
    model = make(input_shape=(96, 96, 3), weights=None, classes=CLASSES, classifier_activation=None)
    return model, floats(8, 96, 96, 3), integers(8)


def resnet50():
    return application(keras.applications.ResNet50)


def mobilenet_v2():
    return application(keras.applications.MobileNetV2)


def unet():
    def block(x, filters):
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", use_bias=filters > 8)(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    x = images = keras.Input((64, 64, 3))
    skips = []
    for filters in (8, 16):
        skips.append(block(x, filters))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 32)
    for filters in (16, 8):
        x = layers.Conv2DTranspose(filters, 2, 2)(x)
        x = block(layers.Concatenate()([x, skips.pop()]), filters)
    model = keras.Model(images, layers.Conv2D(CLASSES, 1)(x))
    return model, floats(16, 64, 64, 3), integers(16, 64, 64)


def transformer():
    tokens = keras.Input((128,), dtype="int32")
    x = layers.Embedding(500, 64)(tokens)
    for _ in range(2):
        normed = layers.LayerNormalization()(x)
        x += layers.Dropout(0.1)(layers.MultiHeadAttention(4, 16, dropout=0.1)(normed, normed))
        hidden = layers.Dense(256, activation="gelu")(layers.LayerNormalization()(x))
        x += layers.Dropout(0.1)(layers.Dense(64)(hidden))
    model = keras.Model(tokens, layers.Dense(CLASSES)(x))
    return model, integers(8, 128, below=500), integers(8, 128)


def tower(x, depth=6, activation="tanh", **options):
    for _ in range(depth):
        x = layers.Dense(64, activation=activation, **options)(x)
    return x


def perceptron(*extra_layers, **options):
    """Its activations, of 1 MiB each, far outweigh its weights."""
    features = keras.Input((16,))
    x = tower(features, 3, **options)
    for layer in extra_layers:
        x = layer(x)
    model = keras.Model(features, layers.Dense(CLASSES)(tower(x, 5, **options)))
    return model, floats(4096, 16), integers(4096)


class Noisy(layers.Layer):
    def __init__(self, uses_keras):
        super().__init__()
        self.seed = keras.random.SeedGenerator(1) if uses_keras else None

    def call(self, x):
        draw = keras.random.uniform if self.seed else tf.random.uniform
        return x * draw(tf.shape(x), seed=self.seed)
