"""The private interfaces of Dynamo and Inductor."""

import functools
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from remate.torch._compat import interfaces_of_this_release

with interfaces_of_this_release():
    import torch._dynamo
    from torch._dynamo.convert_frame import compile_lock
    from torch._dynamo.variables import (
        BuiltinVariable,
        ConstantVariable,
        TensorVariable,
        TorchInGraphFunctionVariable,
        nn_module,
        user_defined,
    )
    from torch._dynamo.variables.functions import SkipFunctionVariable, WrapperUserFunctionVariable
    from torch._dynamo.variables.misc import RandomVariable

__all__ = ["compile_lock"]

DYNAMO_ERRORS = (
    torch._dynamo.exc.TorchDynamoException,
    torch._dynamo.exc.FailOnRecompileLimitHit,
    torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode,
)

NATIVE_FUNCTIONAL = torch._C._nn
"""Dynamo's graph has these functions in place of some of `torch.nn.functional`."""

_LOGGER_METHODS = ("debug", "info", "warning", "warning_once", "info_once")
# Functions that ask whether code is being compiled. Dynamo answers True, and eager mode False.
_QUESTIONS = (
    *("is_compiling", "is_dynamo_compiling", "is_exporting"),
    *("_is_in_optimized_module", "_is_make_fx_tracing"),
)
# These modules ask only to avoid code that Dynamo cannot trace, such as a ContextVar.
_HARMLESS_ASKERS = ("transformers.utils.output_capturing", "kernels.", "remate.torch._tape.")
# Hugging Face calls these too. Their results are graph breaks unless we answer for Dynamo.
_IS_CAPTURING = [
    getattr(package, "is_current_stream_capturing", None) for package in (torch.cuda, torch.xpu)
]
# Dynamo unpacks tuples and iterates over tensors with these, which compute nothing.
_PICKS = ("getitem", "select")
# Other names under which Dynamo records a call, and which reach the same kernel.
_SYNONYMS = {"new": "new_empty", "new_tensor": "tensor", "type": "to"}
_ATTENTION_SWITCHES = [
    getattr(torch.backends.cuda, f"{name}_sdp_enabled")
    for name in ("cudnn", "flash", "math", "mem_efficient")
]

Replacements = list[tuple[Any, str, Any]]
"""Attributes to patch, each as its owner, its name and the new value."""


class UnfaithfulError(Exception):
    """Dynamo's graph would not do what the function does."""


@dataclass
class Settings:
    """Options for Dynamo. They are read at each compilation, so they may change between calls."""

    is_strict: bool
    """Whether to raise UnfaithfulError if Dynamo would not keep to the function's own calls."""
    is_told: bool = False
    """Whether code that asks, as by `is_compiling`, is told that it is being compiled."""
    any_size: bool = False
    """Whether a size that has changed is traced as a symbol."""

    def config(self) -> dict[str, Any]:
        """Dynamo's config: never fall back to eager, split for DDP, or break the graph to log."""
        loggers = [getattr(logging.Logger, name, None) for name in _LOGGER_METHODS]
        config = {
            "recompile_limit": 10_000,
            "accumulated_recompile_limit": 10_000,
            "suppress_errors": False,
            "optimize_ddp": False,
            "automatic_dynamic_shapes": self.any_size,
            "specialize_float": True,
            "skip_nnmodule_hook_guards": False,
            "reorderable_logging_functions": {print, warnings.warn},
            "ignore_logging_functions": {method for method in loggers if method is not None},
            # NumPy's calls would become PyTorch's, with other rounding and other random numbers.
            "trace_numpy": not self.is_strict,
        }
        if self.is_strict and hasattr(torch._dynamo.config, "enable_dynamo_decompositions"):
            config["enable_dynamo_decompositions"] = False
        return config


def unguarded_settings() -> tuple[Any, ...]:
    """Returns the settings that choose kernels in a trace, but that Dynamo has no guard on."""
    libraries = torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled
    return *libraries, *(get() for get in _ATTENTION_SWITCHES), *torch._C._get_sdp_priority_order()


def watcher() -> str | None:
    """Names any hook or mode of the caller's that expects to see eager mode's calls."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        return "saved-tensor hooks"
    if torch.is_anomaly_enabled():
        return "anomaly detection"
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return next((f"a {type(mode).__name__}" for mode in modes), None)


def name_of(target: Any) -> str:
    """Returns the name of a function, or of a graph node's target."""
    return target if isinstance(target, str) else str(getattr(target, "__name__", target))


def _calls_after(last: torch.fx.Node | None, graph: torch.fx.Graph) -> Iterator[str]:
    """Yields the names of the calls after `last` that make tensors, the latest first."""
    later = itertools.takewhile(lambda node: node is not last, reversed(graph.nodes))
    for node in itertools.takewhile(lambda node: node.op != "placeholder", later):
        if node.op != "get_attr" and isinstance(node.meta.get("example_value"), torch.Tensor):
            yield name_of(node.target)


class _Compilation:
    """Hooks that steer Dynamo and check what it makes of each call, while it compiles one frame."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.refusal: str | None = None

    def _refuse(self, reason: str) -> NoReturn:
        # Dynamo rewords some errors and swallows others, so the reason is kept here.
        self.refusal = self.refusal or reason
        raise torch._dynamo.exc.Unsupported(reason)

    def _recorded_as_is(self, name: str, tx: Any, call: Callable[[], Any]) -> Any:
        """Refuses a call that Dynamo records as other calls."""
        graph = tx.output.graph
        last = next(iter(reversed(graph.nodes)), None)
        result = call()
        own = {name.strip("_"), _SYNONYMS.get(name), *_PICKS}
        others = {each for each in _calls_after(last, graph) if each.strip("_") not in own}
        if others and self._settings.is_strict:
            self._refuse(f"Dynamo turns {name} into {', '.join(sorted(others))}")
        return result

    def _is_answered_with_no(self, function: Any, tx: Any) -> bool:
        if name_of(function) not in _QUESTIONS or self._settings.is_told:
            return any(function is each for each in _IS_CAPTURING)
        askers = (each.f_globals.get("__name__", "") for each in (tx, tx.parent) if each)
        return not any(name.startswith(_HARMLESS_ASKERS) for name in askers)

    def _function(self, call: Any, variable: Any, tx: Any, *_: Any, **__: Any) -> Any:
        if self._is_answered_with_no(variable.value, tx):
            return ConstantVariable.create(False)
        return self._recorded_as_is(name_of(variable.value), tx, call)

    def _method(self, call: Any, _variable: Any, tx: Any, name: str, *_: Any, **__: Any) -> Any:
        return self._recorded_as_is(name, tx, call)

    def _builtin(self, call: Any, variable: Any, tx: Any, *_: Any, **__: Any) -> Any:
        """Checks `min` and `max`: Python returns one argument, while Dynamo splits the gradient."""
        if variable.fn is min or variable.fn is max:
            return self._recorded_as_is(f"Python's {variable.fn.__name__}", tx, call)
        return call()

    def _wrapper(self, call: Any, variable: Any, tx: Any, *_: Any, **__: Any) -> Any:
        """Checks a cached function: Dynamo ignores the cache and remakes the tensor each step."""
        if hasattr(variable.wrapper_obj, "cache_info"):
            return self._recorded_as_is(f"the cached {name_of(variable.wrapper_obj)}", tx, call)
        return call()

    def _lazy(self, call: Any, _tx: Any, module: torch.nn.Module, *_: Any, **__: Any) -> Any:
        """Refuses a lazy module: Dynamo would draw its weights, and then rewind the generator."""
        if hasattr(module, "_initialize_hook"):
            self._refuse(f"its {type(module).__name__} has no weights yet")
        return call()

    def _random(self, *_: Any, **__: Any) -> NoReturn:
        """Refuses `random`: Dynamo would draw ahead of the graph, and pass tensors for numbers."""
        self._refuse("it draws from Python's random module")

    def replacements(self) -> Replacements:
        hooks: Replacements = [
            (kind, "call_function", self._function)
            for kind in (TorchInGraphFunctionVariable, SkipFunctionVariable)
        ]
        if self._settings.is_strict:
            hooks += [
                (TensorVariable, "call_method", self._method),
                (BuiltinVariable, "call_function", self._builtin),
                (WrapperUserFunctionVariable, "call_function", self._wrapper),
                (RandomVariable, "call_method", self._random),
                (user_defined, "call_random_fn", self._random),
                (nn_module, "initialize_lazy_module", self._lazy),
            ]
        return [
            *((owner, name, _around(getattr(owner, name), hook)) for owner, name, hook in hooks),
            # PyTorch 2.11 logs an error for each trace, since it cannot sort the ignored functions.
            (torch._dynamo.utils, "_get_dynamo_config_for_logging", lambda: None),
        ]


def _around(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `original`. The hook gets the original call, ready to make, and then its arguments."""

    def replacement(*args: Any, **kwargs: Any) -> Any:
        return hook(functools.partial(original, *args, **kwargs), *args, **kwargs)

    return replacement


def _call_with(replacements: Replacements, call: Callable[[], Any]) -> Any:
    earlier = [(owner, name, vars(owner).get(name)) for owner, name, _ in replacements]

    def restore() -> None:
        for owner, name, value in earlier:
            if value is not None:
                setattr(owner, name, value)
            elif name in vars(owner):
                delattr(owner, name)

    try:
        try:
            for replacement in replacements:
                setattr(*replacement)
            return call()
        finally:
            restore()
    finally:
        restore()  # Ctrl-C may have cut the first `restore` short


def compile_whole(
    function: Callable[..., Any],
    backend: Callable[[torch.fx.GraphModule], Callable[..., Any]],
    settings: Settings,
) -> Callable[..., Any]:
    """`torch.compile` with `fullgraph=True`.

    Dynamo is changed only while it compiles `function`, under the lock that all its compilations
    take. So no other thread sees a change, and a call that needs no compiling makes none.
    """

    def take_graph(module: torch.fx.GraphModule, _: Any) -> Callable[..., Any]:
        return backend(module)

    context: Any = torch._dynamo.optimize(take_graph, nopython=True)
    convert = getattr(context, "callback", None)
    if convert is None:  # Dynamo is turned off
        return function

    def convert_frame(*args: Any, **kwargs: Any) -> Any:
        compilation = _Compilation(settings)
        try:
            with compile_lock, torch._dynamo.config.patch(settings.config()):
                call = functools.partial(convert, *args, **kwargs)
                result = _call_with(compilation.replacements(), call)
        except DYNAMO_ERRORS:
            if compilation.refusal is None:
                raise
        if compilation.refusal is not None:
            raise UnfaithfulError(compilation.refusal)
        return result

    # Dynamo follows this attribute to the backend, by which it looks up what it has compiled.
    vars(convert_frame)["_torchdynamo_orig_backend"] = convert
    context.callback = convert_frame
    compiled: Callable[..., Any] = context(function)
    return compiled


def compile_with_inductor(function: Callable[..., Any], examples: list[torch.Tensor]) -> Any:
    """Compiles for the examples' exact layouts. Unlike `torch.compile`, a call checks no guards."""
    from torch import _inductor  # slow to import
    from torch.fx.experimental.proxy_tensor import make_fx

    with compile_lock:  # `make_fx` and Inductor both patch PyTorch's globals while they work
        module = make_fx(function, tracing_mode="fake")(*examples)
        return _inductor.compile(module, [*examples])


def is_checkpoint(node: torch.fx.Node) -> bool:
    """Whether a node of Dynamo's graph is a call of `torch.utils.checkpoint`."""
    return name_of(node.target) == "tag_activation_checkpoint"
