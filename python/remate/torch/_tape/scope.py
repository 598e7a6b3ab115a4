"""Decides which of a thread's calls go on a tape, and takes over its calls of backward.

    model(x)           The dispatch mode and the saved-tensor hooks are on for the whole call.
    loss(output, y)    The function mode turns them on for each call that touches the tape.
    loss.backward()    The function mode plans, runs backward with no mode on, and goes off.

A known step with room to spare is not recorded. Only the hooks are on, to check the sizes of what
autograd saves and of the modules' inputs. If those outgrow the known step's, the step has "strayed"
and recording starts.

Ctrl-C skips a module's post-hook. So each call knows its frame, and is undone once that has ended.
"""

import contextlib
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from remate import _core
from remate.torch import _advice, _ops
from remate.torch._compat import distributed, divergence, modes, private
from remate.torch._memory.exhaustion import explaining
from remate.torch._tape import apart, checkpoints, exposure, native
from remate.torch._tape.cleanup import Cleanup
from remate.torch._tape.engine import TapeEngine
from remate.torch._tape.request import BACKWARD_CALLS, Request, request_of
from remate.torch._tape.rows import deferred, rules, splitter
from remate.torch._tape.tape import Tape

_core.connect_torch(native)
_HOOKS: modes.Hooks = _core.pack, _core.unpack

Handler = Callable[[Any, Any, Any], Any]
"""A function that makes an ATen call, given the op, its arguments and its keywords."""

planned_weights: dict[object, set[int]] = {}
"""For each planned backward that is under way on any thread, the ids of its model's parameters."""


@dataclass(eq=False)
class Call:
    """A call that is under way, and how to undo what was turned on for it."""

    subject: object
    frame: types.FrameType
    undo: Cleanup = field(default_factory=Cleanup)
    recorder: _core.Recorder | None = None
    """Set only on the outermost call of a limited module."""
    listeners: list[Callable[[Any], None]] | None = None
    """Functions that get the outputs. Set only on the outermost call that builds no graph."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.tapes: list[weakref.ref[Tape]] = []
        self.removal: object = None


_thread = _Thread()


def _tapes() -> list[Tape]:
    tapes = (each() for each in _thread.tapes)
    return [tape for tape in tapes if tape and not tape.is_abandoned and tape.engine.loop.is_alive]


def push_call(subject: object, frame: types.FrameType) -> Call:
    _thread.calls.append(Call(subject, frame))
    return _thread.calls[-1]


def call_in(subject: object, frame: types.FrameType) -> Call:
    """Returns the call that was already pushed for this frame, or pushes a new one."""
    has_call = _thread.calls and _thread.calls[-1].frame is frame
    return _thread.calls[-1] if has_call else push_call(subject, frame)


def _pop_call() -> Call:
    call = _thread.calls[-1]
    call.undo.close()
    return _thread.calls.pop()


def unwind() -> None:
    """Undo the calls that an interrupt has ended."""
    _thread.removal = None
    while _thread.calls and not modes.is_running(_thread.calls[-1].frame):
        _pop_call()
    # An interrupted `modes.suspended` may restore our modes after their call has ended.
    if not _thread.calls and modes.DISPATCH_MODES.size():
        for mode in modes.DISPATCH_MODES:
            if isinstance(mode, modes.Mode):
                modes.DISPATCH_MODES.remove(mode)


def end_call(subject: object, outputs: Any) -> None:
    if not any(call.subject is subject for call in _thread.calls):
        return
    while (call := _pop_call()).subject is not subject:
        pass
    for listener in call.listeners or ():
        listener(outputs)
    if call.recorder is not None and not call.recorder.tape.is_abandoned:
        with modes.suspended():
            call.recorder.tape.engine.end_call(call.recorder, outputs)


def is_in_graphless_call() -> bool:
    return any(call.listeners is not None for call in _thread.calls)


def open_tape_of(engine: TapeEngine) -> Tape | None:
    return next((tape for tape in _tapes() if tape.engine is engine and tape.is_open), None)


def abandon_tapes_of(engine: TapeEngine) -> None:
    unwind()
    for tape in _tapes():
        if tape.engine is engine:
            tape.abandon()
    tidy()


def tidy() -> None:
    """Turn the function mode off if no tape needs it."""
    if _thread.tapes and not _tapes() and native.thread.recorder is None:
        modes.FUNCTION_MODES.remove(_FUNCTION_MODE)
        _thread.tapes = []


def open_tape(call: Call, engine: TapeEngine, inputs: Any) -> _core.Recorder:
    """Puts `call` on the engine's tape, or on a new one, until the call ends."""
    _advice.check_context()
    tapes = _tapes()
    with modes.suspended():
        earlier = next((tape for tape in tapes if tape.engine is engine), None)
        module = call.subject if isinstance(call.subject, torch.nn.Module) else None
        recorder = call.recorder = engine.begin_call(earlier, private.tensors_in(inputs), module)
    others = [tape for tape in tapes if tape is not earlier]
    _thread.tapes = list(map(weakref.ref, (*others, recorder.tape)))
    recorder.frame = call.frame
    call.undo.callback(setattr, recorder, "frame", None)
    call.undo.enter_context(modes.compiles_nothing(must=False))
    _turn_on()
    if others:  # the other tapes must learn of this call's writes
        engine.must_record = True
        recorder.tape.start_recording()
    _record(call.undo, recorder)
    if not recorder.tape.is_recording:
        # A backward inside forward would go unseen here, so the guard must allow it.
        _enter_planned(call.undo, engine)
        hide_function_mode(call.subject, call.frame)
        # A hook notices a stray in the middle of an op, so recording starts at the next function.
        recorder.on_stray = _turn_on
    return recorder


def _enter_planned(undo: Cleanup, engine: TapeEngine) -> None:
    key = object()
    undo.callback(planned_weights.pop, key, None)
    planned_weights[key] = engine.survey.parameter_ids


def record_if_strayed(recorder: _core.Recorder) -> None:
    """Starts recording if the step has strayed. Call it inside the model, between two ops."""
    call = next((each for each in _thread.calls if each.recorder is recorder), None)
    if call is not None and recorder.tape.has_strayed:
        recorder.tape.start_recording()
        _dispatch(call.undo, _mode_for(recorder))


def _turn_on(mode: TorchFunctionMode | None = None) -> None:
    mode = mode or _FUNCTION_MODE
    if not any(each is mode for each in modes.FUNCTION_MODES):
        modes.FUNCTION_MODES.insert(mode)


def hide_function_mode(subject: object, frame: types.FrameType) -> None:
    """Turns our function modes off until the call in `frame` ends."""
    for mode in modes.FUNCTION_MODES:
        if isinstance(mode, _FunctionMode | apart.Shield):
            call_in(subject, frame).undo.callback(_turn_on, mode)
            modes.FUNCTION_MODES.remove(mode)


def _pop_hooks() -> None:
    while modes.saved_hooks() == _HOOKS:
        modes.pop_saved_hooks()


def _record(undo: Cleanup, recorder: _core.Recorder) -> None:
    """Activates the recorder. The user's saved-tensor hooks stay, since they may alter tensors."""
    undo.callback(setattr, native.thread, "recorder", None)
    native.thread.recorder = recorder
    undo.callback(_pop_hooks)
    if modes.saved_hooks() is None:
        modes.push_saved_hooks(_HOOKS)
    if recorder.tape.has_strayed:
        recorder.tape.start_recording()
    if recorder.tape.is_recording:
        _dispatch(undo, _mode_for(recorder))


def _mode_for(recorder: _core.Recorder) -> "_Mode":
    tape = recorder.tape
    is_inside_ddp = recorder.frame is not None and not tape.engine.survey.has_wrappers
    if len(_tapes()) == 1 and (is_inside_ddp or not tape.is_wrapped):
        return _RecordingMode(recorder)
    return _DispatchMode(recorder.run, tape, recorder.frame)


def _dispatch(undo: Cleanup, mode: "_Mode") -> None:
    undo.callback(modes.DISPATCH_MODES.remove, mode)
    modes.DISPATCH_MODES.insert(mode)


class _Mode(modes.Mode):
    """A dispatch mode that records calls, or that tells a tape of writes."""


def _call_plainly(op: Any, args: Any, kwargs: Any) -> Any:
    return op(*args, **kwargs)


class _RecordingMode(_Mode):
    """The mode for a thread with one tape. Its handler is the core's, so an op runs no Python."""

    def __init__(self, recorder: _core.Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder = recorder


# Set outside the class body, where PyTorch would wrap the handler in a Python function.
_RecordingMode.__torch_dispatch__ = _core.dispatch_method()  # type: ignore[method-assign,assignment]


class _DispatchMode(_Mode):
    def __init__(self, handler: Handler, tape: Tape | None, frame: types.FrameType | None) -> None:
        """`handler` gets the calls for as long as `frame` runs. Other tapes learn of writes."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler, self._frame = handler, frame
        self._tapes = _tapes()
        self._others = [each for each in self._tapes if each is not tape]
        self._is_wrapped = any(each.is_wrapped for each in self._tapes)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with modes.without_function_modes():
            if (
                getattr(op, "namespace", "") in ("prim", "profiler")
                or (self._frame is not None and not modes.is_running(self._frame))
                or (self._is_wrapped and distributed.is_called_by_wrapper())
            ):
                return op(*args, **kwargs)
            try:
                if self._others and not _ops.only_views(op):
                    effects = _ops.effects_of(op, args, kwargs)
                    for tape in self._others:
                        tape.note_writes(effects.writes + effects.statistics)
                return self._handler(op, args, kwargs)
            except KeyboardInterrupt:
                for tape in self._tapes:
                    tape.abandon()
                raise


class _FunctionMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        is_usual = func not in _SPECIAL_CALLS or (
            func in divergence.CALLS
            and func not in splitter.CALLS
            and not divergence.diverges(func, args, kwargs)
        )
        if is_usual and _core.is_recording_plainly():
            return func(*args, **kwargs) if kwargs else func(*args)
        if func in rules.PRODUCTS and _core.is_recording_plainly():
            return _call_split(native.thread.recorder, func, args, kwargs or {})
        kwargs = {} if kwargs is None else kwargs
        if (func in BACKWARD_CALLS or func in exposure.CALLS) and deferred.is_among(args, kwargs):
            *args, given = _handle(deferred.filled, (*args, [*kwargs.values()]), {})
            kwargs.update(zip([*kwargs], given, strict=True))
        return _handle(func, args, kwargs)


modes.never_compile(_FunctionMode.__torch_function__)
_FUNCTION_MODE = _FunctionMode()
_SPECIAL_CALLS = {*BACKWARD_CALLS, *exposure.CALLS, *divergence.CALLS, *splitter.CALLS}


def _handle(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    unwind()
    if recorder := native.thread.recorder:
        record_if_strayed(recorder)
    if func in BACKWARD_CALLS:
        result = _backward(func, args, kwargs)
        if not _tapes() and native.thread.recorder is None:
            _thread.removal = modes.pop_on_return(kwargs)
        return result
    if func in exposure.CALLS:
        with modes.suspended():
            for tape in _tapes():
                if not (tape.is_wrapped and distributed.is_called_by_wrapper()):
                    exposure.note(tape, func, args[0])
    elif recorder is not None:
        return _call_recorded(recorder, func, args, kwargs)
    elif getattr(func, "__name__", "") != "__get__" and (tapes := _tapes()):
        return _call_outside(tapes, func, args, kwargs)
    return func(*args, **kwargs)


def _call_apart(recorder: _core.Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with modes.suspended():
        peak_bytes = recorder.tape.engine.peak_of(recorder.tape, func, args, kwargs)
        recorder.allow(peak_bytes, private.tensors_in((args, kwargs)))
    result = apart.call(func, args, kwargs)
    recorder.take_results(_ops.tensors_among(result))
    return result


def _call_split(recorder: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = recorder.tape.engine.splitter.begin_chain(func, args, kwargs)
    return func(*args, **kwargs) if result is None else result


def _call_recorded(recorder: _core.Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    call = functools.partial(func, *args, **kwargs)
    if func in splitter.CALLS:
        call = functools.partial(_call_split, recorder, func, args, kwargs)
    if recorder.tape.is_recording and divergence.diverges(func, args, kwargs):
        call = functools.partial(_call_apart, recorder, func, deferred.filled(*args), kwargs)
    if modes.are_checkpoints(modes.saved_hooks()):
        return checkpoints.call(recorder.tape, recorder.owner, call)
    return call()


def _call_outside(tapes: Sequence[Tape], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Makes a call outside the model. The call is recorded only if it continues a tape's step."""
    if modes.is_being_traced() or private.is_transformed() or modes.is_in_backward():
        return func(*args, **kwargs)
    with modes.without_function_modes():
        tensors = _ops.tensors_among(args, [*kwargs.values()])
        tape = next((each for each in reversed(tapes) if each.is_continued_by(tensors)), None)
        is_known = tape is None and any(each.knows(tensors) for each in tapes)
        is_graphless = not (torch.is_grad_enabled() and any(e.requires_grad for e in tensors))
    open_tapes = [each for each in tapes if each.is_open]
    token = object()
    try:
        undo = push_call(token, sys._getframe()).undo
        if tape is not None:
            recorder = tape.engine.recorder(tape, "loss")
            _record(undo, recorder)
            result = _call_recorded(recorder, func, args, kwargs)
            with modes.suspended():
                tape.hand_over(_ops.tensors_among(result), recorder.owner)
            return result
        if open_tapes and (is_graphless or is_in_graphless_call()):  # a teacher, or labels
            tape = open_tapes[-1]
            recorder = tape.engine.recorder(tape, "loss")
            if divergence.diverges(func, args, kwargs):
                return _call_apart(recorder, func, args, kwargs)
            _dispatch(undo, _DispatchMode(recorder.count, tape, None))
        elif is_known and not divergence.diverges(func, args, kwargs):
            _dispatch(undo, _DispatchMode(_call_plainly, None, None))
        return func(*args, **kwargs)
    finally:
        end_call(token, None)


def _pause(undo: Cleanup) -> None:
    """Pauses recording, for a backward that is called inside forward."""
    for mode in modes.DISPATCH_MODES:
        if isinstance(mode, _Mode):
            modes.DISPATCH_MODES.remove(mode)
            undo.callback(modes.DISPATCH_MODES.insert, mode)
    if recorder := native.thread.recorder:
        recorder.tape.engine.must_record = True
        undo.callback(setattr, native.thread, "recorder", recorder)
        native.thread.recorder = None
    if modes.saved_hooks() == _HOOKS:
        modes.pop_saved_hooks()
        undo.callback(modes.push_saved_hooks, _HOOKS)


def _record_backward(
    tapes: list[Tape], request: Request, func: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Records a backward with `create_graph` as more of forward, for a later backward to plan."""
    token, recorder = object(), native.thread.recorder
    try:
        undo = push_call(token, sys._getframe()).undo
        for tape in tapes:
            tape.engine.must_record = True
            _enter_planned(undo, tape.engine)
        with modes.suspended():
            apart.hook_nodes(
                request, undo, recorder or tapes[-1].engine.recorder(tapes[-1], "loss")
            )
        # Stay on this thread, since the recorder and autograd's node numbers are thread-local.
        with torch.autograd.set_multithreading_enabled(False):
            result = func(*args, **kwargs) if recorder else _call_outside(tapes, func, args, kwargs)
    finally:
        end_call(token, None)
    if func is not torch.autograd.grad:
        with modes.suspended():
            tapes[-1].engine.check_recorded(tapes[-1])
    return result


def _seal_outputs(tape: Tape) -> None:
    token = object()
    try:
        undo = push_call(token, sys._getframe()).undo
        if native.thread.recorder is None:
            _record(undo, tape.engine.recorder(tape, "loss"))
        tape.engine.splitter.seal()
    finally:
        end_call(token, None)


def _backward(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tapes = _tapes()
    if not tapes or private.is_in_custom_function() or modes.is_being_traced():
        return func(*args, **kwargs)
    with modes.suspended():
        request = request_of(func, args, kwargs)
    for node, _ in (request and request.targets) or ():
        deferred.check_gradient_exists(node)
    if request and request.creates_graph and not request.refusal:
        return _record_backward(tapes, request, func, args, kwargs)
    for tape in tapes:
        if tape.engine.splitter.open_chains:
            _seal_outputs(tape)
    token, replays = object(), []
    try:
        undo = push_call(token, sys._getframe()).undo
        _pause(undo)
        with contextlib.ExitStack() as explanations:
            with modes.suspended():
                for tape in tapes:
                    others = [each for each in tapes if each is not tape]
                    if replay := request and tape.engine.plan_backward(tape, request, others):
                        replays.append(replay)
                        undo.callback(replay.end)
                        explanations.enter_context(explaining(replay.plan))
                        _enter_planned(undo, tape.engine)
                        replay.begin()
            result = func(*args, **kwargs)
        with modes.suspended():
            for replay in replays:
                replay.confirm(result)
        return result
    except KeyboardInterrupt:
        for tape in tapes:
            tape.abandon()
        raise
    finally:
        end_call(token, None)
