"""Raises an error if a limited parameter gets a gradient that no plan covers."""

import functools
import weakref
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from remate._errors import UnsupportedError
from remate.torch._compat import private
from remate.torch._tape import scope

_BYPASSED = (
    "a parameter of a limited model got a gradient from a step that Remate never saw, so the "
    "budget did not hold. Call the model or one of its modules, as in model(x), not "
    "model.forward(x); keep that call out of compiled functions and reentrant checkpoints; and "
    "call backward on the same thread. To train without a budget, call limit.remove()"
)
_DELETED = (
    "the module that was given to limit_memory was deleted before its parameters were trained: "
    "keep a reference to it, or to the Limit"
)


class Guard:
    """Hooks each trained parameter. Those hooks own the guard, so it refers to the model weakly."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.is_off = False
        self._model = weakref.ref(model)
        self._handles: dict[int, RemovableHandle] = {}
        self._witness: tuple[torch.Tensor, int] | None = None
        """An empty tensor that shares a weight's version, and its value at the latest backward."""

    def cover_parameters(self) -> None:
        """Updates the hooks, since parameters may have been added, replaced or unfrozen."""
        model, earlier, self._handles = self._model(), self._handles, {}
        for parameter in model.parameters() if model is not None else ():
            handle = earlier.get(id(parameter))
            if handle is not None and private.has_hook(parameter, handle):
                self._handles[id(parameter)] = earlier.pop(id(parameter))
            elif (
                parameter.requires_grad
                and parameter.is_leaf
                and not torch.nn.parameter.is_lazy(parameter)
            ):
                check = functools.partial(self._check, id(parameter))
                self._handles[id(parameter)] = private.add_own_hook(parameter, check)
        for handle in earlier.values():
            handle.remove()

    def note_backward(self) -> None:
        """Allows further backwards until the next update, such as a weight penalty's own."""
        model = self._model()
        weights = model.parameters() if model is not None else ()
        trained = next((each for each in weights if each.requires_grad), None)
        probe = None if trained is None else private.version_probe(private.local_part(trained))
        self._witness = None if probe is None else (probe, private.version(probe))

    def _check(self, parameter: int, _gradient: Any) -> None:
        for planned in [*scope.planned_weights.values()]:  # a loop is faster than `any` here
            if parameter in planned:
                return
        if self.is_off:
            return
        if self._model() is None:
            if self._witness is None:
                raise UnsupportedError(_DELETED)
        elif self._witness is None or private.version(self._witness[0]) != self._witness[1]:
            raise UnsupportedError(_BYPASSED)

    def remove(self) -> None:
        self.is_off = True
        while self._handles:
            self._handles.popitem()[1].remove()
