"""The meter on a simulated GPU."""

import itertools
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from remate import UnsupportedError
from remate.torch import measure
from remate.torch._measure import allocators, meter
from torch_meters import GPU, interrupts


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
