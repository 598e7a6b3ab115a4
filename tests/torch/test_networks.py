"""Real architectures, with their activations halved and at the smallest budget."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import torch_models
from torch_checks import Trainee, size_of

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def check_network(setup, allowance):
    eager = Trainee(*setup)
    plain_peak = max(eager.train(eager.loop_step))
    gradients = size_of(list(eager.model.parameters()))
    floor = size_of(list(eager.model.state_dict(keep_vars=True).values()), setup[1:]) + gradients
    floor += size_of(list(eager.optimizer.state.values()))
    halved = floor + (plain_peak - floor) // 2 + allowance

    for interface, budget in (
        ("limit_memory", halved),
        ("limit_memory", "min"),
        ("compile_step", halved),
        ("compile_step", "min"),
    ):
        ours = Trainee(*setup)
        train, planned = ours.budgeted(interface, budget)
        peak = max(ours.train(train, planned))
        ours.assert_equals(eager)
        assert peak <= halved
        assert planned.plan.peak_bytes - peak <= max(0.02 * peak, 2e6) + allowance


@pytest.mark.parametrize("name", ["resnet50", "vision_transformer", "unet", "gpt2", "llama"])
def test_budget_holds_and_training_is_unchanged(name):
    check_network(getattr(torch_models, name)(), allowance=0)


@needs_cuda
@pytest.mark.parametrize("name", ["vision_transformer", "gpt2", "llama"])
def test_on_cuda(name):
    model, *batch = getattr(torch_models, name)()
    torch.use_deterministic_algorithms(True)
    try:
        batch = tree_map_only(torch.Tensor, torch.Tensor.cuda, batch)
        # Plans set aside cuBLAS's workspace, which the eager run has allocated already.
        check_network((model.cuda(), *batch), allowance=68 * 2**20)
    finally:
        torch.use_deterministic_algorithms(False)
