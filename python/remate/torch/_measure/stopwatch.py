"""Reads the time or the memory of each call in a run."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from remate.torch._measure import meter


@dataclass(frozen=True)
class Use:
    """What one call did to the allocator."""

    top_bytes: int
    """The call's peak, above the level at the start of the run."""
    workspace: int
    kept_bytes: int


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []
        self._whole: meter.Reading | None = None
        self._uses: list[Use] = []

    def mark(self) -> None:
        if self._device.type == "cuda":
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record(torch.cuda.current_stream(self._device))
        else:
            self._marks.append(time.perf_counter())

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Makes a call. Under `time` it marks the start, and under `weigh` it reads the memory."""
        if self._whole is None:
            self.mark()
            return function(*args, **kwargs)
        with meter.meter_for(self._device).read() as own:
            level = self._whole.level
            result = function(*args, **kwargs)
        kept = max(0, own.level)
        self._uses.append(Use(level + own.peak_bytes, max(0, own.peak_bytes - kept), kept))
        return result

    def time(self, run: Callable[[], object]) -> list[float]:
        """The seconds from each mark to the next, and from the last to the end of the run."""
        self._marks = []
        run()
        self.mark()
        meter.synchronize(self._device)
        pairs = itertools.pairwise(self._marks)
        if self._device.type == "cuda":
            return [start.elapsed_time(end) / 1000 for start, end in pairs]
        return [end - start for start, end in pairs]

    def weigh(self, run: Callable[[], object]) -> list[Use]:
        """Returns each call's memory. It runs apart from `time`, since the meter is slow."""
        self._uses = []
        try:
            with meter.meter_for(self._device).read() as self._whole:
                run()
        finally:
            self._whole = None
        return self._uses
