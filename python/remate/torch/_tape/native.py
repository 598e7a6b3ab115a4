"""What the core's recorder needs of PyTorch. The core looks these names up in this module."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from remate import _core
from remate.torch import _ops
from remate.torch._compat import kernels, modes, private
from remate.torch._layout import Layout
from remate.torch._measure.calls import measure, time_again
from remate.torch._memory import devices
from remate.torch._memory.loop import modified_in_place
from remate.torch._ops import bytes_of, dense_parts, effects_of, is_decision, is_plain
from remate.torch._tape.costs import guess_output_bytes
from remate.torch._tape.digest import digest_of
from remate.torch._tape.tape import Pass

__all__ = ["Layout", "bytes_of", "dense_parts", "digest_of", "effects_of", "guess_output_bytes"]
__all__ += ["is_decision", "is_plain", "measure", "modified_in_place", "time_again"]

Tensor, Parameter = torch.Tensor, torch.nn.Parameter
SETTINGS, SETTING_COUNTS = kernels.ACCESSORS, kernels.COUNTS
negative_view, version_probe = private.negative_view, private.version_probe
use_count, current_node = private.storage_use_count, private.current_node
next_node_number, has_forward_gradients = (
    private.next_backward_number,
    private.has_forward_gradients,
)
top_hooks, dispatch_mode_count = modes.top_saved_hooks, modes.DISPATCH_MODES.size
no_function_modes, no_dispatch_modes = modes.without_function_modes, modes.without_dispatch_modes
no_modes_but_bottom = modes.without_modes_but_bottom
no_autocast, has_function_mode = private.without_autocast, modes.has_function_mode


class _Thread(threading.local):
    recorder: _core.Recorder | None = None


thread = _Thread()


@dataclass(frozen=True)
class TypeFacts:
    name: str
    is_plain: bool
    is_boolean: bool
    prototype: torch.Tensor | None


def describe_type(dtype: torch.dtype, device: torch.device) -> TypeFacts:
    is_usual = device.type != "meta" and not str(dtype).startswith(("torch.qint", "torch.quint"))
    with torch.inference_mode(False):
        prototype = torch.empty(0, dtype=dtype, device=device) if is_usual else None
    return TypeFacts(f"{dtype} {device}", is_usual, dtype == torch.bool, prototype)


@dataclass(frozen=True)
class ParameterFacts:
    name: str
    is_written: bool
    is_size: bool
    is_dropout: bool


class OpFacts:
    """What the recorder needs to know of an op, from its schema, its tags and the core's table."""

    def __init__(self, op: Any) -> None:
        rule, tags = _ops.rule_of(op), getattr(op, "tags", ())
        self.kind, self.function = _ops.kind_of(op), private.bare_function(op)
        self.is_trusted = hasattr(op, "overloadpacket") and _core.is_pure_library(op.namespace)
        self.is_filler = _ops.is_aten(op) and self.kind in _ops.FILLERS
        self.filler = _ops.FILLERS.get(self.kind)
        self.only_allocates, self.decides, self.picks = (
            rule.only_allocates,
            rule.decides,
            rule.picks,
        )
        self.reads_value = rule.reads_value
        self.has_dynamic_shape = torch.Tag.dynamic_output_shape in tags
        self.has_erratic_workspace = rule.has_erratic_workspace or not self.is_trusted
        self.is_collective = _ops.is_collective(op)
        self.is_ignored = op.namespace in ("prim", "profiler")
        self.only_views = _ops.only_views(op)
        self.adopts = op is torch.ops.aten.lift_fresh.default
        self.is_elementwise = torch.Tag.pointwise in tags
        is_seeded = torch.Tag.nondeterministic_seeded in tags
        self.may_have_effects = is_seeded or rule.hides_statistics or rule.has_own_random_state
        schema = private.typed_arguments(op)
        is_factory = not any(kind == "TensorType" for _, kind, _ in schema)
        self.parameters = [
            ParameterFacts(
                name,
                is_written,
                is_size=kind == "SymIntType" or (is_factory and name in ("end", "steps")),
                is_dropout=name == "dropout_p" and "scaled_dot_product" in self.kind,
            )
            for name, kind, is_written in schema
        ]


describe_op = OpFacts


def name_of(argument: object) -> str:
    """Describes, for the key of a cost, an argument that is neither a tensor nor a number."""
    is_choice = isinstance(
        argument, str | torch.dtype | torch.device | torch.layout | torch.memory_format
    )
    return str(argument) if is_choice else type(argument).__name__


def zeros(size: int, device: torch.device) -> torch.UntypedStorage:
    return torch.zeros(size, dtype=torch.uint8, device=device).untyped_storage()


def random_state(device: torch.device) -> int:
    return hash(devices.generator(device).get_state().numpy().tobytes())


def _call_rewound(
    generator: torch.Generator, then: torch.Generator, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    now = generator.clone_state()  # unlike `get_state`, this allocates no tensor
    try:
        generator.set_state(then.get_state())
        return function(*args, **kwargs)
    finally:
        generator.set_state(now.get_state())


def rewinder(effects: _ops.Effects, args: Any, kwargs: Any, owner: Pass) -> Callable[..., Any]:
    """Returns a function that repeats a call with the generator rewound to its present state."""
    tensors = _ops.tensors_among(args)
    device = (kwargs or {}).get("device") or (tensors[0].device if tensors else "cpu")
    generator = effects.generator or devices.generator(device)
    then = generator.clone_state()
    if owner.undo:
        owner.undo.before_draw(generator, then)
    return functools.partial(_call_rewound, generator, then)
