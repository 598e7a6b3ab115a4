"""Gives Inductor the stretches of a plan that lie between its heavy ops.

Inductor sees one stretch at a time, so it can neither merge a repeat with its first run nor keep
a tensor longer than the plan does. Each compiled stretch is measured, and is used only if it fits.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from remate._core import Effect, Instruction, InstructionKind, Program
from remate.torch import _ops
from remate.torch._compat import compiler, private
from remate.torch._layout import Layout
from remate.torch._measure import meter
from remate.torch._measure.probe import key_of, stand_in_arguments
from remate.torch._memory import devices
from remate.torch._trace import rewrites
from remate.torch._trace.aliasing import copy_as
from remate.torch._trace.codegen import Fused, write_function
from remate.torch._trace.nodes import Node, Value

aten = torch.ops.aten
Step = list[Instruction]
"""One op of the plan, with the views that it reads and the release that follows it."""

_LEAST_SHARE = 0.001  # a stretch with less of the step's time is not worth compiling
_FUSABLE = {
    *("_to_copy", "clone", "copy_", "cat", "stack", "constant_pad_nd", "fill_", "zeros"),
    *("sum", "mean", "var_mean", "amax", "select_backward", "slice_backward"),
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
    *("nll_loss_forward", "nll_loss_backward", "native_dropout_backward"),
    *("native_layer_norm", "native_group_norm", "_fused_rms_norm"),
    *("native_layer_norm_backward", "native_group_norm_backward", "_fused_rms_norm_backward"),
    *("native_batch_norm", "native_batch_norm_backward", "cudnn_batch_norm_backward"),
    *("gelu", "silu_backward", "hardtanh_backward", "threshold_backward"),
}


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    """Calls the form of batch norm whose schema declares that it changes the statistics."""
    statistics = () if mean is None else (mean, variance)
    return aten._native_batch_norm_legit(x, weight, bias, *statistics, *rest)


def _cudnn_batch_norm(x: Any, *rest: Any) -> Any:
    return *_batch_norm(x, *rest), x.new_empty(0, dtype=torch.uint8)


# The calls that Inductor may fuse besides ATen's usual ones, each with the form that it gets.
_FORMS: dict[Any, Callable[..., Any]] = {
    _ops.filled: _ops.filled,
    copy_as: copy_as,
    rewrites.picked_loss: rewrites.picked_loss,
    rewrites.loss_gradient: rewrites.whole_loss_gradient,
    aten.native_batch_norm.default: _batch_norm,
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
}


def _is_fusable(node: Node) -> bool:
    if node.effect not in (Effect.NONE, Effect.FIRST):
        return False
    if node.is_view or node.call in _FORMS:
        return True
    op: Any = node.call
    is_aten = getattr(op, "namespace", None) == "aten"
    return is_aten and (torch.Tag.pointwise in op.tags or node.kind in _FUSABLE)


@dataclass(frozen=True)
class _Kernel:
    call: Callable[..., Any]
    seconds: float
    peak_bytes: int
    outputs: list[tuple[Layout, int]]
    """Each output's layout, and the size of its storage."""


class _Stretch:
    """Consecutive steps of a plan that may be compiled into one call."""

    def __init__(
        self, steps: Sequence[Step], nodes: Sequence[Node], values: Mapping[int, Value]
    ) -> None:
        self.instructions = list(itertools.chain(*steps))
        self.runs = [each for each in self.instructions if each.kind != InstructionKind.FREE]
        frees = (each for each in self.instructions if each.kind == InstructionKind.FREE)
        freed = dict.fromkeys(slot for each in frees for slot in each.inputs)
        made = dict.fromkeys(slot for each in self.runs for slot in each.outputs)
        read = dict.fromkeys(slot for each in self.runs for slot in each.inputs)
        self.inputs = [slot for slot in read if slot not in made]
        self.outputs = [slot for slot in made if slot not in freed]
        self.freed = [slot for slot in freed if slot not in made]
        self._nodes, self._values = nodes, values

    def key(self) -> Hashable:
        """Returns a key that is equal for stretches that compute the same thing."""
        made = (slot for each in self.runs for slot in each.outputs)
        numbers = {slot: at for at, slot in enumerate(itertools.chain(self.inputs, made))}
        calls = [
            (
                each.kind,
                key_of(self._nodes[each.node]),
                each.repeat and bool(self._nodes[each.node].statistics),
                *map(numbers.get, each.inputs),
            )
            for each in self.runs
        ]
        return *calls, *map(numbers.get, self.outputs)

    def compile(self, residents: Mapping[Value, torch.Tensor], device: torch.device) -> _Kernel:
        own = [self._nodes[each.node] for each in self.runs]
        changed = [value.storage for node in own for value in node.writes + node.statistics]
        inputs = tuple(self._values[slot] for slot in self.inputs)
        # Inductor must not take two inputs for one tensor, so mark them as changed to unshare them.
        changed += [value for value in inputs if value not in residents]
        examples, _ = stand_in_arguments(Node("", None, inputs, writes=changed), residents, 0)
        forms = [replace(node, call=_FORMS.get(node.call, node.call)) for node in self._nodes]
        function = write_function(self.instructions, forms, self.inputs, self.outputs)
        call = compiler.compile_with_inductor(function, list(examples))
        run = functools.partial(call, *examples)
        # The first run tunes the kernels.
        outputs = [(Layout.of(each), each.untyped_storage().nbytes()) for each in run()]
        seconds, peak = min(meter.run_alone(device, run)[1:] for _ in range(3))
        return _Kernel(call, seconds, peak, outputs)

    def is_served_by(self, kernel: _Kernel) -> bool:
        """Whether the kernel's outputs have the layouts that the later ops were measured on."""
        wanted = (self._values[slot] for slot in self.outputs)
        return all(
            (size, layout.dtype) == (value.bytes, value.layout.dtype)
            and (not size or layout.steps_like(value.layout))
            for (layout, size), value in zip(kernel.outputs, wanted, strict=True)
        )


class _Pass:
    """Goes over one program, and replaces each stretch that is faster when compiled."""

    def __init__(
        self,
        kernels: dict[Hashable, _Kernel],
        program: Program,
        nodes: Sequence[Node],
        residents: Mapping[Value, torch.Tensor],
        peak_bytes: int,
    ) -> None:
        self._kernels, self._nodes, self._residents = kernels, nodes, residents
        self._rooms = [peak_bytes - held for held in program.held_bytes]
        self.device = devices.training_device(residents.values())
        instructions = program.instructions
        self._steps = [list(each) for _, each in itertools.groupby(instructions, lambda i: i.step)]
        self._values = dict(enumerate(residents))
        for each in instructions:
            if each.kind == InstructionKind.COPY:
                self._values[each.outputs[0]] = self._values[each.inputs[0]]
            elif each.kind in (InstructionKind.RUN, InstructionKind.CUT):
                self._values.update(zip(each.outputs, nodes[each.node].outputs, strict=True))
        self._least_seconds = _LEAST_SHARE * self._seconds(self._steps)

    def _nodes_of(self, step: Step) -> list[Node]:
        return [self._nodes[each.node] for each in step if each.kind != InstructionKind.FREE]

    def _seconds(self, steps: Sequence[Step]) -> float:
        probes = (self._nodes_of(step)[-1].probe for step in steps)
        return sum(probe.seconds or 0 for probe in probes if probe)

    def _may_fuse(self, step: Step) -> bool:
        return step[0].step < len(self._rooms) and all(map(_is_fusable, self._nodes_of(step)))

    def _fused(self, steps: Sequence[Step]) -> Iterator[Instruction | Fused]:
        stretch, seconds = _Stretch(steps, self._nodes, self._values), self._seconds(steps)
        room = self._rooms[steps[0][0].step]
        is_worthwhile = seconds >= self._least_seconds
        fits = sum(self._values[slot].bytes for slot in stretch.outputs) <= room
        if is_worthwhile and fits:
            key = stretch.key()
            if key not in self._kernels:
                self._kernels[key] = stretch.compile(self._residents, self.device)
            kernel = self._kernels[key]
            fits = kernel.peak_bytes <= room and stretch.is_served_by(kernel)
            if fits and kernel.seconds < seconds:
                yield Fused(kernel.call, stretch.inputs, stretch.outputs, stretch.freed)
                return
        if fits or not is_worthwhile or len(steps) == 1:
            yield from stretch.instructions
            return
        # The plan frees tensors on the way and a kernel cannot, so cut where the plan holds least.
        cut = max(range(1, len(steps)), key=lambda at: self._rooms[steps[at][0].step])
        yield from self._fused(steps[:cut])
        yield from self._fused(steps[cut:])

    def run(self) -> list[Instruction | Fused]:
        result: list[Instruction | Fused] = []
        with private.below_autograd():
            for may_fuse, group in itertools.groupby(self._steps, self._may_fuse):
                steps = list(group)
                result += self._fused(steps) if may_fuse else itertools.chain(*steps)
        return result


class Fuser:
    """Fuses a plan's stretches, and keeps the compiled kernels for other layers and later plans."""

    def __init__(self) -> None:
        self._kernels: dict[Hashable, _Kernel] = {}

    def fuse(
        self,
        program: Program,
        nodes: Sequence[Node],
        residents: Mapping[Value, torch.Tensor],
        peak_bytes: int,
    ) -> list[Instruction | Fused]:
        """Returns the program's instructions with stretches fused, all within `peak_bytes`."""
        work = _Pass(self._kernels, program, nodes, residents, peak_bytes)
        return meter.where_readable(work.device, work.run)
