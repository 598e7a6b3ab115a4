"""Finds an autograd node's cost by running it alone, or guesses the cost until the node has run."""

import contextlib
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from remate import _core
from remate.torch import _ops
from remate.torch._compat import kernels, private
from remate.torch._layout import Layout
from remate.torch._measure.calls import measure, tick, time_again
from remate.torch._memory import devices
from remate.torch._tape.costs import Cost, Costs, Gradient
from remate.torch._tape.rows import loss
from remate.torch._tape.tape import Tape

# Python nodes that pass their gradients on unchanged. What their hooks hold is counted elsewhere.
_PASS_THROUGH = ("BackwardHookFunction", "RegisterPostBackwardFunction", "_DDPSink", "_PassOn")
_PROBE_TICKS = 3  # the extra time, in ticks, of calling a node from Python
_TILES_IN_A_PROBE = 4
REENTRANT = "CheckpointFunctionBackward"

_contiguous = functools.lru_cache(4096)(Layout.contiguous)


def gradient_layout(edge: tuple[Any, int], device: torch.device) -> Layout:
    return _contiguous(*private.input_shapes(edge[0])[edge[1]], device)


@dataclass
class Task:
    """One run of an autograd node: the gradients that it gets and makes, and what it saved."""

    node: Any
    given: Sequence[Layout | None]
    saved: Sequence[_core.Saved]
    others: Sequence[Any]
    """What the node saved outside the tape: tensors, or whatever the user's hooks packed."""
    wanted: Sequence[Layout | None]
    forward: Sequence[_core.FunctionUse]
    layer: str
    is_in_checkpoint: bool

    @property
    def kind(self) -> tuple[str, str]:
        return private.function_name(self.node), self.layer

    @property
    def input_sizes(self) -> list[int]:
        layouts = [*filter(None, self.given), *(each.layout for each in self.saved)]
        others = (_ops.bytes_of(each) for each in self.others if isinstance(each, torch.Tensor))
        return [*others, *(layout.bytes for layout in layouts)]

    @property
    def sizes(self) -> tuple[int, ...]:
        """The bytes of each tensor that the node reads or makes."""
        return *self.input_sizes, *(layout.bytes for layout in self.wanted if layout)

    @property
    def input_bytes(self) -> int:
        return sum(self.input_sizes)

    @property
    def output_bytes(self) -> int:
        return sum(layout.bytes for layout in self.wanted if layout)


def assume(task: Task) -> Cost:
    """Returns a cost from the layouts alone: the gradients' bytes, but no time or workspace."""
    name, given, wanted = task.node.name(), task.given, task.wanted
    if name.startswith(_PASS_THROUGH) and len(given) == len(wanted):
        pairs = enumerate(zip(given, wanted, strict=True))
        same = [
            Gradient(layout, 0, at) if layout and asked else None for at, (layout, asked) in pairs
        ]
        return Cost(0, 0, 0, same)
    gradients = [
        Gradient(layout, layout.bytes, len(given) + at) if layout else None
        for at, layout in enumerate(wanted)
    ]
    return Cost(0, task.output_bytes, 0, gradients)


def _first_guess(task: Task) -> int:
    """Guesses a workspace, as if backward remade forward's temporaries and their gradients."""
    made = sum(use.made_bytes for use in task.forward) if task.node.name() == REENTRANT else 0
    peak = max((use.peak_bytes for use in task.forward), default=0)
    return task.input_bytes + task.output_bytes + made + 2 * peak


def _describe(tensor: object) -> object:
    """Describes a saved object by all that a node's cost depends on."""
    if not isinstance(tensor, torch.Tensor):
        return type(tensor).__name__
    if _ops.is_plain(tensor):
        return Layout.of(tensor)
    return type(tensor), tensor.dtype, *(each.shape for each in _ops.dense_parts(tensor))


def _as_engine_would(node: Any, inputs: list[Any], wanted: Sequence[Layout | None]) -> list[Any]:
    def fit(raw: torch.Tensor, layout: Layout) -> torch.Tensor:
        is_right = tuple(raw.shape) == layout.shape
        return (raw if is_right else raw.sum_to_size(layout.shape)).to(layout.dtype)

    with private.below_autograd():
        results = node(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        pairs = zip(results, wanted, strict=True)
        return [None if raw is None or not layout else fit(raw, layout) for raw, layout in pairs]


def describe_gradients(inputs: list[Any], outputs: list[Any]) -> list[Gradient | None]:
    numbers: dict[int, int] = {}
    found: list[Gradient | None] = []
    for number, tensor in enumerate(inputs + outputs):
        if tensor is None:
            found.append(None)
        elif _ops.is_plain(tensor):
            storage = numbers.setdefault(private.storage_id(tensor), number)
            size, steps = tensor.untyped_storage().nbytes(), tensor.is_conj() + tensor.is_neg()
            found.append(Gradient(Layout.of(tensor), size, storage, steps))
        else:
            layout = Layout.contiguous(tensor.shape, tensor.dtype, tensor.device)
            found.append(Gradient(layout, _ops.bytes_of(tensor), number))
    return found[len(inputs) :]


class NodeProber:
    """Finds autograd nodes' costs. A probe fires no hook and changes no tensor or generator."""

    def __init__(self, costs: Costs, tape: Tape, forward_peak: int) -> None:
        """`forward_peak` is the most that running forward again adds to the memory held now."""
        self._costs, self._tape, self._forward_peak = costs, tape, forward_peak
        self._settings = kernels.settings()
        self._offload = tape.engine.loop.offload
        self.has_wild_guess = False

    def __call__(self, task: Task) -> Cost:
        name = task.node.name()
        if name.startswith(_PASS_THROUGH) and len(task.given) == len(task.wanted):
            return assume(task)
        saved = (*(each.layout for each in task.saved), *map(_describe, task.others))
        key: Hashable = name, (*task.given,), saved, (*task.wanted,), self._settings
        if name == loss.NODE_NAME:
            key = key, task.node.tiling.key
            return self._costs.find(key) or self._costs.remember(key, self._by_tile(task), name, 0)
        is_hooked = not all(isinstance(each, torch.Tensor) for each in task.others)
        if is_hooked or private.runs_foreign_code(task.node):
            key = key, task.kind, *((use.peak_bytes, use.made_bytes) for use in task.forward)
            return self._costs.find(key) or self._guess(task, key)
        if cost := self._costs.find(key):
            return cost
        if cost := self._measure(task):
            return self._costs.remember(key, cost, name, task.input_bytes + task.output_bytes)
        return self._guess(task, key)

    def _by_tile(self, task: Task) -> Cost:
        """Scales up one tile's cost, and adds the forward tiles' time, which the tape never saw."""
        tiling, logits, device = task.node.tiling, task.saved[0].layout, self._tape.device
        rows = min(tiling.rows, logits.shape[0])

        def zeros(layout: Layout) -> torch.Tensor:
            return torch.zeros(rows, *layout.shape[1:], dtype=layout.dtype, device=device)

        self._tape.make_room((2 * len(task.given) + _TILES_IN_A_PROBE) * tiling.tile_bytes)
        kept = torch.ones(rows, dtype=torch.bool, device=device)
        inputs = zeros(logits), torch.zeros_like(kept, dtype=torch.int64), kept
        given = [layout and zeros(layout) for layout in task.given]
        with private.below_autograd():
            peak = measure(device, tiling.gradient, (inputs, given), None)[2]
            seconds = time_again(device, tiling.gradient, (inputs, given), None)[1]
            seconds += time_again(device, tiling.losses, inputs, None)[1]
        seconds *= logits.shape[0] / rows
        return Cost(seconds, peak + logits.bytes, peak, assume(task).gradients)

    def _guess(self, task: Task, key: Hashable) -> Cost:
        guess = self._costs.guess_workspace(task.kind, task.sizes)
        self.has_wild_guess |= guess is None
        return assume(task)._replace(
            guess=1 + (_first_guess(task) if guess is None else guess), key=key
        )

    def _measure(self, task: Task) -> Cost | None:
        """Probes a node, with zeros for dropped floats. Indices, masks and seeds are recomputed.

        An invalid index would destroy a GPU's context. A kernel that rejects zeros as floats only
        raises, and is then given the real values. Returns None if the node still fails.
        """
        every = [each for each in task.saved if each.missing_bytes]
        missing_bytes = sum({each.cell: each.missing_bytes for each in every}.values())
        discrete = [each for each in every if not _ops.is_continuous(each.layout.dtype)]
        # Under FSDP nothing can be recomputed now, since the weights are not gathered.
        choices = [[]] if self._tape.is_sharded else [discrete, every]
        if _core.aten_rule(task.node.name().lower()).has_erratic_workspace:
            self._tape.make_all_room()
        for real in choices:
            size = missing_bytes + (self._forward_peak if real else 0)
            size += sum(layout.bytes for layout in task.given if layout)
            size += self._costs.guess_peak(task.node.name(), task.input_bytes, task.output_bytes)
            # Offloaded weights are loaded for the probe, so they need room too.
            self._tape.make_room(size + (task.input_bytes if self._offload else 0))
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                return self._probe(task, real)
        return None

    def _probe(self, task: Task, real: Sequence[_core.Saved]) -> Cost:
        device = self._tape.device
        try:
            _core.lend_stand_ins(task.saved, real)
            inputs = [layout.zeros() if layout else None for layout in task.given]
            call = device, _as_engine_would, (task.node, inputs, task.wanted), None
            with devices.forked_random_state(device):
                outputs, seconds, peak = measure(*call)
                gradients = describe_gradients(inputs, outputs)
                del outputs
                _, again, later_peak = time_again(*call)
        finally:
            for saved in task.saved:
                saved.drop_stand_in()
            if self._offload is not None:
                self._offload.offloader.sweep()
        # On a GPU the first run may try out algorithms in whatever is free.
        peak = later_peak or peak
        seconds = max(tick(device), min(seconds, again) - _PROBE_TICKS * tick(device))
        made = {each.storage: each.bytes for each in gradients if each}
        made_bytes = sum(size for number, size in made.items() if number >= len(inputs))
        return Cost(seconds, peak, max(0, peak - made_bytes), gradients)
