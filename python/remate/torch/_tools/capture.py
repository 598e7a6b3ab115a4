"""The graph of a step, without training."""

import contextlib
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from remate import _core
from remate._progress import showing
from remate.torch._compat import private
from remate.torch._measure.probe import Prober
from remate.torch._memory import optimizers
from remate.torch._planning import (
    build,
    tensor_names,
)
from remate.torch._trace import dynamo
from remate.torch._trace.objective import (
    Loss,
    call_forward,
    check_arguments,
    outline_step,
    trace_step,
)
from remate.torch._trace.region import Region
from remate.torch._trace.update import add_update


class _Capturer:
    class DoneError(Exception):
        """Raised to leave the traced function before it has any effect."""

    def __init__(self, model: torch.nn.Module, optimizer: Optimizer | None, probe: bool) -> None:
        self.graph: _core.Graph | None = None
        self._model, self._optimizer, self._probe = model, optimizer, probe

    def run(self, region: Region, inputs: Sequence[torch.Tensor]) -> NoReturn:
        trace = trace_step(region, inputs, self._optimizer)
        if self._probe:
            Prober().measure(trace, inputs)
        outline = outline_step(self._model, trace, inputs)
        if self._optimizer is None:
            outline.results = [*trace.outputs, *trace.gradients.values()]
        else:
            add_update(outline, self._model, self._optimizer, None)
        self.graph = build(outline, tensor_names(self._model)).graph
        raise self.DoneError


@showing("capturing the step")
def capture(
    model: torch.nn.Module,
    loss: Loss,
    *args: Any,
    optimizer: Optimizer | str | None = None,
    probe: bool = False,
    **kwargs: Any,
) -> _core.Graph:
    """The graph of forward, loss and backward, for `remate.plan` or the command line.

    Args:
        model: It may be on the meta device, and is left as it was.
        loss: Called as `loss(predictions, y)`. With None the model returns its own loss.
        *args, **kwargs: A batch, as the step from `compile_step` takes it.
        optimizer: The object or its name. The graph then has its state and its update.
        probe: True measures each distinct op. Otherwise no op runs, costs are estimated from
            shapes, and there is no workspace.

    Raises:
        UnsupportedError: If the forward pass is not one graph, or has quantised weights.

    Example:
        >>> graph = remate.torch.capture(model, loss, x, y, optimizer="AdamW")
        >>> graph.save("graph.json")
    """
    check_arguments(model, loss)
    if any(parameter.is_meta for parameter in model.parameters()):
        args, kwargs = private.tree_map_only(
            torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs)
        )
    stepping = (
        None if optimizer is None else optimizers.given_or_named(optimizer, model.parameters())
    )
    capturer = _Capturer(model, stepping, probe)
    intercepted = dynamo.Intercepted(capturer.run, is_exact=False, is_strict=False)
    with contextlib.suppress(capturer.DoneError):
        call_forward(intercepted, model, loss, False, args, kwargs)
    if capturer.graph is None:
        raise dynamo.never_ran()
    return capturer.graph
