"""Which calls work on each row by itself, and what their results look like."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from remate.torch import _ops
from remate.torch._compat import modes
from remate.torch._tape.rows.deferred import Deferred
from remate.torch._tape.rows.expression import Call, Kind


def _named(names: str) -> set[Any]:
    homes = torch, torch.Tensor, functional
    found = (getattr(home, name, None) for home in homes for name in names.split())
    return {each for each in found if callable(each)}


_CASTS = _named("float double half bfloat16 to")
_SCALINGS = _named("mul div true_divide __mul__ __rmul__ __truediv__")
TANH = _named("tanh")
"""On the CPU, tanh rounds differently the last few elements, which do not fill a vector."""
_OTHER_ELEMENTWISE = _named(
    "add sub neg pow square exp erf sigmoid relu leaky_relu elu gelu silu mish softplus clamp "
    "__add__ __radd__ __sub__ __rsub__ __neg__ __pow__"
)
_RESHAPES = _named("view reshape flatten contiguous")
_CHUNKS = _named("chunk")
PRODUCTS = {functional.linear: (0, 1), torch.addmm: (1, 2)}
"""For each product, the positions of the rows and of the weight among its arguments."""


def is_usual(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and _ops.is_plain(tensor)


def row_count(tensor: torch.Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def _is_one_row(tensor: torch.Tensor) -> bool:
    return tensor.dim() <= 2 and row_count(tensor) == 1


def _is_slicing(index: Any) -> bool:
    def is_part(each: Any) -> bool:
        bounds = (each.start, each.stop, each.step) if isinstance(each, slice) else ()
        return each is ... or (bool(bounds) and all(isinstance(e, int | None) for e in bounds))

    return all(map(is_part, index if isinstance(index, tuple) else [index]))


def _kind_of(function: Any, args: Sequence[Any], is_exact: bool) -> Kind | None:
    deferred = [each for each in args if isinstance(each, Deferred)]
    others = [e for e in args if isinstance(e, torch.Tensor) and not isinstance(e, Deferred)]
    if deferred[0] is args[0] and len(deferred) == 1 and not others:
        if function in _RESHAPES:
            return Kind.RESHAPE
        if function is torch.Tensor.__getitem__ and _is_slicing(args[1]):
            return None if deferred[0].rows.cut else Kind.CUT
        if function in _CASTS or function in _SCALINGS or function in TANH:
            return Kind.ELEMENTWISE
    if is_exact or not all(map(is_usual, others)) or any(each.rows.cut for each in deferred):
        return None
    if function in PRODUCTS:
        return (
            Kind.PRODUCT
            if len(deferred) == 1 and deferred[0] is args[PRODUCTS[function][0]]
            else None
        )
    is_aligned = all(each.shape == deferred[0].shape for each in deferred)
    is_known = function in _SCALINGS or function in _OTHER_ELEMENTWISE
    is_by_rows = is_known and is_aligned and all(map(_is_one_row, others))
    return Kind.ELEMENTWISE if is_by_rows else None


def product_layout(call: Call, args: Sequence[Any]) -> torch.Tensor | None:
    """The result's layout, or None unless the call is a valid `rows @ matrix + bias`."""
    rows, weight = (args[at] for at in PRODUCTS[call.function])
    is_linear = call.function is functional.linear
    if call.kwargs or weight.dim() != 2 or rows.dim() < 2 or not (is_linear or rows.dim() == 2):
        return None
    width, depth = weight.shape if is_linear else reversed(weight.shape)
    biases = [args[at] for at in call.slots if at not in PRODUCTS[call.function]]
    dtypes = {args[at].dtype for at in call.slots}
    if call.autocast and torch.float64 not in dtypes and rows.is_floating_point():
        dtypes = {call.autocast}
    if depth != rows.size(-1) or len(dtypes) > 1 or any(e.shape != (width,) for e in biases):
        return None
    return torch.empty(*rows.shape[:-1], width, dtype=dtypes.pop(), device="meta")


def _layout_after(call: Call, args: Sequence[Any]) -> torch.Tensor | None:
    if call.kind is Kind.PRODUCT:
        return product_layout(call, args)
    first = next(each for each in args if isinstance(each, Deferred)).rows.layout
    if call.kind is not Kind.ELEMENTWISE:
        layout = call(first)
        keeps_rows = layout.dim() > 1 and layout.size(-1) == first.size(-1) and layout.numel() > 0
        return layout if keeps_rows and layout.dtype == first.dtype else None
    # Run the call on samples with no rows, to learn its type after autocast and promotion.
    samples = [
        torch.empty(0, each.size(-1), dtype=each.dtype, device=call.device)
        if isinstance(each, Deferred)
        else each
        for each in (args[at] for at in call.slots)
    ]
    sample = call(*samples)
    if sample is samples[0]:
        return first
    is_alike = sample.device == call.device and sample.size(-1) == first.size(-1)
    is_real = is_alike and sample.is_floating_point()
    return torch.empty(first.shape, dtype=sample.dtype, device="meta") if is_real else None


def columns_of(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Call]:
    """Splits a `chunk` along the last dimension, as in a fused gate, into one call per result."""
    given = dict(zip(("input", "chunks", "dim"), args, strict=False)) | kwargs
    tensor, count = given.get("input"), given.get("chunks")
    if function not in _CHUNKS or not isinstance(tensor, Deferred) or not isinstance(count, int):
        return []
    if given.get("dim") not in (-1, tensor.dim() - 1) or count < 1 or tensor.size(-1) % count:
        return []
    width = tensor.size(-1) // count
    parts = ((tensor, -1, at * width, width) for at in range(count))
    return [Call.of(Kind.ELEMENTWISE, torch.narrow, each, {}) for each in parts]


def step_of(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], is_exact: bool
) -> tuple[Call, torch.Tensor] | None:
    """Returns the call and its result's layout if it continues a chain. A write never does."""
    has_tensor = any(isinstance(each, torch.Tensor) for each in kwargs.values())
    if has_tensor or kwargs.get("inplace") or kwargs.get("rounding_mode"):
        return None
    if (kind := _kind_of(function, args, is_exact)) is None:
        return None
    call = Call.of(kind, function, args, kwargs)
    try:
        with modes.suspended(), torch.no_grad():
            layout = _layout_after(call, args)
    except (RuntimeError, TypeError, IndexError):  # the real call will say what is wrong
        return None
    return None if layout is None else (call, layout)
