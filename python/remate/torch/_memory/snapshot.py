"""Everything that a training step changes, and how to put it back."""

import contextlib
import copy
import gc
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from remate.torch._compat import private
from remate.torch._memory import optimizers


def named_tensors(model: torch.nn.Module, *stepping: Optimizer) -> dict[str, torch.Tensor]:
    """The weights, the buffers and the optimizers' state."""
    tensors: dict[str, torch.Tensor] = dict((*model.named_parameters(), *model.named_buffers()))
    names = {id(tensor): name for name, tensor in tensors.items()}
    pairs = [(own, each) for own in stepping for each in optimizers.parameters_of(own)]
    for number, (optimizer, parameter) in enumerate(pairs):
        name = names.get(id(parameter), f"parameter {number}")
        tensors[name] = parameter
        for key, value in optimizer.state.get(parameter, {}).items():
            for index, tensor in enumerate(private.tensors_in(value)):
                tensors[f"{name}.{key}" + (f".{index}" if index else "")] = tensor
    return tensors


def generators(model: torch.nn.Module) -> list[torch.Generator]:
    own = [value for module in model.modules() for value in vars(module).values()]
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [
        torch.default_generator,
        *gpus,
        *(each for each in own if type(each) is torch.Generator),
    ]


def _tables(model: torch.nn.Module, *stepping: Optimizer) -> list[dict[Any, Any]]:
    """The dicts whose entries a step may add or replace."""
    tables: list[dict[Any, Any]] = []
    for module in model.modules():
        tables += private.attribute_tables(module)
    for optimizer in stepping:
        state = optimizer.state
        tables += [vars(optimizer), state, *state.values(), *optimizer.param_groups]
    return tables + [vars(each) for each in _schedulers_of(stepping)]


def _schedulers_of(stepping: Sequence[Optimizer]) -> list[LRScheduler]:
    """Finds the schedulers among all live objects, since an optimizer does not know its own."""
    found = (each for each in gc.get_objects() if issubclass(type(each), LRScheduler))
    return [e for e in found if optimizers.unwrapped(vars(e).get("optimizer")) in stepping]


@contextlib.contextmanager
def preserved(model: torch.nn.Module, *stepping: Optimizer) -> Iterator[Callable[[], None]]:
    """Restores the state at the end, and whenever the function that it yields is called.

    The values wait in a file, since a second copy may not fit in memory.
    """
    tensors = list(named_tensors(model, *stepping).values())
    if any(tensor.is_meta for tensor in tensors):
        raise ValueError("ops cannot run on the meta device; use capture() to plan the model")
    gradients = [(each, each.grad) for each in tensors if each.is_leaf and each.requires_grad]
    tables = [(table, copy.copy(table)) for table in _tables(model, *stepping)]
    states = [(generator, generator.get_state()) for generator in generators(model)]
    with tempfile.TemporaryDirectory(prefix="remate-") as folder:
        path = Path(folder, "state.pt")
        torch.save([tensor.detach() for tensor in tensors], path)

        def restore() -> None:
            for table, entries in tables:
                table.clear()
                table.update(entries)
            saved = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
            for tensor, value in zip(tensors, saved, strict=True):
                # An expanded tensor cannot be written to, so the step has not changed it.
                if 0 not in tensor.stride() or tensor.numel() == 1:
                    tensor.data.copy_(value)
            for tensor, gradient in gradients:
                tensor.grad = gradient
            for generator, state in states:
                generator.set_state(state)

        try:
            yield restore
        finally:
            restore()
