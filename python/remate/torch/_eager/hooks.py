"""Tells the recorder which module is running, and when the code is PyTorch's own wrapper's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from remate.torch._compat import distributed
from remate.torch._eager.forward import ForwardRecorder


@contextlib.contextmanager
def following(model: torch.nn.Module, recorder: ForwardRecorder) -> Iterator[None]:
    names = {module: name for name, module in model.named_modules()}

    def enter(module: torch.nn.Module, _: Any) -> None:
        if module in names:
            recorder.layers.append(names[module])

    def leave(module: torch.nn.Module, *_: Any) -> None:
        if module in names and len(recorder.layers) > 1:
            recorder.layers.pop()

    def pause(*_: Any) -> None:
        recorder.pauses += 1

    def resume(*_: Any) -> None:
        recorder.pauses -= 1

    def cross(*_: Any) -> None:
        recorder.cross_border()

    with contextlib.ExitStack() as stack:
        handles = [
            register_module_forward_pre_hook(enter),
            register_module_forward_hook(leave, always_call=True),
        ]
        for module in names:
            if distributed.is_sharded(module):  # FSDP gathers and frees in hooks of its own
                for register in (module.register_forward_pre_hook, module.register_forward_hook):
                    handles += [register(pause, prepend=True), register(cross, prepend=True)]
                    handles.append(register(resume))
            elif isinstance(module, DistributedDataParallel):
                handles += [
                    module.register_forward_pre_hook(pause),
                    module.module.register_forward_pre_hook(resume, prepend=True),
                    module.module.register_forward_hook(pause),
                    module.register_forward_hook(resume, prepend=True),
                ]
        for handle in handles:
            stack.enter_context(handle)
        yield
