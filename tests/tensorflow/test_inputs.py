"""Text, ragged and sparse batches, whose sizes are in their data."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_checks import CROSS_ENTROPY, Trainee, assert_fits_alike, twins
from keras_models import CLASSES, integers, tower
from remate.tensorflow import limit_memory

ROWS, BATCH, WORDS = 10_000, 1024, 40


def numbers():
    dice = np.random.default_rng(0)
    lengths = dice.integers(1, 6 + np.arange(ROWS) // BATCH % 3)  # some batches have longer rows
    return tf.RaggedTensor.from_row_lengths(integers(lengths.sum(), below=WORDS), lengths)


def sentences():
    return tf.strings.reduce_join("w" + tf.strings.as_string(numbers()), 1, separator=" ")


def counts():
    return tf.sparse.from_dense(tf.reduce_sum(tf.one_hot(numbers(), WORDS), 1))


def text(**options):
    given = keras.Input((), dtype="string")
    x = layers.TextVectorization(vocabulary=[f"w{n}" for n in range(WORDS)], **options)(given)
    if "output_mode" in options:
        return given, keras.ops.cast(x, "float32")
    return given, layers.GlobalAveragePooling1D()(layers.Embedding(WORDS + 2, 8)(x))


def ragged(pool):
    pytest.importorskip("keras", "3.9", reason="it has ragged inputs from 3.9")
    given = keras.Input((None,), dtype="int32", ragged=True)
    return given, layers.Lambda(pool, output_shape=(8,))(layers.Embedding(WORDS, 8)(given))


def sparse():
    given = keras.Input((WORDS,), sparse=True)
    return given, layers.Dense(8)(given)


CASES = {
    "text of a fixed length": (sentences, lambda: text(output_sequence_length=6)),
    "text of any length": (sentences, text),
    "text as counts": (sentences, lambda: text(output_mode="count")),
    "ragged mean": (numbers, lambda: ragged(lambda x: tf.reduce_mean(x, 1))),
    "ragged, padded": (numbers, lambda: ragged(lambda x: tf.reduce_max(x.to_tensor(), 1))),
    "sparse": (counts, sparse),
}


def classifier(head):
    given, features = head()
    return keras.Model(given, layers.Dense(CLASSES)(tower(features, 12)))


def prepared(name):
    data, head = CASES[name]
    plain, limited = twins(lambda: classifier(head))
    for model in (plain, limited):
        model.compile("sgd", CROSS_ENTROPY)
    batches = tf.data.Dataset.from_tensor_slices((data(), integers(ROWS))).batch(BATCH)
    limit = limit_memory(limited, "3MiB", reserve="64KiB", verbose=0)
    return plain, limited, limit, batches


@pytest.mark.parametrize("name", CASES)
def test_fit(name):
    plain, limited, limit, batches = prepared(name)
    batches = list(batches)
    inputs = [{"x": (batch for batch in batches)} for _ in range(2)]
    plans = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: plans.append(limit.plan)
    )
    inputs[1]["callbacks"] = [note]
    options = {"epochs": 1, "steps_per_epoch": len(batches), "recomputes": False}
    assert_fits_alike(plain, limited, limit, inputs=inputs, **options)
    assert plans[0].overhead > 0
    assert len(set(map(id, plans))) <= 6


@pytest.mark.parametrize("name", ["text of any length", "ragged mean", "sparse"])
def test_fit_with_validation(name):
    plain, limited, limit, batches = prepared(name)
    options = {"epochs": 1, "validation_data": batches.take(2)}
    assert_fits_alike(plain, limited, limit, batches.take(1), **options)


def test_compile_step_takes_a_sparse_batch():
    x = counts()
    trainee = Trainee(classifier(sparse), 0, integers(ROWS), "sgd")
    trainee.x = x
    trainee.check()
