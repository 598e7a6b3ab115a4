"""Caches facts about a model until it changes, since finding them would take much of each step."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from remate import _core
from remate.torch import _ops
from remate.torch._compat import distributed, modes, private
from remate.torch._memory import devices
from remate.torch._memory.loop import Company, Loop
from remate.torch._tape.rows.splitter import Widths

ALONE = Company(has_gradients=False, passes=0)
FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
"""In evaluation these use fused kernels, with other rounding, unless a function mode is on."""


def is_compiled(module: nn.Module) -> bool:
    return modes.compiled_module(module) is not None or modes.is_compiled_in_place(module)


def _needs_python(module: nn.Module) -> bool:
    """Whether the module hooks must do more for this module than note that it runs."""
    is_special = isinstance(module, (*FAST_PATHS, nn.DataParallel)) or is_compiled(module)
    return is_special or bool(private.buffer_table(module)) or distributed.is_sharded(module)


@dataclass(frozen=True)
class Standing:
    """The memory that is resident whatever the step does."""

    other_weights: list[torch.Tensor]
    """Weights that the model does not list: FSDP's shards, a teacher's and the optimizers'."""
    sizes: tuple[int, ...]
    step_workspace: int


class Survey:
    """Facts about a model's modules and parameters. A survey does not keep the model alive."""

    def __init__(self, model: nn.Module) -> None:
        self.structure = _core.Census(model).structure
        modules = dict(model.named_modules())
        self.modules = set(map(weakref.ref, modules.values()))
        self.layers = _core.Layers()
        for name, module in modules.items():
            self.layers.add(module, name, _needs_python(module))
        parameters = list(model.parameters())
        self.parameter_ids = set(map(id, parameters))
        self.trained_bytes = sum(
            _ops.bytes_of(each)
            for each in parameters
            if each.requires_grad and not nn.parameter.is_lazy(each)
        )
        self.widths = Widths.of([*modules.values()], parameters)
        self.has_shards = distributed.has_shards(model)
        self.has_wrappers = any(map(distributed.is_wrapper, modules.values()))
        self.has_running_state = any(map(private.has_running_state, modules.values()))
        places = {each.device for each in parameters}
        self._places = [torch.empty(0, device=each) for each in places]
        self.signature = type(model).__name__, len(modules), len(parameters)
        self._standing: tuple[Any, Standing] | None = None

    def device_for(self, batch: list[torch.Tensor]) -> torch.device:
        return devices.training_device([*batch, *self._places])

    def standing(self, loop: Loop) -> Standing:
        def key() -> tuple[Any, ...]:
            return loop.settings(), loop.stepping.state_count()

        if self._standing is None or self._standing[0] != key() or self.has_shards:
            around = loop.surroundings(ALONE, ())
            own = {*self.parameter_ids, *map(id, loop.model.buffers())}
            others = [each for each in around.held if id(each) not in own]
            sizes = (*around.resident_bytes().values(),)
            self._standing = key(), Standing(others, sizes, around.step_workspace)
        return self._standing[1]
