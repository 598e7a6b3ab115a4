"""PyTorch's own state around a trace: what the trace notices, and what it leaves behind."""

import contextlib
import inspect
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo import variables
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _python_dispatch
from torch.utils.flop_counter import FlopCounterMode

from remate.torch import compile_step
from remate.torch._compat import compiler
from torch_checks import check
from torch_models import labels, perceptron


class Attention(nn.Module):
    def forward(self, x):
        heads = x.view(32, 2, 64, 32)
        return functional.scaled_dot_product_attention(heads, heads, heads).reshape(x.shape)


def test_a_change_of_attentions_kernel_is_noticed():
    def changing(train, trainee):
        def step(x, y):
            is_second = len(trainee.losses) == 1
            with sdpa_kernel(SDPBackend.MATH if is_second else SDPBackend.FLASH_ATTENTION):
                return train(x, y)

        return step

    assert check("compile_step", perceptron(Attention()), wrap=changing)._tape is None


def small_step():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = compile_step(model, functional.cross_entropy, optimizer, "1MB", verbose=0)
    return step, torch.randn(4, 8), labels(4)


def test_the_callers_dispatch_mode_sees_a_step_that_was_traced_before():
    step, x, y = small_step()
    step(x, y)
    with FlopCounterMode(display=False) as counter:
        step(x, y)
    assert counter.get_total_flops() >= 2 * 4 * (2 * 8 * 8 + 3 * 8 * 10)


def test_the_callers_saved_tensor_hooks_see_a_step_that_was_traced_before():
    step, x, y = small_step()
    step(x, y)
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        step(x, y)
    assert any(torch.equal(tensor, x) for tensor in packed if tensor.shape == x.shape)


def test_anomaly_detection_sees_a_step_that_was_traced_before():
    step, x, y = small_step()
    step(x, y)
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match="nan values"):
        step(x * torch.nan, y)


def pytorchs_state():
    settings = compiler.Settings(is_strict=True)
    owners = {owner for owner, _, _ in compiler._Compilation(settings).replacements()}
    assert variables.TensorVariable in owners
    return {
        "functions": {
            (owner, name): value
            for owner in owners
            for name, value in vars(owner).items()
            if callable(value)
        },
        "config": {name: getattr(torch._dynamo.config, name) for name in settings.config()},
        "frame callback": torch._C._dynamo.eval_frame.get_eval_frame_callback(),
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "in a mode": _python_dispatch.is_in_torch_dispatch_mode(),
        "compiling": torch.compiler.is_compiling(),
        "autograd": (torch.is_grad_enabled(), torch._C._is_multithreading_enabled()),
        "profiler": torch.autograd._profiler_enabled(),
    }


@pytest.fixture
def before():
    step, x, y = small_step()
    step(x, y)  # Dynamo imports and sets up some things on its first use
    return pytorchs_state()


def test_steps_that_compile_in_two_threads_leave_pytorch_as_it_was(before):
    barrier = threading.Barrier(2)

    def train(prepared):
        for step, x, y in prepared:
            barrier.wait(60)
            losses = [step(x, y) for _ in range(3)]
            assert step._tape is None
            assert losses[0] > losses[1] > losses[2]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(train, [[small_step() for _ in range(4)] for _ in range(2)]))
    finally:
        sys.setswitchinterval(interval)
    assert pytorchs_state() == before


@contextlib.contextmanager
def interrupted(at_call):
    """Raises KeyboardInterrupt as the trace's code enters a function. Yields a count of those."""
    calls = itertools.count()
    ours = ("/remate/torch/_trace/", compiler.__file__, "/_measure/probe.py")

    def on_call(frame, event, _):
        is_ours = any(part in frame.f_code.co_filename for part in ours)
        is_first_entry = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_ours and is_first_entry and next(calls) == at_call:
            raise KeyboardInterrupt

    sys.settrace(on_call)
    try:
        yield calls
    finally:
        sys.settrace(None)


def test_an_interrupt_comes_through_and_leaves_pytorch_as_it_was(before):
    step, x, y = small_step()
    with interrupted(None) as calls:
        step(x, y)
    total = next(calls)
    # Dynamo's part is short, and comes first.
    for at_call in (*range(0, 120, 10), *range(120, total - 20, total // 10)):
        step, x, y = small_step()
        with pytest.raises(KeyboardInterrupt), interrupted(at_call):
            step(x, y)
        assert pytorchs_state() == before
        assert step(x, y) > step(x, y)
        assert step._tape is None
