"""Finds the calls of limited modules through PyTorch's global hooks, so no model is changed."""

import contextlib
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from remate import _core
from remate._errors import UnsupportedError
from remate.torch._compat import distributed, modes, private
from remate.torch._tape import native, scope, survey
from remate.torch._tape.engine import TapeEngine
from remate.torch._trace import dynamo, loss_watch


class Limited(Protocol):
    engine: TapeEngine

    def before_call(self, module: nn.Module) -> None:
        """Called just before a module of the model goes on the tape."""

    def before_compiled_call(self, call: scope.Call) -> None:
        """Called just before the user's `torch.compile` runs the model."""


_limits: dict[weakref.ref[nn.Module], Limited] = {}
_limited_ids: dict[int, object] = {}
"""The ids of the modules in `_limits`, a form that Dynamo can read."""
_direct_calls: list[object] = []
_handles: list[RemovableHandle | modes.ExportPass] = []
_lock = threading.RLock()


def _update_hooks() -> None:
    with _lock:
        if (_limits or _direct_calls) and not _handles:
            _handles.append(register_module_forward_hook(_leave, always_call=True))
            _handles.append(register_module_forward_pre_hook(_enter))
            _handles.append(private.add_step_hook(_before_update))
            _handles.append(modes.ExportPass())
        while _handles and not (_limits or _direct_calls):
            _handles.pop().remove()


def limit_of(model: nn.Module) -> Limited | None:
    return _limits.get(weakref.ref(model))


def add(model: nn.Module, limited: Limited) -> None:
    _limits[weakref.ref(model, _limits.pop)] = limited
    _limited_ids[id(model)] = weakref.ref(model, functools.partial(_limited_ids.pop, id(model)))
    _update_hooks()


def remove(model: nn.Module) -> None:
    _limits.pop(weakref.ref(model), None)
    _limited_ids.pop(id(model), None)
    _update_hooks()
    scope.unwind()
    scope.tidy()


def _limit_over(module: nn.Module) -> Limited | None:
    """Returns the module's own limit, or else the latest limit on a model that contains it."""
    key = weakref.ref(module)
    over = (each for each in reversed([*_limits.values()]) if key in each.engine.survey.modules)
    return _limits.get(key) or next(over, None)


def is_for_training() -> bool:
    """Whether a module that is called now begins a step."""
    is_covered = dynamo.state.is_running or native.thread.recorder is not None
    is_real = not modes.is_being_traced() and not modes.is_in_backward()
    return torch.is_grad_enabled() and is_real and not is_covered


def _enter(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        is_users = not dynamo.state.is_running and not torch.compiler.is_exporting()
        if is_users and torch.is_grad_enabled() and id(module) in _limited_ids:
            modes.break_graph()  # so that this hook runs eagerly instead of being traced
        return
    recorder = native.thread.recorder
    if recorder is not None and recorder.enter(module, args, False):
        return
    frame = sys._getframe(1)
    scope.unwind()
    if recorder := native.thread.recorder:
        scope.record_if_strayed(recorder)
        _enter_layer(recorder, module, scope.push_call(module, frame))
    elif is_for_training() and (limited := _limit_over(module)):
        limited.before_call(module)
        call, inputs = scope.push_call(module, frame), (args, modes.keywords_in(frame))
        recorder = scope.open_tape(call, limited.engine, inputs)
        recorder.enter(module, args, True)
        scope.record_if_strayed(recorder)
        _enter_layer(recorder, module, call)
    else:
        if not scope.is_in_graphless_call():
            scope.tidy()
            _update_hooks()
            _enter_wrapper(module, frame)
            if not torch.is_grad_enabled() or not module.training:
                _enter_graphless(module, args, frame)
        _fetch_weights(module, frame)
    if isinstance(module, survey.FAST_PATHS) and not module.training:
        scope.hide_function_mode(module, frame)


def _leave(module: nn.Module, _: Any, outputs: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    recorder = native.thread.recorder
    if recorder is None or not recorder.leave(module):
        scope.end_call(module, outputs)


def _engines() -> list[TapeEngine]:
    return [limited.engine for limited in dict.fromkeys([*_limits.values()])]


def _before_update(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    """The pre-hook of every optimizer's step. Returns new arguments for the step, or None."""
    if torch.compiler.is_dynamo_compiling():
        return None
    loss_watch.end_all()
    changed = None
    for loop in (engine.loop for engine in _engines() if engine.loop.is_alive):
        loop.before_update(optimizer)
        if loop.offload is not None and changed is None:
            changed = loop.offload.step_arguments(args, kwargs, loop.refresh_offload)
    return changed


modes.never_compile(_before_update)
modes.never_compile(_enter)
modes.never_compile(_leave)


def _enter_layer(recorder: _core.Recorder, module: nn.Module, call: scope.Call) -> None:
    tape, planner = recorder.tape, recorder.tape.engine.loop.planner
    _refuse_replicas(module)
    if survey.is_compiled(module):
        planner.say_once(
            "a part of the model is compiled, and it runs eagerly. To fuse kernels, compile the "
            'whole model, or pass backend="inductor".'
        )
    if recorder.owner.undo:
        recorder.owner.undo.before_call(module)
    if tape.is_wrapped and distributed.is_sharded(module):
        _cross_border(recorder)
        call.undo.callback(_cross_border, recorder)


def _cross_border(recorder: _core.Recorder) -> None:
    with modes.suspended():
        recorder.tape.cross_border()


def _refuse_replicas(module: nn.Module) -> None:
    if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
        raise UnsupportedError(
            "Remate cannot plan the replicas that nn.DataParallel makes on several devices: use "
            "DistributedDataParallel, or leave one GPU in CUDA_VISIBLE_DEVICES"
        )


def _enter_wrapper(module: nn.Module, frame: types.FrameType) -> None:
    inner = modes.compiled_module(module)
    if (inner is None and not isinstance(module, nn.DataParallel)) or not is_for_training():
        return
    limits = dict.fromkeys(filter(None, map(_limit_over, module.modules())))
    if limits and inner is None:
        _refuse_replicas(module)
    elif limits:
        call = scope.push_call(module, frame)
        call.undo.enter_context(modes.compiles_nothing(must=True))
        for limited in limits:
            limited.before_compiled_call(call)


def _fetch_weights(module: nn.Module, frame: types.FrameType) -> None:
    """Loads a module's offloaded weights for a call that is not on the tape."""
    limited = _limit_over(module)
    offload = limited and limited.engine.loop.offload
    if offload and not modes.is_in_backward() and not modes.is_being_traced():
        if _limits.get(weakref.ref(module)):
            scope.call_in(module, frame).undo.callback(offload.end_use)
        offload.use(module)


def _enter_graphless(module: nn.Module, args: Any, frame: types.FrameType) -> None:
    """Watches a call that builds no graph, since it may be the teacher of a model in training."""
    if dynamo.state.is_running or modes.is_in_backward():
        return
    engines = [each for each in _engines() if any(own.training for own in each.loop.members)]
    if not engines or modes.is_being_traced() or private.is_transformed():
        return
    if torch.is_grad_enabled() and any(map(_limit_over, module.modules())):
        return
    call, inputs = scope.push_call(module, frame), (args, modes.keywords_in(frame))
    call.listeners = []
    for engine in engines:
        tape = scope.open_tape_of(engine)
        call.listeners.append(engine.teachers.begin(engine, tape, module, inputs, call.undo).touch)


@contextlib.contextmanager
def watching_updates(engine: TapeEngine) -> Iterator[None]:
    """Lets an optimizer's step offload for `compile_step`, whose engine has no global hook."""
    loop = engine.loop
    if (offload := loop.offload) is None:
        yield
        return
    with private.add_step_hook(
        lambda _, args, kwargs: offload.step_arguments(args, kwargs, loop.refresh_offload)
    ):
        yield


def record_call(engine: TapeEngine, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Puts a function's call on the tape, even if the engine's model has no limit."""
    token, outputs = object(), None
    try:
        _direct_calls.append(token)
        _update_hooks()
        scope.unwind()
        scope.open_tape(scope.push_call(token, sys._getframe()), engine, (args, kwargs))
        outputs = function(*args, **kwargs)
        return outputs
    finally:
        scope.end_call(token, outputs)
        _direct_calls.remove(token)
        _update_hooks()
