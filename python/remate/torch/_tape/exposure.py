"""Handles the calls that give a tensor or its gradient to code that the dispatcher never sees."""

from typing import Any

import torch

from remate.torch import _ops
from remate.torch._compat import private
from remate.torch._tape.tape import Tape

_LASTING_NAMES = ("numpy", "__array__", "__dlpack__", "untyped_storage", "storage")

_IS_LASTING: dict[Any, bool] = {
    torch.Tensor.data_ptr: False,
    vars(torch.Tensor)["__cuda_array_interface__"].__get__: True,
    **{getattr(torch.Tensor, name): True for name in _LASTING_NAMES},
}
"""A pointer is taken to serve one kernel, and an array or a storage to be kept."""

CALLS = {*_IS_LASTING, torch.Tensor.register_hook, torch.Tensor.retain_grad}


def note(tape: Tape, function: Any, tensor: torch.Tensor) -> None:
    if function in _IS_LASTING:
        _expose(tape, function, tensor)
    elif tensor.grad_fn is not None:
        number = private.number_of(tensor.grad_fn)
        for owner in (each for each in tape.pending if number in each.layers):
            if function is torch.Tensor.retain_grad:
                owner.retained_bytes[number] = _ops.bytes_of(tensor)
            else:
                owner.hooked.add(number)


def _expose(tape: Tape, function: Any, tensor: torch.Tensor) -> None:
    """Takes it as written to, as by a Triton kernel, whose launcher asks for `data_ptr()`."""
    storages = tape.storages
    for entry in filter(None, map(storages.find, _ops.dense_parts(tensor))):
        storages.has_changed_unseen(entry)
        if entry.is_weight:  # kernels read weights far more often than they write them
            if entry.cell.readers:
                storages.take_digest(entry, 0)
        else:
            watch = entry.cell.watch
            storages.split(entry)
            entry.cell.watch = watch
            entry.is_changing |= _IS_LASTING[function]
