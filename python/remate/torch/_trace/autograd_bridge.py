"""Connects a planned forward and backward to autograd, for the user's own loop.

Each gradient reaches autograd through a node of its own, as soon as the plan has made it:

    parameter c ---> tap --+
    parameter b ---------> tap --+
    parameter a ---------------> tap ---> outputs

So accumulation and hooks work as they do eagerly, and no second set of gradients piles up.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from remate import _core
from remate._errors import UnsupportedError
from remate.torch._compat import private
from remate.torch._layout import Layout
from remate.torch._memory.loop import modified_in_place, refuse_double_backward
from remate.torch._planning import Planned
from remate.torch._trace.tracing import Tangents


@dataclass(frozen=True)
class Variant:
    """A plan for one region, one set of output gradients and one `Company`."""

    planned: Planned
    lean: tuple[_core.Plan, _core.Graph]
    """The same plan's figures if the caller has let go of the previous pass's outputs."""
    tangents: Tangents
    differentiable: list[bool]
    delivered: frozenset[int]
    """The inputs that get a gradient."""
    order: list[int]
    """All inputs that need a gradient, in the order in which autograd gets them."""
    written: list[int]
    """Inputs that forward changes and also depends on."""
    advanced: list[int]
    """Inputs that are running statistics, which forward updates."""
    generators: list[torch.Generator]
    read_later: list[int]
    """The positions, among the inputs and then the outputs, of tensors that backward may read."""


class Pass:
    """One forward pass and its backward."""

    def __init__(
        self,
        variant: Variant,
        inputs: Sequence[torch.Tensor],
        prepare_replay: Callable[["Pass", Sequence[torch.Tensor], Tangents], Variant],
    ) -> None:
        self.variant = variant
        self._prepare_replay = prepare_replay
        self._inputs: list[torch.Tensor] | None = list(inputs)
        self._running: Generator[Any, Any, Any] | None = None
        self._watched: list[tuple[torch.Tensor, int]] = []
        self._input_versions: list[int] = []
        self._tangents: list[torch.Tensor] | None = None
        self._originals = {
            position: inputs[position].detach().clone() for position in variant.written
        }
        self._random_states = [generator.clone_state() for generator in variant.generators]

    @property
    def is_finished(self) -> bool:
        return self._inputs is None

    def _start(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        planned = self.variant.planned
        self._running = planned.runner([*inputs, *planned.constants])
        with private.below_autograd():
            outputs: list[torch.Tensor] = next(self._running)
        both = inputs + outputs
        self._watched = [(both[at], private.version(both[at])) for at in self.variant.read_later]
        return outputs

    def forward(self) -> list[torch.Tensor]:
        assert self._inputs is not None
        outputs = self._start(self._inputs)
        self._input_versions = [private.version(tensor) for tensor in self._inputs]
        return outputs

    def evict(self) -> None:
        """Frees all that backward needs. If backward comes after all, forward runs again."""
        self._running, self._watched = None, []

    def begin_backward(self, gradients: Sequence[torch.Tensor | None]) -> None:
        refuse_double_backward()
        given = {at: tensor for at, tensor in enumerate(gradients) if tensor is not None}
        layouts = {at: Layout.of(tensor) for at, tensor in given.items()}
        is_intact = all(private.version(tensor) == then for tensor, then in self._watched)
        if self._running is None or not is_intact or not _serves(self.variant.tangents, layouts):
            self._replay(layouts)
        self._tangents = [given[at] for at in self.variant.tangents]
        if not private.backward_keeps_graph():
            self._inputs, self._originals = None, {}
        self._watched = []

    def _replay(self, layouts: Tangents) -> None:
        """Run forward again as it ran then, with no effect on buffers or random state."""
        if self._inputs is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time: pass retain_graph=True to "
                "the first backward"
            )
        for position, then in enumerate(self._input_versions):
            is_copied = position in self._originals or position in self.variant.advanced
            if not is_copied and private.version(self._inputs[position]) != then:
                raise modified_in_place(self._inputs[position].shape)
        self.evict()
        self.variant = self._prepare_replay(self, self._inputs, layouts)
        inputs = list(self._inputs)
        for position in (*self.variant.written, *self.variant.advanced):
            inputs[position] = self._originals.get(position, inputs[position]).detach().clone()
        generators = self.variant.generators
        present = [generator.clone_state() for generator in generators]
        _set_states(generators, self._random_states)
        try:
            self._start(inputs)
        finally:
            _set_states(generators, present)

    def next_gradient(self, position: int) -> torch.Tensor | None:
        if position not in self.variant.delivered:
            return None
        if self._running is None:
            raise UnsupportedError("the model ran forward again in the middle of its own backward")
        tangents, self._tangents = self._tangents, None
        with private.below_autograd():
            gradient: torch.Tensor = self._running.send(tangents)
        return gradient

    def end_backward(self) -> None:
        self._tangents = None
        self.evict()


def _serves(planned: Tangents, actual: Tangents) -> bool:
    return planned.keys() == actual.keys() and all(
        layout.steps_like(planned[at]) for at, layout in actual.items()
    )


def _set_states(generators: Sequence[torch.Generator], states: Sequence[torch.Generator]) -> None:
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state.get_state())


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: Pass, position: int, source: torch.Tensor, _link: Any) -> Any:
        ctx.owner, ctx.position = owner, position
        ctx.set_materialize_grads(False)
        return source.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        return None, None, ctx.owner.next_gradient(ctx.position), None


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: Pass, _link: Any) -> Any:
        ctx.owner = owner
        ctx.set_materialize_grads(False)
        # Detached, because the plan holds these, and autograd holds the plan.
        outputs = [output.detach() for output in owner.forward()]
        pairs = zip(outputs, owner.variant.differentiable, strict=True)
        ctx.mark_non_differentiable(*(output for output, has_gradient in pairs if not has_gradient))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        ctx.owner.begin_backward(gradients)
        private.after_backward(ctx.owner.end_backward)
        return None, None


def run_forward(owner: Pass, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    link = None
    for position in reversed(owner.variant.order):
        link = _Tap.apply(owner, position, inputs[position], link)
    outputs: Sequence[torch.Tensor] = _Outputs.apply(owner, link)
    return outputs
