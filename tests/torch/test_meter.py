"""The meter, under interrupts, on another thread and on a simulated GPU."""

import contextlib
import gc
import itertools
import os
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from remate import UnsupportedError
from remate.torch import measure
from remate.torch._compat import profiler
from remate.torch._measure import allocators, meter, stopwatch
from remate.torch._memory import devices

CPU, GPU = torch.device("cpu"), torch.device("cuda", 1)
KIB, MIB = 2**10, 2**20


def block(size):
    return torch.empty(size, dtype=torch.uint8)


class SimulatedGpu:
    """The second of two GPUs, which keeps statistics and a history as PyTorch's allocators do."""

    def __init__(self):
        self.backend = "native"
        self.level = self.peak = self.allocated = self.freed = 0
        self.history, self.most_entries = None, None

    def change(self, *sizes):
        for size in sizes:
            self.level += size
            self.peak = max(self.peak, self.level)
            self.allocated += max(0, size)
            self.freed += max(0, -size)
            actions = (
                ["segment_alloc", "alloc"] if size > 0 else ["free_requested", "free_completed"]
            )
            if self.history is not None:
                self.history += [{"action": action, "size": abs(size)} for action in actions]

    def memory_stats(self, device):
        assert device == GPU
        figures = {"current": self.level, "peak": self.peak}
        requested = figures | {"allocated": self.allocated, "freed": self.freed}
        is_native = self.backend == "native"
        stats = {f"requested_bytes.all.{key}": size * is_native for key, size in requested.items()}
        return stats | {f"allocated_bytes.all.{key}": size for key, size in figures.items()}

    def reset_peak_memory_stats(self, device):
        assert device == GPU
        self.peak = self.level

    def record_history(self, enabled, context, stacks, most_entries, *_):
        assert self.backend == "native"
        self.history = (self.history or []) if enabled else None
        self.most_entries = most_entries if enabled == "all" else 1

    def snapshot(self, *_):
        return {"device_traces": [[], (self.history or [])[-self.most_entries :]]}


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimulatedGpu()
    event = SimpleNamespace(record=lambda: 0, synchronize=lambda: 0, elapsed_time=lambda _: 2.0)
    for name, stand_in in {
        "cuda.init": lambda: None,
        "cuda.current_device": lambda: GPU.index,
        "cuda.device": contextlib.nullcontext,
        "cuda.synchronize": lambda _: None,
        "cuda._sleep": lambda _: None,
        "cuda.Event": lambda **_: event,
        "cuda.get_allocator_backend": lambda: gpu.backend,
        "cuda.memory_stats": gpu.memory_stats,
        "cuda.reset_peak_memory_stats": gpu.reset_peak_memory_stats,
        "_C._cuda_isHistoryEnabled": lambda: gpu.history is not None,
        "_C._cuda_record_memory_history": gpu.record_history,
        "_C._cuda_memorySnapshot": gpu.snapshot,
    }.items():
        monkeypatch.setattr(f"torch.{name}", stand_in, raising=False)  # a CPU build lacks some
    gpu.change(10_000, -9_000)
    allocators._warn_of_reset.cache_clear()
    return gpu


@contextlib.contextmanager
def users_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recording:
        yield recording


def interrupts(function):
    """Runs it again and again, with an interrupt at each of the meter's bytecodes in turn.

    It yields while the interrupt and its traceback are alive, as they are in a user's handler.
    """
    files = {module.__file__ for module in (allocators, meter, stopwatch, profiler, contextlib)}

    def trace(frame, event, _):
        nonlocal remaining
        if frame.f_code.co_filename not in files and frame.f_code is not function.__code__:
            return None
        frame.f_trace_opcodes = True
        if event in ("call", "opcode"):
            remaining -= 1
            if remaining == -1:
                raise KeyboardInterrupt
        return trace

    for position in itertools.count():
        remaining, earlier = position, sys.gettrace()
        try:
            gc.disable()  # only the meter may close a reading
            sys.settrace(trace)
            function()
        except KeyboardInterrupt:
            sys.settrace(earlier)
            yield
        else:
            sys.settrace(earlier)
            assert remaining >= 0, f"the interrupt at bytecode {position} was swallowed"
            assert position > 100
            return
        finally:
            sys.settrace(earlier)
            gc.enable()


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


@pytest.mark.filterwarnings("ignore:Under backend")
@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_an_interrupt_anywhere_leaves_the_gpus_history_off(gpu, backend):
    def read():
        with meter.meter_for(GPU).read():
            meter.run_alone(GPU, lambda: gpu.change(100, -100))

    gpu.backend = backend
    for _ in interrupts(read):
        assert gpu.history is None
        assert measure(lambda: gpu.change(70, -70, 30, -30), device=GPU).added_bytes == 70
        assert gpu.history is None
        assert not allocators._started_async_pieces | allocators._history_owners


@pytest.mark.filterwarnings("ignore:Under backend")
@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_an_interrupt_that_is_caught_never_lowers_a_gpus_reading(gpu, backend):
    gpu.backend = backend
    attempts = interrupts(lambda: measure(lambda: None, device=GPU))
    is_interrupted = True
    while is_interrupted:
        with meter.meter_for(GPU).read() as outer:
            gpu.change(500, -500, 10)
            is_interrupted = next(attempts, "done") != "done"
        assert outer.level == 10
        assert 500 <= outer.peak_bytes <= 510  # the sum of all allocations stands in for a history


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


@pytest.mark.parametrize("has_own_history", [False, True])
def test_gpu_readings_are_exact_and_leave_the_users_statistics(gpu, has_own_history):
    if has_own_history:
        torch.cuda.memory._record_memory_history()
        gpu.change(5000, -5000)
    sizes = random.Random(0)
    for _ in range(100):
        changes = [sizes.randint(-60, 60) for _ in range(sizes.randrange(8))]
        peak = max(itertools.accumulate(changes, initial=0))
        assert meter.run_alone(GPU, lambda changes=changes: gpu.change(*changes))[2] == peak
    assert gpu.peak == 10_000
    if has_own_history:
        assert gpu.history[1] == {"action": "alloc", "size": 5000}
    else:
        assert gpu.history is None


@pytest.mark.filterwarnings("ignore:Under backend")
@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
@pytest.mark.parametrize("is_on_another_thread", [False, True])
def test_gpu_readings_nest(gpu, backend, is_on_another_thread):
    def inner():
        assert measure(lambda: gpu.change(50, -50, 20), device="cuda").added_bytes == 50

    def outer():
        gpu.change(300, -200)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(inner).result() if is_on_another_thread else inner()
        gpu.change(last, -last)

    gpu.backend = backend
    for last, peak in ((10, 300), (400, 520)):  # noqa: B007
        assert measure(outer, device=GPU).added_bytes == peak
    assert gpu.history is None


def test_the_gpus_history_stays_on_until_the_last_thread_has_read_it(gpu):
    has_started, first_has_ended = threading.Event(), threading.Event()

    def second():
        has_started.set()
        assert first_has_ended.wait(10)
        gpu.change(50, -50, 20, -20)

    with ThreadPoolExecutor(1) as pool:
        with meter.meter_for(GPU).read():
            later = pool.submit(measure, second, device=GPU)
            assert has_started.wait(10)
        first_has_ended.set()
        assert later.result().added_bytes == 50
    assert gpu.history is None


def test_a_history_with_gaps_gives_a_reading_that_is_not_too_low(gpu):
    torch.cuda.memory._record_memory_history(max_entries=4)
    assert measure(lambda: gpu.change(500, -500, 10, -10), device=GPU).added_bytes == 510


def test_resetting_the_peak_does_not_lower_a_reading(gpu):
    def step():
        gpu.change(500, -500)
        torch.cuda.reset_peak_memory_stats(GPU)
        gpu.change(10, -10)

    assert measure(step, device=GPU).added_bytes == 500


def test_resetting_the_counters_is_an_error(gpu):
    def step():
        gpu.change(500, -500)
        gpu.allocated = gpu.freed = 0

    with pytest.raises(UnsupportedError, match="reset_accumulated_memory_stats"):
        measure(step, device=GPU)
    assert gpu.history is None
    assert measure(lambda: gpu.change(7), device=GPU).added_bytes == 7
    assert gpu.history is None


def test_cuda_malloc_async_is_read_and_says_once_that_it_resets_the_peak(gpu):
    gpu.backend = "cudaMallocAsync"
    with warnings.catch_warnings(record=True, action="always") as said:
        peaks = [meter.run_alone(GPU, lambda: gpu.change(500, -500, 10))[2] for _ in range(2)]
    assert peaks == [500, 500]
    assert ["resetting CUDA's peak" in str(each.message) for each in said] == [True]


def test_allocators_that_count_nothing_are_refused(gpu, monkeypatch):
    gpu.backend = "pluggable"
    with pytest.raises(UnsupportedError, match="change_current_allocator"):
        measure(pytest.fail, device=GPU)
    gpu.backend = "native"
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    with pytest.raises(UnsupportedError, match="unset it"):
        measure(pytest.fail, device=GPU)
    monkeypatch.delenv("PYTORCH_NO_CUDA_MEMORY_CACHING")
    assert measure(lambda: gpu.change(7), device=GPU).added_bytes == 7
    assert gpu.history is None


@pytest.fixture
def old_release(monkeypatch):
    """It cannot be asked for the size of a workspace."""
    monkeypatch.delattr("torch.backends.cuda.cublas_workspace_size", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    for name in [name for name in os.environ if "BLAS" in name and "_WORKSPACE_" in name]:
        monkeypatch.delenv(name)


def library_bytes():
    return devices.overhead_bytes(GPU) - devices.overhead_bytes(CPU)


@pytest.mark.parametrize(
    ("architecture", "variables", "kib_per_thread"),
    [
        (8, {}, 8320 + 1024),
        (9, {}, 32768 + 1024),
        (8, {"CUBLAS_WORKSPACE_CONFIG": ":65536:2:16:8"}, 131200 + 1024),
        (9, {"CUBLAS_WORKSPACE_CONFIG": ":0:0", "CUBLASLT_WORKSPACE_SIZE": "4096"}, 4096),
        (9, {"CUBLAS_WORKSPACE_CONFIG": "big", "CUBLASLT_WORKSPACE_SIZE": "big"}, 32768 + 1024),
        (9, {"HIPBLAS_WORKSPACE_CONFIG": ":16:8", "HIPBLASLT_WORKSPACE_SIZE": "1"}, 32768 + 1024),
        ("gfx942:sramecc+:xnack-", {}, (128 + 76) * 1024),
        ("gfx90a", {}, (32 + 76) * 1024),
        ("gfx950", {"ROCBLAS_WORKSPACE_CONFIG": ":16:8", "HIPBLASLT_WORKSPACE_SIZE": "2"}, 130),
        ("gfx950", {"CUBLASLT_WORKSPACE_SIZE": "1", "HIPBLASLT_WORKSPACE_SIZE": "2"}, 131073),
    ],
)
def test_blas_workspaces_follow_pytorchs_rules(
    old_release, monkeypatch, architecture, variables, kib_per_thread
):
    properties = SimpleNamespace(major=architecture, gcnArchName=architecture)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: properties)
    monkeypatch.setattr("torch.version.hip", "7.0" if isinstance(architecture, str) else None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert library_bytes() == 2 * kib_per_thread * KIB


def test_blas_workspaces_of_a_gpu_that_is_absent(old_release, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.hip", None)
    assert library_bytes() == 66 * MIB


@pytest.fixture
def workspaces(gpu, monkeypatch):
    """The sizes that a newer release reports."""
    sizes = {"cublas": 5 * MIB, "cublaslt": 2 * MIB}
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    for library in sizes:
        name = f"torch.backends.cuda.{library}_workspace_size"
        monkeypatch.setattr(name, lambda library=library: sizes[library], raising=False)
    return sizes


def test_pytorch_is_asked_for_its_blas_workspaces(workspaces):
    assert library_bytes() == 14 * MIB


def test_probes_are_not_shared_between_allocators_or_workspaces(gpu, workspaces, monkeypatch):
    monkeypatch.setattr("torch.cuda.get_device_name", lambda _: "a GPU")
    monkeypatch.setattr("torch.backends.cudnn.version", lambda: 9)
    settings = [devices.kernel_setting(GPU), devices.kernel_setting(GPU)]
    gpu.backend = "cudaMallocAsync"
    settings.append(devices.kernel_setting(GPU))
    workspaces["cublas"] *= 2
    settings.append(devices.kernel_setting(GPU))
    assert len(set(settings)) == 3


@pytest.mark.parametrize(
    ("device", "index"), [("cuda", 1), (torch.device("cuda"), 1), ("cuda:0", 0), (GPU, 1)]
)
def test_a_gpus_generator_is_found_before_cuda_is_initialised(gpu, monkeypatch, device, index):
    generators = torch.Generator(), torch.Generator()
    monkeypatch.setattr("torch.cuda.default_generators", ())
    monkeypatch.setattr(
        "torch.cuda.init", lambda: setattr(torch.cuda, "default_generators", generators)
    )
    assert devices.generator(device) is generators[index]


def test_other_devices_generators():
    assert devices.generator("cpu") is devices.generator("meta") is torch.default_generator
    with pytest.raises(UnsupportedError, match="generator of mps"):
        devices.generator("mps")
