"""The allocator and the clock that meters read during a dry run, in place of the real ones."""

import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator

import torch


class Simulation:
    def __init__(self, target: torch.device) -> None:
        self.target = target
        """The device that is planned for. The tensors themselves are on the CPU."""
        self.seconds = 0.0
        self.level = self.peak = 0
        self._sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}
        self._dead: list[weakref.ref[torch.UntypedStorage]] = []

    def catch_up(self) -> int:
        """Subtracts the storages that have died, and returns the level."""
        while self._dead:
            self.level -= self._sizes.pop(self._dead.pop())
        return self.level

    def note_op(self, made: Iterable[torch.UntypedStorage], workspace: int, seconds: float) -> None:
        self.catch_up()
        for storage in made:
            self._sizes[weakref.ref(storage, self._dead.append)] = storage.nbytes()
            self.level += storage.nbytes()
        self.peak = max(self.peak, self.level + workspace)
        self.seconds += seconds


class SimulatedPiece:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._start = simulation, simulation.catch_up()

    def start(self) -> None:
        self._simulation.peak = self._start

    def finish(self) -> tuple[int, int]:
        return self._simulation.peak - self._start, self._simulation.catch_up() - self._start


class _Thread(threading.local):
    current: Simulation | None = None


thread = _Thread()


@contextlib.contextmanager
def simulating(simulation: Simulation | None) -> Iterator[None]:
    """Makes this thread's meters read `simulation`, or the real allocator if it is None."""
    outer = thread.current
    try:
        thread.current = simulation
        yield
    finally:
        thread.current = outer
