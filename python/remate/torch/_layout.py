"""How a tensor lies in its storage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @staticmethod
    def contiguous(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Layout:
        return Layout(
            tuple(shape), torch.empty(tuple(shape), device="meta").stride(), dtype, device
        )

    def dense(self) -> Layout:
        """Returns a layout with the same order of dimensions, but without gaps or overlaps."""
        like = torch.empty_like(replace(self, device=torch.device("meta")).empty())
        return replace(self, strides=like.stride())

    def steps_like(self, other: Layout) -> bool:
        """Whether the strides are equal, ignoring dimensions of size one."""
        strides = zip(self.shape, self.strides, other.strides, strict=True)
        return all(size == 1 or ours == theirs for size, ours, theirs in strides)

    @property
    def bytes(self) -> int:
        """The span of storage from the first element to the last, gaps included."""
        if 0 in self.shape:
            return 0
        pairs = zip(self.shape, self.strides, strict=True)
        return (1 + sum((size - 1) * stride for size, stride in pairs)) * self.dtype.itemsize

    def zeros(self) -> torch.Tensor:
        flat = torch.zeros(self.bytes // self.dtype.itemsize, dtype=self.dtype, device=self.device)
        return flat.as_strided(self.shape, self.strides)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)
