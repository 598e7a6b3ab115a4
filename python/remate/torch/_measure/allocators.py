"""Reads what each of PyTorch's allocators did during a stretch of time."""

import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from remate import _core
from remate._errors import UnsupportedError
from remate.torch._compat import profiler

_history_owners: set["_CachingPiece"] = set()  # empty if the history is off, or is the user's
_started_async_pieces: set["_AsyncPiece"] = set()


def _peak_of(changes: Sequence[int]) -> int:
    return _core.replay_allocations(list(enumerate(changes))).peak_bytes


class Piece(Protocol):
    """An allocator's record over one stretch of time, in which no reading opens or closes."""

    def start(self) -> None: ...

    def finish(self) -> tuple[int, int]:
        """Returns the peak and the final level, both above the level at the start.

        It is safe to call this twice, or after `start` was interrupted.
        """


class HostPiece:
    """Reads the CPU's allocator through the thread's profiler, since it keeps no statistics."""

    def __init__(self) -> None:
        self.place_in_backward = profiler.place_in_backward()
        self._records: list[Any] = []
        self._at_marks: list[tuple[int, int]] = []

    def start(self) -> None:
        profiler.start_profiler()

    def include(self, peak: int, change: int) -> None:
        """Adds, at this point of the record, a peak and a change that the profiler did not see."""
        self._at_marks.append((peak, change - peak))
        profiler.mark_profile()

    def finish(self) -> tuple[int, int]:
        if profiler.profiler_is_on():
            profiler.stop_profiler(self._records)
        changes = profiler.host_changes(self._records[0], self._at_marks) if self._records else []
        return _peak_of(changes), sum(changes)


class _CachingPiece:
    """Reads the CUDA allocator's history, so as not to reset the user's peak statistics."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._owns_history = False
        self._at_start = self._counters()

    def _counters(self) -> list[int]:
        stats = torch.cuda.memory_stats(self._device)
        return [stats[f"requested_bytes.all.{key}"] for key in ("allocated", "freed", "current")]

    def start(self) -> None:
        if _history_owners or not profiler.cuda_history_is_on():
            self._owns_history = True
            _history_owners.add(self)
            profiler.set_cuda_history(True)

    def _peak(self, allocated: int, freed: int) -> int:
        """The history may predate this piece, so only the tail that fits the counters is read."""
        changes = profiler.cuda_changes(self._device)
        first, unmatched = len(changes), allocated + freed
        while first and unmatched > 0:
            first -= 1
            unmatched -= abs(changes[first])
        own = changes[first:]
        is_whole = not unmatched and sum(own) == allocated - freed
        return _peak_of(own) if is_whole else allocated  # the total allocated bounds the peak

    def finish(self) -> tuple[int, int]:
        try:
            pairs = zip(self._counters(), self._at_start, strict=True)
            allocated, freed, change = (now - then for now, then in pairs)
            if min(allocated, freed) < 0 or allocated - freed != change:
                raise UnsupportedError(
                    "Remate reads CUDA's accumulated memory statistics, which were reset while it "
                    "measured: call torch.cuda.reset_accumulated_memory_stats() outside the step"
                )
            return self._peak(allocated, freed) if allocated and freed else allocated, change
        finally:
            _history_owners.discard(self)
            if self._owns_history and not _history_owners:
                profiler.set_cuda_history(False)


@functools.cache
def _warn_of_reset() -> None:
    warnings.warn(
        "Under backend:cudaMallocAsync, Remate can measure memory only by resetting CUDA's peak "
        "statistics. To keep them, remove that backend from PYTORCH_ALLOC_CONF and "
        "PYTORCH_CUDA_ALLOC_CONF",
        stacklevel=1,
    )


class _AsyncPiece:
    """Reads the driver's level and peak, since cudaMallocAsync has no history and no counters."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._level = self._peak = self._catch_up()

    def _catch_up(self) -> int:
        """Returns the level, and passes the peak to every started piece before it is reset."""
        torch.cuda.synchronize(self._device)  # the driver releases blocks in stream order
        stats = torch.cuda.memory_stats(self._device)
        for piece in list(_started_async_pieces):
            if piece._device == self._device:
                piece._peak = max(piece._peak, stats["allocated_bytes.all.peak"])
        return int(stats["allocated_bytes.all.current"])

    def start(self) -> None:
        _warn_of_reset()
        torch.cuda.reset_peak_memory_stats(self._device)
        _started_async_pieces.add(self)

    def finish(self) -> tuple[int, int]:
        level = self._catch_up()
        _started_async_pieces.discard(self)
        return self._peak - self._level, level - self._level


def new_piece(device: torch.device) -> Piece:
    if device.type != "cuda":
        return HostPiece()
    torch.cuda.init()
    backend = torch.cuda.get_allocator_backend()
    if backend == "cudaMallocAsync":
        return _AsyncPiece(device)
    if backend != "native":
        raise UnsupportedError(
            f"Remate cannot read the memory of the {backend} CUDA allocator: use PyTorch's own, "
            "without torch.cuda.change_current_allocator()"
        )
    for name in ("PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING"):
        if os.environ.get(name) == "1":
            raise UnsupportedError(f"PyTorch counts no GPU memory under {name}=1: unset it")
    return _CachingPiece(device)
