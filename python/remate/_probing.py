"""What both front ends learn by running one op alone."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from remate import _core

_KERNEL_VARIABLES = ("ATEN_", "CUBLAS", "CUDNN", "DNNL_", "MKL_", "OMP_NUM", "ONEDNN_", "TF_")


@dataclass(frozen=True)
class Probe:
    seconds: float | None = None
    workspace: int = 0
    reusable: tuple[int, ...] = ()
    """Positions of the inputs that the kernel writes its output over, if nothing holds them."""
    is_view: bool = False
    """Whether the output turned out to share the first input's storage."""


def _cache_key(setting: object, keys: Sequence[str]) -> str:
    # These environment variables choose kernels in the libraries that both frameworks call.
    chosen = sorted(item for item in os.environ.items() if item[0].startswith(_KERNEL_VARIABLES))
    return "\n".join(["probes", repr((setting, chosen)), *keys])


def recall(setting: object, keys: Sequence[str]) -> dict[str, Any]:
    """Reads these ops' findings from the disk cache. `setting` is all else that they depend on."""
    findings: dict[str, Any] = json.loads(_core.read_cache(_cache_key(setting, keys)) or "{}")
    return findings


def remember(setting: object, keys: Sequence[str], findings: Mapping[str, Any]) -> None:
    _core.write_cache(_cache_key(setting, keys), json.dumps(findings))


def assume_probe(name: str, touched_bytes: int, reason: object) -> Probe:
    """Warns that an op cannot run alone, and assumes a workspace of `touched_bytes` for it."""
    first_line = str(reason).strip().partition("\n")[0]
    warnings.warn(
        f"Remate could not measure {name} ({first_line}). It assumes a workspace as large as the "
        "op's inputs and outputs; check the step's peak with measure().",
        RuntimeWarning,
        stacklevel=2,
    )
    return Probe(workspace=touched_bytes)
