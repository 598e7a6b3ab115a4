"""Records the ATen calls that eager PyTorch makes, with their views and writes."""

from typing import Any

import torch

from remate._core import Effect, Phase
from remate._errors import UnsupportedError
from remate.torch import _ops
from remate.torch._compat import private
from remate.torch._layout import Layout
from remate.torch._trace.nodes import Node, Value


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Returns a key that is equal only for tensors that are interchangeable."""
    place = (private.storage_id(tensor), tensor.storage_offset())
    return (*place, Layout.of(tensor), tensor.is_conj(), tensor.is_neg())


class Recorder(private.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[Node] = []
        self.constants: dict[Value, torch.Tensor] = {}
        self.phase = Phase.FORWARD
        self.layer = ""
        self.is_paused = False
        self.is_known = True
        self.origin_of_backward: dict[int | None, tuple[str, bool]] = {}
        """For each autograd node's number, its forward call's layer and `Node.is_known`."""
        self._values: dict[tuple[Any, ...], Value] = {}
        self._alive: list[Any] = []  # so that no storage's address is used twice

    def add(self, tensor: torch.Tensor, view_of: Value | None = None) -> Value:
        layout = Layout.of(tensor)
        size = layout.bytes if view_of else tensor.untyped_storage().nbytes()
        value = Value(layout, size, view_of, int(tensor.storage_offset()))
        self._values[_identity(tensor)] = value
        self._alive.append(tensor.untyped_storage())
        return value

    def value_of(self, tensor: torch.Tensor) -> Value:
        if _identity(tensor) not in self._values:
            if isinstance(tensor, private.FakeTensor):
                raise UnsupportedError(f"a tensor in {self.layer or 'the model'} has no producer")
            self.constants[self.add(tensor)] = tensor
        return self._values[_identity(tensor)]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        kind = _ops.kind_of(op)
        if _ops.is_collective(op):
            raise UnsupportedError(f"Remate does not plan the collective {op}")
        layer, is_known = self.layer, self.is_known
        if self.phase == Phase.BACKWARD:
            number = private.current_backward_number()
            layer, is_known = self.origin_of_backward.get(number, ("", True))
        listed, named = private.tree_map_only(torch.Tensor, self.value_of, (args, kwargs))
        node = Node(kind, op, listed, named, phase=self.phase, layer=layer, is_known=is_known)
        sources = {
            private.storage_id(tensor): self.value_of(tensor)
            for tensor in private.tensors_in((args, kwargs))
        }

        result = op(*args, **kwargs)

        if any(tensor.layout != torch.strided for tensor in private.tensors_in(result)):
            raise UnsupportedError(f"{op} in {layer or 'the model'} makes a sparse tensor")
        if kind == "lift_fresh":  # a literal, which the code that follows may change in place
            node.call, sources = torch.clone, {}
        elif kind in _ops.FILLERS:
            node.call, node.args, node.kwargs = (
                _ops.filled,
                (Layout.of(result), _ops.FILLERS[kind]),
                {},
            )
        elif torch.Tag.inplace_view in op.tags:
            self._make_plain_view(node, result)
        else:
            self._find_effects(node, op)
        self._add_outputs(node, result, sources)
        if result is None and not node.writes:
            node.effect = Effect.ORDERED  # an op with no result and no write is a check
        if node.outputs or node.writes or node.effect != Effect.NONE:
            self.nodes.append(node)
        return result

    @staticmethod
    def _make_plain_view(node: Node, result: torch.Tensor) -> None:
        base = node.args[0]
        if result.untyped_storage().nbytes() > base.storage.bytes or node.kind == "set_":
            raise UnsupportedError(f"{node.kind} in {node.layer or 'the model'} replaces a storage")
        node.call, node.kwargs = torch.as_strided, {}
        node.args = (base, tuple(result.shape), result.stride(), result.storage_offset())

    @staticmethod
    def _find_effects(node: Node, op: Any) -> None:
        effects = _ops.effects_of(op, node.args, node.kwargs)
        node.writes, node.statistics = effects.writes, effects.statistics
        node.draws, node.generator = effects.draws, effects.generator
        # Nothing says what another library's op does besides making its outputs.
        if _ops.rule_of(op).decides or effects.has_own_random_state or op.namespace != "aten":
            node.effect = Effect.ORDERED
        elif effects.draws:
            node.effect = Effect.RANDOM

    def _add_outputs(self, node: Node, result: Any, sources: dict[int, Value]) -> None:
        is_sequence = isinstance(result, tuple | list)
        positions = []
        for position, tensor in enumerate(result if is_sequence else [result]):
            if isinstance(tensor, tuple | list) and private.tensors_in(tensor):
                raise UnsupportedError(f"{node.kind} returns nested lists of tensors")
            if isinstance(tensor, torch.Tensor) and _identity(tensor) not in self._values:
                node.outputs.append(self.add(tensor, sources.get(private.storage_id(tensor))))
                positions.append(position)
        node.positions = positions if is_sequence else None
