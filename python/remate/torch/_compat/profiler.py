"""The private interfaces through which time and memory are read."""

from typing import Any

import torch

from remate.torch._compat import interfaces_of_this_release

with interfaces_of_this_release():
    from torch._C._autograd import _disable_profiler_legacy, _enable_profiler_legacy
    from torch.autograd import profiler_legacy


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def profiler_is_on() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def start_profiler() -> None:
    """The legacy profiler is per thread, starts at once and logs nothing."""
    _enable_profiler_legacy(profiler_legacy.profile(profile_memory=True).config())


def _is_allocation(event: Any) -> bool:
    return bool(event.kind() == "memory_alloc")


def stop_profiler() -> list[int]:
    """The change in bytes at each CPU allocation and release, in order."""
    threads = _disable_profiler_legacy()
    events = [event for thread in threads for event in thread if _is_allocation(event)]
    if len(threads) > 1 and events:
        events.sort(key=events[0].cpu_elapsed_us)
    return [event.cpu_memory_usage() for event in events]
