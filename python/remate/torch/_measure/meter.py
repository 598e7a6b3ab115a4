"""Reads peak memory from PyTorch's allocators.

An allocator keeps one record, so nested readings share it and cut it into pieces:

    with meter.read() as outer:       # The first piece starts.
        x = torch.empty(100)          # It peaks at 400 and ends at 400.
        with meter.read() as inner:   # The second starts.
            torch.empty(50)           # It peaks at 200 and ends at 0: inner is 200, outer 600.

An interrupt can come between any two bytecodes. So a note is made before each change to PyTorch's
state, and every step of closing a reading can be done twice.
"""

import _thread
import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from remate._errors import UnsupportedError
from remate._measurement import Measurement
from remate.torch._compat import profiler
from remate.torch._measure.allocators import HostPiece, Piece, new_piece
from remate.torch._measure.simulation import SimulatedPiece, Simulation
from remate.torch._measure.simulation import thread as simulated
from remate.torch._memory import devices

_Result = TypeVar("_Result")
_LAUNCH_CYCLES = 1_000_000  # about half a millisecond, for the host to queue an op's kernels
_LAUNCH_SECONDS = 5e-6  # no op is free, however short its kernel


class Reading:
    """The peak and level of a `meter.read()` block, above its start. Both are final at its end."""

    def __init__(self) -> None:
        self.peak_bytes = 0
        self._latest: tuple[Piece | None, int] = None, 0
        self._watch: object = None

    @property
    def level(self) -> int:
        return self._latest[1]

    def _add(self, piece: Piece, peak: int, change: int) -> None:
        if self._latest[0] is not piece:
            self.peak_bytes = max(self.peak_bytes, self.level + peak)
            self._latest = piece, self.level + change


class _Scope:
    """The context manager that opens and closes a reading."""

    def __init__(self, meter: "Meter") -> None:
        self._meter, self._reading = meter, Reading()

    def __enter__(self) -> Reading:
        self._meter._open(self._reading)
        return self._reading

    @property
    def __exit__(self) -> Callable[..., None]:
        """An interrupt can make Python skip `__exit__`, or stop it before its first line.

        Only the interpreter's stack holds the function returned here, so it dies as the interrupt
        leaves the statement, and that closes the reading. An ordinary exit drops the weak reference
        first, because its callback would swallow an interrupt.
        """
        meter, reading = self._meter, self._reading
        close = functools.partial(meter._close, reading)
        reading._watch = weakref.ref(close, lambda _: meter._close(reading))
        return close


class Meter:
    """One thread's readings of one device."""

    def __init__(self, device: torch.device, simulation: Simulation | None = None) -> None:
        self._device, self._simulation = device, simulation
        self._readings: list[Reading] = []
        self._piece: Piece | None = None
        self.is_cancelled = False

    @property
    def can_read_here(self) -> bool:
        """False if the thread's profiler is the user's, or was started outside this autograd node.

        Backward puts back the profiler that it found, so ours cannot be restarted inside it.
        """
        if self._device.type == "cuda" or self._simulation or not profiler.profiler_is_on():
            return True
        piece, place = self._piece, profiler.place_in_backward()
        return isinstance(piece, HostPiece) and piece.place_in_backward == place

    def read(self) -> _Scope:
        """Starts a reading. The result must go directly into a `with` statement."""
        if self.is_cancelled:
            raise KeyboardInterrupt
        if not self.can_read_here:
            raise UnsupportedError(
                "measure() needs PyTorch's profiler, which is in use: call it outside the "
                + ("backward pass that is being measured" if self._readings else "profiler")
            )
        return _Scope(self)

    def include(self, reading: Reading) -> None:
        """Adds another thread's reading, since the profiler sees only its own thread."""
        if isinstance(self._piece, HostPiece):
            self._piece.include(reading.peak_bytes, reading.level)

    def note(self, change: int) -> None:
        """Counts a change in host memory that PyTorch's allocator does not manage."""
        if isinstance(self._piece, HostPiece):
            self._piece.include(change, change)

    def _finish_piece(self) -> None:
        if self._piece is None:
            return
        try:
            peak, change = self._piece.finish()
        except Exception:  # a second try would fail as well
            self._piece = None
            raise
        for reading in self._readings:
            reading._add(self._piece, peak, change)
        self._piece = None

    def _start_piece(self) -> None:
        if self._readings:
            simulation = self._simulation
            self._piece = SimulatedPiece(simulation) if simulation else new_piece(self._device)
            self._piece.start()

    def _open(self, reading: Reading) -> None:
        self._finish_piece()
        self._readings.append(reading)
        self._start_piece()

    def _close(self, reading: Reading, *_: object) -> None:
        try:
            self._finish_piece()
        finally:
            if reading in self._readings:
                self._readings.remove(reading)
        self._start_piece()
        reading._watch = None


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.meters: dict[torch.device, Meter] = {}
        self.simulated: Meter | None = None


_per_thread = _PerThread()


def meter_for(device: torch.device) -> Meter:
    if simulation := simulated.current:
        if _per_thread.simulated is None or _per_thread.simulated._simulation is not simulation:
            _per_thread.simulated = Meter(device, simulation)
        return _per_thread.simulated
    device = devices.with_index(device) if device.type == "cuda" else torch.device("cpu")
    return _per_thread.meters.get(device) or _per_thread.meters.setdefault(device, Meter(device))


class _Worker(Generic[_Result]):
    """Makes one call on a new thread. It waits on bare locks, which no interrupt can break."""

    def __init__(self, function: Callable[[], _Result]) -> None:
        self._calls = [function]
        self._settings = profiler.settings_of_this_thread()
        self._meter = Meter(torch.device("cpu"))
        self._reading = Reading()
        self._results: list[_Result] = []
        self._errors: list[BaseException] = []
        self._busy, self._unfinished = threading.Lock(), threading.Lock()

    def _work(self) -> None:
        _per_thread.meters[torch.device("cpu")] = self._meter
        with self._busy:
            try:
                with self._settings(), self._meter.read() as self._reading:
                    self._results.append(self._calls.pop()())
            except BaseException as error:
                self._errors.append(error)
        self._unfinished.release()

    def call(self, waiting_meter: Meter) -> _Result:
        self._unfinished.acquire()
        try:
            _thread.start_new_thread(self._work, ())
            self._unfinished.acquire()
        except BaseException:
            # The call may change tensors and generators, so it must not outlive the interrupt.
            self._meter.is_cancelled = True  # the worker stops at its next reading
            with self._busy:
                self._errors.clear()
                raise
        waiting_meter.include(self._reading)
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()


def where_readable(device: torch.device, function: Callable[[], _Result]) -> _Result:
    """Calls `function` on this thread if a meter can read it, and otherwise on a new one.

    A new thread gets this one's grad mode, autocast, CUDA device and stream, but not its Python
    dispatch modes or saved-tensor hooks.
    """
    meter = meter_for(device)
    return function() if meter.can_read_here else _Worker(function).call(meter)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _kernel_seconds(device: torch.device, function: Callable[[], object]) -> float:
    """Times kernels behind a busy GPU, which hides the time to launch them, as a real step does."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.device(device):
        profiler.keep_gpu_busy(_LAUNCH_CYCLES)
        start.record()
        function()
        end.record()
    end.synchronize()
    return max(_LAUNCH_SECONDS, start.elapsed_time(end) / 1000)


def _clock() -> float:
    return simulated.current.seconds if simulated.current else time.perf_counter()


def run_alone(device: torch.device, function: Callable[[], _Result]) -> tuple[_Result, float, int]:
    """An op's result, its seconds, and its peak above the level on entry."""
    results: list[_Result] = []
    with meter_for(device).read() as reading:
        if device.type == "cuda":
            seconds = _kernel_seconds(device, lambda: results.append(function()))
        else:
            start = _clock()
            results.append(function())
            seconds = _clock() - start
    return results.pop(), seconds, reading.peak_bytes


def measure(
    function: Callable[[], object], *, device: torch.device | str | None = None
) -> Measurement:
    """Call `function` once, and report the allocator's peak above its level on entry.

    Args:
        function: It takes no arguments.
        device: By default the current CUDA device if this process has put tensors there, and else
            the CPU.

    Raises:
        UnsupportedError: On the CPU inside another profiler, and on a GPU whose allocator keeps no
            statistics.

    Example:
        >>> remate.torch.measure(lambda: model(x)).added_bytes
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
