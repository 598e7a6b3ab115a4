"""Ctrl-C and other threads leave the process as it was."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import pytest
import tensorflow as tf

from keras_checks import CROSS_ENTROPY, Trainee, was_recomputed
from keras_models import floats, integers, perceptron
from remate.tensorflow import limit_memory, measure
from remate.tensorflow._compat import profiler


@pytest.fixture(autouse=True)
def _process_is_as_it_was(tmp_path):
    def state():
        is_reporting = profiler._allocator_switches()[0]()
        return is_reporting, os.fstat(2).st_ino, signal.getsignal(signal.SIGINT)

    # A process that starts in the background ignores the signal.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    before = state()
    yield
    after = state()
    signal.signal(signal.SIGINT, inherited)
    assert after == before
    tf.profiler.experimental.start(str(tmp_path))  # which fails if a session is open
    tf.profiler.experimental.stop(save=False)


@pytest.mark.parametrize(
    ("module", "name"),
    [(os, "dup2"), (profiler, "report_cpu_allocations"), (profiler, "start_profiler")],
)
def test_ctrl_c_right_after_a_change_to_the_process(module, name, monkeypatch):
    change = getattr(module, name)

    def interrupted(*args):
        result = change(*args)
        signal.raise_signal(signal.SIGINT)
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, name, interrupted)
        measure(lambda: None)
    assert measure(lambda: tf.fill([1_000_000], 1.0)).added_bytes >= 4_000_000


def test_evaluation_has_no_limit_after_an_interrupted_fit():
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(10)])
    model.compile("sgd", CROSS_ENTROPY)
    limit_memory(model, "100KiB", verbose=0)
    x, y = floats(4096, 16), integers(4096)
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        model.fit(x[:8], y[:8], validation_data=(x[:8], y[:8]), callbacks=[stop], verbose=0)
    assert model.evaluate(x, y, batch_size=4096, verbose=0) > 0


def test_recordings_of_two_threads_can_end_in_the_order_that_they_began():
    has_begun, may_end = threading.Event(), threading.Event()

    def wait():
        has_begun.set()
        assert may_end.wait(60)

    def outlast():
        may_end.set()
        first.result()
        tf.fill([1_000_000], 1.0)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(measure, wait)
        assert has_begun.wait(60)
        assert measure(outlast).added_bytes >= 4_000_000
    assert first.result().added_bytes < 4_000_000


def test_two_limited_models_train_in_two_threads():
    trainees = [Trainee(*perceptron(keras.layers.Dropout(0.1)), "sgd") for _ in range(2)]
    expected = [trainee.train_plainly()[1] for trainee in trainees]
    together = threading.Barrier(2, timeout=60)

    def train(trainee):
        trainee.reset()
        trainee.model.compile(trainee.optimizer, CROSS_ENTROPY)
        limit = limit_memory(trainee.model, "70%", verbose=0)
        together.wait()
        for _ in range(3):
            trainee.model.train_on_batch(trainee.x, trainee.y)
        assert was_recomputed(limit.plan)
        return trainee.state()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, trainees)) == expected
