"""Makes the calls that differ by device take the form that they have on a GPU."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def _dropout(x: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Dropout as a GPU runs it, with a mask of one byte for each element."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(x, p, True)[0]
    return functional.dropout(x, p, training, inplace)


def _attention(*args: Any, **kwargs: Any) -> Any:
    """Attention without dropout, which a GPU fuses but which makes the CPU hold all the weights."""
    kwargs.pop("dropout_p", None)
    args = (*args[:4], 0.0, *args[5:]) if len(args) > 4 else args
    return functional.scaled_dot_product_attention(*args, **kwargs)


_FORMS: dict[Any, Any] = {
    functional.dropout: _dropout,
    functional.scaled_dot_product_attention: _attention,
}


class GpuForms(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FORMS.get(func, func)(*args, **(kwargs or {}))
