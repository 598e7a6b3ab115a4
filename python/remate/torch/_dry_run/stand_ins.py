"""Gives a model, its optimizer and its batch hollow tensors for the length of a dry run."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from remate.torch._compat import private
from remate.torch._dry_run.device import MOST_KNOWN_BYTES
from remate.torch._dry_run.hollow import Hollows, view_of
from remate.torch._layout import Layout
from remate.torch._memory import optimizers

_CPU = torch.device("cpu")
_DEEPEST_ATTRIBUTE = 3  # a quantised weight's scales are in an object inside another


class StandIns:
    def __init__(self, hollows: Hollows) -> None:
        self._hollows = hollows
        self._made: dict[int, tuple[Any, Any]] = {}
        """Each original and its stand-in, by id. Holding the original keeps its id unique."""
        self._storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def _dense(self, tensor: torch.Tensor, keeps_values: bool) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if keeps_values and not tensor.is_meta and tensor.nbytes <= MOST_KNOWN_BYTES:
            return tensor.detach().to(_CPU, copy=True)
        if storage not in self._storages:
            self._storages[storage] = self._hollows.storage(storage.nbytes())
        return view_of(self._storages[storage], Layout.of(tensor), int(tensor.storage_offset()))

    def _tensor(self, tensor: Any) -> torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("the model has a lazy module with no size yet: call it once first")
        is_weight = isinstance(tensor, torch.nn.Parameter)
        if private.inner_tensors(tensor):
            made = private.rebuilt(tensor, self.of)
        elif type(tensor) is torch.Tensor:
            made = self._dense(tensor, keeps_values=True)
        else:
            made = private.as_subclass(type(tensor), self._dense(tensor, not is_weight))
        self._made[id(tensor)] = tensor, made
        own = {key: self.of(value, _DEEPEST_ATTRIBUTE) for key, value in vars(tensor).items()}
        vars(made).update(own | vars(made))
        return made.requires_grad_(tensor.requires_grad)

    def of(self, value: Any, depth: int = 0) -> Any:
        """Returns a value's stand-in. Objects that hold tensors are copied, down to `depth`."""
        if id(value) in self._made:
            return self._made[id(value)][1]
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        is_holder = (
            depth and hasattr(value, "__dict__") and not isinstance(value, torch.nn.Module | type)
        )
        if not is_holder or not any(True for _ in private.tensors_held_by(value, 1)):
            return value
        made = copy.copy(value)
        self._made[id(value)] = value, made
        vars(made).update({key: self.of(each, depth - 1) for key, each in vars(value).items()})
        return made

    def batch(self, structure: Any) -> Any:
        """Returns new stand-ins for a batch on each call, since forward may write to them."""
        return private.tree_map_only(torch.Tensor, StandIns(self._hollows).of, structure)

    def optimizer(self, given: Optimizer | str, model: torch.nn.Module, is_gpu: bool) -> Optimizer:
        """Returns an optimizer of the stand-ins, for sizing. A GPU's defaults to `foreach`."""
        trained = [each for each in model.parameters() if each.requires_grad]
        made = optimizers.given_or_named(given, trained)
        if not isinstance(given, str):
            original, made = made, object.__new__(type(made))
            groups = [{**e, "params": [*map(self.of, e["params"])]} for e in original.param_groups]
            vars(made).update(vars(original), param_groups=groups, state=defaultdict(dict))
        for group in made.param_groups if is_gpu else ():
            if group.get("foreach", False) is None and not group.get("fused"):
                group["foreach"] = True
        return made


@contextlib.contextmanager
def hollowed(model: torch.nn.Module, stand_ins: StandIns) -> Iterator[None]:
    """Puts stand-ins in the model. Afterwards its attributes are restored, whatever forward set."""
    tables = [
        (own, dict(own)) for each in model.modules() for own in private.attribute_tables(each)
    ]
    try:
        for table, entries in tables:
            for name, value in entries.items():
                if isinstance(value, torch.Tensor) or type(value).__module__.startswith(
                    "bitsandbytes"
                ):
                    table[name] = stand_ins.of(value, _DEEPEST_ATTRIBUTE)
        yield
    finally:
        for table, entries in tables:
            table.clear()
            table.update(entries)


def quantise_weights(model: torch.nn.Module) -> None:
    """Packs bitsandbytes' weights, which happens on moving to a device and so never on meta."""
    for module in model.modules():
        for name, weight in [*module.named_parameters(recurse=False)]:
            if type(weight).__module__.startswith("bitsandbytes") and weight.is_floating_point():
                setattr(module, name, weight.to(_CPU))
