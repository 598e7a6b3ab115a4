"""Published language models at their full size, with random weights."""

from typing import Any, NamedTuple

import peft
import torch
import transformers


class Published(NamedTuple):
    kind: str
    task: str
    batch: tuple[int, int]
    """The sequences and tokens of a usual fine-tune."""
    config: dict[str, Any]


def _decoder(layers: int, width: int, inner: int, heads: int, groups: int, words: int) -> Any:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": groups, "vocab_size": words}
    return sizes | {"max_position_embeddings": 2**17, "tie_word_embeddings": width < 4096}


_BERT = {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096}
_T5 = {"num_layers": 12, "d_model": 768, "d_ff": 3072, "num_heads": 12}

PUBLISHED = {
    "Llama 3.1 8B": Published(
        "llama", "CausalLM", (1, 8192), _decoder(32, 4096, 14336, 32, 8, 128256)
    ),
    "Llama 3.2 1B": Published(
        "llama", "CausalLM", (4, 2048), _decoder(16, 2048, 8192, 32, 8, 128256)
    ),
    "Qwen2.5 0.5B": Published(
        "qwen2", "CausalLM", (4, 2048), _decoder(24, 896, 4864, 14, 2, 151936)
    ),
    "BERT large": Published("bert", "MaskedLM", (32, 512), _BERT | {"num_attention_heads": 16}),
    "T5 base": Published("t5", "Seq2SeqLM", (16, 512), _T5 | {"decoder_start_token_id": 0}),
}


def published_model(name: str, *, has_lora: bool) -> Any:
    """With LoRA the weights are in bfloat16, and each linear layer has an adapter of rank 16."""
    kind, task, _, sizes = PUBLISHED[name]
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes)
    dtype = torch.bfloat16 if has_lora else torch.float32
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=dtype)
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    return model.train()
