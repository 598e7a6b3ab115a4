"""Uses Dynamo to find a function's tensors and ops, and to notice when they change."""

import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from remate._errors import UnsupportedError
from remate.torch import _private
from remate.torch._trace import Region

RunRegion = Callable[[Region, Sequence[torch.Tensor]], Sequence[torch.Tensor]]


class _State(threading.local):
    is_running = False


state = _State()
"""Lets a limited module inside a planned call know that it is already covered."""


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Intercepted:
    """Calls functions with their whole tensor computation handed to a method.

    Dynamo checks on each call that shapes, modes and attributes are as they were traced, and
    replays the function's side effects on Python objects.
    """

    def __init__(self, run_region: RunRegion) -> None:
        # Weak, because Dynamo's cache hides its references from the garbage collector.
        method = weakref.WeakMethod(run_region)

        def backend(module: torch.fx.GraphModule, _: Any) -> Callable[..., Any]:
            region = Region.here(module)
            return lambda *inputs: method()(region, inputs)  # type: ignore[misc]

        # Dynamo caches by code object, so each instance gets its own.
        entry = types.FunctionType(_call.__code__.replace(), globals())
        self._compiled = torch.compile(entry, backend=backend, fullgraph=True, dynamic=False)

    def __call__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        was_running, state.is_running = state.is_running, True
        try:
            with _private.dynamo_settings():
                return self._compiled(function, args, kwargs)
        except (_private.DynamoError, _private.RecompileLimitError) as error:
            raise UnsupportedError(
                f"Remate needs the forward pass as one graph, and Dynamo says: {error}"
            ) from error
        finally:
            state.is_running = was_running


def never_ran() -> UnsupportedError:
    return UnsupportedError(
        "the call ran outside Remate's plan, because torch.compile is turned off: "
        "unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE, and use the default compiler stance"
    )
