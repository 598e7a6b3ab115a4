"""Measures the time and memory of one call, on its real arguments."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from remate import _core, _probing
from remate.torch._measure import meter, simulation
from remate.torch._memory import devices

_SHORT_SECONDS = 2e-3
_MOST_TIMINGS = 4


def measure(
    device: torch.device, function: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Any, float, int]:
    """The call's result, its seconds and its peak."""
    run = functools.partial(function, *args, **(kwargs or {}))
    found = meter.where_readable(device, functools.partial(meter.run_alone, device, run))
    _core.watch_heap(found[2])
    return found


def time_again(
    device: torch.device, function: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Any, float, int]:
    """Like `measure`, for a kernel that is warm. A real CPU run reports a peak of 0.

    A first run is slow because it loads the kernel, and on the CPU also because of the meter.
    """
    if device.type == "cuda" or simulation.thread.current:
        return measure(device, function, args, kwargs)
    timings: list[float] = []
    while True:
        start = time.perf_counter()
        result = function(*args, **(kwargs or {}))
        timings.append(time.perf_counter() - start)
        if len(timings) == _MOST_TIMINGS or sum(timings) > _SHORT_SECONDS:
            return result, min(timings), 0
        del result


def tick(device: torch.device) -> float:
    """Returns a tick: the seconds of the smallest op. It is 0 on a GPU, whose kernels hide it."""
    return 0 if devices.is_for_gpu(device) else _host_tick(device)


@functools.cache
def _host_tick(device: torch.device) -> float:
    setting = devices.kernel_setting(device)
    if not (found := _probing.recall(setting, ["tick"])):
        operands = [torch.empty(0, device=device)] * 2
        found = {"seconds": min(time_again(device, torch.add, operands, {})[1] for _ in range(50))}
        _probing.remember(setting, ["tick"], found)
    return float(found["seconds"])
