"""The settings that choose an op's kernel, and so its rounding, besides its arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from remate.torch._compat import interfaces_of_this_release

_FLAGS = (
    *("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled"),
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
)
_PRECISIONS = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]


def _set_deterministic(mode: bool) -> None:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)


with interfaces_of_this_release():
    ACCESSORS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
        # An LSTM's kernel makes what backward needs only if gradients are on.
        (torch.is_grad_enabled, torch._C._set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_num_threads, torch.set_num_threads),
        (torch._C._get_deterministic_algorithms, _set_deterministic),
        *((getattr(torch._C, f"_get_{n}"), getattr(torch._C, f"_set_{n}")) for n in _FLAGS),
        *(
            (
                functools.partial(torch._C._get_fp32_precision_getter, *key),
                functools.partial(torch._C._set_fp32_precision_setter, *key),
            )
            for key in _PRECISIONS
        ),
    ]


ELEMENTWISE_COUNT = 4
"""No library's flag bears on an elementwise op, so it depends on only the first few."""


def settings() -> tuple[Any, ...]:
    return tuple(get() for get, _ in ACCESSORS)
