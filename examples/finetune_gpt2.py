"""Fine-tunes DistilGPT2 with TRL's SFTTrainer: plainly, with checkpointing, and within a budget.

The text is the language reference that ships with Python, and each batch is padded to its longest
passage. It needs trl and peft.
"""

import argparse
import gc
import hashlib
import tempfile
import textwrap
from pydoc_data.topics import topics
from typing import NamedTuple

import datasets
import peft
import torch
import transformers
import trl

import remate.torch

MODEL = "distilbert/distilgpt2"


class Result(NamedTuple):
    peak_bytes: int
    seconds: float
    digest: str
    """Of the trained weights."""


def load_passages() -> datasets.Dataset:
    passages = [each for text in topics.values() for each in textwrap.wrap(text, 1000)]
    return datasets.Dataset.from_dict({"text": passages})


def load_model(has_lora: bool) -> torch.nn.Module:
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(model, lora) if has_lora else model


def train(options: argparse.Namespace, budget: str | None, checkpointing: bool) -> Result:
    model = load_model(options.lora)
    if budget is not None:
        remate.torch.limit_memory(model, budget)  # the one added line

    has_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            folder,
            per_device_train_batch_size=4,
            max_steps=options.steps,
            learning_rate=1e-3 if options.lora else 5e-5,
            gradient_checkpointing=checkpointing,
            bf16=has_gpu,
            full_determinism=has_gpu,
            dataloader_pin_memory=has_gpu,
            logging_steps=1,
            save_strategy="no",
        )
        trainer = trl.SFTTrainer(model, arguments, train_dataset=load_passages())
        gc.collect()
        measured = remate.torch.measure(trainer.train)

    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().cpu().numpy())
    held = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    return Result(held + measured.added_bytes, measured.seconds, digest.hexdigest()[:12])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument(
        "--budget", default="min", help='such as 3GiB, or "none" for the plain run alone'
    )
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    budget = options.budget

    results = {"plain": train(options, None, checkpointing=False)}
    if budget != "none":
        results["gradient checkpointing"] = train(options, None, checkpointing=True)
        results[f"Remate, {budget}"] = train(options, budget, checkpointing=False)
    print(f"{'':24}{'peak GiB':>10}{'seconds':>10}  weights")
    for name, result in results.items():
        print(f"{name:24}{result.peak_bytes / 2**30:10.3f}{result.seconds:10.1f}  {result.digest}")


if __name__ == "__main__":
    main()
