"""Measures each distinct op alone: its time and its workspace."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from remate._probing import Probe, assume_probe, recall, remember
from remate.torch._compat import private
from remate.torch._layout import Layout
from remate.torch._measure import meter
from remate.torch._memory import devices
from remate.torch._trace.nodes import Node, Trace, Value


def key_of(node: Node) -> str:
    """The same in every process."""
    described = private.tree_map_only(Value, lambda value: value.layout, (node.args, node.kwargs))
    name = node.call if hasattr(node.call, "namespace") else getattr(node.call, "__name__", "")
    return re.sub(r" at 0x\w+", "", f"{name} {described} {len(node.reusable)}")


def _touched_bytes(node: Node) -> int:
    return sum(value.layout.bytes for value in (*node.inputs, *node.outputs))


def stand_in_arguments(node: Node, residents: Mapping[Value, torch.Tensor], filler: int) -> Any:
    """Inputs are borrowed or shared where they can be, so a probe holds no more than a plan."""
    shared: dict[Layout, torch.Tensor] = {}
    changed = node.writes + node.statistics + node.reusable[:1]

    def make(value: Value) -> torch.Tensor:
        layout, whole = value.layout, residents.get(value.storage)
        if value not in changed:
            if whole is not None and whole.dtype == layout.dtype:
                offset = whole.storage_offset() + value.offset - value.storage.offset
                return whole.detach().as_strided(layout.shape, layout.strides, offset)
            if layout in shared:
                return shared[layout]
        count = layout.bytes // layout.dtype.itemsize
        flat = torch.full((count,), filler, dtype=layout.dtype, device=layout.device)
        tensor = flat.as_strided(layout.shape, layout.strides)
        return tensor if value in changed else shared.setdefault(layout, tensor)

    return private.tree_map_only(Value, make, (node.args, node.kwargs))


@dataclass(frozen=True)
class _Finding:
    probe: Probe
    outputs: Sequence[tuple[int, torch.dtype | None]] = ()
    """A kernel's real outputs can differ from its fake ones in size and type, or be missing."""


def _run(node: Node, arguments: Any, device: torch.device) -> _Finding:
    assert node.call is not None
    args, kwargs = arguments
    call, reused_bytes = node.call, 0
    if node.overwrite and node.reusable:  # the budget may have no room for a separate output
        spent = args[node.args.index(node.reusable[0])]
        call, reused_bytes = functools.partial(node.overwrite, spent), node.outputs[0].bytes
    result, seconds, peak = meter.run_alone(device, functools.partial(call, *args, **kwargs))
    results = [result] if node.positions is None else [result[at] for at in node.positions]
    outputs = [
        (0, None) if tensor is None else (tensor.untyped_storage().nbytes(), tensor.dtype)
        for tensor in results[: len(node.outputs)]
    ]
    workspace = max(0, peak + reused_bytes - sum(size for size, _ in outputs))
    return _Finding(Probe(seconds, workspace), outputs)


def _measure(node: Node, residents: Mapping[Value, torch.Tensor], device: torch.device) -> _Finding:
    reason: object = "it alone needs more memory than is free"
    if _touched_bytes(node) <= devices.free_bytes(device):
        for filler in (0, 1):  # zero is a valid index, and one a valid divisor
            try:
                arguments = stand_in_arguments(node, residents, filler)
                cold, warm = (_run(node, arguments, device) for _ in range(2))
            except (RuntimeError, IndexError, ValueError) as error:
                reason, arguments = str(error), None
                continue
            # On a GPU the first run may try out algorithms, with whatever memory is free.
            runs = (warm,) if device.type == "cuda" else (cold, warm)
            seconds = min(run.probe.seconds or 0 for run in runs)
            workspace = max(run.probe.workspace for run in runs)
            return _Finding(Probe(seconds, workspace), warm.outputs)
    name = f"{node.kind} in {node.layer or 'the model'}"
    return _Finding(assume_probe(name, _touched_bytes(node), reason))


def _apply(finding: _Finding, node: Node) -> None:
    node.probe = finding.probe
    for value, (size, dtype) in zip(node.outputs, finding.outputs, strict=False):
        value.bytes = size
        value.layout = replace(value.layout, dtype=dtype or value.layout.dtype)


def _complete(
    findings: dict[str, _Finding],
    nodes: Sequence[Node],
    residents: Mapping[Value, torch.Tensor],
    device: torch.device,
    setting: str,
) -> None:
    """Give the nodes their probes: known ones, cached ones, or else new ones."""
    keys = list(map(key_of, nodes))
    recalled = {} if findings.keys() >= set(keys) else recall(setting, keys)
    for key, (seconds, workspace, outputs) in recalled.items():
        typed = [(size, dtype and getattr(torch, dtype)) for size, dtype in outputs]
        findings.setdefault(key, _Finding(Probe(seconds, workspace), typed))
    lasting, is_news = {}, False
    with private.below_autograd(), devices.forked_random_state(device):
        for node in nodes:
            key = key_of(node)  # anew, since an earlier finding may have corrected an input's type
            is_new = key not in findings
            finding = findings[key] = findings.get(key) or _measure(node, residents, device)
            _apply(finding, node)
            # The code of a custom op may have changed by the next run.
            if finding.probe.seconds and getattr(node.call, "namespace", "aten") == "aten":
                outputs = [(size, _name_of(dtype)) for size, dtype in finding.outputs]
                lasting[key] = finding.probe.seconds, finding.probe.workspace, outputs
                is_news |= is_new
    if is_news:
        remember(setting, keys, lasting)


def _name_of(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


class Prober:
    """Remembers what it has measured, for later batches of another shape."""

    def __init__(self) -> None:
        self._findings: dict[str, dict[str, _Finding]] = {}

    def measure(self, trace: Trace, inputs: Sequence[torch.Tensor]) -> None:
        """Give each node its probe. Weights, buffers and random state stay as they are."""
        device = devices.training_device(inputs)
        if device.type == "meta":
            raise ValueError("ops cannot run on the meta device; use capture() to plan the model")
        nodes = trace.forward + trace.backward
        residents = {**dict(zip(trace.inputs, inputs, strict=True)), **trace.constants}
        measured = [node for node in nodes if not node.is_view and (node.outputs or node.writes)]
        setting = devices.kernel_setting(device)
        findings = self._findings.setdefault(setting, {})
        complete = functools.partial(_complete, findings, measured, residents, device, setting)
        meter.where_readable(device, complete)
