"""Has an optimizer's own step run a chunk at a time, with the plan's moves in between.

A stock step calls its closure, and then loops over `param_groups` once. So our closure replaces
`param_groups` with a list whose first iteration yields a group for each chunk. Hooks, schedulers
and scalers see nothing of it.
"""

import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.optim import Optimizer

from remate import _core
from remate.torch._compat import modes
from remate.torch._memory.offload.movables import Chunk

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Group = dict[str, Any]


def _in_chunks(
    groups: list[Group], chunks: Sequence[Chunk], offloader: _core.Offloader
) -> Iterator[Group]:
    """Yields a group for each chunk. A move's error waits for the end, so no update is partial."""
    errors: list[OSError] = []

    def move(function: Callable[[int], None], chunk: Chunk) -> None:
        try:
            if not errors:
                function(chunk.update)
        except OSError as error:
            errors.append(error)

    for chunk in chunks:
        move(offloader.begin_update, chunk)
        yield {**groups[chunk.group], "params": groups[chunk.group]["params"][chunk.positions]}
        move(offloader.end_update, chunk)
    if errors:
        errors[0].add_note("The update is complete, and every weight is whole.")
        raise errors.pop()
    offloader.settle()


class _Groups(list[Group]):
    def __init__(
        self, optimizer: Optimizer, step: types.FrameType, chunks: Iterator[Group]
    ) -> None:
        super().__init__(optimizer.param_groups)
        self._optimizer, self._groups = optimizer, optimizer.param_groups
        self._step, self._chunks = step, chunks

    def __iter__(self) -> Iterator[Group]:
        self._optimizer.param_groups = self._groups
        # An interrupt may have ended the step just before its loop.
        return self._chunks if modes.is_running(self._step) else iter(self._groups)


def _after_closure(args: Any, kwargs: Any, then: Callable[[types.FrameType], None]) -> Arguments:
    """Makes the step call `then` after the user's closure, which may run forward and backward."""
    users = args[1] if len(args) > 1 else kwargs.get("closure")

    def closure() -> Any:
        loss = None if users is None else users()
        then(sys._getframe(1))
        return loss

    if len(args) > 1:
        return (args[0], closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure}


def chunked(
    args: Any, kwargs: Any, offloader: _core.Offloader, chunks: Callable[[], Sequence[Chunk] | None]
) -> Arguments:
    """Returns arguments that make the optimizer `args[0]` step a chunk at a time."""
    optimizer: Optimizer = args[0]

    def swap_groups(step: types.FrameType) -> None:
        if found := chunks():
            groups = _in_chunks(optimizer.param_groups, found, offloader)
            optimizer.param_groups = _Groups(optimizer, step, groups)

    return _after_closure(args, kwargs, swap_groups)


def whole(args: Any, kwargs: Any, load: Callable[[], None]) -> Arguments | None:
    """Calls `load` before a step that cannot run in chunks, and that may take no closure."""
    if callable(args[1] if len(args) > 1 else kwargs.get("closure")):
        return _after_closure(args, kwargs, lambda _: load())
    load()
    return None
