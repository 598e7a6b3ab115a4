"""One thread's record of a limited model's passes, from the first forward to backward."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from remate.torch import _ops
from remate.torch._compat import private
from remate.torch._tape.cells import Place, View, Watch
from remate.torch._tape.storages import Entry, Storages
from remate.torch._tape.undo import Undo

if TYPE_CHECKING:
    from remate.torch._tape.engine import TapeEngine


@dataclass
class FunctionUse:
    """What the forward of a custom `autograd.Function` took."""

    level_before: int
    peak_bytes: int = 0
    made_bytes: int = 0


@dataclass(eq=False)
class Pass:
    """A call of the model and what follows from it. Autograd's graph keeps it alive."""

    tape: Tape | None
    """None once it has had a backward."""
    undo: Undo | None
    gradient_bytes: int = 0
    """Of the gradients that were there while it ran."""
    levels: list[tuple[int, int]] = field(default_factory=list)
    """The clock, and the most that was held then beside the kept cells."""
    peak_bytes: int = 0
    """The most that was held, with the kept cells."""
    saved: list[weakref.ref[Saved]] = field(default_factory=list)
    layers: dict[int, str] = field(default_factory=dict)
    """This and the following are by the number of an autograd node."""
    functions: dict[int, FunctionUse] = field(default_factory=dict)
    hooked: set[int] = field(default_factory=set)
    retained_bytes: dict[int, int] = field(default_factory=dict)

    @property
    def is_finished(self) -> bool:
        return self.tape is None

    def finish(self) -> None:
        self.tape = self.undo = None


@dataclass(eq=False, slots=True, weakref_slot=True)
class Saved:
    """What autograd keeps in place of a tensor.

    Like the tensor, it shows later writes: some kernels fill what was saved just before they ran.
    """

    tape: Tape
    owner: Pass
    entry: Entry
    claim: object
    place: Place
    watch: Watch | None
    """Autograd checks no versions under hooks, so this does."""
    number: int
    """Of the latest node at the time."""
    stand_in: torch.Tensor | None = None
    """What it unpacks to in a probe, or for code that might write to it."""

    @property
    def view(self) -> View:
        return View(self.entry.cell, self.place)


class Tape:
    def __init__(self, engine: TapeEngine, storages: Storages, device: torch.device) -> None:
        self.engine, self.storages, self.device = engine, storages, device
        self.is_wrapped = False
        """DDP or FSDP runs code of its own around the model's."""
        self.mark = 0
        self.segment = 0
        self.is_abandoned = False
        """An interrupt or a refusal has left it in an unknown state."""
        self._passes: list[weakref.ref[Pass]] = []

    @property
    def passes(self) -> list[Pass]:
        return [owner for each in self._passes if (owner := each()) is not None]

    @property
    def pending(self) -> list[Pass]:
        return [owner for owner in self.passes if not owner.is_finished]

    @property
    def is_open(self) -> bool:
        """Whether a step has begun, and has had no backward yet."""
        return not self.storages.is_resting and bool(self.pending)

    def add_pass(self) -> Pass:
        owner = Pass(self, Undo(self.device))
        self._passes = [*map(weakref.ref, self.passes), weakref.ref(owner)]
        return owner

    def has_made(self, tensors: Iterable[torch.Tensor]) -> bool:
        entries = map(self.storages.find, tensors)
        return any(each and each.owner and not each.is_unrelated for each in entries)

    def is_continued_by(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether a call on these, outside the model, belongs to the step."""
        if not torch.is_grad_enabled():
            is_real = not torch.is_inference_mode_enabled()
            return is_real and bool(self.pending) and self.has_made(tensors)
        weights = self.storages.residents.weights
        learning = (private.storage_id(each) for each in tensors if each.requires_grad)
        return self.has_made(tensors) or (
            self.is_open and any(each in weights for each in learning)
        )

    def save(self, tensor: torch.Tensor, owner: Pass, *, checks_version: bool) -> Saved:
        entry = self.storages.meet(tensor, owner)
        watch = Watch(tensor) if checks_version else None
        number = private.next_backward_number() - 1
        saved = Saved(self, owner, entry, entry.saved.take(), Place.of(tensor), watch, number)
        owner.saved.append(weakref.ref(saved))
        self.storages.loosen(entry)
        return saved

    def hand_over(self, tensors: Iterable[torch.Tensor], owner: Pass) -> None:
        """These leave the recorder's sight."""
        for tensor in tensors:
            if tensor.grad_fn is not None:
                tensor.grad_fn.metadata.setdefault("remate", []).append(owner)
            for part in _ops.dense_parts(tensor):
                if entry := self.storages.find(part):
                    entry.cell.watch = entry.cell.watch or Watch(part)

    def cross_border(self) -> None:
        """A sharded module's weights are there for its own backward only: no repeat may cross."""
        self.storages.advance()
        self.storages.pin_all()
        self.segment += 1

    def abandon(self) -> None:
        self.is_abandoned = True
        self.storages.evict()
        for owner in self.passes:
            owner.finish()
