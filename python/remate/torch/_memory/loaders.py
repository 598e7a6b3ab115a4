"""The batches that a trainer holds beside the one that it is training on."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from remate.torch._compat import trainers
from remate.torch._planning import distinct_bytes


@dataclass(frozen=True)
class Fetched:
    """The most batches fetched ahead so far, and the largest, so that plans serve later steps."""

    count: int = 0
    largest_bytes: int = 0

    def updated(self, models: Iterable[torch.nn.Module], device: torch.device) -> "Fetched":
        """Adds what is held now. A trainer's loader stays one batch ahead, to see the data end."""
        is_ahead = trainers.is_in_accelerate_loop() or any(map(trainers.is_lightning, models))
        batches = trainers.accumulated_batches() if is_ahead else []
        sizes = [distinct_bytes(each for each in own if each.device == device) for own in batches]
        return Fetched(max(self.count, is_ahead, len(sizes)), max([self.largest_bytes, *sizes]))

    def bytes(self, batch_bytes: int) -> int:
        return self.count * max(batch_bytes, self.largest_bytes)

    @property
    def refill_bytes(self) -> int:
        """The extra bytes between steps, when old batches are held while new ones are fetched."""
        return self.count * self.largest_bytes
