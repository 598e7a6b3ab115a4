"""What the user's training loop holds beside the pass that is being planned."""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from remate import _core
from remate._errors import BudgetError, UnsupportedError
from remate.torch import _ops
from remate.torch._compat import distributed, modes, private
from remate.torch._layout import Layout
from remate.torch._memory import devices, optimizers
from remate.torch._memory.loaders import Fetched
from remate.torch._memory.offload.offload import Offload
from remate.torch._memory.stepping import Stepping
from remate.torch._planning import OutlinePlanner, distinct_bytes

_Module = TypeVar("_Module", bound=torch.nn.Module)
FEW_OUTPUTS = 4
"""With more outputs than this, some are taken for a cache or hidden states that no loss uses."""


class AnyPass(Protocol):
    @property
    def is_finished(self) -> bool: ...

    def evict(self) -> None: ...


@dataclass(frozen=True)
class Company:
    """What a pass shares the memory with: the gradients and outputs that other passes have left."""

    has_gradients: bool
    passes: int
    """How many may still get a backward. Each keeps its batch, outputs and their gradients."""
    is_second: bool = False
    """Whether a later pass has had its backward, so that autograd may be holding its gradients."""
    is_replay: bool = False
    """Whether forward is running again, while the caller holds the outputs of its first run."""

    @property
    def keeps_gradients(self) -> bool:
        """Whether new gradients stay in memory, instead of being added to old ones at once."""
        return not self.is_second and (self.passes > 0 or not self.has_gradients)


@dataclass(frozen=True)
class CrossEntropy:
    """The memory of a cross-entropy on a trace's outputs. Plans leave any loss at least that."""

    copy_bytes: int
    """The size of each of three tensors: log-probabilities, their gradient and the output's."""
    label_bytes: int

    @staticmethod
    def on(tangents: Iterable[Layout]) -> "CrossEntropy":
        copy_bytes = label_bytes = 0
        for layout in (each for each in tangents if each.shape):
            count = math.prod(layout.shape)
            classes = layout.shape[1 if len(layout.shape) > 3 else -1]
            copy_bytes += count * max(4, layout.dtype.itemsize)  # autocast computes it in float32
            label_bytes += 8 * count // max(1, classes)
        return CrossEntropy(copy_bytes, label_bytes)


@dataclass(frozen=True)
class Surroundings:
    """The memory that the loop holds around a pass, such as weights and optimizer state."""

    held: list[torch.Tensor]
    """Weights and buffers."""
    set_aside: dict[str, int]
    footprint: optimizers.Footprint
    owned_bytes: int
    """The optimizer state and gradients that exist now."""

    def resident_bytes(self) -> dict[str, int]:
        """The resident bytes by name. A trained weight's rounding counts again for its gradient."""
        rounded = [*self.held, *(each for each in self.held if each.requires_grad)]
        rounding = {"the allocator's rounding": devices.rounding_bytes(rounded)}
        return {"weights": distinct_bytes(self.held), **rounding, **self.set_aside}

    @property
    def step_workspace(self) -> int:
        return self.footprint.workspace


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise UnsupportedError(
            "a compiled model cannot be differentiated twice (create_graph=True): use "
            'backend="eager", without torch.compile'
        )


def modified_in_place(shape: Sequence[int]) -> RuntimeError:
    return RuntimeError(
        "a weight, input or output that backward needs was modified by an inplace operation "
        f"after the forward pass (its shape is {tuple(shape)})"
    )


def _bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(map(_ops.bytes_of, {id(tensor): tensor for tensor in tensors}.values()))


class Models(torch.nn.Module):
    """Several models under one budget, as one module. It keeps none of them alive."""

    def __init__(self, members: Sequence[torch.nn.Module]) -> None:
        super().__init__()
        numbered = {str(number): member for number, member in enumerate(members)}
        private.set_children(self, weakref.WeakValueDictionary(numbered))


def _living(references: Iterable[weakref.ref[_Module]]) -> list[_Module]:
    return [each for reference in references if (each := reference()) is not None]


class Loop:
    def __init__(
        self,
        models: Sequence[torch.nn.Module],
        planner: OutlinePlanner,
        optimizer: Optimizer | str,
        reserve: int | None,
        offload: Offload | None = None,
    ) -> None:
        self._members = [*map(weakref.ref, models)]
        self._group = Models(models) if len(models) > 1 else None
        self.planner, self.reserve, self.offload = planner, reserve, offload
        self.latest: tuple[_core.Plan, _core.Graph] | None = None
        self.stepping, self.fetched = Stepping(optimizer), Fetched()
        self._has_updated = self.has_loose_gradients = False
        self._teachers: list[weakref.ref[torch.nn.Module]] = []
        self._pending: weakref.ref[AnyPass] | None = None
        self._living: list[weakref.ref[AnyPass]] = []
        self._buckets: dict[weakref.ref[Any], int] = {}

    @property
    def members(self) -> list[torch.nn.Module]:
        return _living(self._members)

    @property
    def is_group(self) -> bool:
        return self._group is not None

    @property
    def is_alive(self) -> bool:
        return bool(self.members)

    @property
    def model(self) -> torch.nn.Module:
        if not (members := self.members):
            raise UnsupportedError("the limited model was deleted before its backward")
        return members[0] if self._group is None else self._group

    @property
    def teachers(self) -> list[torch.nn.Module]:
        """Modules outside the limit that the steps call, such as a teacher or a reference model."""
        return _living(self._teachers)

    def add_teacher(self, module: torch.nn.Module) -> None:
        if module not in (teachers := self.teachers):
            self._teachers = [*map(weakref.ref, (*teachers, module))]

    def _company(self, inputs: Sequence[torch.Tensor], owner: AnyPass | None = None) -> Company:
        pending = self._pending() if self._pending else None
        if pending is not None and pending is not owner:
            pending.evict()  # the budget has room for one pass's activations
        tensors = (*inputs, *self.model.parameters())
        has_gradients = any(tensor.is_leaf and tensor.grad is not None for tensor in tensors)
        living = [other for each in self._living if (other := each()) and not other.is_finished]
        self._living = list(map(weakref.ref, living))
        count = sum(other is not owner for other in living)
        # Round up to a power of two, so that a growing number of passes needs few plans.
        passes = count and 1 << (count - 1).bit_length()
        is_replay = owner is not None
        return Company(has_gradients, passes, is_replay and pending is not owner, is_replay)

    def note_ddp(self) -> bool:
        """Notes DDP's buckets, and returns whether DDP is in use, which only forward can see."""
        if (wrapper := distributed.ddp_around(self.model)) is not None:
            self._buckets[weakref.ref(wrapper)] = distributed.bucket_bytes(wrapper)
        return wrapper is not None

    def _bucket_bytes(self) -> int:
        return sum(size for wrapper, size in self._buckets.items() if wrapper() is not None)

    def begin_step(self, device: torch.device) -> None:
        self.planner.begin_step(device, self.latest and self.latest[0])
        self.fetched = self.fetched.updated(self.members, device)

    def begin_pass(self, inputs: Sequence[torch.Tensor]) -> Company:
        self.begin_step(devices.training_device(inputs))
        self.note_ddp()
        self.stepping.seek(self.model.parameters())
        return self._company(inputs)

    def add_pass(self, owner: AnyPass) -> None:
        self._pending = weakref.ref(owner)
        self._living.append(self._pending)

    def resume_pass(self, owner: AnyPass, inputs: Sequence[torch.Tensor]) -> Company:
        """Returns the company of a pass that reruns its forward as its backward starts."""
        return self._company(inputs, owner)

    def settings(self) -> tuple[Any, ...]:
        """Returns a key that changes whenever `surroundings` might for the same company."""
        teachers = tuple(map(id, self.teachers))
        return self.stepping.settings(), self._bucket_bytes(), teachers, self.fetched

    def _weights(self, leaves: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
        """Returns the models' parameters, and all others that their optimizers update."""
        parameters = distributed.stored_parameters(self.model)
        self.stepping.seek([*parameters, *leaves])
        stepped = [each for own in self.stepping.living for each in optimizers.parameters_of(own)]
        distinct = {id(each): each for each in (*parameters, *stepped)}.values()
        return [each for each in distinct if not is_lazy(each)]

    def trained_weights(self) -> list[torch.Tensor]:
        return [each for each in self._weights() if each.requires_grad and each.is_leaf]

    def refresh_offload(self, device: torch.device | None = None) -> None:
        if self.offload is not None:
            device = device or devices.training_device(self.model.parameters())
            self.offload.refresh(self, device)

    def is_accumulating(self, gradient_bytes: int) -> bool:
        """Whether gradients await an update. It resets its flags, so ask once in each step."""
        has_updated, self._has_updated = self._has_updated, False
        has_gradients = gradient_bytes > 0 or self.has_loose_gradients
        self.has_loose_gradients = False
        return has_gradients and not has_updated and bool(self.stepping.living)

    def before_update(self, optimizer: Optimizer) -> None:
        """Checks that an optimizer made after the latest plan fits, before it updates anything."""
        self._has_updated = True
        if self.stepping.has_met(optimizer):
            return
        with modes.suspended():
            before = planned = self.stepping.planned
            is_ours = self.stepping.meet(optimizer, set(map(id, self._weights())))
            if is_ours:
                self.refresh_offload()
            if not is_ours or self.latest is None:
                return
            trainable = [each for each in self._weights() if each.requires_grad]
            needed = self.stepping.footprint(trainable)
            if self.offload is not None:
                needed, planned = self.offload.inventory.needs, self.offload.planned
            state, workspace = (
                max(0, needed.state_bytes - planned.state_bytes),
                max(0, needed.workspace - planned.workspace),
            )
            if state or workspace:
                graph = _core.enlarged(self.latest[1], state, {0: workspace})
                try:
                    plan = self.planner.find_plan(graph, devices.training_device(trainable), 0)
                except BudgetError:
                    self.stepping.turn_away(optimizer, before)
                    raise
                self.latest = plan, graph

    def surroundings(self, company: Company, leaves: Sequence[torch.Tensor]) -> Surroundings:
        """The gradients of `leaves` are left out, since the plan itself counts them."""
        parameters, weights = distributed.stored_parameters(self.model), self._weights(leaves)
        buffers = [each for each in self.model.buffers() if not is_lazy(each)]
        trainable = [each for each in weights if each.requires_grad and each.is_leaf]
        footprint = self.stepping.footprint(trainable)
        places = {each.device for each in weights}
        lent = [each for own in self.teachers for each in (*own.parameters(), *own.buffers())]
        # A quantised weight has its scales as attributes.
        lent += [e for own in (*weights, *lent) for e in private.tensors_held_by(vars(own), 2)]
        held = [*weights, *buffers, *(e for e in lent if e.device in places and not is_lazy(e))]

        # Another module's gradients come in the same backward, and FSDP makes those of its shards.
        own = set(map(id, leaves if distributed.has_shards(self.model) else (*parameters, *leaves)))
        unplanned = _bytes_of(each for each in trainable if id(each) not in own)
        sets = company.has_gradients + company.is_second
        whole = _bytes_of((*trainable, *leaves))
        gradients_now = _bytes_of(
            each.grad for each in weights if each.is_leaf and each.grad is not None
        )
        return Surroundings(
            held=[*map(private.local_part, held)],
            set_aside={
                "optimizer state": footprint.state_bytes,
                "earlier gradients": max(sets * whole, unplanned),
                "reserve": self.reserve or 0,
                "DDP's buckets": self._bucket_bytes(),
                "FSDP's gathered shards": distributed.gathered_bytes(self.model),
            },
            footprint=footprint,
            owned_bytes=self.stepping.state_bytes() + gradients_now,
        )
