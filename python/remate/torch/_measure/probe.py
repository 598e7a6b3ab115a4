"""Measures each distinct op alone: its time and its workspace."""

import contextlib
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from remate._core import Phase
from remate._probing import Probe, assume_probe, recall, remember
from remate.torch._compat import private
from remate.torch._layout import Layout
from remate.torch._measure import meter
from remate.torch._memory import devices
from remate.torch._trace.nodes import Node, Trace, Value
from remate.torch._trace.region import InexactError

_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")  # an integer divisor must not be zero


def key_of(node: Node) -> str:
    """Describes a node's call and layouts in a string that is the same in every process."""
    described = private.tree_map_only(Value, lambda value: value.layout, (node.args, node.kwargs))
    name = node.call if hasattr(node.call, "namespace") else getattr(node.call, "__name__", "")
    return re.sub(r" at 0x\w+", "", f"{name} {described} {len(node.reusable)}")


def _touched_bytes(node: Node) -> int:
    return sum(value.layout.bytes for value in (*node.inputs, *node.outputs))


def lendable(
    residents: Mapping[Value, torch.Tensor], nodes: Sequence[Node]
) -> dict[Value, torch.Tensor]:
    """The residents that a probe may borrow. Indices may be invalid until the step changes them."""
    written = {value.storage for node in nodes for value in node.writes}
    return {
        value: tensor
        for value, tensor in residents.items()
        if tensor.is_floating_point() or value not in written
    }


def stand_in_arguments(node: Node, residents: Mapping[Value, torch.Tensor], filler: int) -> Any:
    """Makes a probe's arguments, borrowing or sharing them so as to hold no more than a plan."""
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

    arguments = private.tree_map_only(Value, make, (node.args, node.kwargs))
    return private.tree_map_only(torch.Generator, torch.Generator.clone_state, arguments)


class _Output(NamedTuple):
    """What a kernel really returns, which may differ from what its fake one does."""

    size: int
    dtype: str
    strides: Sequence[int]
    is_on_host: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "_Output":
        dtype = str(tensor.dtype).removeprefix("torch.")
        return _Output(tensor.untyped_storage().nbytes(), dtype, tensor.stride(), tensor.is_cpu)


@dataclass(frozen=True)
class _Finding:
    probe: Probe
    outputs: Sequence[_Output | None] = ()
    """An entry is None if the kernel leaves that output undefined."""


def _run(node: Node, arguments: Any, device: torch.device) -> _Finding:
    assert node.call is not None
    args, kwargs = arguments
    call, reused_bytes = node.call, 0
    if node.overwrite and node.reusable:  # the budget may have no room for a separate output
        spent = args[node.args.index(node.reusable[0])]
        call, reused_bytes = functools.partial(node.overwrite, spent), node.outputs[0].bytes
    result, seconds, peak = meter.run_alone(device, functools.partial(call, *args, **kwargs))
    results = [result] if node.positions is None else [result[at] for at in node.positions]
    outputs = [None if each is None else _Output.of(each) for each in results[: len(node.outputs)]]
    workspace = max(0, peak + reused_bytes - sum(each.size for each in outputs if each))
    return _Finding(Probe(seconds, workspace), outputs)


def _obstacle(node: Node, device: torch.device, guessed: set[Value]) -> str | None:
    """Says why the op must not run on made-up values. `guessed` are outputs of unprobed ops."""
    if getattr(node.call, "namespace", "aten") != "aten":
        return "another library's op may have side effects"
    if not node.is_known and device.type != "cpu":
        # The CPU's kernels raise an exception. A GPU's trip an assertion that ends the context.
        return "made-up values may be invalid for it"
    if device.type != "cpu" and not guessed.isdisjoint(node.inputs):
        # A guessed input may belong on the host, where reading a GPU pointer would crash.
        return "its forward op could not be measured"
    if _touched_bytes(node) > devices.free_bytes(device):
        return "it alone needs more memory than is free"
    return None


def _fillers(node: Node) -> tuple[int, ...]:
    """The values to try in a probe's inputs. Zero is a valid index, and one a valid divisor."""
    if not node.is_known:
        return 0, 1
    return (1,) if node.kind.rstrip("_") in _DIVISIONS else (0,)


def _measure(
    node: Node, residents: Mapping[Value, torch.Tensor], device: torch.device, guessed: set[Value]
) -> _Finding:
    reason = _obstacle(node, device, guessed)
    for filler in () if reason else _fillers(node):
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
    return _Finding(assume_probe(_name_of(node), _touched_bytes(node), reason))


def _name_of(node: Node) -> str:
    return f"{node.kind} in {node.layer or 'the model'}"


def _apply(finding: _Finding, node: Node) -> list[Value]:
    """Corrects the node's outputs, and returns those whose strides or type were wrong."""
    node.probe = finding.probe
    wrong = []
    for value, real in zip(node.outputs, finding.outputs, strict=False):
        value.bytes = real.size if real else 0
        if real is None:
            continue
        fake = value.layout
        # Attention on a GPU returns its Philox seed on the host, and its backward reads it there.
        device = torch.device("cpu") if real.is_on_host else fake.device
        value.layout = replace(fake, dtype=getattr(torch, real.dtype), device=device)
        is_comparable = real.size and fake.bytes and len(real.strides) == len(fake.strides)
        is_moved = is_comparable and not fake.steps_like(replace(fake, strides=(*real.strides,)))
        if is_moved or value.layout.dtype != fake.dtype:
            wrong.append(value)
    return wrong


def _check_unseen(wrong: Collection[Value], trace: Trace) -> None:
    """Raises if a value with a wrong fake layout is visible to the model's code or to autograd.

    Code that sees another layout makes other calls: `reshape` copies, or autograd casts. Only what
    a kernel saves for its own backward kernel, such as a norm's mean, is invisible.
    """
    nodes = trace.forward + trace.backward
    seen = {*trace.outputs, *trace.gradients.values()}
    for node in nodes:
        seen.update(node.outputs[:1] if node.phase == Phase.FORWARD else node.outputs)
        if node.phase == Phase.FORWARD or "backward" not in node.kind:
            seen.update(node.inputs)
    for node in nodes:
        if any(value in wrong and value in seen for value in node.outputs):
            raise InexactError(f"{_name_of(node)} has another layout on fake tensors")


def _complete(
    findings: dict[str, _Finding],
    nodes: Sequence[Node],
    residents: Mapping[Value, torch.Tensor],
    device: torch.device,
    setting: str,
) -> list[Value]:
    """Give the nodes their probes: known ones, cached ones, or else new ones.

    Returns the values whose fake layouts were wrong.
    """
    keys = list(map(key_of, nodes))
    recalled = {} if findings.keys() >= set(keys) else recall((setting, _Output._fields), keys)
    for key, (seconds, workspace, outputs) in recalled.items():
        typed = [each and _Output(*each) for each in outputs]
        findings.setdefault(key, _Finding(Probe(seconds, workspace), typed))
    lasting, is_news, wrong = {}, False, []
    guessed: set[Value] = set()
    drawn_on = {(node.outputs + node.writes)[0].layout.device for node in nodes if node.draws}
    with private.below_autograd(), contextlib.ExitStack() as forks:
        for each in drawn_on | {device}:
            forks.enter_context(devices.forked_random_state(each))
        for node in nodes:
            key = key_of(node)  # not from `keys`: a finding may have corrected an input's type
            is_new = key not in findings
            finding = findings.get(key) or _measure(node, residents, device, guessed)
            findings[key] = finding
            guessed.update(() if finding.outputs else node.outputs[1:])
            wrong += _apply(finding, node)
            if finding.probe.seconds:
                lasting[key] = finding.probe.seconds, finding.probe.workspace, finding.outputs
                is_news |= is_new
    if is_news:
        remember((setting, _Output._fields), keys, lasting)
    return wrong


class Prober:
    """Probes a trace's ops, and remembers the findings for later batches of another shape."""

    def __init__(self) -> None:
        self._findings: dict[str, dict[str, _Finding]] = {}

    def measure(self, trace: Trace, inputs: Sequence[torch.Tensor]) -> None:
        """Give each node its probe. Weights, buffers and random state stay as they are."""
        device = devices.training_device(inputs)
        if device.type == "meta":
            raise ValueError("ops cannot run on the meta device; use capture() to plan the model")
        nodes = trace.forward + trace.backward
        residents = lendable(dict(zip(trace.inputs, inputs, strict=True)) | trace.constants, nodes)
        measured = [node for node in nodes if not node.is_view and (node.outputs or node.writes)]
        setting = devices.kernel_setting(device)
        findings = self._findings.setdefault(setting, {})
        complete = functools.partial(_complete, findings, measured, residents, device, setting)
        wrong = meter.where_readable(device, complete)
        if wrong and trace.is_strict:
            _check_unseen(set(wrong), trace)
