"""Reads peak memory from PyTorch's allocators."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch

from remate import _core
from remate._errors import UnsupportedError
from remate._measurement import Measurement
from remate.torch._compat import private, profiler

_Result = TypeVar("_Result")
_LAUNCH_CYCLES = 1_000_000  # about half a millisecond, for the host to queue an op's kernels
_LAUNCH_SECONDS = 5e-6  # no op is free, however short its kernel


class _HostAllocator:
    def start(self) -> None:
        if profiler.profiler_is_on():
            raise UnsupportedError("measure() needs PyTorch's profiler, which is in use")
        profiler.start_profiler()

    def stop(self) -> tuple[int, int]:
        """The peak and the final level, above the level at the start."""
        changes = profiler.stop_profiler()
        return _core.replay_allocations(list(enumerate(changes))).peak_bytes, sum(changes)


class _CudaAllocator:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._level = 0

    def start(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)
        self._level = torch.cuda.memory_stats(self._device).get("requested_bytes.all.current", 0)

    def stop(self) -> tuple[int, int]:
        stats = torch.cuda.memory_stats(self._device)
        peak, level = (stats.get(f"requested_bytes.all.{key}", 0) for key in ("peak", "current"))
        return peak - self._level, level - self._level


@dataclass(eq=False)
class Reading:
    peak_bytes: int = 0
    level: int = 0


class Meter:
    """An allocator keeps one record, so nested readings share it and cut it into pieces."""

    def __init__(self, device: torch.device) -> None:
        self._allocator = _CudaAllocator(device) if device.type == "cuda" else _HostAllocator()
        self._open: list[Reading] = []

    @property
    def can_read_here(self) -> bool:
        """False if another profiler owns this thread's events, or if autograd does: when backward
        returns it puts back the profiler that it found."""
        if isinstance(self._allocator, _CudaAllocator) or not profiler.profiler_is_on():
            return True
        return bool(self._open) and private.current_backward_number() is None

    def _end_piece(self) -> None:
        peak, change = self._allocator.stop()
        for reading in self._open:
            reading.peak_bytes = max(reading.peak_bytes, reading.level + peak)
            reading.level += change

    @contextlib.contextmanager
    def read(self) -> Iterator[Reading]:
        if self._open:
            self._end_piece()
        self._allocator.start()
        self._open.append(Reading())
        try:
            yield self._open[-1]
        finally:
            self._end_piece()
            self._open.pop()
            if self._open:
                self._allocator.start()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.host_meter = Meter(torch.device("cpu"))


_per_thread = _PerThread()
_cuda_meters: dict[torch.device, Meter] = {}


def meter_for(device: torch.device) -> Meter:
    if device.type != "cuda":
        return _per_thread.host_meter
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return _cuda_meters.setdefault(device, Meter(device))


def where_readable(device: torch.device, function: Callable[[], _Result]) -> _Result:
    """Call it on a thread whose allocations a meter can read."""
    if meter_for(device).can_read_here:
        return function()

    def below_autograd() -> _Result:
        with private.below_autograd():
            return function()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(below_autograd).result()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _kernel_seconds(device: torch.device, function: Callable[[], object]) -> float:
    """In a step the GPU has work queued, so the host's time to launch a kernel is hidden."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.device(device):
        profiler.keep_gpu_busy(_LAUNCH_CYCLES)
        start.record()
        function()
        end.record()
    end.synchronize()
    return max(_LAUNCH_SECONDS, start.elapsed_time(end) / 1000)


def run_alone(device: torch.device, function: Callable[[], _Result]) -> tuple[_Result, float, int]:
    """An op's result, its seconds, and its peak above the level on entry."""
    results: list[_Result] = []
    with meter_for(device).read() as reading:
        if device.type == "cuda":
            seconds = _kernel_seconds(device, lambda: results.append(function()))
        else:
            start = time.perf_counter()
            results.append(function())
            seconds = time.perf_counter() - start
    return results.pop(), seconds, reading.peak_bytes


def measure(
    function: Callable[[], object], *, device: torch.device | str | None = None
) -> Measurement:
    """Call `function` once, and report the allocator's peak above its level on entry.

    `device` is the current CUDA device if this process has put tensors there, and else the CPU.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_initialized() and torch.cuda.memory_allocated() else "cpu"
    device = torch.device(device)
    synchronize(device)
    with meter_for(device).read() as reading:
        start = time.perf_counter()
        function()
        synchronize(device)
        seconds = time.perf_counter() - start
    return Measurement(reading.peak_bytes, seconds)
