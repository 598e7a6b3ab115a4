"""Measures one call where it is made."""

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
    """A first run loads the kernel, and on the CPU the meter slows it. Only a GPU's has a peak."""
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
    """The seconds of the smallest op. On a GPU the host works while kernels run, so it is 0."""
    return 0 if devices.is_for_gpu(device) else _host_tick(device)


@functools.cache
def _host_tick(device: torch.device) -> float:
    setting = devices.kernel_setting(device)
    if not (found := _probing.recall(setting, ["tick"])):
        operands = [torch.empty(0, device=device)] * 2
        found = {"seconds": min(time_again(device, torch.add, operands, {})[1] for _ in range(50))}
        _probing.remember(setting, ["tick"], found)
    return float(found["seconds"])
