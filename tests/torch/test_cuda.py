"""The promises on a GPU, where results are equal under deterministic algorithms."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import torch_models
from torch_checks import Trainee, check, check_network, repeated_kinds, was_recomputed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
interfaces = pytest.mark.parametrize("interface", ["limit_memory", "compile_step", "eager"])


@pytest.fixture(autouse=True)
def _deterministic():
    # Adaptive pooling and the loss only warn: they have no deterministic kernel to choose.
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.cuda.set_per_process_memory_fraction(1.0)


def on_cuda(model, *batch):
    return model.cuda(), *tree_map_only(torch.Tensor, torch.Tensor.cuda, batch)


@pytest.mark.parametrize("name", ["resnet50", "vision_transformer", "gpt2", "llama"])
def test_networks(name):
    # Plans set aside cuBLAS's workspace, which the eager run has allocated already.
    check_network(on_cuda(*getattr(torch_models, name)()), allowance=68 * 2**20)


@interfaces
def test_repeats_rewind_the_devices_generator(interface, tmp_path):
    setup = on_cuda(*torch_models.perceptron(*(nn.Dropout(0.15) for _ in range(8))))
    assert "native_dropout" in repeated_kinds(check(interface, setup, "min"), tmp_path)


@interfaces
def test_auto_leaves_room_for_rounding_and_fragmentation(interface):
    rows = 2**18 + 1  # activations of 64 MiB, which the allocator rounds up
    setup = on_cuda(torch_models.tower(32), torch.randn(rows, 64), torch_models.labels(rows))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    trainee = Trainee(*setup)
    with pytest.raises(torch.OutOfMemoryError):
        trainee.loop_step(trainee.x, trainee.y)
    train, planned = trainee.budgeted(interface, "auto")
    trainee.train(train, planned)
    assert was_recomputed(planned.plan)
