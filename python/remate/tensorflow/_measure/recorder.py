"""Reads the allocator's events and the ops' times from TensorFlow's profiler."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
import re
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from remate import _core
from remate._measurement import Measurement
from remate.tensorflow._compat import profiler
from remate.tensorflow._compat.interrupts import uninterrupted
from remate.tensorflow._memory import devices

_PREFIX = "remate_"  # only spans with this prefix are kept, unless ops are recorded
_CHATTER = re.compile(rb"profiler_session\.cc|save_profile\.cc|absl::InitializeLog")


@dataclass(frozen=True, order=True)
class Span:
    start: int  # picoseconds
    end: int
    name: str
    on_gpu: bool


@dataclass
class Recording:
    spans: list[Span] = field(default_factory=list)
    times: list[int] = field(default_factory=list)
    events: list[tuple[int, int]] = field(default_factory=list)  # address and change, by time

    def events_in(self, span: Span) -> list[tuple[int, int]]:
        first = bisect.bisect_left(self.times, span.start)
        return self.events[first : bisect.bisect_right(self.times, span.end)]


def _stats(plane: Any, event: Any) -> dict[str, Any]:
    stats = {}
    for stat in event.stats:
        kind = stat.WhichOneof("value")
        value = getattr(stat, kind) if kind else None
        if kind == "ref_value":
            value = plane.stat_metadata[value].name
        stats[plane.stat_metadata[stat.metadata_id].name] = value
    return stats


def _parse(space: Any, ops: bool) -> Recording:
    spans, allocations = [], []
    for plane in space.planes:
        on_gpu = plane.name.startswith("/device:GPU")
        names = {key: metadata.name for key, metadata in plane.event_metadata.items()}
        for line in plane.lines:
            for event in line.events:
                name = names[event.metadata_id]
                if on_gpu:
                    name = str(_stats(plane, event).get("tf_op", ""))
                is_span = name.startswith(_PREFIX) or (ops and ":" in name)
                if not is_span and not name.startswith("Memory"):
                    continue
                start = 1000 * line.timestamp_ns + event.offset_ps
                if is_span:
                    spans.append(Span(start, start + event.duration_ps, name, on_gpu))
                elif name in ("MemoryAllocation", "MemoryDeallocation"):
                    stats = _stats(plane, event)
                    if devices.owns_allocator(stats["allocator_name"]):
                        sign = 1 if name == "MemoryAllocation" else -1
                        allocations.append((start, stats["addr"], sign * stats["requested_bytes"]))
    allocations.sort(key=lambda allocation: allocation[0])
    return Recording(
        sorted(spans),
        [when for when, _, _ in allocations],
        [(address, change) for _, address, change in allocations],
    )


@contextlib.contextmanager
def _without_chatter() -> Iterator[None]:
    """Filters the profiler's C++ log lines out of stderr, and passes all other output on."""
    with tempfile.TemporaryFile() as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            log.seek(0)
            os.write(2, b"".join(line for line in log if not _CHATTER.search(line)))


@dataclass(eq=False)
class _Request:
    ops: bool
    allocations: bool
    pieces: list[Recording] = field(default_factory=list)


class _Profiler:
    """TensorFlow allows one session, so recordings that overlap share it and cut it into pieces."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open: list[_Request] = []
        self._session: tuple[Any, tempfile.TemporaryDirectory[str]] | None = None
        self._reported_before: bool | None = None  # the allocator setting to restore, if changed

    def _start(self) -> None:
        if any(request.allocations for request in self._open):
            self._reported_before = profiler.report_cpu_allocations(True)
        folder = tempfile.TemporaryDirectory(prefix="remate-")
        with _without_chatter():
            ops = any(request.ops for request in self._open)
            self._session = profiler.start_profiler(folder.name, ops), folder

    def _stop(self) -> None:
        if self._reported_before is not None:
            profiler.report_cpu_allocations(self._reported_before)
            self._reported_before = None
        if self._session is None:
            return
        (session, folder), self._session = self._session, None
        with folder, _without_chatter():
            space = profiler.stop_profiler(session, folder.name)
        piece = _parse(space, any(request.ops for request in self._open))
        for request in self._open:
            request.pieces.append(piece)

    def _set_open(self, request: _Request, is_open: bool) -> None:
        with uninterrupted(), self._lock:
            try:
                self._stop()
            finally:
                self._open = [each for each in self._open if each is not request]
            if is_open:
                self._open.append(request)
            if self._open:
                self._start()

    @contextlib.contextmanager
    def record(
        self, *, ops: bool = False, allocations: bool = True, uncut: bool = True
    ) -> Iterator[list[Recording]]:
        """Yields a list that holds the recording's pieces, in order, once the block has ended.

        With `ops` every op is a span, named "name:type". With `uncut` other threads cannot begin or
        end a recording during the block.
        """
        request = _Request(ops, allocations)
        with self._lock if uncut else contextlib.nullcontext():
            try:
                self._set_open(request, True)
                yield request.pieces
            finally:
                self._set_open(request, False)


record = _Profiler().record


def span(name: str) -> Any:
    """A context manager that shows up among a recording's spans."""
    return tf.profiler.experimental.Trace(_PREFIX + name)


def measure(function: Callable[[], object]) -> Measurement:
    """Call `function` once, and report the allocator's peak above its level on entry.

    Args:
        function: It takes no arguments.

    Raises:
        UnsupportedError: If TensorFlow's profiler is running.

    Example:
        >>> remate.tensorflow.measure(lambda: model(x)).added_bytes
    """
    with record(uncut=False) as pieces:  # the function may wait for a thread that plans
        start = time.perf_counter()
        function()
        devices.synchronize()
        seconds = time.perf_counter() - start
    events = [event for piece in pieces for event in piece.events]
    return Measurement(_core.replay_allocations(events).peak_bytes, seconds)


def peak_memory(run_metadata: Any) -> dict[str, int]:
    """The most bytes that one traced `Session.run` had allocated at once, for each device.

    Args:
        run_metadata: Filled in by a run with `FULL_TRACE`.

    Returns:
        The bytes by "/cpu:0", "/gpu:0" and so on.

    Raises:
        ValueError: If it holds no allocations.

    Example:
        >>> v1 = tf.compat.v1
        >>> options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE)
        >>> metadata = v1.RunMetadata()
        >>> with tf.Graph().as_default(), v1.Session() as session:
        ...     session.run(tf.random.normal([1000, 1000]), None, options, metadata)
        >>> remate.tensorflow.peak_memory(metadata)
    """
    changes: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for device in run_metadata.step_stats.dev_stats:
        for node in device.node_stats:
            # The records give the size of the allocator's chunk, which may be twice the tensor's.
            outputs = [each.tensor_description.allocation_description for each in node.output]
            requested = {
                sign * each.allocated_bytes: sign * each.requested_bytes
                for each in sorted(outputs, key=lambda each: each.requested_bytes)
                for sign in (1, -1)
            }
            for memory in node.memory:
                gpu = re.match(r"GPU_(\d+)", memory.allocator_name)
                changes[f"/gpu:{gpu[1]}" if gpu else "/cpu:0"] += [
                    (each.alloc_micros, requested.get(each.alloc_bytes, each.alloc_bytes))
                    for each in memory.allocation_records
                ]
    if not any(changes.values()):
        raise ValueError(
            "run_metadata holds no allocations: pass it to Session.run, with "
            "options=RunOptions(trace_level=RunOptions.FULL_TRACE)"
        )
    return {
        name: max(itertools.accumulate((size for _, size in sorted(records)), initial=0))
        for name, records in changes.items()
    }
