"""The meter on the CPU, under interrupts and on another thread."""

import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from remate import UnsupportedError
from remate.torch import measure
from remate.torch._compat import profiler
from remate.torch._measure import meter, stopwatch
from torch_meters import CPU, GPU, interrupts


def block(size):
    return torch.empty(size, dtype=torch.uint8)


@contextlib.contextmanager
def users_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recording:
        yield recording


def nested_readings():
    with meter.meter_for(CPU).read():
        measure(lambda: block(100), device=CPU)


def weighing():
    watch = stopwatch.Stopwatch(CPU)
    watch.weigh(lambda: watch.call(block, 100))


def one_op():
    meter.run_alone(CPU, lambda: block(100).numel())  # a traceback would hold a tensor


def assert_at_rest():
    assert not profiler.profiler_is_on()
    assert measure(lambda: block(700), device=CPU).added_bytes == 700
    assert not profiler.profiler_is_on()  # a reading left open would have started it again


@pytest.mark.parametrize("function", [nested_readings, weighing, one_op])
def test_an_interrupt_anywhere_leaves_the_profiler_off(function):
    for _ in interrupts(function):
        assert_at_rest()


def test_an_interrupt_that_is_caught_takes_nothing_from_the_outer_reading():
    attempts = interrupts(one_op)
    is_interrupted = True
    while is_interrupted:
        with meter.meter_for(CPU).read() as outer:
            held = [block(1000)]
            is_interrupted = next(attempts, "done") != "done"
            held.append(block(500))
        held.clear()
        assert (outer.peak_bytes, outer.level) == (1500, 1500)
        assert not profiler.profiler_is_on()


def test_real_signals_leave_the_profiler_off():
    delays = random.Random(0)
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(300):
            deadline = time.monotonic() + 10
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 1e-3))
                while time.monotonic() < deadline:
                    nested_readings()
            assert_at_rest()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def test_an_interrupt_anywhere_leaves_no_call_running_on_the_other_thread():
    running = []

    def work():
        running.append(True)
        time.sleep(0.002)
        running.pop()

    with users_profiler():
        for _ in interrupts(lambda: meter.where_readable(CPU, work)):
            assert not running
            time.sleep(0.001)  # a thread that starts late must not make the call either
            assert not running
            assert profiler.profiler_is_on()


def test_ctrl_c_stops_the_other_thread_at_its_next_reading():
    ends = []

    def work():
        deadline = time.monotonic() + 10
        try:
            os.kill(os.getpid(), signal.SIGINT)
            while time.monotonic() < deadline:
                one_op()
        finally:
            time.sleep(0.05)
            ends.append(time.monotonic() < deadline)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with users_profiler(), pytest.raises(KeyboardInterrupt):
            meter.where_readable(CPU, work)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert ends == [True]


def test_two_threads_read_at_once_and_each_sees_its_own_allocations():
    both = threading.Barrier(2, timeout=10)

    def hold(size):
        both.wait()
        held = block(size)
        both.wait()
        del held

    def peaks(size):
        found = {meter.run_alone(CPU, lambda: hold(size))[2] for _ in range(20)}
        assert_at_rest()
        return found

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(peaks, [1000, 3000])) == [{1000}, {3000}]


def test_the_users_profiler_is_left_running():
    with users_profiler() as recording:
        with pytest.raises(UnsupportedError, match="outside the profiler"):
            measure(lambda: None)
        assert meter.where_readable(CPU, lambda: meter.run_alone(CPU, lambda: block(64)))[2] == 64
        with pytest.raises(ZeroDivisionError):
            meter.where_readable(CPU, lambda: 1 / 0)
        torch.ones(2).sin()
    assert "aten::sin" in {event.name for event in recording.events()}


@pytest.mark.parametrize(
    "setting",
    [
        torch.enable_grad,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.float16),
    ],
    ids=["grad", "no_grad", "inference", "autocast"],
)
def test_the_other_thread_runs_ops_as_this_one_does(setting):
    weight = torch.ones(2, 2, requires_grad=True)

    def describe():
        product = weight @ weight
        return threading.get_ident(), product.dtype, product.requires_grad, product.is_inference()

    with users_profiler(), setting():
        here, there = describe(), meter.where_readable(CPU, describe)
    assert here[0] != there[0]
    assert here[1:] == there[1:]


def test_autograd_does_not_see_an_op_again_on_the_other_thread():
    class Elsewhere(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return meter.where_readable(CPU, lambda: op(*args, **(kwargs or {})))

    weight = torch.ones(2, requires_grad=True)
    with users_profiler(), Elsewhere():
        result = (weight * 2).add_(1)
    result.sum().backward()
    assert result._version == 1
    assert weight.grad.tolist() == [2, 2]


def test_the_other_thread_takes_this_ones_device_and_stream(monkeypatch):
    current, stream = threading.local(), SimpleNamespace(device=GPU)
    with users_profiler(), monkeypatch.context() as patch:
        patch.setattr("torch.cuda.is_initialized", lambda: True)
        patch.setattr("torch.cuda.current_stream", lambda: stream)
        patch.setattr("torch.cuda.set_device", lambda new: setattr(current, "device", new))
        patch.setattr("torch.cuda.set_stream", lambda new: setattr(current, "stream", new))
        found = meter.where_readable(CPU, lambda: dict(vars(current)))
    assert found == {"device": GPU, "stream": stream}


def in_backward(function):
    def hook(_):
        function()

    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(hook)
    return leaf.backward


def test_a_reading_counts_what_its_backward_pass_ran_on_the_other_thread():
    def work():
        block(30_000)
        return block(20_000)

    def hook():
        held = [block(10_000), meter.where_readable(CPU, work)]
        held.append(block(last))

    for last, peak in ((1, 40_000), (15_000, 45_000)):  # noqa: B007
        assert measure(in_backward(hook)).added_bytes == peak + 4  # the gradient takes 4


def test_readings_nest_within_backward_but_not_across_its_start():
    found = []

    def hook():
        found.append(measure(lambda: measure(lambda: block(100))).added_bytes)

    in_backward(hook)()
    assert found == [100]
    with pytest.raises(UnsupportedError, match="outside the backward pass"):
        measure(in_backward(hook))
    assert_at_rest()
