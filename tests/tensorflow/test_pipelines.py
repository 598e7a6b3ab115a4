"""What an input pipeline holds counts, and its batches are those that plain `fit` gets."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import remate
from keras_checks import (
    CROSS_ENTROPY,
    assert_fits_alike,
    grappler_off,
    mirrored,
    size_of,
    state_of,
    twins,
    was_recomputed,
)
from keras_models import CLASSES, floats, integers, tower
from remate.tensorflow import limit_memory, measure
from remate.tensorflow._compat.fitting import draws_lone_batches_eagerly

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore:`shuffle=True`")]
AUTOTUNE = tf.data.AUTOTUNE
Dataset = tf.data.Dataset

# A batch is as large as two activations, so one that goes uncounted breaks the budget.
ROWS, WIDTH = 2048, 130
X, Y = floats(8 * ROWS, WIDTH), integers(8 * ROWS)
SIGNATURE = tf.TensorSpec((None, WIDTH)), tf.TensorSpec((None,), tf.int32)
# Each step waits, so that the pipeline's buffers fill.
PAUSE = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: time.sleep(0.01))


def network(*extra_layers):
    x = features = keras.Input((WIDTH,))
    for layer in extra_layers:
        x = layer(x)
    model = keras.Model(features, layers.Dense(CLASSES)(tower(x, 5)))
    model.compile("sgd", CROSS_ENTROPY)
    return model


def batches():
    """Each is made anew, by one op, so that the profiler has few events to record."""
    x, y = (tf.constant(each.reshape(8, ROWS, *each.shape[1:])) for each in (X, Y))
    return Dataset.range(8).map(lambda at: (tf.gather(x, at), tf.gather(y, at)))


def stored_elsewhere():
    """TensorFlow copies a dataset that is in memory whenever it rewrites the pipeline."""
    return Dataset.range(8).map(
        lambda at: (
            tf.random.stateless_normal((ROWS, WIDTH), [at, 0]),
            tf.fill((ROWS,), tf.cast(at, tf.int32)),
        )
    )


def generate(convert=np.asarray):
    for start in range(0, len(X), ROWS):
        yield convert(X[start : start + ROWS]), convert(Y[start : start + ROWS])


def augment(x, y):
    return tf.sin(x) * tf.cos(x) + tf.reverse(x, [1]), y


def jitter(x, y):
    return x + tf.random.normal(tf.shape(x), seed=3), y


class Slices(keras.utils.PyDataset):
    num_batches = 8

    def __init__(self, convert, **options):
        super().__init__(**options)
        self.convert = convert

    def __getitem__(self, index):
        return tuple(self.convert(each[index * ROWS :][:ROWS]) for each in (X, Y))


def check(make_data, *, budget="min", make_options=dict, **options):
    """The least budget leaves no room for what goes uncounted."""
    plain, limited = twins(network)
    if not draws_lone_batches_eagerly() and "steps_per_epoch" not in options:
        # Its lone steps run partly once more when the data ends, and its loop of steps does not.
        plain.steps_per_execution = 2
    limit = limit_memory(limited, budget, verbose=0)
    inputs = []
    for _ in range(2):
        keras.utils.set_random_seed(0)
        inputs.append({"x": make_data(), **make_options()})
    assert_fits_alike(plain, limited, limit, inputs=inputs, callbacks=[PAUSE], **options)
    return limit


PIPELINES = {
    "tuned prefetch": lambda: batches().prefetch(AUTOTUNE).map(jitter).prefetch(AUTOTUNE),
    "shuffle and repeat": lambda: (
        stored_elsewhere().shuffle(3).repeat(2).prefetch(AUTOTUNE).take(12)
    ),
    "fixed prefetch": lambda: batches().prefetch(5),
    "tuned map": lambda: batches().map(augment, AUTOTUNE),
    "parallel map": lambda: batches().map(augment, 4),
    "shuffle": lambda: batches().shuffle(6),
    "shuffle of rows": lambda: (
        Dataset.from_tensor_slices((X, Y)).take(3 * ROWS).shuffle(2 * ROWS).batch(ROWS)
    ),
    "parallel batch": lambda: (
        Dataset.from_tensor_slices((X.reshape(32, -1, WIDTH), Y.reshape(32, -1)))
        .batch(4, num_parallel_calls=3)
        .map(lambda x, y: (tf.reshape(x, (-1, WIDTH)), tf.reshape(y, (-1,))))
    ),
    "interleave": lambda: stored_elsewhere().interleave(
        lambda *batch: Dataset.from_tensors(batch).repeat(2).map(augment).prefetch(AUTOTUNE),
        cycle_length=2,
        num_parallel_calls=AUTOTUNE,
    ),
    "inner prefetch": lambda: (
        batches()
        .take(2)
        .flat_map(lambda *batch: Dataset.from_tensors(batch).repeat(6).map(augment).prefetch(4))
    ),
    "rebatch": lambda: batches().rebatch(2 * ROWS),
    "window": lambda: (
        batches()
        .window(4)
        .flat_map(lambda x, y: Dataset.zip(x.batch(4), y.batch(4)))
        .map(lambda x, y: (tf.reduce_sum(x, 0), tf.reduce_max(y, 0)))
    ),
    "from_generator": lambda: Dataset.from_generator(generate, output_signature=SIGNATURE),
    "PyDataset": lambda: Slices(np.asarray),
    "PyDataset of tensors": lambda: Slices(tf.constant, workers=2, max_queue_size=4),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline(name):
    check(PIPELINES[name])


def test_class_weights():
    check(
        lambda: batches().prefetch(AUTOTUNE),
        class_weight=dict(enumerate(np.linspace(0.5, 3, CLASSES))),
    )


@pytest.mark.parametrize("convert", [np.asarray, tf.constant])
def test_generator(convert):
    check(lambda: generate(convert), epochs=1)


def test_arrays():
    check(lambda: X, y=Y, batch_size=ROWS, shuffle=True, dataset_bytes=X.nbytes + Y.nbytes)


def test_validation_beside_a_training_pipeline_that_stays_full():
    def check_within(budget):
        check(
            lambda: batches().repeat().prefetch(4),
            make_options=lambda: {"validation_data": batches().prefetch(4)},
            budget=budget,
            steps_per_epoch=3,
            validation_steps=2,
            recomputes=False,
        )

    with pytest.raises(remate.BudgetError) as caught:
        check_within("9MiB")
    check_within(caught.value.smallest_budget)


@pytest.mark.parametrize("is_from_function", [False, True])
def test_replicas(is_from_function):
    strategy = mirrored()
    with strategy.scope():
        plain, limited = twins(network)
    limit = limit_memory(limited, "min", verbose=0)
    data = stored_elsewhere().prefetch(AUTOTUNE)
    if is_from_function:
        pytest.importorskip("keras", "3.9", reason="it takes such a dataset from 3.9")
        data = strategy.distribute_datasets_from_function(lambda context, whole=data: whole)
    with grappler_off():
        plain.fit(data, verbose=0, callbacks=[PAUSE])
    added = measure(lambda: limited.fit(data, verbose=0, callbacks=[PAUSE])).added_bytes
    assert added + 2 * size_of(limited.variables) <= 2 * limit.plan.budget_bytes
    assert was_recomputed(limit.plan)
    assert state_of(limited) == state_of(plain)


def test_a_cache_is_the_dataset_and_is_filled_once(capsys):
    drawn = []

    def counted():
        drawn.append(None)
        yield from generate()

    def make():
        return Dataset.from_generator(counted, output_signature=SIGNATURE).cache().shuffle(8)

    limit = check(make, dataset_bytes=X.nbytes + Y.nbytes)
    assert len(drawn) == 2  # for each of the twins
    assert limit.plan.budget_bytes < X.nbytes
    model = network()
    limit_memory(model, "1GiB")
    model.fit(make(), verbose=0)
    assert "cache() keeps the dataset" in capsys.readouterr().out


def test_a_later_fit_that_holds_more_is_planned_again_and_shuffles_go_on():
    plain, limited = twins(network)
    limit = limit_memory(limited, "10MiB", verbose=0)
    sources = [batches().shuffle(2, seed=1) for _ in range(2)]
    for ahead in (0, 4):
        inputs = [{"x": each.prefetch(ahead)} for each in sources]
        assert_fits_alike(plain, limited, limit, inputs=inputs, recomputes=ahead > 0)


@pytest.mark.parametrize("kind", ["images", "records", "lengths", "ragged", "series"])
@pytest.mark.filterwarnings("ignore:Remate could not measure what the input")
def test_stages_whose_sizes_are_open_give_the_same_batches(kind, tmp_path):
    def make():
        rows = Dataset.range(1, 9).map(lambda n: tf.fill([n], tf.cast(n, tf.float32)))
        if kind == "images":
            files = [tf.io.encode_png(tf.fill((n, n, 1), np.uint8(n))) for n in range(1, 9)]
            images = Dataset.from_tensor_slices(files).map(tf.io.decode_png, AUTOTUNE)
            return images.map(lambda each: tf.image.resize(each, (4, 1))[:, 0, 0]).batch(4)
        if kind == "records":
            with tf.io.TFRecordWriter(path := str(tmp_path / "records")) as writer:
                for row in floats(8, 4):
                    writer.write(row.tobytes())
            records = Dataset.list_files(path).interleave(tf.data.TFRecordDataset, 2, 1, AUTOTUNE)
            return records.map(lambda each: tf.io.decode_raw(each, tf.float32)).batch(4)
        if kind == "lengths":
            return rows.bucket_by_sequence_length(tf.size, [5], [2, 2]).prefetch(AUTOTUNE)
        if kind == "ragged":
            return rows.shuffle(4).ragged_batch(4).map(lambda each: each.to_tensor())
        return keras.utils.timeseries_dataset_from_array(floats(11), None, 4, batch_size=4)

    def train(budget):
        keras.utils.set_random_seed(0)
        x = keras.Input((None,))
        model = keras.Model(x, layers.Dense(1)(keras.ops.max(x, 1, keepdims=True)))
        model.compile("sgd", "mse")
        if budget:
            limit_memory(model, budget, verbose=0)
        with grappler_off():
            data = make().map(lambda x: (tf.ensure_shape(x, (None, None)), x[:, :1]))
            return model.fit(data, epochs=2, verbose=0).history

    assert train("1MiB") == train(None)


def test_reserve_is_added():
    least = []
    for reserve in (None, "1MiB"):
        model = network()
        limit_memory(model, 1000, reserve=reserve)
        with pytest.raises(remate.BudgetError) as caught:
            model.fit(batches().prefetch(3), verbose=0)
        least.append(caught.value.smallest_budget)
    assert least[1] - least[0] == 2**20


def test_a_guess_that_is_held_warns_until_there_is_a_reserve():
    def make():
        return Dataset.from_generator(generate, output_signature=SIGNATURE).prefetch(3)

    with pytest.warns(RuntimeWarning, match="could not measure.*Generator.*reserve="):
        check(make)
    model = network()
    limit_memory(model, "1GiB", reserve="1MiB", verbose=0)
    model.fit(make(), verbose=0)  # the warning would be an error


def test_a_refused_fit_changes_nothing_and_a_retry_trains_as_a_first_try_would():
    def make():
        model = network(layers.BatchNormalization(), layers.Dropout(0.2))
        model.compile("adam", CROSS_ENTROPY)
        model.optimizer.build(model.trainable_variables)
        return model

    plain, limited = twins(make)
    limit_memory(limited, "10MiB", verbose=0)
    with pytest.raises(remate.BudgetError) as caught:
        limited.fit(batches().prefetch(8), verbose=0)
    assert "The input pipeline holds 8.1" in caught.value.__notes__[0]
    assert state_of(limited) == state_of(plain)

    limit = limit_memory(limited, caught.value.smallest_budget, verbose=0)
    assert_fits_alike(plain, limited, limit, batches().prefetch(8))
    limit = limit_memory(limited, "10MiB", verbose=0)
    assert_fits_alike(plain, limited, limit, batches().prefetch(1), recomputes=False)
