"""Checks a model for what Remate cannot plan, and its outputs for memory that they waste."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from remate import _core
from remate._errors import BudgetError, UnsupportedError
from remate.torch import _ops
from remate.torch._compat import private
from remate.torch._planning import distinct_bytes

# An output is worth a note above this share of the step's peak, not counting resident tensors.
_NOTABLE_SHARE = 0.03
_REMEDIES = {
    "past_key_values": ("a key/value cache", "set model.config.use_cache = False"),
    "hidden_states": ("every layer's hidden states", "pass output_hidden_states=False"),
    "attentions": ("every layer's attention weights", "pass output_attentions=False"),
    "logits": ("logits beside its loss", "keep only the loss, as in model(**batch).loss"),
}


def _is_usual(parameter: torch.Tensor) -> bool:
    kinds = torch.Tensor, torch.nn.Parameter, torch.nn.UninitializedParameter
    return type(private.local_part(parameter)) in kinds


def check_parameters(model: torch.nn.Module) -> None:
    for name, parameter in model.named_parameters():
        own = private.local_part(parameter)
        if private.has_own_dispatch(own) and not private.inner_tensors(own):
            raise UnsupportedError(
                f"the parameter '{name}' is a {type(own).__name__}, which does not say what "
                "tensors hold its data: give that class a __tensor_flatten__, or load the model "
                "without it"
            )


def quantised_weight(model: torch.nn.Module) -> str | None:
    """Returns the name of a parameter of a tensor subclass, which only the tape can follow."""
    return next((name for name, each in model.named_parameters() if not _is_usual(each)), None)


def check_context() -> None:
    if private.is_transformed():
        raise UnsupportedError(
            "Remate cannot plan a model under torch.func or forward-mode differentiation: "
            "call limit.remove() first"
        )


def suggest_inexact(error: BudgetError) -> BudgetError:
    return BudgetError(
        f"{error} With exact=False the logits and the cross-entropy run in chunks of rows, which "
        "may need less and changes the rounding.",
        error.smallest_budget,
    )


def suggest_offload(error: BudgetError, smallest: int | None, device: torch.device) -> BudgetError:
    if smallest is None or smallest >= error.smallest_budget:
        return error
    place = '"cpu"' if device.type == "cuda" else "FOLDER"
    return BudgetError(
        f"{error} With offload={place}, the smallest budget would be about {smallest} bytes "
        f"({_core.format_bytes(smallest)}).",
        error.smallest_budget,
    )


def output_sizes(outputs: Any) -> dict[str, int]:
    """The bytes of those outputs of a Hugging Face model that training does not need."""
    if not isinstance(outputs, Mapping):
        return {}
    keys = [key for key in _REMEDIES if key != "logits" or outputs.get("loss") is not None]
    held = {key: private.tensors_held_by(outputs.get(key)) for key in keys}
    return {key: distinct_bytes(filter(_ops.dense_parts, held[key])) for key in keys}


def pinned_outputs(sizes: Mapping[str, int], plan: _core.Plan) -> Iterator[str]:
    """Yields a line of advice for each large output among those from `output_sizes`."""
    for key, size in sizes.items():
        what, remedy = _REMEDIES[key]
        if size > _NOTABLE_SHARE * (plan.peak_bytes - plan.resident_bytes):
            yield (
                f"the model returns {what}, which pins {_core.format_bytes(size)} for as long as "
                f"your loop holds it. To drop that, {remedy}."
            )
