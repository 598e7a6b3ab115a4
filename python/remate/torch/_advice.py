"""Checks a model for what Remate cannot plan, and its outputs for memory that they waste."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from remate import _core
from remate._errors import UnsupportedError
from remate.torch._compat import private
from remate.torch._planning import distinct_bytes

_NOTABLE_SHARE = 0.03  # of what a step holds beside its resident tensors
_REMEDIES = {
    "past_key_values": ("a key/value cache", "set model.config.use_cache = False"),
    "hidden_states": ("every layer's hidden states", "pass output_hidden_states=False"),
    "attentions": ("every layer's attention weights", "pass output_attentions=False"),
    "logits": ("logits beside its loss", "keep only the loss, as in model(**batch).loss"),
}


def check_parameters(model: torch.nn.Module) -> None:
    for name, parameter in model.named_parameters():
        kind = type(private.local_part(parameter))
        if kind not in (torch.Tensor, torch.nn.Parameter, torch.nn.UninitializedParameter):
            raise UnsupportedError(
                f"the parameter '{name}' is a {kind.__name__}, and Remate cannot see what the "
                "kernels of a quantised or wrapped weight allocate: load the model unquantised"
            )


def check_context() -> None:
    if private.is_transformed():
        raise UnsupportedError(
            "Remate cannot plan a model under torch.func or forward-mode differentiation: "
            "call limit.remove() first"
        )


def _tensors_held_by(value: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    for leaf in private.tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif depth and hasattr(leaf, "__dict__"):
            yield from _tensors_held_by(vars(leaf), depth - 1)


def output_sizes(outputs: Any) -> dict[str, int]:
    """The bytes of those outputs of a Hugging Face model that training does not need."""
    if not isinstance(outputs, Mapping):
        return {}
    keys = [key for key in _REMEDIES if key != "logits" or outputs.get("loss") is not None]
    return {key: distinct_bytes(_tensors_held_by(outputs.get(key))) for key in keys}


def pinned_outputs(sizes: Mapping[str, int], plan: _core.Plan) -> Iterator[str]:
    """A line for each of them that is large."""
    for key, size in sizes.items():
        what, remedy = _REMEDIES[key]
        if size > _NOTABLE_SHARE * (plan.peak_bytes - plan.resident_bytes):
            yield (
                f"the model returns {what}, which pins {_core.format_bytes(size)} for as long as "
                f"your loop holds it. To drop that, {remedy}."
            )
