"""The evaluation inside `fit` has the budget, and no other has."""

import keras
import pytest
import tensorflow as tf
from keras import layers

import remate
from keras_checks import CROSS_ENTROPY, state_of
from keras_models import CLASSES, floats, integers, tower
from remate.tensorflow import limit_memory

SMALL = floats(64, 16), integers(64)
LARGE = floats(8192, 16), integers(8192)


def limited():
    features = keras.Input((16,))
    model = keras.Sequential([keras.Model(features, tower(features, 2)), layers.Dense(CLASSES)])
    model.compile("sgd", CROSS_ENTROPY)
    limit_memory(model, "1MiB", verbose=0)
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


@pytest.mark.parametrize("is_dataset", [False, True])
def test_a_validation_batch_is_refused_before_the_first_update(is_dataset):
    options = {"validation_data": LARGE, "validation_batch_size": 5000}
    if is_dataset:
        options = {"validation_data": tf.data.Dataset.from_tensor_slices(LARGE).batch(5000)}
    model = limited()
    model.optimizer.build(model.trainable_variables)
    before = state_of(model)
    with pytest.raises(remate.BudgetError) as refusal:
        model.fit(*SMALL, verbose=0, **options)
    assert "validation" in "".join(refusal.value.__notes__)
    assert state_of(model) == before
    limit_memory(model, refusal.value.smallest_budget, verbose=0)
    assert "val_loss" in model.fit(*SMALL, verbose=0, **options).history
