"""Records the ATen calls that eager PyTorch makes, with their views and writes."""

from typing import Any

import torch

from remate._core import Effect, Phase
from remate._errors import UnsupportedError
from remate.torch import _private
from remate.torch._nodes import Layout, Node, Value

# These read only their input's layout. As they stand they would keep its storage needed.
_FILLERS = {
    "empty_like": None,
    "new_empty": None,
    "new_empty_strided": None,
    "zeros_like": 0,
    "new_zeros": 0,
    "ones_like": 1,
    "new_ones": 1,
}
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}


def filled(layout: Layout, filler: int | None) -> torch.Tensor:
    return layout.empty() if filler is None else layout.empty().fill_(filler)


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Tensors that agree in all of this are interchangeable."""
    place = (_private.storage_id(tensor), tensor.storage_offset())
    return (*place, Layout.of(tensor), tensor.is_conj(), tensor.is_neg())


def _tensors_in(structure: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _private.tree_leaves(structure) if isinstance(leaf, torch.Tensor)]


def _draws(op: Any, named: dict[str, Any]) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and (
        "scaled_dot_product" not in str(op) or bool(named.get("dropout_p"))
    )


class Recorder(_private.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.constants: dict[Value, torch.Tensor] = {}
        self.phase = Phase.FORWARD
        self.layer = ""
        self.layer_of_backward: dict[int | None, str] = {}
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
            if isinstance(tensor, _private.FakeTensor):
                raise UnsupportedError(f"a tensor in {self.layer or 'the model'} has no producer")
            self.constants[self.add(tensor)] = tensor
        return self._values[_identity(tensor)]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        kind = op.overloadpacket.__name__
        if "c10d" in op.namespace:
            raise UnsupportedError(f"Remate does not plan the collective {op}")
        layer = self.layer
        if self.phase == Phase.BACKWARD:
            layer = self.layer_of_backward.get(_private.current_backward_number(), "")
        listed, named = _private.tree_map_only(torch.Tensor, self.value_of, (args, kwargs))
        node = Node(kind, op, listed, named, phase=self.phase, layer=layer)
        sources = {
            _private.storage_id(tensor): self.value_of(tensor)
            for tensor in _tensors_in((args, kwargs))
        }

        result = op(*args, **kwargs)

        if any(tensor.layout != torch.strided for tensor in _tensors_in(result)):
            raise UnsupportedError(f"{op} in {layer or 'the model'} makes a sparse tensor")
        if kind == "lift_fresh":  # a literal, which the code that follows may change in place
            node.call, sources = torch.clone, {}
        elif kind in _FILLERS:
            node.call, node.args, node.kwargs = filled, (Layout.of(result), _FILLERS[kind]), {}
        elif torch.Tag.inplace_view in op.tags:
            self._make_plain_view(node, result)
        else:
            self._find_effects(node, op)
        self._add_outputs(node, result, sources)
        if result is None and not node.writes:
            node.effect = Effect.ORDERED  # a check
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
        named = {}
        for name, value, is_written in _private.named_arguments(op, node.args, node.kwargs):
            named[name] = value
            if is_written:
                node.writes += [leaf for leaf in _private.tree_leaves(value) if leaf is not None]
        if _draws(op, named):
            node.effect = Effect.RANDOM
        if node.kind in _BATCH_NORMS and named["training"]:  # their schemas hide these writes
            running = (named["running_mean"], named["running_var"])
            node.statistics = [value for value in running if value is not None]

    def _add_outputs(self, node: Node, result: Any, sources: dict[int, Value]) -> None:
        is_sequence = isinstance(result, tuple | list)
        positions = []
        for position, tensor in enumerate(result if is_sequence else [result]):
            if isinstance(tensor, tuple | list) and _tensors_in(tensor):
                raise UnsupportedError(f"{node.kind} returns nested lists of tensors")
            if isinstance(tensor, torch.Tensor) and _identity(tensor) not in self._values:
                node.outputs.append(self.add(tensor, sources.get(_private.storage_id(tensor))))
                positions.append(position)
        node.positions = positions if is_sequence else None
