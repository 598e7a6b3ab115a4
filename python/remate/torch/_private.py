"""Every use of PyTorch's private interfaces."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

try:
    import torch._dynamo
    from torch._C._autograd import _disable_profiler_legacy, _enable_profiler_legacy
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.autograd import profiler_legacy
    from torch.optim.optimizer import (
        _default_to_fused_or_foreach,
        _global_optimizer_post_hooks,
        _global_optimizer_pre_hooks,
    )
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves, tree_map_only
except ImportError as error:
    raise ImportError(
        f"PyTorch {torch.__version__} lacks an interface that Remate needs ({error}): "
        'upgrade Remate, or pip install "torch==2.16.*"'
    ) from error

__all__ = ["FakeTensor", "FakeTensorMode", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

DynamoError = torch._dynamo.exc.TorchDynamoException
RecompileLimitError = torch._dynamo.exc.FailOnRecompileLimitHit


def dynamo_settings() -> Any:
    """For one call: no fall-back to eager, no splitting, and no graph break at a message."""
    config = torch._dynamo.config
    ignoring = "ignore_logging_functions"
    if not hasattr(config, ignoring):
        ignoring = "ignore_logger_methods"
    logger = logging.Logger
    loggers = [getattr(logger, name, None) for name in _LOGGER_METHODS]
    return config.patch(
        {
            "recompile_limit": 10_000,
            "accumulated_recompile_limit": 10_000,
            "suppress_errors": False,
            "optimize_ddp": False,
            "reorderable_logging_functions": {print, warnings.warn},
            ignoring: {method for method in loggers if method is not None},
        }
    )


_LOGGER_METHODS = ("debug", "info", "warning", "warning_once", "info_once")


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def version(tensor: torch.Tensor) -> int:
    """Rises with each in-place change."""
    return 0 if tensor.is_inference() else int(tensor._version)


def named_arguments(op: Any, args: Any, kwargs: Any) -> Iterator[tuple[str, Any, bool]]:
    """Each argument's name and value, and whether the op writes to it."""
    for position, argument in enumerate(op._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(argument.name)
        yield argument.name, value, bool(argument.alias_info and argument.alias_info.is_write)


def next_backward_number() -> int:
    """Autograd numbers its nodes as forward creates them."""
    return int(torch._C._autograd._get_sequence_nr())


def current_backward_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def backward_keeps_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def attribute_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Where a module keeps what its forward pass may assign."""
    return [vars(module), module._buffers, module._parameters]


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Recorded ops already have their casts and their gradients' ops among them."""
    with torch.no_grad(), torch._C._DisableAutocast():
        yield


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def bare_step(optimizer: torch.optim.Optimizer) -> Callable[[Any], Any]:
    """The class's own `step`, without hooks or a scheduler's wrapper."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[no-any-return]


def note_step(optimizer: Any) -> None:
    """Schedulers warn if they see no step."""
    optimizer._opt_called = True


def defaults_to_foreach(parameters: list[torch.Tensor]) -> bool:
    return bool(_default_to_fused_or_foreach(parameters, differentiable=False)[1])


def profiler_is_on() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def start_profiler() -> None:
    """The legacy profiler is per thread, starts at once and logs nothing."""
    _enable_profiler_legacy(profiler_legacy.profile(profile_memory=True).config())


def _is_allocation(event: Any) -> bool:
    return bool(event.kind() == "memory_alloc")


def stop_profiler() -> list[int]:
    """The change in bytes at each CPU allocation and release, in order."""
    threads = _disable_profiler_legacy()
    events = [event for thread in threads for event in thread if _is_allocation(event)]
    if len(threads) > 1 and events:
        events.sort(key=events[0].cpu_elapsed_us)
    return [event.cpu_memory_usage() for event in events]


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
