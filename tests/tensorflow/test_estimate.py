"""`estimate` gives what a planned step then measures, without the model's memory."""

import re
from pathlib import Path

import keras
import numpy
import pytest
import tensorflow as tf

from remate.tensorflow import check_step, compile_step, estimate

SPECS = tf.TensorSpec((32, 32, 32, 3)), tf.TensorSpec((32, 10))


def convolutions():
    layers = [keras.layers.Conv2D(16, 3, padding="same", activation="tanh") for _ in range(8)]
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input((32, 32, 3)), *layers, *head])


@pytest.mark.kernels
def test_both_peaks_are_within_3_percent_and_never_under():
    found = estimate(convolutions, "mse", *SPECS, budget="min")
    batch = [numpy.ones(each.shape, "float32") for each in SPECS]
    for budget in (found.smallest_budget, found.plain_peak):
        step = compile_step(convolutions(), "mse", "adam", budget, verbose=0)
        peak = check_step(step, *batch).peak_bytes
        assert peak <= budget <= 1.03 * peak
    assert found.smallest_budget < 0.7 * found.plain_peak


def test_a_built_model_and_its_optimizer_stay_as_they_are():
    model, optimizer = convolutions(), keras.optimizers.SGD(momentum=0.9)
    found = estimate(model, "mse", *SPECS, budget="1MB", optimizer=optimizer)
    assert not found.fits
    assert not optimizer.built
    assert 0 <= found.by_owner["optimizer state"] - 4 * model.count_params() < 100
    assert estimate(model, "mse", *SPECS, budget="1GB", device="gpu").fits
    with pytest.raises(ValueError, match="give a budget"):
        estimate(model, "mse", *SPECS, device="gpu")


def test_a_model_that_a_function_makes_takes_no_memory():
    def huge():
        return keras.Sequential(
            [keras.Input((2**15,)), *(keras.layers.Dense(2**15) for _ in "123")]
        )

    def most_resident():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # or an earlier test's peak would hide this one
    before, spec = most_resident(), tf.TensorSpec((8, 2**15))
    found = estimate(huge, "mse", spec, spec, budget="80GiB")
    assert found.fits
    assert found.by_owner["weights"] > 12 * 2**30
    assert most_resident() - before < 2**30
