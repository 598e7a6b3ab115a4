"""What the trace and its probes would do on a GPU, as far as fake tensors show it."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode

from remate._core import Effect
from remate.torch._measure import meter, probe
from remate.torch._memory import devices, optimizers
from remate.torch._planning import make_planner
from remate.torch._trace.codegen import generator_of
from remate.torch._trace.recorder import Recorder

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="PyTorch has no CUDA")
aten = torch.ops.aten
GPU = torch.device("cuda", 0)


@pytest.fixture
def fake_gpu(monkeypatch):
    monkeypatch.setattr(devices, "free_bytes", lambda _: 2**30)
    monkeypatch.setattr(devices, "forked_random_state", lambda _: contextlib.nullcontext())
    with FakeTensorMode():
        yield


def nodes_of(function, is_known=True):
    recorder = Recorder()
    recorder.is_known = is_known
    with recorder:
        function()
    return {node.kind: node for node in recorder.nodes}


def probed_calls(nodes, monkeypatch, run=lambda call: call()):
    """The arguments that each op was probed on."""
    seen = {}

    def run_alone(_, call):
        seen[call.func] = call.args
        return run(call), 1e-3, 0

    monkeypatch.setattr(meter, "run_alone", run_alone)
    probe._complete({}, list(nodes.values()), {}, GPU, "a fake GPU")
    return seen


def test_a_random_op_rewinds_the_generator_of_the_device_that_it_draws_on(fake_gpu, monkeypatch):
    def draw():
        x = torch.randn(4, device="cuda")
        torch.rand_like(x, device="cpu")
        torch.empty(4, device="cuda:1").uniform_()

    nodes = nodes_of(draw)
    generators = object(), object()
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    found = [generator_of(nodes[kind]) for kind in ("randn", "uniform_", "rand_like")]
    assert found == [*generators, torch.default_generator]


FORWARD = aten._scaled_dot_product_efficient_attention.default
BACKWARD = aten._scaled_dot_product_efficient_attention_backward.default


def attend():
    x = torch.ones(2, 2, 32, 16, device=GPU)
    mixed, *saved = FORWARD(x, x, x, None, True, 0.1)
    BACKWARD(x, x, x, x, None, mixed, *saved, 0.1, [True, True, True, False])


def test_efficient_attentions_backward_is_probed_with_its_seed_on_the_host(fake_gpu, monkeypatch):
    def as_the_kernel_does(call):
        results = call()
        if call.func is FORWARD:
            return *results[:2], torch.tensor(1), torch.tensor(0)
        return results

    arguments = probed_calls(nodes_of(attend), monkeypatch, as_the_kernel_does)[BACKWARD]
    assert [each.device.type for each in arguments[5:9]] == ["cuda", "cuda", "cpu", "cpu"]


def test_a_backward_op_is_not_probed_if_its_forward_op_could_not_be(fake_gpu, monkeypatch):
    def failing(call):
        if call.func is FORWARD:
            raise torch.OutOfMemoryError
        return call()

    with pytest.warns(RuntimeWarning, match="could not measure _scaled_dot_product_efficient"):
        assert BACKWARD not in probed_calls(nodes_of(attend), monkeypatch, failing)


@pytest.mark.parametrize("draw", [torch.poisson, lambda x: torch.multinomial(x, 1)])
def test_an_op_that_may_assert_on_made_up_values_is_not_probed(draw, fake_gpu, monkeypatch):
    nodes = nodes_of(lambda: draw(torch.ones(4, device=GPU)), is_known=False)
    with pytest.warns(RuntimeWarning, match="made-up values may be invalid"):
        assert probed_calls(nodes, monkeypatch) == {}


@pytest.mark.parametrize(("dropout", "effect"), [(0.3, Effect.ORDERED), (0.0, Effect.RANDOM)])
def test_cudnns_recurrent_layer_runs_once_if_it_has_dropout(dropout, effect, fake_gpu):
    def recur():
        x, state = torch.ones(5, 2, 8, device=GPU), torch.ones(2, 2, 8, device=GPU)
        weights = [torch.ones(8, 8, device=GPU) for _ in range(4)]
        flat, seed = torch.ones(256, device=GPU), torch.ones(64, dtype=torch.uint8, device=GPU)
        sizes, options = (1, 8, 0, 2), (False, dropout, True, False, [], seed)
        aten._cudnn_rnn(x, weights, 2, flat, state, None, *sizes, *options)

    assert nodes_of(recur)["_cudnn_rnn"].effect == effect


def test_weights_are_counted_in_blocks(fake_gpu):
    weights = [torch.empty(size, device=GPU) for size in (3, 2**18 + 1)]
    assert devices.rounding_bytes(weights) == (512 - 12) + (2**20 + 512 - 4)


def test_an_optimizers_state_is_counted_in_blocks(monkeypatch):
    rounding = devices.rounding(GPU)
    monkeypatch.setattr(devices, "rounding", lambda _: rounding)
    weights = [torch.nn.Parameter(torch.empty(size)) for size in (3, 2**18 + 1)]
    state = optimizers.footprint(torch.optim.SGD(weights, momentum=0.9), weights).state_bytes
    assert state == 512 + 2 * 2**20 + 512


def test_cudnns_trials_are_turned_off_aloud(capsys):
    planner = make_planner("1GiB", 1, None, 0, "eager")
    with torch.backends.cudnn.flags(benchmark=True):
        planner.begin_step(torch.device("cpu"), None)
        assert torch.backends.cudnn.benchmark
        planner.begin_step(GPU, None)
        assert not torch.backends.cudnn.benchmark
    assert "cudnn.benchmark is now off" in capsys.readouterr().out
