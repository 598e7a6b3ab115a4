"""The evaluation inside `fit` has the budget, and no other has."""

import keras
import pytest
import tensorflow as tf
from keras import layers

import remate
from keras_checks import CROSS_ENTROPY, mirrored, state_of, twins
from keras_models import CLASSES, floats, integers, tower
from remate.tensorflow import limit_memory

SMALL = floats(64, 16), integers(64)
LARGE = floats(8192, 16), integers(8192)


def sentences(*lengths):
    """Rows whose lengths TensorFlow cannot know without reading them."""
    rows = tf.data.Dataset.from_tensor_slices(list(lengths))
    return rows.map(lambda length: (tf.ones((length, 16)), tf.ones(length, "int32")))


def compiled(*open_sizes):
    features = keras.Input((*open_sizes, 16))
    model = keras.Sequential([keras.Model(features, tower(features, 2)), layers.Dense(CLASSES)])
    model.compile("sgd", CROSS_ENTROPY)
    model.optimizer.build(model.trainable_variables)
    return model


def limited(*open_sizes):
    model = compiled(*open_sizes)
    limit_memory(model, "1MiB", reserve=0, verbose=0)
    return model


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_begin", "on_test_end"])
def test_a_callback_evaluates_without_a_limit(hook):
    model, losses = limited(), []

    def evaluate(*_):
        losses.append(model.evaluate(*LARGE, batch_size=8192, verbose=0))
        losses.append(model.test_on_batch(*LARGE))

    callback = keras.callbacks.LambdaCallback(**{hook: evaluate})
    model.fit(*SMALL, validation_data=SMALL, callbacks=[callback], verbose=0)
    assert len(losses) == 2
    assert losses[0] == pytest.approx(losses[1])


def test_evaluate_has_no_limit_after_an_interrupted_fit():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = limited()
    callback = keras.callbacks.LambdaCallback(on_epoch_end=interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*SMALL, validation_data=SMALL, callbacks=[callback], verbose=0)
    assert model.evaluate(*LARGE, batch_size=8192, verbose=0) > 0


def assert_refused_early(model, *data, **options):
    before = state_of(model)
    with pytest.raises(remate.BudgetError) as refusal:
        model.fit(*data, verbose=0, shuffle=False, **options)
    assert "validation" in "".join(refusal.value.__notes__)
    assert state_of(model) == before
    limit_memory(model, refusal.value.smallest_budget, reserve=0, verbose=0)
    assert "val_loss" in model.fit(*data, verbose=0, shuffle=False, **options).history


@pytest.mark.parametrize("is_dataset", [False, True])
def test_a_validation_batch_is_refused_before_the_first_update(is_dataset):
    options = {"validation_data": LARGE, "validation_batch_size": 5000}
    if is_dataset:
        options = {"validation_data": tf.data.Dataset.from_tensor_slices(LARGE).batch(5000)}
    assert_refused_early(limited(), *SMALL, **options)


@pytest.mark.parametrize("way", ["padded", "bucketed", "repeated"])
def test_a_long_validation_batch_is_refused_before_the_first_update(way):
    rows = sentences(5, 9, 1500, 8, 2500, 2400, 3)
    options = {
        "padded": {"validation_data": rows.padded_batch(2).prefetch(tf.data.AUTOTUNE)},
        "bucketed": {"validation_data": rows.bucket_by_sequence_length(length_of, [99], [2, 2])},
        "repeated": {"validation_data": rows.padded_batch(2).repeat(), "validation_steps": 4},
    }[way]
    assert_refused_early(limited(None), sentences(4, 6).padded_batch(2), **options)


def test_the_refusal_of_validation_text_names_a_budget_for_its_longest():
    text = keras.Input((), dtype="string")
    x = layers.Embedding(4, 64)(layers.TextVectorization(vocabulary=["a"])(text))
    model = keras.Model(text, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(tower(x, 1))))
    model.compile("sgd", CROSS_ENTROPY)
    model.optimizer.build(model.trainable_variables)
    limit_memory(model, "1MiB", reserve=0, verbose=0)
    rows = tf.constant(["a " * count for count in (3, 3000, 6000, 5)]), integers(4)
    batches = tf.data.Dataset.from_tensor_slices(rows).batch(1)
    assert_refused_early(model, batches.take(1), validation_data=batches)


def length_of(x, _):
    return tf.shape(x)[0]


def test_a_validation_batch_is_refused_before_the_first_update_of_a_strategy():
    with mirrored().scope():
        model = limited()
    assert_refused_early(model, *SMALL, validation_data=LARGE, validation_batch_size=8192)


def counting(rows, calls):
    def count(x, y):
        with tf.control_dependencies([calls.assign_add(1)]):
            return tf.identity(x), y

    return rows.map(count)


STATEFUL = {
    "shuffle": lambda rows, _: rows.shuffle(8, seed=1).take(4),
    "variable": counting,
    "callback": lambda rows, calls: rows.filter(
        lambda *_: tf.py_function(lambda: calls.assign_add(1) > 0, [], tf.bool)
    ),
    "nested": lambda rows, calls: tf.data.Dataset.range(2).flat_map(
        lambda _: counting(sentences(3, 4), calls)
    ),
}


@pytest.mark.parametrize("state", STATEFUL)
def test_validation_data_with_a_state_is_read_only_as_keras_reads_it(state):
    outcomes = []
    for is_limited, model in enumerate(twins(lambda: compiled(None))):
        if is_limited:
            limit_memory(model, "1MiB", reserve=0, verbose=0)
        calls = tf.Variable(0)
        rows = STATEFUL[state](sentences(*range(1, 9)), calls)
        training = sentences(4, 6).padded_batch(2)
        model.fit(training, validation_data=rows.padded_batch(2), verbose=0, shuffle=False)
        lengths = [len(x) for x, _ in rows]
        outcomes.append((int(calls), lengths))
    assert outcomes[0] == outcomes[1]


def test_a_cache_of_validation_data_is_not_filled_from_untrained_weights():
    histories = []
    for is_limited, model in enumerate(twins(lambda: compiled(None))):
        if is_limited:
            limit_memory(model, "1MiB", reserve=0, verbose=0)
        bias = model.layers[-1].bias
        rows = sentences(3, 5).map(lambda x, y, bias=bias: (x + 100 * bias[1], y))
        options = {"validation_data": rows.padded_batch(2).cache(), "verbose": 0, "shuffle": False}
        histories.append(model.fit(sentences(4, 6).padded_batch(2), **options).history)
    assert histories[0]["val_loss"] == pytest.approx(histories[1]["val_loss"], rel=1e-6)
