"""Adds what fills the plan's peak to PyTorch's own out-of-memory error."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch

from remate import _core
from remate.torch._trace.codegen import Runner

_HOST_MESSAGES = ("DefaultCPUAllocator", "bad_alloc")  # the CPU's error has no type of its own


def _is_exhaustion(error: Exception) -> bool:
    has_type = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return has_type or any(words in str(error) for words in _HOST_MESSAGES)


@contextlib.contextmanager
def explaining(plan: _core.Plan) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if _is_exhaustion(error):
            error.args = (f"{error}\n{_core.explain_exhaustion(plan)}",)
        raise


def explained(runner: Runner, plan: _core.Plan) -> Runner:
    def run(residents: Sequence[torch.Tensor]) -> Generator[Any, Any, list[torch.Tensor]]:
        with explaining(plan):
            return (yield from runner(residents))

    return run
