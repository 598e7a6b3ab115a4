"""PyTorch's private interfaces to tensors, autograd, optimizers and wrappers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from remate.torch._compat import interfaces_of_this_release

with interfaces_of_this_release():
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.fx.experimental import _config
    from torch.optim.optimizer import (
        _default_to_fused_or_foreach,
        _global_optimizer_post_hooks,
        _global_optimizer_pre_hooks,
        register_optimizer_step_pre_hook,
    )
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensor", "FakeTensorMode", "TorchDispatchMode", "tree_leaves", "tree_map_only"]


storage_use_count = torch._C._storage_Use_Count
CAN_SWAP_DATA = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
current_node = torch._C._current_autograd_node
without_autocast = torch._C._DisableAutocast
next_backward_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""Returns the number of the next autograd node. Nodes are numbered as forward makes them."""
has_forward_gradients = torch._C._is_fwd_grad_enabled
"""Whether forward-mode gradients are on. A custom Function turns them off, unlike `no_grad`."""


def tensors_in(structure: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(structure) if isinstance(leaf, torch.Tensor)]


def tensors_held_by(value: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif depth and hasattr(leaf, "__dict__"):
            yield from tensors_held_by(vars(leaf), depth - 1)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def tensor_count(storage: torch.UntypedStorage) -> int:
    """The number of tensors that use the storage."""
    return int(storage_use_count(storage._cdata)) - 1


def swap_data(storage: Any, other: torch.UntypedStorage) -> None:
    """Swaps the memory of two storages, for every tensor that uses either."""
    storage._swap_data_ptr_(other)


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """Returns a storage over existing memory, which it does not own."""
    made: Any = torch._C._construct_storage_from_data_pointer(address, device, size)
    return made  # type: ignore[no-any-return]


def as_subclass(kind: Any, tensor: torch.Tensor) -> torch.Tensor:
    """Wraps the tensor in the subclass `kind`, without calling its constructor."""
    return torch.Tensor._make_subclass(kind, tensor)  # type: ignore[no-any-return]


def rebuilt(tensor: Any, change: Callable[[Any], Any]) -> torch.Tensor:
    """Rebuilds a tensor subclass with `change` applied to each of its inner tensors."""
    names, context = tensor.__tensor_flatten__()
    inner = {name: change(getattr(tensor, name)) for name in names}
    return tensor.__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())  # type: ignore[no-any-return]


def selecting_everything() -> contextlib.AbstractContextManager[Any]:
    """A context in which meta kernels take every element of a mask to be true."""
    return _config.patch(meta_nonzero_assume_all_nonzero=True)  # type: ignore[attr-defined,no-any-return]


def generator_id(generator: torch.Generator) -> int:
    """Identifies a generator. `id` would not, since an op gets a new Python object for it."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def has_storage(tensor: torch.Tensor) -> bool:
    return bool(torch._C._has_storage(tensor))


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """The tensors that a subclass names in `__tensor_flatten__`, if it has that method."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [each for name in names if isinstance(each := getattr(tensor, name), torch.Tensor)]


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def negative_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def dataless(kind: Any, layout: torch.Tensor, device: torch.device) -> Any:
    """A tensor of that subclass with no memory."""
    return torch.Tensor._make_wrapper_subclass(
        kind, layout.shape, layout.stride(), dtype=layout.dtype, device=device
    )


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's share of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_transformed() -> bool:
    has_dual_level = torch.autograd.forward_ad._current_level >= 0
    return bool(torch._C._are_functorch_transforms_active() or has_dual_level)


def is_in_custom_function() -> bool:
    return not has_forward_gradients()


@functools.cache
def has_dynamic_shape(op: Any) -> bool:
    return torch.Tag.dynamic_output_shape in op.tags


def version(tensor: torch.Tensor) -> int:
    """The tensor's version counter, which rises with each in-place change."""
    return 0 if tensor.is_inference() else int(tensor._version)


def version_probe(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns an empty tensor that shares the version counter, even inside a dispatch mode."""
    if tensor.is_inference() or tensor.is_quantized or tensor.is_nested:
        return None
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        probe = tensor.detach()
    probe.data = torch.empty(0, device=tensor.device)
    return probe


def _element_kind(declared: Any) -> str:
    """The kind of a schema's type. For a list or an optional, it is the kind of the element."""
    inner = getattr(declared, "getElementType", None)
    return (
        _element_kind(inner())
        if inner and declared.kind() != "TensorType"
        else str(declared.kind())
    )


@functools.cache
def typed_arguments(op: Any) -> list[tuple[str, str, bool]]:
    """Each argument's name and type, and whether it is written. A higher-order op has none."""
    arguments = op._schema.arguments if hasattr(op, "overloadpacket") else ()
    return [
        (
            each.name,
            _element_kind(each.real_type),
            bool(each.alias_info and each.alias_info.is_write),
        )
        for each in arguments
    ]


def bare_function(op: Any) -> Callable[..., Any]:
    """Returns a callable for the op that adds no Python frame."""
    return op._op if type(op) is torch._ops.OpOverload else op


def named_arguments(op: Any, args: Any, kwargs: Any) -> Iterator[tuple[str, Any, bool]]:
    """Each argument's name and value, and whether the op writes to it."""
    for position, (name, _, is_written) in enumerate(typed_arguments(op)):
        yield name, args[position] if position < len(args) else kwargs.get(name), is_written


def takes_device(op: Any) -> bool:
    return any(each.name == "device" and each.kwarg_only for each in op._schema.arguments)


def current_backward_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def attach(node: Any, value: object) -> None:
    """Keeps `value` alive for as long as the autograd node lives."""
    node.metadata.setdefault("remate", []).append(value)


def runs_foreign_code(node: Any) -> bool:
    """Whether the autograd node belongs to a custom Function, in Python or in C++."""
    is_custom = node.name().startswith("torch::autograd::CppNode")
    return is_custom or isinstance(node, torch.autograd.function.BackwardCFunction)


def function_name(node: Any) -> str:
    """The node's name with its module, since two libraries may give Functions the same name."""
    return f"{getattr(node, '_forward_cls', type(node)).__module__}.{node.name()}"


def input_shapes(node: Any) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and type of each gradient that an autograd node takes."""
    return [(tuple(each.shape), each.dtype) for each in node._input_metadata]


def input_count(node: Any) -> int:
    return len(node._input_metadata)


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def packed_by(node: Any) -> list[Any] | None:
    """Returns a node's saved tensors as the hooks packed them, or None if it has freed them."""
    packed: list[Any] = []
    try:
        for name in _saved_names(node.__class__):
            slots = [slot.data for slot in tree_leaves(getattr(node, name)) if slot is not None]
            packed += [each for each in slots if each is not None]
            if len(slots) == 1 and slots[0] is None and name != "_raw_saved_tensors":
                getattr(node, name.removeprefix("_raw"))  # raises if it was saved and then freed
    except RuntimeError:
        return None
    return packed


def saved_result(node: Any) -> torch.Tensor:
    return node._saved_result  # type: ignore[no-any-return]


def hides_saved(node: Any) -> bool:
    names = ("CopySlices", "torch::autograd::CppNode", "DifferentiableGraphBackward")
    return any(name in node.name() for name in names)


def backward_keeps_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def attribute_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Where a module keeps what its forward pass may assign."""
    return [vars(module), module._buffers, module._parameters]


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def has_running_state(module: torch.nn.Module) -> bool:
    """Whether the module has a buffer of the kind that forward updates, as BatchNorm has."""
    constants = getattr(module, "_non_persistent_buffers_set", ())
    buffers = module.named_buffers(recurse=False)
    return any(each.is_floating_point() and name not in constants for name, each in buffers)


def add_own_hook(tensor: torch.Tensor, hook: Any) -> RemovableHandle:
    """Adds a gradient hook that `torch.save` omits silently and `has_gradient_hooks` ignores."""
    hook.__torch_unserializable__ = hook.is_remates = True
    return tensor.register_hook(hook)  # type: ignore[no-any-return]


def has_hook(tensor: torch.Tensor, handle: RemovableHandle) -> bool:
    return handle.id in (tensor._backward_hooks or ())


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    users = [
        each for each in (tensor._backward_hooks or {}).values() if not hasattr(each, "is_remates")
    ]
    return bool(users or tensor._post_accumulate_grad_hooks)


def has_backward_hooks(model: torch.nn.Module) -> bool:
    """Whether any of the model's modules or parameters has a user's backward hook."""
    tables = (
        each._get_backward_pre_hooks() or any(each._get_backward_hooks())
        for each in model.modules()
    )
    return any(tables) or any(map(has_gradient_hooks, model.parameters()))


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Turns off autograd and autocast, since recorded ops already include gradients and casts."""
    with torch.no_grad(), torch._C._DisableAutocast():
        yield


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    users = [
        each for each in _global_optimizer_pre_hooks.values() if not hasattr(each, "is_remates")
    ]
    return bool(own or users or _global_optimizer_post_hooks)


def add_step_hook(hook: Any) -> RemovableHandle:
    """Adds a pre-hook to every optimizer's step. `has_step_hooks` ignores it."""
    hook.is_remates = True
    return register_optimizer_step_pre_hook(hook)


def bare_step(optimizer: torch.optim.Optimizer) -> Callable[[Any], Any]:
    """The class's own `step`, without hooks or a scheduler's wrapper."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[no-any-return]


def note_step(optimizer: Any) -> None:
    """Marks the optimizer as having stepped, since a scheduler warns if it sees no step."""
    optimizer._opt_called = True


def defaults_to_foreach(parameters: list[torch.Tensor]) -> bool:
    return bool(_default_to_fused_or_foreach(parameters, differentiable=False)[1])


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def set_children(module: torch.nn.Module, children: Any) -> None:
    vars(module)["_modules"] = children


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward is under way, or None."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


@dataclass(frozen=True)
class ShardGroup:
    shards: list[torch.Tensor]
    gathered: list[torch.Tensor]
    stays_gathered: bool
    holds_gradients: bool
    """Whether the group holds unsharded gradients, which are not to be reduced yet."""


def shard_groups(module: Any) -> list[ShardGroup]:
    """Describes the parameter groups of a module under `fully_shard`."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    found = []
    for group in groups:
        made = [getattr(each, "_unsharded_param", None) for each in group.fsdp_params]
        gathered = [each for each in made if each is not None]
        is_freed = group._reshard_after_forward and not group._use_post_forward_mesh
        found.append(
            ShardGroup(
                [each.sharded_param for each in group.fsdp_params],
                gathered,
                stays_gathered=not (is_freed and group.reshard_after_backward),
                holds_gradients=not group.reduce_grads
                or any(each.grad is not None for each in gathered),
            )
        )
    return found
