"""A limit reaches nothing but its own model's steps, and leaves nothing on."""

import copy
import inspect
import io
import random
import sys
import threading

import accelerate
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import remate
from remate.torch import limit_memory
from torch_checks import Trainee, check, cross_entropy, differences, was_recomputed
from torch_models import perceptron


def what_is_on():
    return {
        "function modes": torch._C._len_torch_function_stack(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "saved-tensor hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "profiler": torch.autograd._profiler_enabled(),
        "gradients": torch.is_grad_enabled(),
        "keys": repr(torch._C._dispatch_tls_local_exclude_set()),
    }


AT_REST = what_is_on()


def gradients_of(model, x, y):
    model.zero_grad()
    cross_entropy(model(x), y).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def test_the_model_is_untouched_and_its_copies_are_free():
    model, x, y = perceptron()
    attributes, signature = set(vars(model)), inspect.signature(model.forward)
    expected = gradients_of(model, x, y)
    limit_memory(model, "1GiB", verbose=0)
    limit = limit_memory(model, "1kB", verbose=0)
    assert (set(vars(model)), inspect.signature(model.forward)) == (attributes, signature)

    saved = io.BytesIO()
    torch.save(model, saved)
    assert b"remate" not in saved.getvalue()
    for free in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
    ):
        assert differences(gradients_of(free, x, y), expected) == []
    with pytest.raises(remate.BudgetError):
        gradients_of(model, x, y)
    limit.remove()
    assert differences(gradients_of(model, x, y), expected) == []
    assert what_is_on() == AT_REST


def test_nothing_is_on_between_steps():
    model, x, y = perceptron()
    limit = limit_memory(model, "60%", verbose=0)
    gradients_of(model, x, y)
    assert was_recomputed(limit.plan)
    assert what_is_on() == AT_REST


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_copy_of_a_prepared_model_computes_with_its_own_weights(backend):
    model, x, _ = perceptron()
    limit_memory(model, "60%", backend=backend, verbose=0)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    try:
        average = copy.deepcopy(accelerator.prepare(model))
    finally:
        accelerator.state._reset_state(reset_partial_state=True)
    for weight in average.parameters():
        nn.init.zeros_(weight)
    assert not average(x).any()


def test_data_parallel():
    model, x, y = perceptron()
    expected = gradients_of(model, x, y)
    wrapper = nn.DataParallel(model, device_ids=[0])
    limit = limit_memory(wrapper, "60%", verbose=0)
    gradients_of(wrapper, x, y)
    assert differences({name: each.grad for name, each in model.named_parameters()}, expected) == []
    assert was_recomputed(limit.plan)
    wrapper.device_ids = [0, 1]
    with pytest.raises(remate.UnsupportedError, match="use DistributedDataParallel"):
        wrapper(x)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("strict", [False, True])
def test_export_gets_the_plain_model(strict, backend):
    class Outer(nn.Module):
        """Strict export cannot start in one of PyTorch's own modules."""

        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x)

    inner, x, _ = perceptron()
    model = Outer(inner)
    expected = str(torch.export.export(model, (x,), strict=strict).graph)
    limit_memory(model, "1kB", backend=backend, verbose=0)
    assert str(torch.export.export(model, (x,), strict=strict).graph) == expected


@pytest.mark.parametrize("order", ["limit first", "compile first", "in place"])
def test_torch_compile_means_inductor(order, capsys, monkeypatch):
    monkeypatch.setattr("remate.torch._trace.fusion._LEAST_SHARE", 1)  # nothing is worth compiling
    eager, ours = (Trainee(*setup) for setup in [perceptron()] * 2)
    eager.train(eager.loop_step)
    if order == "compile first":
        ours.model = torch.compile(ours.model)
    limit = limit_memory(ours.model, "60%", optimizer=ours.optimizer)
    if order == "limit first":
        ours.model = torch.compile(ours.model)
    elif order == "in place":
        ours.model.compile()
    ours.train(ours.loop_step, limit)
    assert ours.losses == pytest.approx(eager.losses)
    printed = capsys.readouterr().out
    assert printed.count('means backend="inductor"') == 1
    assert "Inductor is not used" not in printed


def test_a_mode_of_the_users_sees_each_forward_call_once():
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            counts[-1] += op is torch.ops.aten.tanh.default
            return op(*args, **(kwargs or {}))

    def counted(train, trainee):
        plain = trainee.loss

        def loss(x, y):
            counts.append(0)
            with Counting():
                return plain(x, y)

        trainee.loss = loss
        return train

    counts = []
    check("limit_memory", perceptron(), "60%", wrap=counted)
    assert counts == [8] * 6


def test_two_models_in_two_threads():
    setup, meeting, results = perceptron(), threading.Barrier(2, timeout=60), []

    def meet(*_):
        meeting.wait()

    def train():
        model = copy.deepcopy(setup[0])
        model[1].register_forward_hook(meet)
        limit = limit_memory(model, "60%", verbose=0)
        found = [gradients_of(model, *setup[1:]) for _ in range(3)]
        results.append((found[-1], was_recomputed(limit.plan), what_is_on()))

    threads = [threading.Thread(target=train) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected = gradients_of(*setup)
    assert [(differences(each[0], expected), *each[1:]) for each in results] == [
        ([], True, AT_REST)
    ] * 2


class Interrupter:
    """Raises KeyboardInterrupt at the start of a Python call, where the interpreter would."""

    def __init__(self, at=None, caller=None):
        self.calls, self._at, self._caller = 0, at, caller

    def _trace(self, frame, *_):
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            return  # closing one is traced as a call, but no signal is handled there
        if self._caller not in (None, frame.f_back.f_code.co_name):
            return
        self.calls += 1
        if self.calls == self._at:
            raise KeyboardInterrupt

    def run(self, function, *args):
        try:
            sys.settrace(self._trace)
            function(*args)
        finally:
            sys.settrace(None)
        return self.calls


@pytest.mark.parametrize(
    ("is_first_step", "caller"),
    [(True, None), (False, None), (False, "close"), (False, "_engine_run_backward")],
)
def test_an_interrupt_always_arrives_and_the_next_step_is_right(is_first_step, caller):
    model, x, y = perceptron()
    batch = x[:256], y[:256]
    expected = gradients_of(model, *batch)

    def prepare():
        limit = limit_memory(model, "70%", verbose=0)
        for _ in range(0 if is_first_step else 2):
            gradients_of(model, *batch)
        return limit

    prepare()
    gradients_of(model, *batch)  # PyTorch's own caches are warm from here on
    prepare()
    calls = Interrupter(None, caller).run(gradients_of, model, *batch)
    assert calls > 1
    moments = range(1, calls + 1 if caller else int(0.95 * calls))
    arrivals = []
    for at in random.Random(0).sample(moments, min(40, len(moments))):
        limit, interrupter, has_arrived = prepare(), Interrupter(at, caller), False
        try:
            interrupter.run(gradients_of, model, *batch)
        except KeyboardInterrupt:
            has_arrived = True
        # Plans follow measured times, so this step may have ended before that moment.
        assert has_arrived == (interrupter.calls >= at), at
        arrivals.append(has_arrived)
        assert not torch.autograd._profiler_enabled(), at
        assert differences(gradients_of(model, *batch), expected) == [], at
        assert was_recomputed(limit.plan), at
        assert what_is_on() == AT_REST, at
    assert sum(arrivals) > len(arrivals) / 2
