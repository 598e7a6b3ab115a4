"""What only a GPU has: its kernels, its allocator and its libraries' workspaces."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import remate.torch
import torch_models
from torch_checks import Trainee, check, repeated_kinds, size_of, was_recomputed
from torch_models import CLASSES, labels, perceptron

pytestmark = pytest.mark.devices("cuda")
MIB = 2**20


@pytest.fixture(params=["limit_memory", "compile_step"])
def interface(request):
    return request.param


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


def test_efficient_attention_reads_its_seed_on_the_host(interface):
    """In single precision, with no cast between the op's seed and its backward op."""
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        check(interface, perceptron(*(Attention() for _ in range(6))), "min")


class Recurrent(nn.Module):
    def __init__(self, kind, dropout):
        super().__init__()
        self.layers = kind(64, 64, num_layers=2, dropout=dropout)

    def forward(self, x):
        return self.layers(x.view(16, -1, 64))[0].flatten(0, 1)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_cudnns_recurrent_layers(interface, kind, dropout):
    """Their dropout has a state of its own, which only a new seed resets."""
    setup = perceptron(*(Recurrent(kind, dropout) for _ in range(3)))
    assert torch.backends.cudnn.is_acceptable(setup[1])
    check(interface, setup, "min")


class Noisy(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        return (x * self.draw(x.detach())).tanh()


def noisy_perceptron(draw):
    return perceptron(*(Noisy(draw) for _ in range(8)))


def test_a_draw_on_a_device_with_no_index_is_repeated(interface, tmp_path):
    setup = noisy_perceptron(lambda x: torch.randn(x.shape, device="cuda"))
    assert "randn" in repeated_kinds(check(interface, setup, "min"), tmp_path)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.randn(x.shape).to(x.device),
        lambda x: torch.rand_like(x, device="cpu").to(x.device) + torch.rand_like(x),
        lambda x: torch.rand(()),
    ],
    ids=["copied", "on_both", "scalar"],
)
def test_a_draw_on_the_cpu_leaves_both_generators_as_eager_mode_does(interface, draw):
    check(interface, noisy_perceptron(draw), "min")


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.multinomial(x.softmax(1), 1) / 64 + 0.5,
        lambda x: torch.poisson(x.abs() + 1),
    ],
    ids=["multinomial", "poisson"],
)
def test_ops_that_assert_on_their_inputs_leave_the_context_alive(interface, draw):
    check(interface, noisy_perceptron(draw), "min")
    torch.cuda.synchronize()  # a failed assertion in a kernel surfaces here


def peak_statistics():
    stats = torch.cuda.memory_stats()
    return [stats[f"{kind}_bytes.all.peak"] for kind in ("allocated", "requested")]


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def test_training_leaves_the_users_peak_statistics(interface):
    model, x, y = perceptron()
    trainee = Trainee(model, x[:2039], y[:2039])  # a shape that has not been probed
    block(512 * MIB)
    before = peak_statistics()
    train, planned = trainee.budgeted(interface, "min")
    trainee.train(train, planned)
    assert peak_statistics() == before
    assert not torch._C._cuda_isHistoryEnabled()


def allocate_twice():
    block(3 * MIB + 1)
    block(2 * MIB + 1)


def test_measure_is_exact_below_the_users_peak():
    block(512 * MIB)
    before = peak_statistics()
    assert remate.torch.measure(allocate_twice, device="cuda").added_bytes == 3 * MIB + 1
    assert peak_statistics() == before


def test_measure_leaves_the_users_memory_history():
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        block(12345)
        assert remate.torch.measure(allocate_twice, device="cuda").added_bytes == 3 * MIB + 1
        block(54321)
        entries = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert {12345, 54321} <= {entry["size"] for entry in entries if entry["action"] == "alloc"}


def test_cudnns_search_for_algorithms_stays_within_the_budget(interface):
    model, x, y = torch_models.unet()
    ours = Trainee(model, x[:7], y[:7])  # a shape that cuDNN has not met
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        ours.train(*ours.budgeted(interface, "min"))


def test_the_budget_covers_the_allocators_blocks(interface):
    ours = Trainee(*torch_models.resnet50())
    train, planned = ours.budgeted(interface, "min")
    others = torch.cuda.memory_allocated() - size_of(ours.model.state_dict(), ours.x, ours.y)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        train(ours.x, ours.y)
    assert torch.cuda.max_memory_allocated() - others <= planned.plan.budget_bytes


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


def in_a_new_process(function, interface, **variables):
    """None unsets a variable."""
    environment = {name: text for name, text in (os.environ | variables).items() if text}
    command = [sys.executable, __file__, function.__name__, interface]
    subprocess.run(command, check=True, env=environment)


def train_before_blas_has_workspaces(interface):
    trainee = Trainee(*perceptron())
    train, planned = trainee.budgeted(interface, "min")
    trainee.train(train, planned)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    assert planned.plan.budget_bytes >= peak > MIB


@pytest.mark.parametrize("workspace", [None, ":65536:4"], ids=["default", "256MiB"])
def test_the_budget_has_room_for_blas_in_a_new_process(interface, workspace):
    in_a_new_process(train_before_blas_has_workspaces, interface, CUBLAS_WORKSPACE_CONFIG=workspace)


def train_with_cuda_malloc_async(interface):
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    torch.use_deterministic_algorithms(True)
    with pytest.warns(UserWarning, match="resetting CUDA's peak"):
        added = remate.torch.measure(allocate_twice, device="cuda").added_bytes
    assert 3 * MIB < added < 5 * MIB
    rows = 2**18  # activations of 64 MiB, or the room for BLAS would hide any excess
    setup = torch_models.tower(16), torch.randn(rows, 64), labels(rows)
    planned = check(interface, setup, "min")
    assert planned.plan.budget_bytes > 3 * 64 * MIB


def with_allocator(backend):
    return dict.fromkeys(["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"], f"backend:{backend}")


def test_cuda_malloc_async(interface):
    in_a_new_process(train_with_cuda_malloc_async, interface, **with_allocator("cudaMallocAsync"))


def find_a_workspace(interface):
    """`logsumexp` makes a temporary as large as its input."""
    trainee = Trainee(*noisy_perceptron(lambda x: x.logsumexp(1, keepdim=True)))
    train, planned = trainee.budgeted(interface, "min")
    trainee.train(train, planned)
    with tempfile.TemporaryDirectory() as folder:
        planned.graph.save(path := Path(folder, "graph.json"))
        ops = json.loads(path.read_text())["ops"]
    assert min(op.get("workspace", 0) for op in ops if op["kind"] == "logsumexp") >= MIB // 2


def test_the_cache_keeps_no_zeros_from_cuda_malloc_async(interface, tmp_path):
    for backend in ("cudaMallocAsync", "cudaMallocAsync", "native"):
        variables = with_allocator(backend) | {"REMATE_CACHE_DIR": str(tmp_path)}
        in_a_new_process(find_a_workspace, interface, **variables)
        assert any(tmp_path.iterdir())


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
