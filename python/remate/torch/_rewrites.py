"""Changes to a trace that save memory and leave every result the same, bit for bit."""

from collections import Counter
from dataclasses import replace

import torch

from remate.torch import _ops
from remate.torch._aliasing import copy_as
from remate.torch._nodes import Node, Trace, Value

aten = torch.ops.aten

_HOST_CHUNK_BYTES, _GPU_CHUNK_BYTES = 2**19, 2**24  # small enough to stay in the cache
_MOST_CHUNKS = 64


def narrow_masks(trace: Trace) -> None:
    """On the CPU, dropout draws its mask as floats. As bytes, a plan can afford to keep it."""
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
    """Cross-entropy's two backward kernels, a few rows at a time. `out` may be `log_shares`."""
    out = torch.empty_like(log_shares) if out is None else out
    chunk_bytes = _GPU_CHUNK_BYTES if log_shares.is_cuda else _HOST_CHUNK_BYTES
    chunks = min(_MOST_CHUNKS, max(1, log_shares.nbytes // chunk_bytes))
    count = max(1, -(-len(log_shares) // chunks))
    for first in range(0, len(log_shares), count):
        rows = slice(first, first + count)
        given = gradient[rows] if gradient.dim() else gradient
        part = log_shares[rows]
        picks = aten.nll_loss_backward(
            given, part, target[rows], weight, reduction, ignored, total_weight
        )
        out[rows] = aten._log_softmax_backward_data(picks, part, 1, part.dtype)
    return out


def fuse_loss_gradients(trace: Trace) -> None:
    """Eagerly, three tensors as large as the logits exist at once. This way one is enough."""
    reads = Counter(value for node in trace.backward for value in node.inputs)
    picks = {n.outputs[0]: n for n in trace.backward if n.call is aten.nll_loss_backward.default}
    for node in trace.backward:
        if node.call is not aten._log_softmax_backward_data.default:
            continue
        sparse, log_shares, dim, dtype = node.args
        first, layout = picks.get(sparse), log_shares.layout
        is_rowwise = len(layout.shape) == 2 and dim in (1, -1) and dtype == layout.dtype
        if first and is_rowwise and reads[sparse] == 1 and first.args[1] is log_shares:
            node.kind, node.call, node.args = "cross_entropy_backward", loss_gradient, first.args
            first.call = None
    trace.backward = [node for node in trace.backward if node.call is not None]
