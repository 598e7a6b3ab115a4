"""One thread's record of a limited model's passes. The core keeps the record itself."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from remate import _core
from remate.torch._compat import private
from remate.torch._memory import devices
from remate.torch._tape.undo import Undo

if TYPE_CHECKING:
    from remate.torch._tape.engine import TapeEngine


@dataclass
class Segment:
    """The autograd nodes and bytes of a model's own checkpoint that the plan did not replace."""

    nodes: range
    bytes_before: int
    made_bytes: int = 0


class Pass(_core.Pass):
    """A call of the model and what follows from it. Autograd's graph keeps it alive."""

    def __init__(self, tape: Tape, gradient_bytes: int) -> None:
        super().__init__(tape, gradient_bytes)
        self.tape: Tape | None = tape
        """None once the pass has had a backward."""
        self.undo: Undo | None = Undo(tape.device)
        self.hooked: set[int] = set()
        """The numbers of the nodes with a user's hook. `retained_bytes` has such keys too."""
        self.retained_bytes: dict[int, int] = {}
        self.segments: list[Segment] = []

    def finish(self) -> None:
        self.is_finished = True
        self.tape = self.undo = None
        self.drop_copies()

    def take_back(self) -> None:
        """Restores the buffers and the random state from before this pass."""
        if self.undo:
            self.restore_buffers()
            self.undo.apply()


class Tape(_core.Tape):
    def __init__(self, engine: TapeEngine, device: torch.device) -> None:
        super().__init__(engine.experience, devices.rounding(device))
        self.engine, self.device = engine, device
        self.is_wrapped = False
        """Whether DDP or FSDP runs code of its own around the model's."""
        self.is_sharded = False
        self.batch_shapes: list[torch.Size] = []
        self._passes: list[weakref.ref[Pass]] = []

    @property
    def passes(self) -> list[Pass]:
        return [owner for each in self._passes if (owner := each()) is not None]

    @property
    def passes_of_step(self) -> list[Pass]:
        return [owner for owner in self.passes if owner.step == self.step]

    @property
    def pending(self) -> list[Pass]:
        return [owner for owner in self.passes if not owner.is_finished]

    @property
    def is_open(self) -> bool:
        """Whether a step has begun, and has had no backward yet."""
        return not self.is_resting and bool(self.pending)

    def add_pass(self, gradient_bytes: int = 0) -> Pass:
        owner = Pass(self, gradient_bytes)
        self._passes = [*map(weakref.ref, self.passes), weakref.ref(owner)]
        return owner

    def has_history_of(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether any of the tensors has an autograd node that was made in this step."""
        nodes = (each.grad_fn for each in tensors)
        return any(private.number_of(node) >= self.first_node for node in nodes if node is not None)

    def is_source_of(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether a tensor comes from this tape. For an unrecorded one, its autograd node tells."""
        if self.has_made(tensors):
            return True
        return self.has_history_of(tensors) and (self.is_open or self.has_saved)

    def is_continued_by(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether a call on these tensors, outside the model, belongs to the step."""
        if not torch.is_grad_enabled():
            is_real = not torch.is_inference_mode_enabled()
            return is_real and bool(self.pending) and self.is_source_of(tensors)
        return self.is_source_of(tensors) or (self.is_open and self.has_learning_weight(tensors))

    def hand_over(self, tensors: Sequence[torch.Tensor], owner: Pass) -> None:
        """Ties tensors that go to the user's code to their pass, and watches them for writes."""
        for tensor in tensors:
            if tensor.grad_fn is not None:
                private.attach(tensor.grad_fn, owner)
        self.watch(tensors)

    def take_back(self, passes: list[Pass]) -> None:
        """Undoes a refused step: the first of `passes`, and every pass after it."""
        every = self.passes
        for owner in reversed(every[every.index(passes[0]) :] if passes else []):
            owner.take_back()
        self.abandon()

    def abandon(self) -> None:
        """Gives the tape up, since an interrupt or a refusal has left it in an unknown state."""
        self.stop()
        for owner in self.passes:
            owner.finish()
