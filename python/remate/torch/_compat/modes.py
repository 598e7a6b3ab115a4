"""PyTorch's private stacks of modes and saved-tensor hooks, which each thread has its own of.

Our modes go to the bottom of a stack. So a `with` block of the user's that ends while they are on
pops its own mode, and the user's modes see none of our work. Nothing here is process-wide, which
rules out `TorchDispatchMode.__enter__`.
"""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from remate.torch._compat import interfaces_of_this_release

with interfaces_of_this_release():
    import torch._dynamo
    from torch._C import _autograd
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
    from torch._dynamo import trace_rules
    from torch._dynamo.eval_frame import OptimizedModule
    from torch._higher_order_ops import utils as hop_utils
    from torch.utils._device import DeviceContext
    from torch.utils._python_dispatch import TorchDispatchMode

    _TRACING_MODES = [
        getattr(torch._C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL")
    ]

Hooks = tuple[Callable[[Any], Any], Callable[[Any], Any]]


@dataclass(frozen=True)
class Stack:
    size: Callable[[], int]
    at: Callable[[int], Any]
    push: Callable[[Any], None]
    pop: Callable[[], Any]

    def __iter__(self) -> Iterator[Any]:
        return iter([self.at(index) for index in range(self.size())])

    def replace_with(self, modes: list[Any]) -> None:
        while self.size():
            self.pop()
        for mode in modes:
            self.push(mode)

    def insert(self, mode: Any) -> None:
        """Puts `mode` under all others but a default device or a `BottomMode`."""
        present = list(self)
        lowest = sum(isinstance(each, DeviceContext | BottomMode) for each in present[:1])
        self.replace_with([*present[:lowest], mode, *present[lowest:]])

    def remove(self, mode: Any) -> None:
        self.replace_with([each for each in self if each is not mode])


FUNCTION_MODES = Stack(
    torch._C._len_torch_function_stack,
    torch._C._get_function_stack_at,
    torch._C._push_on_torch_function_stack,
    torch._C._pop_torch_function_stack,
)
DISPATCH_MODES = Stack(
    torch._C._len_torch_dispatch_stack,
    torch._C._get_dispatch_stack_at,
    torch._C._push_on_torch_dispatch_stack,
    functools.partial(torch._C._pop_torch_dispatch_stack, None),
)


def pop_on_return(kwargs: dict[str, Any]) -> object:
    """Turns a function mode off once its handler returns. Call it last there, with the `kwargs`.

    `handle_torch_function` puts the mode back after the handler, and only then drops `kwargs`. So
    a token in there dies at the right moment. The caller keeps the result, or drops it to cancel.
    """
    token = kwargs["token"] = set[None]()
    # The callback is all C, since one written in Python would swallow Ctrl-C.
    return weakref.ref(token, functools.partial(next, iter(FUNCTION_MODES.pop, None)))


without_function_modes = torch._C.DisableTorchFunction
without_subclasses = torch._C.DisableTorchFunctionSubclass
has_function_mode = torch._C._is_torch_function_mode_enabled
without_dispatch_modes = torch._C._DisableTorchDispatch
top_saved_hooks: Callable[[bool], Any] = _autograd._top_saved_tensors_default_hooks


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return is_compiling_higher_order_op()


class Calling(Mode):
    """A mode whose handler makes each ATen call, given the op, its arguments and its keywords."""

    def __init__(self, handler: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_modes():
            return self._handler(op, args, kwargs or {})


class BottomMode(TorchDispatchMode):
    """The lowest mode. It replaces the kernels in a dry run, so it stays on when others go off."""


_bottoms: list[BottomMode] = []
"""The `BottomMode` modes that are on in any thread."""


@contextlib.contextmanager
def at_bottom(bottom: BottomMode) -> Iterator[None]:
    try:
        _bottoms.append(bottom)
        DISPATCH_MODES.insert(bottom)
        yield
    finally:
        DISPATCH_MODES.remove(bottom)
        _bottoms.remove(bottom)


def without_modes_but_bottom() -> contextlib.AbstractContextManager[Any]:
    if _bottoms and any(isinstance(each, BottomMode) for each in DISPATCH_MODES):
        return suspended()
    return without_dispatch_modes()


@contextlib.contextmanager
def suspended(*, keeps_bottom: bool = True) -> Iterator[None]:
    """Hides the code inside from the modes that are on now. New modes and subclasses still work."""
    hidden = list(DISPATCH_MODES)
    try:
        DISPATCH_MODES.replace_with(
            [e for e in hidden if keeps_bottom and isinstance(e, BottomMode)]
        )
        with torch._C.DisableTorchFunction():
            yield
    finally:
        DISPATCH_MODES.replace_with(hidden)


def saved_hooks() -> Hooks | None:
    hooks: Hooks | None = top_saved_hooks(True)
    return hooks


def push_saved_hooks(hooks: Hooks) -> None:
    _autograd._push_saved_tensors_default_hooks(*hooks)


def pop_saved_hooks() -> None:
    _autograd._pop_saved_tensors_default_hooks()


def without_saved_hooks() -> contextlib.AbstractContextManager[Any]:
    """Makes autograd save real tensors inside, whatever saved-tensor hooks are on outside."""
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def are_checkpoints(hooks: Hooks | None) -> bool:
    """Whether the hooks are those of `torch.utils.checkpoint` with `use_reentrant=False`."""
    name = getattr(hooks[0], "__qualname__", "") if hooks else ""
    return name.startswith("_checkpoint_hook.")


def is_being_traced() -> bool:
    """Whether `torch.export`, `make_fx` or TorchScript is tracing on this thread."""
    has_mode = any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)
    return has_mode or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_running(frame: types.FrameType) -> bool:
    """Whether a frame is running. Python's only sign of that is that it refuses to clear one."""
    try:
        frame.clear()
    except RuntimeError:
        return True
    return False


def keywords_in(frame: types.FrameType) -> Any:
    """Reads a module call's keywords from its frame, since a global pre-hook is not given them."""
    return frame.f_locals["kwargs"]


def never_compile(function: Callable[..., Any], *, inside: bool = True) -> None:
    """Keeps Dynamo from starting a graph in `function` or, with `inside`, in its callees."""
    below = _FrameAction.SKIP if inside else _FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, below))


class ExportPass:
    """Lets Dynamo inline strict export's wrapper, until `remove` is called.

    Any global module hook forces Dynamo to inline that wrapper, which it would otherwise refuse.
    """

    _WRAPPER = "torch._dynamo.functional_export"
    _inlined: Any = trace_rules.MOD_INLINELIST  # a set, whatever its stub says

    def __init__(self) -> None:
        self._added = {self._WRAPPER} - self._inlined
        self._inlined |= self._added
        trace_rules.get_mod_inlinelist.cache_clear()

    def remove(self) -> None:
        self._inlined -= self._added
        trace_rules.get_mod_inlinelist.cache_clear()


break_graph = torch._dynamo.graph_break


def compiled_call(module: torch.nn.Module) -> Callable[..., Any] | None:
    """What a call of the module runs in place of its hooks and its `forward`."""
    return module._compiled_call_impl


def set_compiled_call(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    vars(module)["_compiled_call_impl"] = call
    if call is None:
        del vars(module)["_compiled_call_impl"]


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    return module._call_impl


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """Whether `module.compile()` has been called."""
    return hasattr(module._compiled_call_impl, "_torchdynamo_orig_callable")


def compiled_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """Returns the module inside a wrapper from `torch.compile`, or None for any other module."""
    return module._orig_mod if isinstance(module, OptimizedModule) else None


def compiles_nothing(*, must: bool) -> contextlib.AbstractContextManager[Any]:
    """Makes compiled functions run eagerly on this thread.

    Before PyTorch 2.16 the only switch is for all threads, so it is used only with `must`.
    """
    on_this_thread = getattr(torch._dynamo.eval_frame, "_use_eager_on_nested_compile", None)
    if on_this_thread is not None:
        return on_this_thread()  # type: ignore[no-any-return]
    return torch.compiler.set_stance("force_eager") if must else contextlib.nullcontext()


def is_compiling_higher_order_op() -> bool:
    """`flex_attention` and `cond` capture their functions with Dynamo, even in eager mode."""
    return bool(getattr(hop_utils, "_in_hop_compile", bool)())
