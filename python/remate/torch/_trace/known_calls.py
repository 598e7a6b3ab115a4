"""The calls whose trace is known to compute what eager PyTorch does, bit for bit.

A call is listed only if all of this holds for it and for its gradient:

- It reaches the same kernels on fake tensors as on real ones. Many do not: the gradient of
  `x.max()` is a product with a mask on fake tensors and a fill on real ones, so it has -0.0 where
  eager mode has 0.0. ATen's source marks such places with `isTensorSubclassLike`.
- Its kernels do nothing that their schemas, their tags and `src/aten` do not say.
- Zeros are valid inputs to its kernels, so that probing them cannot trip a device's assertion.

So another library's op, a custom `autograd.Function`, a Triton kernel and a higher-order op such
as `flex_attention` are never listed. `tests/torch/test_op_samples.py` tries PyTorch's own samples.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from remate.torch._compat import compiler, divergence, private

# Each name stands for the function of `torch` or `torch.nn.functional`, the method and the
# attribute of a tensor, and the in-place form.
_ELEMENTWISE = """
    abs acos add addcdiv addcmul asin atan atan2 ceil clamp clamp_max clamp_min clip cos cosh div
    divide erf erfc exp exp2 expm1 floor floor_divide fmod lerp log log10 log1p log2 logit maximum
    minimum mul multiply nan_to_num neg pow reciprocal remainder round rsqrt rsub sigmoid sign sin
    sinh sqrt square sub subtract tan tanh true_divide trunc where masked_fill
    acosh asinh atanh deg2rad digamma erfinv frac hypot lgamma logaddexp rad2deg xlogy
    eq ge gt le lt ne isfinite isinf isnan logical_and logical_not logical_or logical_xor
    bitwise_and bitwise_not bitwise_or bitwise_xor
    celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish prelu relu relu6
    selu silu softplus softsign threshold hardshrink softshrink tanhshrink
"""
_REDUCTIONS = """
    all amax amin any argmax argmin argsort cumsum diff logsumexp max mean min norm sort std
    std_mean sum topk var var_mean log_softmax softmax softmin normalize cosine_similarity
    pairwise_distance
"""
_LAYERS = """
    addmm addmv baddbmm bilinear bmm dot einsum linear matmul mm mv outer tensordot embedding
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    batch_norm group_norm instance_norm layer_norm local_response_norm rms_norm
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d max_pool1d max_pool2d max_pool3d
    fold grid_sample interpolate pad pixel_shuffle pixel_unshuffle
    multi_head_attention_forward scaled_dot_product_attention
    binary_cross_entropy_with_logits cross_entropy huber_loss kl_div l1_loss mse_loss nll_loss
    smooth_l1_loss binary_cross_entropy margin_ranking_loss triplet_margin_loss
"""
_COPIES = """
    cat clone concat concatenate contiguous copy fill flip gather hstack index_select repeat
    repeat_interleave roll scatter scatter_add stack tile tril triu vstack zero
    diag diag_embed fliplr flipud index_add rot90
    bfloat16 bool double float half int long to type type_as
"""
_FACTORIES = """
    arange as_tensor empty empty_like eye full full_like linspace new_empty new_full new_ones
    new_zeros ones ones_like scalar_tensor tensor zeros zeros_like
    bernoulli dropout dropout1d dropout2d dropout3d normal rand rand_like randint randn randn_like
    randperm uniform alpha_dropout
"""
# These are listed without in-place forms, which change a layout in a way that no trace follows.
_VIEWS = """
    T broadcast_to chunk detach diagonal expand expand_as flatten mT meshgrid movedim narrow permute
    reshape reshape_as select split squeeze swapaxes t transpose unbind unflatten unfold unsqueeze
    view view_as broadcast_tensors ravel split_with_sizes
    dim numel shape size stride
"""
_OPERATORS = """
    abs add and_ eq floordiv ge getitem gt iadd iand imul invert ior ipow isub itruediv le lt matmul
    mod mul ne neg or_ pow setitem sub truediv xor
"""
# Dynamo records `no_grad` and `autocast` as these.
_SWITCHES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast", "_log_api_usage_once")

_COMPUTING = f"{_ELEMENTWISE} {_REDUCTIONS} {_LAYERS} {_COPIES} {_FACTORIES}".split()
_NAMES = {*_COMPUTING, *(f"{name}_" for name in _COMPUTING), *_VIEWS.split()}
_MODULES = (torch, functional, compiler.NATIVE_FUNCTIONAL)
_FUNCTIONS = {
    *(vars(module).get(name) for module in _MODULES for name in _NAMES),
    *(getattr(torch.Tensor, name, None) for name in _NAMES),
    *(getattr(operator, name) for name in _OPERATORS.split()),
    torch.linalg.vector_norm,
}
_ON_SIZES = {
    *(each for module in (operator, math) for each in vars(module).values() if callable(each)),
    *(each for name, each in vars(torch).items() if name.startswith(("sym_", "_sym_"))),
    *(int, float, round, min, max, torch.Size),
}
_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


def _extreme(input: Any, *rest: Any, **options: Any) -> str | None:
    return "of a whole tensor" if divergence.learns(input) and not rest and not options else None


def _norm(input: Any, p: Any = None, *_: Any, **__: Any) -> str | None:
    return "of singular values" if p == "nuc" else None


def _masked_fill(input: Any, mask: Any, value: Any) -> str | None:
    return "with a value that needs a gradient" if divergence.learns(value) else None


def _matmul(input: Any, other: Any) -> str | None:
    return "of one matrix with a batch" if divergence.folds_a_batch(input, other) else None


def _cross_entropy(*args: Any, **options: Any) -> str | None:
    is_inexact = divergence.smooths_with_weights(*args, **options)
    return "with class weights and smoothing" if is_inexact else None


def _embedding(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> str | None:
    return "with max_norm" if max_norm else None


def _setitem(input: Any, index: Any, value: Any) -> str | None:
    """A probe's mask of zeros would pick no elements, and so would not fit the values."""
    has_mask = any(each.dtype in (torch.bool, torch.uint8) for each in private.tensors_in(index))
    return "with a mask and a tensor" if has_mask and isinstance(value, torch.Tensor) else None


def _repeat_interleave(*args: Any, **kwargs: Any) -> str | None:
    """A probe's counts of zero would not add up to the output's size."""
    is_by_number = len(private.tensors_in((args, kwargs))) == 1 and (
        args[1:] or "repeats" in kwargs
    )
    return None if is_by_number else "with a tensor of counts"


# Each function takes a call's arguments, and describes the call if that form is not exact.
_EXCEPTIONS: dict[str, Callable[..., str | None]] = {
    "max": _extreme,
    "min": _extreme,
    "norm": _norm,
    "masked_fill": _masked_fill,
    "matmul": _matmul,
    "cross_entropy": _cross_entropy,
    "embedding": _embedding,
    "setitem": _setitem,
    "repeat_interleave": _repeat_interleave,
}


def _form(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """What makes this call of a listed function an exception, if anything does."""
    leaves = private.tree_leaves((args, kwargs))
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        return "with a generator of its own"
    if kwargs.get("out") is not None:
        return "with out="
    for leaf in leaves:
        dtype = leaf.dtype if isinstance(leaf, torch.Tensor) else leaf
        if isinstance(leaf, complex) or (isinstance(dtype, torch.dtype) and dtype not in _DTYPES):
            return f"on {dtype}"
    exception = _EXCEPTIONS.get(name.removesuffix("_"))
    return exception(*args, **kwargs) if exception else None


def doubt_about(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Returns None if a call in Dynamo's graph is known to be exact, or else a description."""
    if target is getattr:
        target = args[1]
    name = compiler.name_of(target)
    if name in _SWITCHES or (target in _ON_SIZES and not private.tensors_in((args, kwargs))):
        return None
    if target not in (_NAMES if isinstance(target, str) else _FUNCTIONS):
        is_custom = name == "autograd_function_apply"
        return "a custom autograd.Function" if is_custom else name
    form = _form(name, args, kwargs)
    return form and f"{name} {form}"
