"""Steps whose sizes are in the batch's data, which Remate reads ahead of each step."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import remate.tensorflow
from keras_checks import CROSS_ENTROPY, Trainee, train_alike
from keras_models import CLASSES, floats, integers, tower

ROWS = 256


def loop_to_longest(x, lengths):
    longest = tf.reduce_max(lengths)
    _, state = tf.while_loop(
        lambda at, _: at < longest, lambda at, s: (at + 1, tf.tanh(s + x[:, at])), (0, x[:, 0])
    )
    return state[:, None]


SIZED_BY_LENGTHS = {
    "mask": lambda x, n: x[:, : tf.reduce_max(n)] * tf.sequence_mask(n, dtype=x.dtype)[..., None],
    "segments": lambda x, n: tf.math.unsorted_segment_sum(x, n, tf.reduce_max(n) + 1),
    "repeat": lambda x, n: tf.repeat(x, n, axis=0),
    "partition": lambda x, n: tf.concat(tf.dynamic_partition(x, n % 3, 3)[:2], 0),
    "loop": loop_to_longest,
}


@pytest.mark.parametrize("name", SIZED_BY_LENGTHS)
def test_sizes_that_follow_from_a_dense_batch(name):
    def pooled(given):
        return given[0][:, 0] + tf.reduce_mean(tf.sin(SIZED_BY_LENGTHS[name](*given)), (0, 1))

    def make():
        steps, lengths = keras.Input((6, 8)), keras.Input((), dtype="int32")
        x = layers.Lambda(pooled, output_shape=(64,))([tower(steps), lengths])
        return keras.Model([steps, lengths], layers.Dense(CLASSES)(x))

    batches = [
        ([floats(ROWS, 6, 8), 1 + integers(ROWS, below=most)], integers(ROWS)) for most in (4, 6, 2)
    ]
    train_alike(make, "min", batches)


def words(rows):
    return tf.constant([" ".join(["a", "b"] * (1 + row % 3)) for row in range(rows)])


def text_features(given):
    numbers = layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=6)(given)
    return layers.Flatten()(layers.Embedding(4, 8)(numbers))


def text_and_images():
    text, image = keras.Input((), dtype="string"), keras.Input((8, 8, 3))
    pyramid = [
        layers.Rescaling(0.5)(layers.Resizing(side, side)(image)) for side in (200, 201, 202)
    ]
    pooled = [layers.GlobalAveragePooling2D()(layers.Dense(2)(each)) for each in pyramid]
    features = layers.Concatenate()([text_features(text), *pooled])
    return keras.Model([text, image], layers.Dense(CLASSES)(features))


def test_images_beside_text_are_not_resized_ahead_of_the_step():
    batches = [([words(rows), floats(rows, 8, 8, 3)], integers(rows)) for rows in (8, 7, 7)]
    plans = train_alike(text_and_images, "min", batches)
    assert plans[1].budget_bytes <= plans[0].budget_bytes


def test_the_budget_has_room_for_ops_that_run_ahead_of_the_step():
    """All its wide tensors are made before any is summed, unless a plan reorders them."""

    def widely(numbers):
        wide = [tf.one_hot(numbers + shift, 64) for shift in range(16)]
        return tf.add_n([tf.reduce_sum(each, 2) for each in wide])[..., None]

    def make():
        text = keras.Input((), dtype="string")
        numbers = layers.TextVectorization(vocabulary=["a", "b"])(text)
        x = tower(layers.Lambda(widely, output_shape=(None, 1))(numbers), 16)
        return keras.Model(text, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))

    train_alike(make, "min", [(words(rows), integers(rows)) for rows in (ROWS, ROWS, ROWS - 1)])


def test_text_without_its_data_is_refused_for_that_reason():
    text = keras.Input((), dtype="string")
    model = keras.Model(text, layers.Dense(CLASSES)(text_features(text)))
    with pytest.raises(remate.UnsupportedError, match="must see a real batch"):
        remate.tensorflow.capture(model, CROSS_ENTROPY, tf.TensorSpec([8], tf.string), integers(8))
    with pytest.raises(remate.UnsupportedError, match="cannot scale text"):
        remate.tensorflow.max_batch_size(model, CROSS_ENTROPY, words(8), integers(8), budget="9MB")


def test_check_step_counts_the_parts_of_a_sparse_batch():
    given = keras.Input((4096,), sparse=True)
    model = keras.Model(given, layers.Dense(CLASSES)(tower(layers.Dense(8)(given))))
    x = tf.sparse.from_dense(np.eye(ROWS, 4096, dtype="float32"))
    step = Trainee(model, 0, 0).compile("2MiB")
    assert remate.tensorflow.check_step(step, x, integers(ROWS))
