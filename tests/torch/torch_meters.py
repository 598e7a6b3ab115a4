"""A simulated GPU, and interrupts at each of the meter's bytecodes."""

import contextlib
import gc
import itertools
import sys
from types import SimpleNamespace

import torch

from remate.torch._compat import profiler
from remate.torch._measure import allocators, meter, stopwatch

CPU, GPU = torch.device("cpu"), torch.device("cuda", 1)
KIB, MIB = 2**10, 2**20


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


def simulate_gpu(monkeypatch):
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
