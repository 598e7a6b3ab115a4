"""Handles the calls that give a tensor or its gradient to code that the dispatcher never sees."""

from typing import Any

import torch

from remate.torch import _ops
from remate.torch._compat import private
from remate.torch._tape import native
from remate.torch._tape.rows import deferred
from remate.torch._tape.tape import Tape

_LASTING_NAMES = ("numpy", "__array__", "__dlpack__", "untyped_storage", "storage")

_IS_LASTING: dict[Any, bool] = {
    torch.Tensor.data_ptr: False,
    vars(torch.Tensor)["__cuda_array_interface__"].__get__: True,
    **{getattr(torch.Tensor, name): True for name in _LASTING_NAMES},
}
"""Whether each call's result is taken to outlast one kernel, as an array or a storage does."""

_READS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__}
"""The calls that hand elements to Python without an op that the recorder would see."""

CALLS = {*_IS_LASTING, *_READS, torch.Tensor.register_hook, torch.Tensor.retain_grad}


def note(tape: Tape, function: Any, tensor: torch.Tensor) -> None:
    is_in_model = native.thread.recorder is not None
    if function in _READS and is_in_model and not _ops.is_continuous(tensor.dtype):
        tape.note_sizes_from_data()
    if function in _IS_LASTING:
        tape.expose([tensor], _IS_LASTING[function])
    elif function not in _READS and tensor.grad_fn is not None:
        deferred.check_gradient_exists(tensor.grad_fn)
        number = private.number_of(tensor.grad_fn)
        for owner in (each for each in tape.pending if each.has_node(number)):
            size = _ops.bytes_of(tensor) if function is torch.Tensor.retain_grad else None
            tape.note_event(hash((number - tape.first_node, size)))
            if size is None:
                owner.hooked.add(number)
            else:
                owner.retained_bytes[number] = size
