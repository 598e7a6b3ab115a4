"""Real architectures."""

import pytest

import torch_models
from torch_checks import any_device, check_network

pytestmark = any_device


@pytest.mark.parametrize("name", ["resnet50", "vision_transformer", "unet", "gpt2", "llama"])
def test_budget_holds_and_training_is_unchanged(name):
    check_network(getattr(torch_models, name)())
