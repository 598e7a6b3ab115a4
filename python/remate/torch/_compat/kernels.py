"""The settings that choose an op's kernel, and so its rounding, besides its arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from remate.torch._compat import interfaces_of_this_release

Accessors = tuple[Callable[[], Any], Callable[[Any], Any]]
"""A setting's getter and setter."""


def _of_libraries(flags: list[str], backend: str) -> list[Accessors]:
    """A backend's raw accessors. Most ops read them, and `torch.backends` is much slower."""
    precision = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    return [
        *((getattr(torch._C, f"_get_{name}"), getattr(torch._C, f"_set_{name}")) for name in flags),
        *(
            (
                functools.partial(precision[0], backend, op),
                functools.partial(precision[1], backend, op),
            )
            for op in ("matmul", "conv", "rnn")
        ),
    ]


with interfaces_of_this_release():
    _ELEMENTWISE: list[Accessors] = [
        # An LSTM's kernel makes what backward needs only if gradients are on.
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    ]
    _CPU = _of_libraries(["mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled"], "mkldnn")
    _CUDA = _of_libraries(["cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"], "cuda")

ACCESSORS = [*_ELEMENTWISE, *_CPU, *_CUDA]
COUNTS = len(_ELEMENTWISE), len(_ELEMENTWISE) + len(_CPU), len(ACCESSORS)
"""How many ACCESSORS affect an elementwise op, any op on the CPU, and any op at all."""


def settings() -> tuple[Any, ...]:
    return tuple(get() for get, _ in ACCESSORS)
