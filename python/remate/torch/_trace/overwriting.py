"""Lets an op put its output in an input that is not needed again."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from remate.torch._trace.nodes import Node, Trace, Value
from remate.torch._trace.rewrites import loss_gradient

aten = torch.ops.aten


def _into(function: Callable[..., Any], keyword: str = "out") -> Callable[..., Any]:
    return functools.partial(_call_into, function, keyword)


def _call_into(function: Any, keyword: str, spent: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs, **{keyword: spent})


def _relu(spent: torch.Tensor, _same: torch.Tensor) -> torch.Tensor:
    return spent.relu_()


# For each op, an overwriting form of the same kernel, and the arguments that it may overwrite.
_ELEMENTWISE: dict[Any, tuple[Callable[..., Any], tuple[int, ...]]] = {
    **{op.Tensor: (_into(op.out), (0, 1)) for op in (aten.add, aten.sub, aten.mul, aten.div)},
    **{
        op.default: (_into(op.out), (0,))
        for op in (aten.neg, aten.exp, aten.tanh, aten.sigmoid, aten.silu, aten.gelu)
    },
    **{
        op.default: (_into(op.grad_input, "grad_input"), (0,))
        for op in (
            aten.threshold_backward,
            aten.hardtanh_backward,
            aten.tanh_backward,
            aten.sigmoid_backward,
            aten.silu_backward,
            aten.gelu_backward,
        )
    },
    aten.pow.Tensor_Scalar: (_into(aten.pow.Tensor_Scalar_out), (0,)),
    aten.relu.default: (_relu, (0,)),
    loss_gradient: (_into(loss_gradient), (1,)),
}
# On the CPU these read a whole row before they write it. The last number is the position of `dim`.
_ROWWISE: dict[Any, tuple[Callable[..., Any], tuple[int, ...], int]] = {
    aten._softmax.default: (_into(aten._softmax.out), (0,), 1),
    aten._log_softmax.default: (_into(aten._log_softmax.out), (0,), 1),
    aten._softmax_backward_data.default: (
        _into(aten._softmax_backward_data.out, "grad_input"),
        (0,),
        2,
    ),
}


def _rule(node: Node) -> tuple[Callable[..., Any], tuple[int, ...]] | None:
    if node.call not in _ROWWISE:
        return _ELEMENTWISE.get(node.call)
    function, positions, dim = _ROWWISE[node.call]
    layout = node.outputs[0].layout
    is_rowwise = layout.device.type == "cpu" and node.args[dim] in (-1, len(layout.shape) - 1)
    return (function, positions) if is_rowwise else None


def offer_overwrites(trace: Trace) -> None:
    """Marks the inputs that each op may overwrite, but no gradient that the caller may hold."""
    for node in trace.forward + trace.backward:
        if len(node.outputs) != 1 or (rule := _rule(node)) is None:
            continue
        output = node.outputs[0]
        node.overwrite = rule[0]
        node.reusable = [
            value
            for value in (node.args[position] for position in rule[1])
            if isinstance(value, Value)
            and (value.layout, value.offset) == (output.layout, 0)
            and value.storage.bytes == output.bytes
            and value.storage not in trace.tangents.values()
        ]
