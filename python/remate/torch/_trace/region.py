"""A graph from Dynamo, for one set of sizes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from remate._errors import UnsupportedError
from remate.torch._compat import compiler


class NotOneGraphError(UnsupportedError):
    _FAULT = "the forward pass is not one graph"

    def __init__(self, reason: str) -> None:
        super().__init__(f"{self._FAULT}: {reason}")

    def note(self) -> str:
        cause = str(self).partition("\n")[0].rstrip(".")
        return f"{cause}. So it runs eagerly, and each pass is planned as it comes."


class InexactError(NotOneGraphError):
    _FAULT = "a trace of the forward pass might differ from eager PyTorch"


@dataclass(frozen=True, eq=False)
class Region:
    """A graph from Dynamo with its sizes fixed, so that its inputs and outputs are only tensors."""

    module: torch.fx.GraphModule
    autocast: tuple[tuple[str, torch.dtype, bool], ...]
    is_strict: bool
    """Whether the results are used, so that the trace must make exactly eager mode's calls."""
    sizes_in: dict[int, Any]
    sizes_out: dict[int, Any] = field(default_factory=dict)
    """The results that are not tensors, by position. They are known after a run or a trace."""

    @staticmethod
    def here(module: torch.fx.GraphModule, arguments: Sequence[Any], is_strict: bool) -> "Region":
        cached = torch.is_autocast_cache_enabled()
        devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        autocast = tuple((each, torch.get_autocast_dtype(each), cached) for each in devices)
        return Region(module, autocast, is_strict, _others_among(arguments))

    @functools.cached_property
    def has_checkpoints(self) -> bool:
        return any(map(compiler.is_checkpoint, self.module.graph.nodes))

    def run(self, function: Callable[..., Any], inputs: Sequence[Any]) -> list[torch.Tensor]:
        """Calls `function` in place of the module, with the sizes put back among the inputs."""
        results = function(*merged(inputs, self.sizes_in))
        self.sizes_out.update(_others_among(results))
        return tensors_among(results)


def tensors_among(items: Sequence[Any]) -> list[torch.Tensor]:
    return [each for each in items if isinstance(each, torch.Tensor)]


def _others_among(items: Sequence[Any]) -> dict[int, Any]:
    return {at: each for at, each in enumerate(items) if not isinstance(each, torch.Tensor)}


def merged(tensors: Sequence[Any], others: dict[int, Any]) -> list[Any]:
    items = list(tensors)
    for position, other in others.items():
        items.insert(position, other)
    return items


@contextlib.contextmanager
def under_autocast(state: Sequence[tuple[str, torch.dtype, bool]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)  # the cache would keep fake tensors
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        for device, dtype, cached in state:
            stack.enter_context(torch.autocast(device, dtype, cache_enabled=cached))
        yield
