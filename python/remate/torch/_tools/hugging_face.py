"""Estimates the fine-tuning of a language model that is known only by its config."""

import json
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from remate import _core
from remate._progress import Progress
from remate.torch._dry_run.run import dry_run
from remate.torch._memory import optimizers
from remate.torch._tools.estimate import Batch, Estimator, check_offload, resolved, target_of

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_LARGEST_SIZE = 2**20
_FIELDS = "device", "budget", "fits", "smallest_budget", "plain_peak", "peak", "slowdown"


@dataclass(frozen=True)
class Request:
    budget: str
    batch: int
    length: int
    dtype: str | None
    lora_rank: int
    is_4bit: bool
    optimizer: str
    device: str
    is_exact: bool
    offload: str | None
    as_json: bool


def _dtype(name: str) -> Any:
    for full, short in _DTYPES.items():
        if name in (full, short):
            return getattr(torch, full)
    raise ValueError(f"the dtype must be one of {', '.join(_DTYPES)}, not {name!r}")


def _auto_class(config: Any) -> Any:
    kinds: list[tuple[Any, Any]] = [
        (transformers.AutoModelForSeq2SeqLM, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
        (transformers.AutoModelForMaskedLM, transformers.MODEL_FOR_MASKED_LM_MAPPING),
        (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
    ]
    known = [(auto, table[type(config)]) for auto, table in kinds if type(config) in table]
    if not known:
        raise ValueError(
            f"'{config.model_type}' is not a language model: give it to remate.torch.estimate"
        )
    named = (auto for auto, own in known if own.__name__ in (config.architectures or ()))
    return next(named, known[0][0])


def _quantisation(table: dict[str, Any] | None, request: Request, dtype: Any) -> Any:
    if table and not (table.get("quant_method") == "bitsandbytes" and table.get("load_in_4bit")):
        raise ValueError("of quantised checkpoints, only those in bitsandbytes' 4 bits are known")
    if not table and not request.is_4bit:
        return None
    if not request.lora_rank:
        raise ValueError("weights in 4 bits are frozen: give --lora-rank")
    defaults = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    options = {key: value for key, value in (table or defaults).items() if key.startswith("bnb_")}
    return transformers.BitsAndBytesConfig(load_in_4bit=True, **options)  # type: ignore[no-untyped-call]


def _quantise(model: Any, quantisation: Any, dtype: Any) -> None:
    from transformers.integrations.bitsandbytes import replace_with_bnb_linear

    head = model.get_output_embeddings()
    kept = [name for name, each in model.named_modules() if each is head]
    replace_with_bnb_linear(model, kept, quantisation)
    model.is_loaded_in_4bit = True
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)


def make_model(table: dict[str, Any], request: Request) -> Any:
    """Builds the model on the meta device, using only classes that ship with transformers."""
    table = dict(table)
    kind = table.pop("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} knows no model of type '{kind}', and Remate "
            "runs no code from a model's folder"
        )
    dtype = _dtype(request.dtype or table.get("dtype") or table.get("torch_dtype") or "float32")
    quantisation = _quantisation(table.pop("quantization_config", None), request, dtype)
    config = transformers.CONFIG_MAPPING[kind](**table)
    auto = _auto_class(config)
    config.get_text_config().use_cache = False
    with torch.device("meta"):
        model = auto.from_config(config, dtype=dtype, trust_remote_code=False)
        if quantisation is not None:
            _quantise(model, quantisation, dtype)
        if request.lora_rank:
            import peft

            lora = peft.LoraConfig(r=request.lora_rank, target_modules="all-linear")
            model = peft.get_peft_model(model, lora)
    return model.train()


def _batch(size: int, length: int) -> Batch:
    """Makes a batch with padding, as real batches have, since such a mask takes more memory."""
    ids = torch.ones(size, length, dtype=torch.int64)
    mask = torch.ones_like(ids)
    mask[1:, -1] = 0
    return (), {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}


def answer(table: dict[str, Any], request: Request) -> tuple[str, bool]:
    """The text to print, and whether the step fits."""
    optimizers.optimizer_class(request.optimizer)
    with Progress("building the model") as progress:
        model = make_model(table, request)
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if positions and request.length > positions:
            raise ValueError(
                f"the model has {positions} positions: give a --length of at most that"
            )
        target = target_of(model, request.device)
        check_offload(request.offload, target)
        budget = resolved(request.budget, target)
        progress.stage = "recording the step"
        with dry_run(model, request.optimizer, target) as run:
            estimator = Estimator(run, None, target, request.is_exact, request.offload)
            found = estimator.estimate(
                run.outside(_batch, request.batch, request.length), budget, progress
            )

            def needs(size: int, length: int) -> int:
                progress.stage = f"trying {size} x {length} tokens"
                return estimator.smallest_budget(run.outside(_batch, size, length))

            def largest(given: int, most: int, bytes_at: Any) -> int:
                return _core.largest_within(
                    found.budget, given, found.smallest_budget, most, bytes_at
                )

            batch = largest(request.batch, _LARGEST_SIZE, lambda size: needs(size, request.length))
            length = largest(
                request.length,
                positions or _LARGEST_SIZE,
                lambda own: needs(request.batch, max(2, own)),
            )
    if request.as_json:
        named = {key: getattr(found, key) for key in (*_FIELDS, "by_owner", "plain_by_owner")}
        return json.dumps(named | {"largest_batch": batch, "longest_context": length}), found.fits
    limit = ", which is all that the model has" if length == positions else ""
    rows = [
        ("largest batch", f"{batch or 'none'} at {request.length} tokens"),
        ("longest context", f"{length or 'none'} at a batch of {request.batch}{limit}"),
    ]
    return _core.estimate_table(found, rows), found.fits
