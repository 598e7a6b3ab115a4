"""What the front ends' `measure` returns."""

from dataclasses import dataclass

from remate import _core


@dataclass(frozen=True)
class Measurement:
    """The memory and time that one call took."""

    added_bytes: int
    """The allocator's peak above its level on entry."""

    seconds: float
    """Wall-clock time, with the cost of recording included."""

    def __str__(self) -> str:
        return f"{_core.format_bytes(self.added_bytes)} added in {self.seconds:.3f} s"
