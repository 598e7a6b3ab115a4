"""Measures the user's loss, which a trace of the model does not have, when it first runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from remate.torch._compat import modes, private
from remate.torch._tape.tally import Tally


@dataclass(frozen=True)
class LossCost:
    """The memory that the loss takes, from the model's outputs to their gradients."""

    peak_bytes: int = 0
    input_bytes: int = 0
    """The bytes of all that the loss reads, the model's outputs included."""


class LossWatch(private.TorchDispatchMode):
    """Counts the ops that run after forward has returned, until `stop` or `end_all` is called."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A compiled loss stays compiled."""
        return True

    def __init__(self, tally: Tally) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tally: Tally | None = tally
        modes.DISPATCH_MODES.insert(self)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run: Callable[..., Any] = self._tally.count if self._tally else _call
        with modes.without_function_modes():
            return run(op, args, kwargs or {})

    def stop(self) -> LossCost | None:
        """Returns the cost. In backward the mode only goes idle, since autograd puts it back."""
        tally, self._tally = self._tally, None
        modes.DISPATCH_MODES.remove(self)
        if tally is None:
            return None
        tally.stop()
        return LossCost(tally.peak_bytes, tally.input_bytes)


def _call(op: Any, args: Any, kwargs: Any) -> Any:
    return op(*args, **kwargs)


def end_all() -> None:
    """Stops this thread's watches. It is called wherever a loss is sure to be over."""
    if modes.DISPATCH_MODES.size() and not torch.compiler.is_dynamo_compiling():
        for mode in modes.DISPATCH_MODES:
            if isinstance(mode, LossWatch):
                mode.stop()
