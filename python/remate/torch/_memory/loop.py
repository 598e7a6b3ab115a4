"""What the user's training loop holds beside the pass that is being planned."""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from remate import _core
from remate._errors import UnsupportedError
from remate.torch import _ops
from remate.torch._compat import distributed, private
from remate.torch._layout import Layout
from remate.torch._memory import optimizers
from remate.torch._planning import OutlinePlanner

FEW_OUTPUTS = 4
"""A model that returns more returns a cache or hidden states, which the loss does not use."""


class AnyPass(Protocol):
    @property
    def is_finished(self) -> bool: ...

    def evict(self) -> None: ...


@dataclass(frozen=True)
class Company:
    """What other passes have left in memory."""

    has_gradients: bool
    passes: int
    """Those that may still get a backward. Each keeps its batch, outputs and their gradients."""
    is_second: bool = False
    """A later pass has had its backward, and autograd may be holding its gradients."""
    is_replay: bool = False
    """Forward runs again, while the caller holds the outputs of its first run."""

    @property
    def keeps_gradients(self) -> bool:
        """A new gradient stays, unless it is added to an old one at once."""
        return not self.is_second and (self.passes > 0 or not self.has_gradients)

    def covers(self, later: "Company") -> bool:
        """Whether a plan for this one holds, since gradients have at most been cleared."""
        return (
            not later.is_second
            and later.passes <= self.passes
            and (self.has_gradients or not later.has_gradients)
        )


@dataclass(frozen=True)
class CrossEntropy:
    """What that loss takes on the outputs that get a gradient."""

    copy_bytes: int
    """It holds three such: the log-probabilities, their gradient and the output's gradient."""
    label_bytes: int

    @staticmethod
    def on(tangents: Iterable[Layout], reserve: int | None) -> "CrossEntropy":
        """Nothing, if the user has given a reserve instead."""
        copy_bytes = label_bytes = 0
        for layout in (each for each in tangents if each.shape and reserve is None):
            count = math.prod(layout.shape)
            classes = layout.shape[1 if len(layout.shape) > 3 else -1]
            copy_bytes += count * max(4, layout.dtype.itemsize)  # autocast computes it in float32
            label_bytes += 8 * count // max(1, classes)
        return CrossEntropy(copy_bytes, label_bytes)


@dataclass(frozen=True)
class Surroundings:
    held: list[torch.Tensor]
    """Weights and buffers."""
    set_aside: dict[str, int]
    footprint: optimizers.Footprint
    owned_bytes: int
    """The optimizer state and gradients that exist now."""

    @property
    def step_workspace(self) -> int:
        return self.footprint.workspace


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise UnsupportedError("Remate cannot differentiate twice (create_graph=True)")


def modified_in_place(shape: Sequence[int]) -> RuntimeError:
    return RuntimeError(
        "a weight, input or output that backward needs was modified by an inplace operation "
        f"after the forward pass (its shape is {tuple(shape)})"
    )


def _bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(map(_ops.bytes_of, {id(tensor): tensor for tensor in tensors}.values()))


class Loop:
    def __init__(
        self,
        model: torch.nn.Module,
        planner: OutlinePlanner,
        optimizer: Optimizer | str,
        reserve: int | None,
    ) -> None:
        self._model, self.planner, self.reserve = weakref.ref(model), planner, reserve
        self.latest: tuple[_core.Plan, _core.Graph] | None = None
        self._optimizer = optimizer
        self._footprints: dict[Any, optimizers.Footprint] = {}
        self._pending: weakref.ref[AnyPass] | None = None
        self._living: list[weakref.ref[AnyPass]] = []
        self._bucket_bytes = 0

    @property
    def is_alive(self) -> bool:
        return self._model() is not None

    @property
    def model(self) -> torch.nn.Module:
        model = self._model()
        if model is None:
            raise UnsupportedError("the limited model was deleted before its backward")
        return model

    def _company(self, inputs: Sequence[torch.Tensor], owner: AnyPass | None = None) -> Company:
        pending = self._pending() if self._pending else None
        if pending is not None and pending is not owner:
            pending.evict()  # the budget has room for one pass's activations
        tensors = (*inputs, *self.model.parameters())
        has_gradients = any(tensor.is_leaf and tensor.grad is not None for tensor in tensors)
        living = [other for each in self._living if (other := each()) and not other.is_finished]
        self._living = list(map(weakref.ref, living))
        count = sum(other is not owner for other in living)
        # Rounded up to a power of two, so that a growing number needs few plans.
        passes = count and 1 << (count - 1).bit_length()
        is_replay = owner is not None
        return Company(has_gradients, passes, is_replay and pending is not owner, is_replay)

    def note_ddp(self) -> bool:
        """During forward, when DDP can be seen. Returns whether the model is in it."""
        self._bucket_bytes = distributed.bucket_bytes(self.model)
        return bool(self._bucket_bytes)

    def begin_pass(self, inputs: Sequence[torch.Tensor]) -> Company:
        self.note_ddp()
        return self._company(inputs)

    def add_pass(self, owner: AnyPass) -> None:
        self._pending = weakref.ref(owner)
        self._living.append(self._pending)

    def resume_pass(self, owner: AnyPass, inputs: Sequence[torch.Tensor]) -> Company:
        """At the start of its backward."""
        return self._company(inputs, owner)

    def fetched_batches(self) -> int:
        """Beside the one in hand. A trainer's loader is one ahead, to learn when the data ends."""
        return int(private.is_in_accelerate_loop() or private.is_lightning_module(self.model))

    def settings(self) -> tuple[Any, ...]:
        """Changes whenever the surroundings might, for the same company."""
        given = self._optimizer
        settings = given if isinstance(given, str) else optimizers.settings_of(given)
        return settings, self._bucket_bytes

    def state_count(self) -> int:
        """How many parameters the optimizer has state for."""
        return 0 if isinstance(self._optimizer, str) else len(self._optimizer.state)

    def surroundings(self, company: Company, leaves: Sequence[torch.Tensor]) -> Surroundings:
        """The plan itself counts the gradients of `leaves`, if the company keeps them."""
        parameters = distributed.stored_parameters(self.model)
        optimizer = None if isinstance(self._optimizer, str) else self._optimizer
        stepped = [] if optimizer is None else optimizers.parameters_of(optimizer)
        distinct = {id(each): each for each in (*parameters, *stepped)}.values()
        weights = [each for each in distinct if not is_lazy(each)]
        buffers = [each for each in self.model.buffers() if not is_lazy(each)]
        trainable = [each for each in weights if each.requires_grad]
        key = self.settings(), tuple((id(each), each.shape, each.dtype) for each in trainable)
        if key not in self._footprints:
            sized = optimizers.given_or_named(self._optimizer, parameters)
            self._footprints[key] = optimizers.footprint(sized, trainable)
        footprint = self._footprints[key]

        # Another module's gradients come in the same backward, and FSDP makes those of its shards.
        own = set(map(id, leaves if distributed.has_shards(self.model) else (*parameters, *leaves)))
        unplanned = _bytes_of(each for each in trainable if id(each) not in own)
        sets = company.has_gradients + company.is_second
        whole = _bytes_of((*trainable, *leaves))
        state_now = optimizers.state_bytes_of(optimizer, list(optimizer.state)) if optimizer else 0
        gradients_now = _bytes_of(each.grad for each in weights if each.grad is not None)
        return Surroundings(
            held=[*map(private.local_part, weights), *buffers],
            set_aside={
                "optimizer state": max(state_now, footprint.state_bytes),
                "earlier gradients": max(sets * whole, unplanned),
                "reserve": self.reserve or 0,
                "DDP's buckets": self._bucket_bytes,
                "FSDP's gathered shards": distributed.gathered_bytes(self.model),
            },
            footprint=footprint,
            owned_bytes=state_now + gradients_now,
        )
