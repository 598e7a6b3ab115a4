"""Counts the modules that serve a step without leaving a graph: teachers and reference models.

One serves the step if it runs during it, or if the step reads one of its inputs or outputs.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from remate._batches import batch_size_of
from remate.torch import _ops
from remate.torch._compat import modes, private
from remate.torch._tape.cleanup import Cleanup
from remate.torch._tape.tally import Tally
from remate.torch._tape.tape import Tape

if TYPE_CHECKING:
    from remate.torch._tape.engine import TapeEngine

_MOST_TALLIES = 4  # between two backwards, since generation has new sizes in every call
_MOST_SIZES = 32


@dataclass
class Prelude:
    """A call from before the step."""

    module: weakref.ref[torch.nn.Module]
    batch_size: int | None
    storages: list[weakref.ref[torch.UntypedStorage]] = field(default_factory=list)
    peak_bytes: int = 0

    def touch(self, values: Any) -> None:
        with modes.without_function_modes():
            parts = [part for each in private.tensors_in(values) for part in _ops.dense_parts(each)]
            self.storages += [weakref.ref(each.untyped_storage()) for each in parts]


class Teachers:
    def __init__(self) -> None:
        self._preludes: dict[int, Prelude] = {}
        self._peaks: dict[int, list[tuple[list[int], int]]] = {}
        self._tallies = 0

    def begin(
        self, engine: TapeEngine, module: torch.nn.Module, inputs: Any, undo: Cleanup
    ) -> Prelude:
        """Only a module that is known to serve the steps is measured."""
        with modes.without_function_modes():
            tensors = private.tensors_in(inputs)
            shapes = [each.shape for each in tensors if not each.is_nested]
            prelude = Prelude(weakref.ref(module), batch_size_of(shapes))
            prelude.touch(tensors)
            self._preludes = {key: each for key, each in self._preludes.items() if each.module()}
            self._preludes[id(module)] = prelude
            if _is_known(engine, module):
                self._measure(engine, prelude, tensors, [n for own in shapes for n in own], undo)
        return prelude

    def _measure(
        self,
        engine: TapeEngine,
        prelude: Prelude,
        tensors: list[torch.Tensor],
        sizes: list[int],
        undo: Cleanup,
    ) -> None:
        known = self._peaks.setdefault(id(prelude.module()), [])
        bounds = [peak for limits, peak in known if _is_within(sizes, limits)]
        prelude.peak_bytes = min(bounds, default=0)
        if bounds or self._tallies == _MOST_TALLIES:
            return
        self._tallies += 1
        tally = Tally(engine, engine.survey.device_for(tensors))

        def stop() -> None:
            tally.stop()
            prelude.peak_bytes = tally.peak_bytes
            known[:] = [*known[-_MOST_SIZES:], (sizes, tally.peak_bytes)]

        undo.callback(stop)
        tally.start()

    def settle(self, engine: TapeEngine, tape: Tape) -> int:
        """At backward. Returns the most that a call for this step has taken."""
        preludes, self._preludes, self._tallies = self._preludes, {}, 0
        peak = 0
        for prelude in preludes.values():
            if (module := prelude.module()) is None:
                continue
            storages = (storage for each in prelude.storages if (storage := each()) is not None)
            is_alike = prelude.batch_size == batch_size_of(tape.batch_shapes)
            if any(map(tape.knows_storage, storages)) or (is_alike and _is_known(engine, module)):
                if weakref.ref(module) not in engine.survey.modules:
                    engine.loop.add_teacher(module)
                peak = max(peak, prelude.peak_bytes)
        return peak


def _is_known(engine: TapeEngine, module: torch.nn.Module) -> bool:
    return weakref.ref(module) in engine.survey.modules or module in engine.loop.teachers


def _is_within(sizes: Sequence[int], limits: Sequence[int]) -> bool:
    return len(sizes) == len(limits) and all(map(int.__le__, sizes, limits))
