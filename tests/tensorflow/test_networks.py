"""Real architectures, with their activations halved and at the smallest budget."""

import pytest

import keras_models
from keras_checks import Trainee, size_of

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    "make",
    [
        keras_models.unet,
        keras_models.transformer,
        pytest.param(keras_models.mobilenet_v2, marks=pytest.mark.slow),
        pytest.param(keras_models.resnet50, marks=pytest.mark.slow),
    ],
)
def test_budget_holds_and_training_is_unchanged(make):
    trainee = Trainee(*make())
    expected = trainee.train_plainly()

    def train_within(budget):
        step = trainee.compile(budget)
        peak = max(trainee.assert_promises(step, expected))
        assert step.plan.peak_bytes - peak <= max(0.03 * peak, 2e6)
        return step.plan

    smallest = train_within("min")
    floor = smallest.resident_bytes + size_of(trainee.model.trainable_variables)
    halved = floor + (smallest.plain_peak_bytes - floor) // 2
    assert smallest.budget_bytes < halved
    # Under Keras 3.8, ResNet-50 fits that with early updates alone, and nothing would repeat.
    budget = min(halved, (smallest.budget_bytes + smallest.plain_peak_bytes) // 2)
    assert train_within(budget).budget_bytes == budget
