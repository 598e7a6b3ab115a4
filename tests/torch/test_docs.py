"""The manual's PyTorch samples run, and the public names are those that were released."""

import pytest
import torch
import transformers
from torch import nn

import remate.torch
from samples import (
    assert_is_documented,
    assert_is_sound,
    budget_named_in,
    python_samples,
    run_sample,
)
from surface import assert_is_as_released
from torch_models import labels, tower


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = tower(6)

    def forward(self, x, labels=None):
        logits = self.body(x)
        return logits if labels is None else {"loss": nn.functional.cross_entropy(logits, labels)}


@pytest.mark.parametrize("sample", python_samples("torch", remate.torch))
def test_sample(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "offload=" in sample:
        pytest.importorskip("torch", "2.12", reason="offloading needs it")
    model, x, y = Classifier(), torch.randn(64, 64), labels(64)
    optimizer, loss = torch.optim.AdamW(model.parameters()), nn.CrossEntropyLoss()
    given = {"transformers": transformers, "model": model, "x": x, "y": y}
    given |= {"optimizer": optimizer, "loss": loss, "criterion": loss, "batches": [(x, y)] * 2}
    given |= {"generator": model, "critic": tower(1)}
    given["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    given["step"] = remate.torch.compile_step(model, loss, optimizer, "min")
    given["data"] = [{"x": row, "labels": label} for row, label in zip(x, y, strict=True)]
    given["arguments"] = transformers.TrainingArguments(max_steps=2, save_strategy="no")
    results = run_sample(sample, given, remate.torch)
    assert results
    for result in results:
        if isinstance(result, remate.torch.Limit):
            loss(model(x), y).backward()
        elif isinstance(result, remate.torch.Step):
            assert result(x, y) > result(x, y)
        else:
            assert_is_sound(result)
            continue
        assert 0 < result.plan.peak_bytes < result.plan.budget_bytes == budget_named_in(sample)


def test_public_names_are_as_released_and_documented():
    assert_is_documented(remate.torch)
    assert_is_as_released(remate.torch)
