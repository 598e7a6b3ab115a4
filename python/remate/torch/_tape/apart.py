"""Runs the few calls and autograd nodes whose rounding a dispatch mode changes, with our modes off.

Such a call runs "apart". The tape takes its results as given, and never repeats it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from remate import _core
from remate.torch._compat import divergence, modes, private
from remate.torch._tape.cleanup import Cleanup
from remate.torch._tape.request import BACKWARD_CALLS, Request, nodes_from, request_of

_COPIES_IN_A_NODE = 8  # bounds such a node's peak, in multiples of the gradients that it makes


def _leave_modes(*_: Any) -> None:
    others = [each for each in modes.DISPATCH_MODES if not isinstance(each, modes.Mode)]
    modes.DISPATCH_MODES.replace_with(others)


def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    present = list(modes.DISPATCH_MODES)
    try:
        _leave_modes()
        return function(*args, **(kwargs or {}))
    finally:
        modes.DISPATCH_MODES.replace_with(present)


def _gradient_bytes(node: Any) -> int:
    edges = (edge for edge in node.next_functions if edge[0] is not None)
    layouts = (private.input_shapes(following)[at] for following, at in edges)
    return sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in layouts)


def hook_nodes(request: Request, undo: Cleanup, recorder: _core.Recorder | None = None) -> None:
    """Turns our modes off for the nodes that diverge. Autograd restores modes after each node."""
    for node in divergence.nodes_among(nodes_from(request)):
        undo.callback(node.register_prehook(_leave_modes).remove)
        if recorder is not None:
            _count(node, undo, recorder, _COPIES_IN_A_NODE * _gradient_bytes(node))


def _count(node: Any, undo: Cleanup, recorder: _core.Recorder, peak_bytes: int) -> None:
    def after(gradients: Any, _: Any) -> None:
        recorder.take_results(private.tensors_in(gradients))

    undo.callback(node.register_prehook(lambda _: recorder.allow(peak_bytes)).remove)
    undo.callback(node.register_hook(after).remove)


class Shield(TorchFunctionMode):
    """Runs divergent calls apart, where our dispatch modes are on without our function mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if divergence.diverges(func, args, kwargs):
            return call(func, args, kwargs)
        if func not in BACKWARD_CALLS:
            return func(*args, **kwargs)
        undo = Cleanup()
        try:
            with modes.suspended():
                if request := request_of(func, args, kwargs):
                    hook_nodes(request, undo)
            return func(*args, **kwargs)
        finally:
            undo.close()
