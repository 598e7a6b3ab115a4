"""A cross-entropy by tiles of rows. Each row's loss is found alone, and PyTorch reduces those."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import GradientEdge
from torch.nn import functional

from remate import _core
from remate.torch._compat import modes, private
from remate.torch._tape import apart
from remate.torch._tape.rows import deferred, expression
from remate.torch._tape.rows.expression import Call, Kind, Rows

aten = torch.ops.aten
NODE_NAME = "TiledCrossEntropyBackward"
_READS_RESULT: dict[str, Any] = {
    "LogSoftmaxBackward0": lambda given, result: aten._log_softmax_backward_data(
        given, result, 1, result.dtype
    ),
    "TanhBackward0": aten.tanh_backward,
}
_OPTIONS = ["weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing"]
_CASTS_IN_A_LOSS = 2  # one before the log-probabilities, and one after


@dataclass(frozen=True)
class Request:
    logits: Any
    target: torch.Tensor
    ignored: int
    reduction: str

    @staticmethod
    def of(args: Sequence[Any], kwargs: dict[str, Any]) -> "Request | None":
        """Parses a cross-entropy call. Returns None unless it has class indices and no weights."""
        given = dict(zip(("input", "target", *_OPTIONS), args, strict=False)) | kwargs
        logits, target = given.pop("input", None), given.pop("target", None)
        ignored, reduction = given.pop("ignore_index", -100), given.pop("reduction", "mean")
        if given.pop("label_smoothing", 0) or any(each is not None for each in given.values()):
            return None
        if not isinstance(logits, torch.Tensor) or type(target) is not torch.Tensor:
            return None
        is_usual = logits.dim() == 2 and target.shape == logits.shape[:1]
        if not is_usual or target.dtype != torch.int64 or reduction not in ("mean", "sum", "none"):
            return None
        return Request(logits, target, ignored, reduction) if logits.requires_grad else None

    @property
    def call(self) -> Call:
        options = {"ignore_index": self.ignored, "reduction": "none"}
        arguments = self.logits, self.target
        return Call.of(Kind.ELEMENTWISE, functional.cross_entropy, arguments, options)

    def targets(self, cut: Rows | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns a target for each row before the cut, and a mask of the rows that it keeps."""
        if cut is None:
            return self.target, None
        count = cut.parents[0].layout.shape[:-1].numel()
        target = self.target.new_full((count,), self.ignored)
        kept = torch.zeros_like(target, dtype=torch.bool)
        part = cut.kept_part(target)
        part.copy_(self.target.reshape(part.shape))
        cut.kept_part(kept).fill_(True)
        return target, kept

    def reduce(self, losses: torch.Tensor, cut: Rows | None) -> torch.Tensor:
        """Reduces by `nll_loss` with one class, which adds the rows in the plain loss's order."""
        losses = losses if cut is None else cut.kept_part(losses)
        is_ignored = self.target == self.ignored
        return functional.nll_loss(
            -losses.reshape(-1, 1), -is_ignored.long(), ignore_index=-1, reduction=self.reduction
        )


def _nodes_behind(tensor: torch.Tensor) -> list[Any]:
    """Lists the autograd nodes of an unbranched graph, from its leaf to `tensor`."""
    nodes, node = [], tensor.grad_fn
    while node is not None and node.next_functions:
        nodes.append(node)
        node = node.next_functions[0][0]
    return nodes[::-1]


def _result_of(node: Any) -> GradientEdge:
    return GradientEdge(node, 0)


def _operand_of(node: Any) -> list[GradientEdge]:
    return [GradientEdge(*node.next_functions[0])]


@dataclass(frozen=True)
class Tiling:
    """The calls from the existing logits to each row's loss. Each step is one autograd node."""

    steps: tuple[Call, ...]
    loss: Call
    rows: int
    """The number of rows in a tile."""
    tile_bytes: int

    @property
    def key(self) -> tuple[Any, ...]:
        names = ((each.function.__name__, repr(each.args), each.autocast) for each in self.steps)
        return self.rows, self.loss.autocast, *names

    def _tiles(self, *tensors: torch.Tensor | None) -> Iterator[list[Any]]:
        assert tensors[0] is not None
        for first in range(0, len(tensors[0]), self.rows):
            yield [None if each is None else each[first : first + self.rows] for each in tensors]

    def chain(self, logits: torch.Tensor, target: torch.Tensor, kept: Any) -> torch.Tensor:
        for step in self.steps:
            logits = step.on_tile(kept, logits)
        return self.loss(logits, target)

    def losses(self, logits: torch.Tensor, target: torch.Tensor, kept: Any) -> torch.Tensor:
        with torch.no_grad():
            return torch.cat([self.chain(*tile) for tile in self._tiles(logits, target, kept)])

    def nodes(self, logits: torch.Tensor, target: torch.Tensor, kept: Any) -> list[Any]:
        with torch.enable_grad():
            return _nodes_behind(self.chain(logits.detach().requires_grad_(), target, kept))

    def gradient(self, inputs: Sequence[Any], given: Sequence[torch.Tensor | None]) -> torch.Tensor:
        """Returns a tile's gradient for the logits. `given` has one, or None, for each node."""
        nodes = self.nodes(*inputs)
        reached = {
            _result_of(n): each for n, each in zip(nodes, given, strict=True) if each is not None
        }
        return torch.autograd.grad([*reached], _operand_of(nodes[0]), [*reached.values()])[0]

    def differentiable_gradient(
        self, inputs: Sequence[Any], given: Sequence[Any], places: Sequence[torch.Tensor]
    ) -> Any:
        """The gradient for `create_graph`. Saved results are tied to the user's `places`."""
        gradient = None
        for at, node in reversed([*enumerate(self.nodes(*inputs))]):
            if given[at] is not None:
                gradient = given[at] if gradient is None else gradient + given[at]
            if gradient is not None and node.name() in _READS_RESULT:
                result = deferred.in_place_of(places[at], private.saved_result(node))
                gradient = _READS_RESULT[node.name()](gradient, result)
            elif gradient is not None:
                ends = [_result_of(node)], _operand_of(node)
                (gradient,) = torch.autograd.grad(*ends, [gradient], create_graph=True)
        return gradient

    def write_gradient(self, out: torch.Tensor, inputs: Sequence[Any], given: Any) -> None:
        for tile, *rest in self._tiles(out, *inputs, *given):
            tile.copy_(self.gradient(rest[: len(inputs)], rest[len(inputs) :]))


class TiledCrossEntropy(torch.autograd.Function):
    """Returns placeholders for the tensors between logits and loss, and then each row's loss."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, ctx.tiling, make_results = arguments
        results = make_results()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *results[:-1])
        return results

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> Any:
        saved, gradient = ctx.saved_tensors, None
        inputs, places = saved[:3], saved[3:]
        is_reached = any(each is not None for each in given)
        if is_reached and torch.is_grad_enabled():
            gradient = ctx.tiling.differentiable_gradient(inputs, given, places)
        elif is_reached:
            packed = (private.packed_by(ctx) or [None])[0]
            is_spent = isinstance(packed, _core.Saved) and packed.is_last_use
            gradient = inputs[0].data if is_spent else torch.empty_like(inputs[0])
            ctx.tiling.write_gradient(gradient, inputs, given)
        return gradient, None, None, None, None


def exact_losses(
    recorder: _core.Recorder, tiling: Tiling, logits: torch.Tensor, target: Any, kept: Any
) -> tuple[torch.Tensor, ...]:
    """Computes each row's loss off the tape, so that the tile count does not change the path."""
    with modes.suspended(), modes.without_saved_hooks():
        nodes = tiling.nodes(logits[:0], target[:0], None if kept is None else kept[:0])
    dtypes = [private.input_shapes(node)[0][1] for node in nodes[:-1]]
    casts = _CASTS_IN_A_LOSS if tiling.loss.autocast or logits.itemsize < 4 else 0
    recorder.allow((len(tiling.steps) + 1 + casts) * tiling.tile_bytes + 2 * target.nbytes)
    losses = apart.call(tiling.losses, (logits, target, kept), None)
    places = [deferred.hollow(logits.shape, dtype, logits.device) for dtype in dtypes]
    recorder.take_results([losses, *places])
    results: tuple[torch.Tensor, ...] = TiledCrossEntropy.apply(
        logits, target, kept, tiling, functools.partial(tuple, [*places, losses])
    )
    recorder.take_results([])  # registers the new autograd node with this pass
    return results


def inexact_losses(request: Request, count: int) -> torch.Tensor:
    logits = request.logits.rows
    target, kept = request.targets(logits.cut)
    losses = Rows(request.call, [logits, Rows.source(target)], logits.layout)
    return expression.by_tiles([losses], count, kept)[0]
