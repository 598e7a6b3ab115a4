"""Trains with offloading, and asks the kernel or CUDA's allocator what is off the device."""

import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

from remate.torch import limit_memory
from remate.torch._compat import private
from torch_checks import cross_entropy, differences, size_of
from torch_loops import Training, descend
from torch_models import CLASSES, DEVICE, labels

needs_offload = pytest.mark.skipif(not private.CAN_SWAP_DATA, reason="it needs PyTorch 2.12")

_MAPPING = re.compile(r"^(\w+)-(\w+) .*/\.remate-.*\n(?:.*\n)*?Rss: *(\d+)", re.MULTILINE)


def place(folder):
    return "cpu" if DEVICE == "cuda" else folder


def mappings():
    """The addresses of each of the offload files' mappings, and its bytes that are in memory."""
    found = _MAPPING.findall(Path("/proc/self/smaps").read_text())
    return [(range(int(start, 16), int(end, 16)), 1024 * int(size)) for start, end, size in found]


def away_bytes(*structures):
    tensors = {e.data_ptr(): e for e in tree_leaves(structures) if isinstance(e, torch.Tensor)}
    if DEVICE == "cuda":
        spans = [(e["address"], e["total_size"]) for e in torch.cuda.memory_snapshot()]
        blocks = [range(start, start + size) for start, size in spans]
        away = [e for at, e in tensors.items() if e.is_cuda and not any(at in b for b in blocks)]
    else:
        absent = [addresses for addresses, size in mappings() if not size]
        away = [each for at, each in tensors.items() if any(at in own for own in absent)]
    return size_of(away)


def wide_perceptron(depth=12, rows=32):
    """Its weights, of 256 KiB each, far outweigh its activations."""
    layers = (nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(depth))
    model = nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(256, CLASSES))
    return model, (torch.randn(rows, 256), labels(rows))


def classify(model, x, y):
    return cross_entropy(model(x), y)


def wide_llama(*, lora=False, width=128, layers=4):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(
        vocab_size=200, num_attention_heads=4, use_cache=False, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    if lora:
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    return model.train(), (labels(2, 32, below=200),)


def predict(model, ids):
    return model(input_ids=ids, labels=ids).loss


class OffloadedTraining(Training):
    def residents(self):
        weights = [[*model.parameters(), *model.buffers()] for model in self.models]
        return weights, [[*each.state.values()] for each in self.optimizers]

    def _held_bytes(self):
        return super()._held_bytes() - away_bytes(self.residents())

    def put_away(self):
        """Code that reads weights between steps pages them in, until the next step begins."""
        if self.limit and self.limit._loop.offload:
            self.limit._loop.offload.offloader.sweep()

    def run(self, is_within_budget=False):
        self.put_away()
        super().run(is_within_budget).put_away()
        return self

    def state(self):
        states = tree_leaves([each.state_dict()["state"] for each in self.optimizers])
        own = {f"state {at}": e for at, e in enumerate(states) if isinstance(e, torch.Tensor)}
        return super().state() | own


def compare_offloaded(folder, models, batch, step, budget, optimizer=torch.optim.AdamW):
    """A budget that is a float is a share of the weights and the optimizer's state."""
    plain, ours = (OffloadedTraining(models, batch, step, optimizer) for _ in range(2))
    plain.run()
    if isinstance(budget, float):
        budget = int(budget * size_of(plain.residents()))
    ours.limit = limit_memory(ours.models, budget, offload=place(folder), verbose=0)
    ours.run(is_within_budget=True)
    assert differences(ours.result, plain.result) == []
    return plain, ours


def compare_perceptron(folder, budget=0.6, step=None, **options):
    model, batch = wide_perceptron()
    return compare_offloaded(folder, [model], batch, step or descend(classify), budget, **options)
