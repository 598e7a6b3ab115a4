"""The private interfaces of Dynamo and Inductor."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from remate.torch._compat import interfaces_of_this_release

with interfaces_of_this_release():
    import torch._dynamo
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.torch import TorchInGraphFunctionVariable, tracing_state_functions

DYNAMO_ERRORS = (
    torch._dynamo.exc.TorchDynamoException,
    torch._dynamo.exc.FailOnRecompileLimitHit,
    torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode,
)


@contextlib.contextmanager
def dynamo_settings(*, any_size: bool) -> Iterator[None]:
    """For one call: no fall-back to eager, no splitting, and no graph break at a message.

    With `any_size`, a size that has changed is traced as a symbol.
    """
    loggers = [getattr(logging.Logger, name, None) for name in _LOGGER_METHODS]
    settings = {
        "recompile_limit": 10_000,
        "accumulated_recompile_limit": 10_000,
        "suppress_errors": False,
        "optimize_ddp": False,
        "automatic_dynamic_shapes": any_size,
        "specialize_float": True,
        "skip_nnmodule_hook_guards": False,
        "reorderable_logging_functions": {print, warnings.warn},
        "ignore_logging_functions": {method for method in loggers if method is not None},
    }
    # Hugging Face asks this on a GPU. A Python value is a graph break unless Dynamo knows it.
    handlers = TorchInGraphFunctionVariable._get_handlers()
    no_capture = {torch.cuda.is_current_stream_capturing: lambda *_: ConstantVariable.create(False)}
    with (
        torch._dynamo.config.patch(settings),
        _replaced(handlers, no_capture),
        # PyTorch 2.11 logs an error for each trace, since it cannot sort the ignored functions.
        _replaced(vars(torch._dynamo.utils), {"_get_dynamo_config_for_logging": lambda: None}),
    ):
        yield


@contextlib.contextmanager
def _replaced(table: dict[Any, Any], entries: dict[Any, Any]) -> Iterator[None]:
    """It is on each step's path, where `mock.patch` would be slow."""
    earlier = {key: table[key] for key in entries if key in table}
    table.update(entries)
    try:
        yield
    finally:
        for key in entries.keys() - earlier.keys():
            table.pop(key, None)
        table.update(earlier)


def _eager_answers() -> dict[Any, Any]:
    answers = tracing_state_functions()
    frame = InstructionTranslator.current_tx().output.current_tx
    askers = (each.f_globals.get("__name__", "") for each in (frame, frame.parent) if each)
    if any(name.startswith(_HARMLESS_ASKERS) for name in askers):
        return answers
    names = ("is_compiling", "is_dynamo_compiling", "is_exporting")
    return answers | {each: False for each in answers if each.__name__ in names}


def unnoticed() -> Any:
    """Dynamo tells the code that asks that it is not being compiled."""
    module = torch._dynamo.variables.torch
    return _replaced(vars(module), {"tracing_state_functions": _eager_answers})


# Hugging Face asks in these only to avoid a ContextVar, which Dynamo cannot trace.
_HARMLESS_ASKERS = ("transformers.utils.output_capturing", "kernels.")
_LOGGER_METHODS = ("debug", "info", "warning", "warning_once", "info_once")


def compile_with_inductor(function: Callable[..., Any], examples: list[torch.Tensor]) -> Any:
    """For tensors of these very layouts. Unlike `torch.compile`, a call checks no guards."""
    from torch import _inductor  # slow to import
    from torch.fx.experimental.proxy_tensor import make_fx

    module = make_fx(function, tracing_mode="fake")(*examples)
    return _inductor.compile(module, [*examples])


def is_checkpoint(node: torch.fx.Node) -> bool:
    """A call of `torch.utils.checkpoint`, in a graph from Dynamo."""
    return getattr(node.target, "__name__", "") == "tag_activation_checkpoint"
