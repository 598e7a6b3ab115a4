"""Hugging Face's Trainer and Lightning, with one added line."""

import copy
import gc
import random

import datasets
import lightning
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, TensorDataset

import remate
import torch_models
from remate.torch import limit_memory, measure
from torch_checks import any_device, differences, size_of, was_recomputed
from torch_models import DEVICE


def check_trainer(model, train, share):
    """`train(model)` runs a whole trainer. The budget is a share of its plain peak."""
    held = size_of(list(model.parameters()), list(model.buffers()))
    plain, limited = (copy.deepcopy(model).to(DEVICE) for _ in range(2))
    gc.collect()  # or garbage freed during the run would hide part of its peak
    budget = int(share * (held + measure(lambda: train(plain)).added_bytes))
    limit = limit_memory(limited, budget)
    gc.collect()
    plans = []
    with register_optimizer_step_post_hook(lambda *_: plans.append(limit.plan)):
        assert held + measure(lambda: train(limited)).added_bytes <= budget
    assert any(was_recomputed(plan) for plan in plans if plan)
    assert differences(limited.state_dict(), plain.state_dict()) == []
    before, after = model.cpu().state_dict(), limited.cpu().state_dict()
    assert differences({name: after[name] for name in before}, before) != []
    return limit


def hugging_face_trainer(folder, examples=None, **options):
    examples = examples or [
        {"input_ids": row, "labels": row} for row in torch.randint(500, (24, 128))
    ]

    def train(model):
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            num_train_epochs=1,
            use_cpu=DEVICE == "cpu",
            disable_tqdm=True,
            save_strategy="no",
            **options,
        )
        transformers.Trainer(model, arguments, train_dataset=examples).train()

    return train


@any_device
def test_trainer_with_accumulation(tmp_path):
    train = hugging_face_trainer(tmp_path, gradient_accumulation_steps=2)
    check_trainer(torch_models.gpt2()[0], train, 0.6)


@any_device
def test_trainer_holds_all_the_batches_of_an_update(tmp_path):
    class Regression(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = torch_models.tower(24)

        def forward(self, x):
            return {"loss": self.body(x).square().mean()}

    examples = [{"x": each} for each in torch.randn(64, 256, 64)]
    train = hugging_face_trainer(tmp_path, examples, gradient_accumulation_steps=8)
    check_trainer(Regression(), train, 0.75)


@any_device
def test_trainer_with_lora_over_frozen_embeddings(tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], lora_dropout=0.1)
    model = peft.get_peft_model(torch_models.llama()[0], config)
    check_trainer(model, hugging_face_trainer(tmp_path), 0.7)


# On so small a model, one buffer of TRL's loss is three quarters of the plain peak.
TRL_SHARE = 0.9


def trl_options():
    letters = {letter: number for number, letter in enumerate(["<end>", *"abcdefgh"])}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE(letters, [])),
        eos_token="<end>",
        pad_token="<end>",
    )
    settings = {"per_device_train_batch_size": 4, "max_steps": 3, "gradient_checkpointing": False}
    settings |= {"use_cpu": DEVICE == "cpu", "bf16": False, "disable_tqdm": True}
    return tokenizer, {**settings, "save_strategy": "no", "learning_rate": 1e-3}


def texts(*columns):
    """Their lengths differ, so each batch is padded to another."""
    dice = random.Random(0)

    def text():
        return "".join(dice.choices("abcdefgh", k=dice.randint(60, 200) // len(columns)))

    return datasets.Dataset.from_dict({name: [text() for _ in range(12)] for name in columns})


@any_device
def test_sft_trainer(tmp_path):
    tokenizer, settings = trl_options()

    def train(model):
        arguments = trl.SFTConfig(tmp_path, **settings)
        trl.SFTTrainer(
            model, arguments, train_dataset=texts("text"), processing_class=tokenizer
        ).train()

    check_trainer(torch_models.llama()[0], train, TRL_SHARE)
    model = torch_models.llama()[0]
    limit_memory(model, "1MB")
    with pytest.raises(remate.BudgetError):
        train(model)


@any_device
def test_dpo_trainer(tmp_path):
    """With LoRA, the reference is the model itself with its adapter off."""
    tokenizer, settings = trl_options()

    def train(model):
        pairs = texts("prompt", "chosen", "rejected")
        arguments = trl.DPOConfig(tmp_path, **settings)
        trl.DPOTrainer(
            model, args=arguments, train_dataset=pairs, processing_class=tokenizer
        ).train()

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"])
    check_trainer(peft.get_peft_model(torch_models.llama()[0], config), train, TRL_SHARE)


@any_device
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_any_budget_that_trls_defaults_fit_in_is_accepted(kind, tmp_path):
    """They turn checkpointing on."""
    tokenizer, settings = trl_options()
    del settings["gradient_checkpointing"]

    def train(model):
        data = texts("text") if kind == "SFT" else texts("prompt", "chosen", "rejected")
        arguments = getattr(trl, f"{kind}Config")(tmp_path, **settings)
        assert arguments.gradient_checkpointing
        trainer = getattr(trl, f"{kind}Trainer")
        trainer(model, args=arguments, train_dataset=data, processing_class=tokenizer).train()

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"])
    check_trainer(peft.get_peft_model(torch_models.llama()[0], config), train, 1)


@any_device
def test_dpo_trainer_with_a_reference_model(tmp_path):
    """The trainer's second model is counted, though the limit was never told of it."""
    tokenizer, settings = trl_options()
    model = torch_models.llama()[0]

    def train(policy):
        pairs = texts("prompt", "chosen", "rejected")
        arguments = trl.DPOConfig(tmp_path, **settings)
        reference = copy.deepcopy(model).to(DEVICE)
        trl.DPOTrainer(
            policy, reference, args=arguments, train_dataset=pairs, processing_class=tokenizer
        ).train()

    limit = check_trainer(model, train, TRL_SHARE)
    weights = size_of(list(model.parameters()))
    assert 4 * weights < limit.plan.resident_bytes < 5 * weights  # with AdamW's two


def test_own_checkpointing_and_pinned_outputs_are_reported(capsys):
    model, batch, _ = torch_models.llama()
    limit_memory(model, "1GiB")
    model(**batch).loss.backward()
    printed = capsys.readouterr().out
    assert "key/value cache, which pins 768.0 KiB" in printed
    assert "use_cache = False" in printed
    assert "checkpointing" not in printed

    model.gradient_checkpointing_enable()
    limit = limit_memory(model, "80%")
    model(**batch).loss.backward()
    printed = capsys.readouterr().out
    assert "own gradient checkpointing is on" in printed
    assert "logits beside its loss" in printed
    assert "key/value" not in printed
    assert was_recomputed(limit.plan)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch_models.perceptron(torch.nn.Dropout())[0]

    def training_step(self, batch, batch_idx):
        loss = cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class ManualClassifier(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(super().training_step(batch, batch_idx))
        optimizer.step()
        optimizer.zero_grad()


@any_device
@pytest.mark.parametrize(("kind", "clip"), [(Classifier, 0.1), (ManualClassifier, None)])
def test_lightning(kind, clip):
    data = TensorDataset(torch.randn(3, 2048, 16), torch_models.labels(3, 2048))

    def train(model):
        torch.manual_seed(1)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator=DEVICE, max_epochs=1, gradient_clip_val=clip, **quiet
        )
        trainer.fit(model, DataLoader(data, batch_size=None))

    check_trainer(kind(), train, 0.75)
