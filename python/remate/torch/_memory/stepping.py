"""Finds the optimizers that step a loop's weights, whoever has made or wrapped them."""

import gc
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from remate._errors import UnsupportedError
from remate.torch._memory import optimizers
from remate.torch._memory.optimizers import Footprint


def _kinds(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = kind.__subclasses__()
    for each in subclasses:
        yield from _kinds(each)


def _holders_of(wanted: set[int]) -> list[Optimizer]:
    """Finds the optimizers of these weights among all live objects, since PyTorch lists none.

    A step hook would show an optimizer only after the first backward, too late for planning.
    """
    kinds = set(_kinds(Optimizer))
    found = {optimizers.unwrapped(each): None for each in gc.get_objects() if type(each) in kinds}
    return [
        each
        for each in found
        if hasattr(each, "param_groups") and not wanted.isdisjoint(_ids(each))
    ]


def _ids(optimizer: Optimizer) -> Iterable[int]:
    return map(id, optimizers.parameters_of(optimizer))


class Stepping:
    """The optimizers that update a loop's weights. Only one that the user gave is kept alive."""

    def __init__(self, optimizer: Optimizer | str) -> None:
        """If `optimizer` is a name, that kind is planned for until a real one is found."""
        self._given = None if isinstance(optimizer, str) else optimizer
        self._name = optimizer if isinstance(optimizer, str) else "AdamW"
        self._known: list[weakref.ref[Optimizer]] = []
        self._met: list[weakref.ref[Optimizer]] = []
        """The optimizers that were seen to step, whether or not on this loop's weights."""
        self._has_found = False
        self._may_seek = True
        self._sought: set[int] = set()
        self._footprints: dict[Any, Footprint] = {}
        self.planned = Footprint()
        """The latest result of `footprint`."""
        if self._given is not None:
            self.meet(self._given, set(_ids(self._given)))

    @property
    def living(self) -> list[Optimizer]:
        """The known optimizers that still exist, except those inside a known wrapper."""
        known = [each for reference in self._known if (each := reference()) is not None]
        inner = [each for outer in known for each in optimizers.inside(outer)]
        return [each for each in known if each not in inner]

    def has_met(self, optimizer: Optimizer) -> bool:
        return any(each() is optimizer for each in self._met)

    def meet(self, optimizer: Optimizer, weights: set[int]) -> bool:
        """Notes an optimizer that is about to step. Returns whether it has any of `weights`."""
        self._met = [each for each in self._met if each() is not None] + [weakref.ref(optimizer)]
        if is_ours := not weights.isdisjoint(_ids(optimizer)):
            self._add([optimizer])
        return is_ours

    def turn_away(self, optimizer: Optimizer, planned: Footprint) -> None:
        """Forgets meeting an optimizer, so that its refused step is checked again next time."""
        self._met = [each for each in self._met if each() is not optimizer]
        self.planned = planned

    def _add(self, found: Iterable[Optimizer]) -> None:
        known = [each for reference in self._known if (each := reference()) is not None]
        self._known = [*map(weakref.ref, dict.fromkeys([*known, *found]))]

    def stop_seeking(self) -> None:
        self._may_seek = False

    def seek(self, weights: Iterable[torch.Tensor]) -> None:
        """Searches, once for each weight, for the optimizers of trained weights that have none."""
        if any(each() is None for each in self._known):  # a dead optimizer may have been replaced
            self._sought.clear()
            self._add([])
        learning = (each for each in weights if isinstance(each, torch.nn.Parameter))
        wanted = {id(each) for each in learning if each.requires_grad} - self._sought
        wanted = wanted.difference(*map(_ids, self.living))
        if not wanted or not self._may_seek:
            return
        self._sought |= wanted
        self._add(_holders_of(wanted))
        if len(self.living) > 1:
            gc.collect()  # an earlier trainer's optimizer may be garbage

    def settings(self) -> tuple[Any, ...]:
        """Returns a key that changes whenever the footprint might."""
        return tuple((id(each), optimizers.settings_of(each)) for each in self.living)

    def state_count(self) -> int:
        return sum(len(own) for each in self.living for own in each.state.values())

    def state_bytes(self) -> int:
        """The bytes of optimizer state that exist now."""
        return sum(map(optimizers.whole_state_bytes, self.living))

    def size(self, optimizer: Optimizer, weights: Sequence[torch.Tensor]) -> Footprint:
        layouts = tuple((id(each), each.shape, each.dtype, each.device) for each in weights)
        key = type(optimizer), optimizers.settings_of(optimizer), layouts
        if key not in self._footprints:
            try:
                self._footprints[key] = optimizers.footprint(optimizer, weights)
            except UnsupportedError as error:
                if optimizer is self._given:
                    raise
                reason = str(error.__cause__).partition("\n")[0]
                warnings.warn(
                    f"Remate could not measure a step of {type(optimizer).__name__} "
                    f"({reason}), and plans for {self._name}. If it holds more, add the "
                    "rest to reserve=",
                    RuntimeWarning,
                    stacklevel=1,
                )
                self._footprints[key] = replace(self._stand_in(weights), movable_bytes=0)
        return self._footprints[key]

    def _stand_in(self, weights: Sequence[torch.Tensor]) -> Footprint:
        return self.size(optimizers.optimizer_named(self._name, list(weights)), weights)

    def shares(self, weights: Sequence[torch.Tensor]) -> list[tuple[Optimizer, list[torch.Tensor]]]:
        """Pairs each optimizer, or a stand-in if there is none, with the weights it will update."""
        living = self.living
        if not living:
            return [(optimizers.optimizer_named(self._name, list(weights)), list(weights))]

        def own_weights(optimizer: Optimizer, taken: set[int]) -> list[torch.Tensor]:
            own = set(_ids(optimizer)) - taken
            return [each for each in weights if id(each) in own]

        def is_at_work(optimizer: Optimizer) -> bool:
            return any(map(self.has_met, [optimizer, *optimizers.inside(optimizer)]))

        # If optimizers share weights and none has stepped, count only the one with most state.
        living.sort(key=lambda each: -self.size(each, own_weights(each, set())).state_bytes)
        taken = {number for each in living if is_at_work(each) for number in _ids(each)}
        shares = []
        for each in living:
            shares.append((each, own_weights(each, set() if is_at_work(each) else taken)))
            taken.update(_ids(each))
        return shares

    def footprint(self, weights: Sequence[torch.Tensor]) -> Footprint:
        """The footprint of all the optimizers' steps on these trained weights."""
        if not self.living:  # an optimizer made anew in each step is likely to be like the last
            self.planned = self.planned if self._has_found else self._stand_in(weights)
            return self.planned
        self.planned, self._has_found = Footprint(), True
        for optimizer, own in self.shares(weights):
            size = self.size(optimizer, own)
            state_bytes = max(size.state_bytes, optimizers.whole_state_bytes(optimizer))
            self.planned += replace(size, state_bytes=state_bytes)
        return self.planned
