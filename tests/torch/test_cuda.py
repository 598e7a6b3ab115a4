"""What only a GPU has: its kernels, its allocator and its libraries' workspaces."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_models
from torch_checks import Trainee, check, repeated_kinds, was_recomputed
from torch_models import CLASSES, labels, perceptron

pytestmark = [
    pytest.mark.devices("cuda"),
    pytest.mark.parametrize("interface", ["limit_memory", "compile_step", "eager"]),
]


def in_half_precision(train, trainee):
    autocast = torch.autocast("cuda", torch.bfloat16)
    trainee.loss = autocast(trainee.loss)
    return train if train == trainee.loop_step else autocast(train)


@pytest.mark.parametrize("name", ["vision_transformer", "gpt2", "llama"])
def test_transformers_in_half_precision(interface, name):
    check(interface, getattr(torch_models, name)(), "min", wrap=in_half_precision)


def test_channels_last_in_half_precision(interface):
    model, x, y = torch_models.resnet50()
    setup = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last), y
    check(interface, setup, "min", wrap=in_half_precision)


class Attention(nn.Module):
    def forward(self, x):
        heads = x.view(8, 256, 2, 32).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads * 2, heads + 1, dropout_p=0.1)
        return mixed.transpose(1, 2).reshape(x.shape)


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_attention_repeats_its_dropout(interface, kernel, tmp_path):
    setup = perceptron(*(Attention() for _ in range(6)))
    with sdpa_kernel(getattr(SDPBackend, f"{kernel.upper()}_ATTENTION")):
        planned = check(interface, setup, "min", wrap=in_half_precision)
    assert f"_scaled_dot_product_{kernel}_attention" in repeated_kinds(planned, tmp_path)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(64, 64, num_layers=2)

    def forward(self, x):
        return self.lstm(x.view(16, -1, 64))[0].flatten(0, 1)


def test_cudnns_recurrent_layers(interface):
    check(interface, perceptron(Recurrent(), Recurrent()), "min")


def test_cudnns_search_for_algorithms_is_not_taken_for_workspace(interface):
    model, x, y = torch_models.unet()
    ours = Trainee(model, x[:7], y[:7])  # a shape that cuDNN has not met
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        train, planned = ours.budgeted(interface, "min")
        train(ours.x, ours.y)
        peak = max(ours.train(train, planned))
    assert planned.plan.peak_bytes < 1.3 * peak


def test_auto_leaves_room_for_rounding_and_fragmentation(interface):
    rows = 2**18 + 1  # activations of 64 MiB, which the allocator rounds up
    trainee = Trainee(torch_models.tower(32), torch.randn(rows, 64), labels(rows, below=CLASSES))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            trainee.loop_step(trainee.x, trainee.y)
        train, planned = trainee.budgeted(interface, "auto")
        trainee.train(train, planned)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert was_recomputed(planned.plan)


def test_the_budget_has_room_for_cublas_in_a_new_process(interface):
    subprocess.run([sys.executable, __file__, interface], check=True)


if __name__ == "__main__":
    first = Trainee(*perceptron())
    train, planned = first.budgeted(sys.argv[1], "min")
    first.train(train, planned)
    peak = torch.cuda.memory_stats()["requested_bytes.all.current"]
    assert planned.plan.budget_bytes >= peak > 2**20
