"""Fine-tunes DistilGPT2 with Hugging Face's Trainer, in full or with LoRA, within a budget.

The text is the language reference that ships with Python.
It needs transformers, accelerate and peft.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import peft
import torch
import transformers

import remate.torch

MODEL = "distilbert/distilgpt2"


def load_examples(length: int) -> list[dict[str, torch.Tensor]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, length, length)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--budget", help='such as 3GiB, or "none" for the plain run')
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    budget = options.budget or ("1.15GiB" if options.lora else "1.9GiB")

    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False)
    if options.lora:
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True
        )
        model = peft.get_peft_model(model, lora)
    if budget != "none":
        remate.torch.limit_memory(model, budget)  # the one added line

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            max_steps=options.steps,
            learning_rate=1e-3 if options.lora else 5e-5,
            logging_steps=1,
            save_strategy="no",
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=load_examples(256))
        added = remate.torch.measure(trainer.train).added_bytes
    weights = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    print(f"measured peak: {(weights + added) / 2**30:.3f} GiB, budget: {budget}")


if __name__ == "__main__":
    main()
