"""The private interfaces through which time and memory are read."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from remate.torch._compat import interfaces_of_this_release

with interfaces_of_this_release():
    from torch._C._autograd import _disable_profiler_legacy, _enable_profiler_legacy
    from torch._C._profiler import _RecordFunctionFast
    from torch.autograd import profiler_legacy

_MARK = "remate::another_thread"
_HISTORY_SIGNS = {"alloc": 1, "free_completed": -1}  # the two that move the requested bytes


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def profiler_is_on() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def start_profiler() -> None:
    """Starts the legacy profiler, which is per thread, starts at once and logs nothing."""
    _enable_profiler_legacy(profiler_legacy.profile(profile_memory=True).config())


def stop_profiler(records: list[Any]) -> None:
    """Appends the profiler's record with no bytecode in between, so an interrupt cannot lose it."""
    records.extend(itertools.starmap(_disable_profiler_legacy, [()]))


def mark_profile() -> None:
    """Notes the place for another thread's allocations among the profiler's events."""
    with _RecordFunctionFast(_MARK):
        pass


def host_changes(record: Any, at_marks: Sequence[Iterable[int]]) -> list[int]:
    """The change in bytes at each CPU allocation and release, with `at_marks` spliced in."""
    events = [
        event
        for thread in record
        for event in thread
        if event.kind() == "memory_alloc" or (at_marks and event.name() == _MARK)
    ]
    if len(record) > 1 and events:
        events.sort(key=events[0].cpu_elapsed_us)
    changes: list[int] = []
    spliced = iter(at_marks)
    for event in events:
        changes += next(spliced, ()) if event.name() == _MARK else [event.cpu_memory_usage()]
    return changes


def place_in_backward() -> tuple[int, int | None]:
    """The backward pass and the node that this thread is in."""
    node = torch._C._current_autograd_node()
    return torch._C._current_graph_task_id(), None if node is None else node._sequence_nr()


def cuda_history_is_on() -> bool:
    """Whether the CUDA allocator records its history. CUDA must be initialised first."""
    return bool(torch._C._cuda_isHistoryEnabled())


def set_cuda_history(is_on: bool) -> None:
    """Switches the history, which is cheap without tracebacks. Turning it off also clears it."""
    torch.cuda.memory._record_memory_history("all" if is_on else None, None, "python")


def cuda_changes(device: torch.device) -> list[int]:
    """The change in requested bytes at each allocation and release in the history."""
    entries = torch.cuda.memory._snapshot()["device_traces"][device.index]
    moves = [entry for entry in entries if entry["action"] in _HISTORY_SIGNS]
    return [_HISTORY_SIGNS[entry["action"]] * entry["size"] for entry in moves]


def settings_of_this_thread() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Returns a context that copies this thread's settings to a new one, which must then end."""
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    casts = {
        kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
        for kind in ("cpu", "cuda")
    }
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    # Inside a dispatch mode, it is these keys that keep autograd from seeing an op twice.
    excluded = torch._C._dispatch_tls_local_exclude_set()

    @contextlib.contextmanager
    def adopt() -> Iterator[None]:
        if stream is not None:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        for kind, (is_enabled, dtype) in casts.items():
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(False)  # nothing on that thread would clear it
        with (
            torch.inference_mode(is_inference),
            torch.set_grad_enabled(has_grad),
            torch._C._ExcludeDispatchKeyGuard(excluded),
        ):
            yield

    return adopt
