"""Changes to a trace that save memory and leave every result the same, bit for bit."""

from dataclasses import replace
from typing import Any

import torch

from remate._core import Effect
from remate.torch import _ops
from remate.torch._trace.aliasing import copy_as
from remate.torch._trace.nodes import Node, Trace, Value

aten = torch.ops.aten

_HOST_CHUNK_BYTES, _GPU_CHUNK_BYTES = 2**19, 2**24  # small enough to stay in the cache
_MOST_CHUNKS = 64


def narrow_masks(trace: Trace) -> None:
    """Draws the CPU's dropout masks as bytes, not floats, so that a plan can afford them."""
    nodes: list[Node] = []
    for node in trace.forward:
        blank = nodes[-1] if nodes else None
        is_fresh = blank is not None and blank.call is _ops.filled and blank.outputs == node.writes
        if blank is None or not is_fresh or node.call is not aten.bernoulli_.float:
            nodes.append(node)
            continue
        (wide,) = node.writes
        layout = replace(wide.layout, dtype=torch.bool)
        narrow = Value(layout, layout.bytes)
        blank.args, blank.outputs = (layout, None), [narrow]
        node.args, node.writes = (narrow, *node.args[1:]), [narrow]
        widen = Node("copy", copy_as, (wide.layout, narrow), outputs=[wide], layer=node.layer)
        nodes += [node, widen]
    trace.forward = nodes


def whole_loss_gradient(
    gradient: torch.Tensor, log_shares: torch.Tensor, *rest: Any
) -> torch.Tensor:
    """Runs cross-entropy's two backward kernels, with the cast that autocast puts between them."""
    like = log_shares.new_empty((), dtype=gradient.dtype).expand(log_shares.shape)  # shape only
    picks = aten.nll_loss_backward(gradient, like, *rest).to(log_shares.dtype)
    result: torch.Tensor = aten._log_softmax_backward_data(picks, log_shares, 1, log_shares.dtype)
    return result


def loss_gradient(
    gradient: torch.Tensor,
    log_shares: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: torch.Tensor,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Runs `whole_loss_gradient` a few rows at a time. `out` may be `log_shares`."""
    out = torch.empty_like(log_shares) if out is None else out
    chunk_bytes = _GPU_CHUNK_BYTES if log_shares.is_cuda else _HOST_CHUNK_BYTES
    chunks = min(_MOST_CHUNKS, max(1, log_shares.nbytes // chunk_bytes))
    count = max(1, -(-len(log_shares) // chunks))
    for first in range(0, len(log_shares), count):
        rows = slice(first, first + count)
        given = gradient[rows] if gradient.dim() else gradient
        out[rows] = whole_loss_gradient(
            given, log_shares[rows], target[rows], weight, reduction, ignored, total_weight
        )
    return out


def picked_loss(
    log_shares: torch.Tensor, target: torch.Tensor, reduction: int, ignored: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """`nll_loss_forward` in float32, with only the labelled entries cast."""
    is_ignored = target == ignored
    picks = log_shares.gather(1, target.masked_fill(is_ignored, 0)[:, None]).float()
    loss, count = aten.nll_loss_forward(picks, -is_ignored.long(), None, reduction, -1)
    return loss, count


def _cast_from(node: Node | None) -> Value | None:
    if node is None or node.call is not aten._to_copy.default:
        return None
    source: Value = node.args[0]
    made = node.outputs[0].layout
    return source if made == replace(source.layout, dtype=made.dtype) else None


def fuse_losses(trace: Trace) -> None:
    """Rewrites cross-entropy to hold one tensor as large as the logits, instead of three."""
    nodes = trace.forward + trace.backward
    maker = {value: node for node in nodes for value in node.outputs}
    changed = {value.storage for node in nodes for value in node.writes}

    def uncast(value: Value) -> Value:
        source = _cast_from(maker.get(value))
        return value if source is None or changed & {value, source.storage} else source

    for node in nodes:
        if node.call is aten.nll_loss_forward.default:
            wide, target, weight, *options = node.args
            is_cast = uncast(wide) is not wide and wide.layout.dtype == torch.float32
            if is_cast and weight is None and len(wide.layout.shape) == 2:
                node.call, node.args = picked_loss, (uncast(wide), target, *options)
        elif node.call is aten._log_softmax_backward_data.default:
            sparse, log_shares, dim, dtype = node.args
            first, layout = maker.get(uncast(sparse)), log_shares.layout
            is_rowwise = len(layout.shape) == 2 and dim in (1, -1) and dtype == layout.dtype
            is_picked = first and first.call is aten.nll_loss_backward.default
            if first and is_picked and is_rowwise and uncast(sparse) not in changed:
                node.kind, node.call = "cross_entropy_backward", loss_gradient
                node.args = (first.args[0], log_shares, *first.args[2:])
    _drop_unread(trace)


def _drop_unread(trace: Trace) -> None:
    """Drops the nodes that nothing reads, since probing them takes more memory than the plan."""
    needed = {*trace.outputs, *trace.gradients.values()}
    kept = set()
    for node in reversed(trace.forward + trace.backward):
        has_effect = node.writes or node.statistics or node.effect != Effect.NONE
        if has_effect or needed.intersection(node.outputs):
            needed.update(node.inputs)
            kept.add(node)
    trace.forward = [node for node in trace.forward if node in kept]
    trace.backward = [node for node in trace.backward if node in kept]
