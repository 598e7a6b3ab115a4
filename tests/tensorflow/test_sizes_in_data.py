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


def with_filler(select):
    """The fewer rows it selects, the more it makes up."""

    def fill(given):
        missing = tf.shape(given[0])[0] - tf.shape(select(*given))[0]
        return given[0] + tf.reduce_mean(tf.sin(tf.sin(tf.ones((missing, 4096)) * given[0][0, 0])))

    rows, kinds = keras.Input((8,)), keras.Input((), dtype="int32")
    x = layers.Lambda(fill, output_shape=(64,))([tower(rows), kinds])
    return keras.Model([rows, kinds], layers.Dense(CLASSES)(x))


FEW_OF_ONE_KIND = [floats(ROWS, 8), np.int32(integers(ROWS) == 0)], integers(ROWS)


@pytest.mark.parametrize(
    "select",
    [
        lambda x, kinds: tf.boolean_mask(x, kinds == 1),
        lambda x, kinds: tf.dynamic_partition(x, kinds, 2)[1],
    ],
    ids=["mask", "partition"],
)
def test_a_size_that_grows_as_a_selection_by_the_batch_shrinks(select):
    train_alike(lambda: with_filler(select), "min", [FEW_OF_ONE_KIND] * 2)


def test_a_size_that_grows_as_a_selection_by_the_weights_shrinks_is_refused():
    model = with_filler(lambda x, _: tf.boolean_mask(x, x[:, 0] > 0.9))
    with pytest.raises(remate.UnsupportedError, match=r"\(Fill\): its size grows"):
        remate.tensorflow.capture(model, CROSS_ENTROPY, *FEW_OF_ONE_KIND)


PADS = {
    "pad": lambda x, rows: tf.pad(x, [(0, rows), (0, 0)]),
    "concat": lambda x, rows: tf.concat([x, tf.zeros((rows, 32))], 0),
}


@pytest.mark.parametrize("pad", PADS.values(), ids=PADS)
def test_a_selection_by_the_weights_may_be_padded_or_sliced(pad):
    def refill(x):
        some = tf.slice(tf.boolean_mask(x, x[:, 0] > 0), (0, 0), (-1, 32))
        x += x[:, tf.minimum(tf.shape(some)[0], 63), None]
        return x[:, :32] + pad(some, tf.shape(x)[0] - tf.shape(some)[0])

    def make():
        rows = keras.Input((8,))
        x = layers.Lambda(refill, output_shape=(32,))(tower(rows))
        return keras.Model(rows, layers.Dense(CLASSES)(tower(x)))

    train_alike(make, "min", [(floats(rows, 8), integers(rows)) for rows in (ROWS, ROWS - 1)])


@pytest.mark.parametrize("pad", PADS.values(), ids=PADS)
def test_padding_by_what_another_selection_lacks_is_refused(pad):
    def refill(x):
        some, others = (tf.boolean_mask(x[:, :32], x[:, at] > 0) for at in (0, 1))
        return x + tf.reduce_mean(tf.sin(pad(some, tf.shape(x)[0] - tf.shape(others)[0])))

    rows = keras.Input((8,))
    x = layers.Lambda(refill, output_shape=(64,))(tower(rows))
    model = keras.Model(rows, layers.Dense(CLASSES)(x))
    with pytest.raises(remate.UnsupportedError, match="its size grows"):
        remate.tensorflow.capture(model, CROSS_ENTROPY, floats(ROWS, 8), integers(ROWS))


def best_boxes(x):
    corners = tf.concat([x[:, :2], x[:, :2] + 0.01], 1)
    kept = tf.gather(x, tf.image.non_max_suppression(corners, x[:, 2], 200))
    return x + tf.reduce_mean(tf.sin(kept), 0)


def two_experts(x):
    chosen = [tf.where(x[:, 0] > 0), tf.where(x[:, 0] <= 0)]
    parts = zip(chosen, (tf.sin, tf.cos), strict=True)
    shape = tf.shape(x, tf.int64)
    return sum(tf.scatter_nd(rows, f(tf.gather_nd(x, rows)), shape) for rows, f in parts)


@pytest.mark.parametrize("select", [best_boxes, two_experts])
def test_rows_that_the_weights_select_are_planned_at_their_most(select):
    def make():
        rows = keras.Input((8,))
        x = layers.Lambda(select, output_shape=(64,))(tower(rows))
        return keras.Model(rows, layers.Dense(CLASSES)(tower(x)))

    train_alike(make, "min", [(floats(rows, 8), integers(rows)) for rows in (ROWS, ROWS - 1)])


@pytest.mark.parametrize("size_of_group", [lambda k: tf.shape(k)[1], lambda k: k[0, 0]])
def test_groups_that_multiply_as_they_shrink(size_of_group):
    def pooled(given):
        # The rows' elements depend on the sizes, but their number does not.
        rows = given[0] * tf.reduce_mean(tf.cast(given[1], tf.float32), 1)[:, None, None]
        groups = tf.reshape(rows, (-1, size_of_group(given[1]), 8))
        return tf.reduce_mean(groups, 1)[None]

    def make():
        rows, sizes = keras.Input((1440, 8)), keras.Input((None,), dtype="int32")
        x = layers.Lambda(pooled, output_shape=(None, 8))([layers.Dense(8)(rows), sizes])
        return keras.Model([rows, sizes], layers.Dense(CLASSES)(keras.ops.mean(tower(x, 16), 1)))

    batches = [
        ([floats(rows, 1440, 8), np.full((rows, k), k, "int32")], integers(1))
        for rows, k in ((2, 8), (1, 12), (2, 16), (2, 1))
    ]
    train_alike(make, "6MiB", batches)


def words(rows):
    return tf.constant([" ".join(["a", "b"] * (1 + row % 3)) for row in range(rows)])


def text_features(given):
    numbers = layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=6)(given)
    return layers.GlobalAveragePooling1D()(layers.Embedding(4, 8)(numbers))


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
