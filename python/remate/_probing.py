"""What both front ends learn by running one op alone."""

import warnings
from dataclasses import dataclass


@dataclass(frozen=True)
class Probe:
    seconds: float | None = None
    workspace: int = 0
    reusable: tuple[int, ...] = ()
    """Positions of the inputs that the kernel writes its output over, if nothing holds them."""
    is_view: bool = False
    """The output turned out to be the first input's storage."""


def assume_probe(name: str, touched_bytes: int, reason: object) -> Probe:
    """Stand in, aloud, for an op that cannot run alone."""
    first_line = str(reason).strip().partition("\n")[0]
    warnings.warn(
        f"Remate could not measure {name} ({first_line}). It assumes a workspace as large as the "
        "op's inputs and outputs; check the step's peak with measure().",
        RuntimeWarning,
        stacklevel=2,
    )
    return Probe(workspace=touched_bytes)
