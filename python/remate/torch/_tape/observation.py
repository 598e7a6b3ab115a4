"""Measures the autograd nodes that cannot run alone, in the first backward that has them.

A custom Function's backward may count, draw or communicate, so it runs only when autograd calls it.
The first plan leaves it as much room as possible, and later plans use what it really took.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from remate.torch._compat import modes
from remate.torch._tape.costs import Cost, Costs
from remate.torch._tape.node_costs import Task, describe_gradients
from remate.torch._tape.tally import Tally
from remate.torch._tape.tape import Tape


@dataclass(frozen=True)
class Guess:
    """An autograd node whose workspace is not known yet. It holds none of the saved tensors."""

    node: Any
    key: Hashable
    kind: Hashable
    sizes: tuple[int, ...]
    output_bytes: int
    is_in_checkpoint: bool
    from_end: int
    """The node's position among the graph's ops, counted from the end."""

    @staticmethod
    def of(task: Task, cost: Cost, from_end: int) -> Guess:
        sizes = task.sizes, task.output_bytes
        return Guess(task.node, cost.key, task.kind, *sizes, task.is_in_checkpoint, from_end)


class Observer:
    def __init__(self, tape: Tape, costs: Costs, guesses: Sequence[Guess]) -> None:
        self._engine, self._device, self._costs = tape.engine, tape.device, costs
        self._tally: Tally | None = None
        self.workspaces: dict[int, int] = {}
        """The bytes that each node took beyond the graph's figure, by `Guess.from_end`."""
        self.handles = [handle for guess in guesses for handle in self._hook(guess)]

    def _hook(self, guess: Guess) -> list[Any]:
        def finish(outputs: Any, inputs: Any) -> None:
            self._finish(guess, list(inputs), list(outputs))

        return [guess.node.register_prehook(self._start), guess.node.register_hook(finish)]

    def close(self) -> None:
        """Stops a measurement that was left open because its node raised."""
        tally, self._tally = self._tally, None
        if tally is not None:
            tally.stop()

    def _start(self, _: Any) -> None:
        """Starts measuring a node. Autograd restores the modes afterwards, even if it raises."""
        self._tally = Tally(self._engine, self._device)
        self._tally.start()

    def _finish(self, guess: Guess, inputs: list[torch.Tensor], outputs: list[Any]) -> None:
        tally, self._tally = self._tally, None
        if tally is None:
            return
        tally.stop()
        with modes.suspended():
            gradients = describe_gradients(inputs, outputs)
        made = {each.storage: each.bytes for each in gradients if each}
        made_bytes = sum(size for number, size in made.items() if number >= len(inputs))
        # What a checkpoint recomputes is already counted for each node of its segment.
        apart = max(made_bytes, tally.left_bytes) if guess.is_in_checkpoint else made_bytes
        workspace = max(0, tally.peak_bytes - apart)
        self.workspaces[guess.from_end] = max(0, workspace + made_bytes - guess.output_bytes)
        cost = Cost(
            tally.seconds,
            tally.peak_bytes,
            workspace,
            gradients,
            is_erratic=tally.hazards.has_erratic_call,
        )
        # Where sizes depend on data, equal shapes do not mean an equal cost.
        key = None if tally.hazards.has_sizes_from_data else guess.key
        self._costs.observe(key, cost, guess.kind, guess.sizes)
