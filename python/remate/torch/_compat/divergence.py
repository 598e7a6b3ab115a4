"""The calls that "diverge": under any dispatch mode ATen computes them with other rounding.

ATen's source marks them with `isTensorSubclassLike`. `tests/torch/test_divergence.py` looks for
more.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import functional

_SINGULAR_ORDERS = ("nuc", 2, -2)
_NODES = {
    *("ProdBackward0", "ProdBackward1", "CumprodBackward0", "MaskedFillBackward1"),
    *("MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0"),
    "LinalgDetBackward0",
}


def learns(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()


def folds_a_batch(input: Any, other: Any, **_: Any) -> bool:
    """Under a mode matmul folds away a batch of one. Otherwise it does so only for a gradient."""
    if not isinstance(other, torch.Tensor) or not input.dim() == other.dim() == 3:
        return False
    singles = [each for each in (input, other) if each.size(0) == 1]
    return len(singles) == 1 and not learns(singles[0])


def smooths_with_weights(
    input: Any, target: Any, weight: Any = None, *rest: Any, **options: Any
) -> bool:
    return weight is not None and bool(any(rest[4:]) or options.get("label_smoothing"))


def _is_constant(*args: Any, **options: Any) -> bool:
    """Whether no argument needs a gradient. A mode still makes ATen use the algorithm for that."""
    return not any(map(learns, (*args, *options.values())))


def _is_matrix_norm(*args: Any, **options: Any) -> bool:
    input, order, dim = (*args, None, None, None)[:3]
    order, dim = options.get("ord", order), options.get("dim", dim)
    is_matrix = len(dim) == 2 if isinstance(dim, tuple | list) else dim is None
    return is_matrix and order in _SINGULAR_ORDERS and not learns(input)


def _is_nuclear(input: Any, p: Any = None, *_: Any, **__: Any) -> bool:
    return isinstance(p, str) and p == "nuc" and not learns(input)


_PRODUCTS = torch.matmul, torch.linalg.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__
_SPECTRA = "cond", "eigvals", "eigvalsh", "matrix_rank", "svdvals"

CALLS: dict[Any, Callable[..., bool]] = {
    **dict.fromkeys((*_PRODUCTS, torch.Tensor.__rmatmul__), folds_a_batch),
    **{getattr(torch.linalg, name): _is_constant for name in _SPECTRA},
    **dict.fromkeys((torch.linalg.norm, torch.linalg.matrix_norm), _is_matrix_norm),
    **dict.fromkeys((torch.norm, torch.Tensor.norm), _is_nuclear),
    torch.nuclear_norm: _is_constant,
    functional.cross_entropy: smooths_with_weights,
    getattr(functional, "linear_cross_entropy", None): (
        lambda *_, weight=None, **options: smooths_with_weights(None, None, weight, **options)
    ),
}
"""For each function, a test of a call's arguments that says whether the call diverges."""


def diverges(function: Any, args: Any, kwargs: Any) -> bool:
    return function in CALLS and CALLS[function](*args, **(kwargs or {}))


def nodes_among(nodes: Iterable[Any]) -> list[Any]:
    return [node for node in nodes if node.name() in _NODES]
