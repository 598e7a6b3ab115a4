"""Trains small configurations of many architectures, eagerly and at the smallest budget.

It prints the table in docs/compatibility.md, and needs torchvision, timm and transformers.
"""

import argparse
import copy
import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch.nn.functional import cross_entropy

import remate.torch

CLASSES = 10
Setup = tuple[torch.nn.Module, Callable[[torch.nn.Module], torch.Tensor], list[torch.Tensor]]
"""A model, its loss on one batch, and that batch."""


def classifier(model: torch.nn.Module, side: int, batch: int = 16) -> Setup:
    x, y = torch.randn(batch, 3, side, side), torch.randint(CLASSES, (batch,))
    return model, lambda model: cross_entropy(model(x), y), [x, y]


def from_torchvision(name: str, side: int = 96) -> Setup:
    return classifier(torchvision.models.get_model(name, num_classes=CLASSES), side)


def from_timm(name: str, side: int = 96, **options: Any) -> Setup:
    return classifier(timm.create_model(name, num_classes=CLASSES, **options), side)


def from_transformers(kind: str, task: str = "CausalLM", **options: Any) -> Setup:
    sizes = {"vocab_size": 1000, "hidden_size": 128, "num_attention_heads": 4, "use_cache": False}
    sizes |= {"num_hidden_layers": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config).train()
    ids = torch.randint(3, 1000, (8, 128))
    return model, lambda model: model(input_ids=ids, labels=ids).loss, [ids]


GATED = {"intermediate_size": 352, "num_key_value_heads": 2}
MODELS: dict[str, dict[str, Callable[[str], Setup]]] = {
    "torchvision": dict.fromkeys(
        [
            "resnet18",
            "resnet50",
            "densenet121",
            "mobilenet_v2",
            "mobilenet_v3_small",
            "efficientnet_b0",
            "shufflenet_v2_x1_0",
            "squeezenet1_1",
            "regnet_y_400mf",
            "mnasnet0_5",
        ],
        from_torchvision,
    ),
    "timm": {
        "vit_tiny_patch16_224": partial(from_timm, side=128, img_size=128, depth=6),
        "swin_tiny_patch4_window7_224": partial(
            from_timm, side=112, img_size=112, embed_dim=48, depths=(2, 2, 2), num_heads=(3, 6, 12)
        ),
        "convnext_atto": partial(from_timm, drop_path_rate=0.1),
        "mixer_s16_224": partial(from_timm, side=128, img_size=128),
        "poolformer_s12": from_timm,
        "mobilevit_xxs": partial(from_timm, side=128),
        "ghostnet_100": from_timm,
    },
    "transformers": {
        "gpt2": from_transformers,
        "llama": partial(from_transformers, **GATED),
        "mistral": partial(from_transformers, **GATED),
        "qwen3": partial(from_transformers, head_dim=32, **GATED),
        "gemma2": partial(from_transformers, head_dim=32, **GATED),
        "gpt_neox": partial(from_transformers, intermediate_size=512),
        "opt": partial(from_transformers, ffn_dim=512, word_embed_proj_dim=128),
        "mixtral": partial(from_transformers, num_local_experts=4, **GATED),
        "bert": partial(from_transformers, task="MaskedLM", intermediate_size=512),
        "distilbert": partial(from_transformers, task="MaskedLM", hidden_dim=512),
        "t5": partial(
            from_transformers, task="Seq2SeqLM", d_ff=512, d_kv=32, decoder_start_token_id=0
        ),
    },
}


def train(setup: Setup, budget: str | None) -> tuple[int, list[torch.Tensor], Any]:
    """The measured peak over three steps, the state after them, and the limit."""
    model, loss_of, batch = copy.deepcopy(setup[0]), *setup[1:]
    optimizer = torch.optim.AdamW(model.parameters())
    limit = budget and remate.torch.limit_memory(model, budget, optimizer=optimizer, verbose=0)

    def steps() -> None:
        for _ in range(3):
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()

    torch.manual_seed(1)
    gc.collect()
    held = sum(each.nbytes for each in (*model.parameters(), *model.buffers(), *batch))
    peak = held + remate.torch.measure(steps).added_bytes
    return peak, [*model.state_dict().values(), torch.get_rng_state()], limit


def describe(setup: Setup) -> tuple[list[str], bool]:
    plain_peak, expected, _ = train(setup, None)
    peak, state, limit = train(setup, "min")
    checks = peak <= limit.plan.budget_bytes, all(map(torch.equal, state, expected))
    cells = [f"{plain_peak / 2**20:.0f}", f"{peak / 2**20:.0f}", f"{1 - peak / plain_peak:.0%}"]
    cells += ["yes" if holds else "NO" for holds in checks]
    return cells, all(checks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="all by default")
    names = parser.parse_args().names
    print("| library | model | eager MiB | Remate MiB | saved | in budget | equal |")
    print("|---" * 7 + "|")
    all_hold = True
    for library, models in MODELS.items():
        for name in (name for name in models if name in names or not names):
            torch.manual_seed(0)
            cells, holds = describe(models[name](name))
            all_hold &= holds
            print("|", " | ".join([library, name, *cells]), "|", flush=True)
    return 0 if all_hold else 1


if __name__ == "__main__":
    raise SystemExit(main())
