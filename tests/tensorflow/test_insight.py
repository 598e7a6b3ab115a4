"""profile, max_batch_size, check_step, the callback, and what the errors say about memory."""

import json
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import remate
from keras_checks import CROSS_ENTROPY, Trainee, was_recomputed
from keras_models import floats, integers, tower
from remate.tensorflow import (
    MemoryLogger,
    check_step,
    compile_step,
    limit_memory,
    max_batch_size,
    profile,
)

ACTIVATION = 4096 * 64 * 4


def small(*middle, batch=4096):
    x = features = keras.Input((16,))
    for layer in (layers.Dense(64, name="first"), *middle):
        x = layer(x)
    model = keras.Model(features, layers.Dense(10)(tower(x, 4)))
    return model, floats(batch, 16), integers(batch)


@pytest.fixture
def trainee():
    return Trainee(*small(layers.BatchNormalization(name="norm"), layers.Dropout(0.2, name="drop")))


@pytest.mark.kernels
def test_a_profile_within_a_budget_has_every_phase_and_changes_nothing(trainee):
    model, x, y = trainee.model, trainee.x, trainee.y
    before = trainee.state()
    found = profile(model, CROSS_ENTROPY, x, y, optimizer=trainee.optimizer, budget="60%", steps=2)
    assert trainee.state() == before

    phases = ["forward", "loss", "backward", "update", "recomputed"]
    assert [row.name for row in found.phases] == phases
    assert all(row.seconds > 0 for row in found.ops)
    rows = {row.name: row for row in found.layers}
    assert len(rows) <= len(model.layers) + 2
    for name in ("first", "norm", "drop"):
        (row,) = (row for row in found.layers if re.fullmatch(rf"{name}(_1)?", row.name))
        assert row.phase_seconds["forward"] > 0 < row.phase_seconds["backward"]
    assert rows["loss"].phase_seconds["forward"] == 0 < rows["loss"].phase_seconds["backward"]
    assert found.samples_per_second == pytest.approx(4096 / found.seconds)
    assert 0.8 * found.plan.peak_bytes < found.peak_bytes <= found.plan.peak_bytes

    step = trainee.compile("60%", costs=found)
    step(x, y)
    assert remate._core.verify(found.graph, step.plan).cost == pytest.approx(step.plan.cost)


def test_without_a_loss_it_profiles_inference_or_any_function(trainee):
    found = profile(trainee.model, None, trainee.x, steps=1)
    assert [row.name for row in found.phases] == ["forward"]
    assert not any("drop" in row.name for row in found.layers)
    assert profile(layers.Dense(64), None, trainee.x, steps=1).ops[0].output_bytes == ACTIVATION

    calls = tf.Variable(0)

    def powers(x):
        calls.assign_add(1)
        for _ in tf.range(3):
            x = tf.tanh(x)
        return x

    found = profile(powers, None, floats(4096, 64), steps=1)
    (loop,) = (row for row in found.ops if row.name == "while")
    assert loop.seconds > 0 == calls.numpy()
    assert found.peak_bytes >= 2 * ACTIVATION


def test_inspect_reads_tensorflows_own_profile(tmp_path):
    square = tf.function(lambda x: x @ x)
    with tf.profiler.experimental.Profile(str(tmp_path)):
        for _ in range(3):
            square(tf.ones((300, 300)))
    (path,) = tmp_path.rglob("*.xplane.pb")
    program = Path(sys.executable).with_name("remate")
    ops = json.loads(subprocess.check_output([program, "inspect", path, "--json"]))["top_ops"]
    assert [op["calls"] for op in ops if "MatMul" in op["name"]] == [3]


@pytest.mark.kernels
def test_the_largest_batch_trains_and_a_larger_one_does_not():
    model, x, y = small(batch=8)
    budget = 12_000_000
    largest = max_batch_size(model, CROSS_ENTROPY, x, y, budget=budget, max_overhead=None)
    assert largest > 1.3 * largest.plain

    trainee = Trainee(model, floats(largest, 16), integers(largest))
    step = trainee.compile(budget)
    assert trainee.peak_of(step)[0] <= budget and was_recomputed(step.plan)
    larger = int(1.4 * largest)
    with pytest.raises(remate.BudgetError, match="in layer") as caught:
        step(floats(larger, 16), integers(larger))
    advised = int(re.search(r"would fit is about (\d+)", str(caught.value))[1])
    assert 0.9 * largest < advised < larger


@pytest.mark.parametrize("pack", [tf.sparse.from_dense, tf.RaggedTensor.from_tensor])
def test_a_batch_that_is_not_dense_is_not_scaled_as_if_it_were(pack):
    model, x, y = small(batch=8)
    with pytest.raises(remate.UnsupportedError, match="give a dense batch"):
        max_batch_size(model, CROSS_ENTROPY, pack(x), y, budget="12MB")


def test_check_step_passes_a_good_step_and_leaves_no_trace(trainee):
    before = trainee.state()
    step = trainee.compile("60%")
    result = check_step(step, trainee.x.numpy(), trainee.y.numpy())
    assert trainee.state() == before
    assert result and was_recomputed(step.plan)
    assert result.peak_bytes == pytest.approx(trainee.peak_of(step)[0], rel=0.01)


def test_check_step_notices_a_step_that_does_not_repeat():
    class Noisy(layers.Layer):
        def call(self, x):
            return x + tf.random.normal(tf.shape(x))

    tf.random.set_seed(None)  # with one, each new function starts the same sequence
    model = keras.Sequential([layers.Dense(10, name="only"), Noisy()])  # not built yet
    step = compile_step(model, CROSS_ENTROPY, "sgd", "100%", verbose=0)
    result = check_step(step, floats(8, 16), integers(8))
    assert result.identical is False and not result
    assert "loss 1" in result.differences
    assert not model.layers[0].bias.numpy().any()


def test_the_callback_logs_what_the_allocator_saw(tmp_path, capsys):
    model, x, y = small()
    model.compile("sgd", CROSS_ENTROPY, jit_compile=False)
    batches = tf.data.Dataset.from_tensors((x, y)).repeat(5)
    plain, limited = MemoryLogger(2, verbose=0), MemoryLogger(4, tmp_path)
    model.fit(batches, callbacks=[plain], shuffle=False, verbose=0)
    limit = limit_memory(model, "70%", verbose=0)
    model.fit(batches, epochs=2, callbacks=[limited], shuffle=False, verbose=0)

    assert [entry["step"] for entry in plain.history + limited.history] == [2, 4, 4, 8]
    peak = limited.history[-1]["peak_bytes"]
    assert 3 * ACTIVATION < peak <= limit.plan.budget_bytes < plain.history[-1]["peak_bytes"]
    assert "step 8, peak" in capsys.readouterr().out
    (path,) = tmp_path.iterdir()
    written = {
        (event.step, value.tag): value.simple_value
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
    }
    assert written == {
        (entry["step"], f"remate/{name}"): np.float32(entry[name])
        for entry in limited.history
        for name in ("peak_bytes", "step_seconds")
    }


def test_tensorflows_out_of_memory_error_lists_the_peak():
    def spread(x):
        wide = tf.tile(x, [2**10], name="wide")
        tf.numpy_function(lambda: np.empty(2**60, np.uint8), [], [])  # outside the plan
        return tf.reduce_sum(wide)

    with pytest.raises(tf.errors.ResourceExhaustedError) as caught:
        remate.tensorflow.function(spread, verbose=0)(tf.ones(2**10))
    assert re.search(r"(?s)Unable to allocate.*4.00 MiB +'wide:0'", str(caught.value))
