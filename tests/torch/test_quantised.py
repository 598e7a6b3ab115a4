"""Quantised weights and optimizer state, from bitsandbytes and torchao."""

import gc

import bitsandbytes
import peft
import pytest
import torch
import torchao.optim
import transformers
from torch import nn
from torchao import quantization

import remate
import torch_models
from remate.torch import limit_memory, measure
from torch_checks import any_device, differences, on_device, was_recomputed
from torch_models import DEVICE

pytestmark = any_device

FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
CONFIGS = {
    "4 bits": lambda: transformers.BitsAndBytesConfig(**FOUR_BITS),
    "4 bits, twice": lambda: transformers.BitsAndBytesConfig(
        **FOUR_BITS, bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.bfloat16
    ),
    "8 bits": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda: transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig()),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=200, num_attention_heads=4, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def weight_bytes(model):
    """With the scales, wherever each library keeps them."""
    storages = {}

    def add(value, depth):
        if isinstance(value, torch.Tensor) and not hasattr(value, "__tensor_flatten__"):
            storages[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        for inner in getattr(value, "__dict__", {}).values() if depth else ():
            add(inner, depth - 1)

    states = (getattr(each, "state", None) for each in model.modules())
    for each in (*model.parameters(), *model.buffers(), *states):
        add(each, 3)
    return sum(storages.values())


def train(make, budget=None, make_optimizer=torch.optim.AdamW):
    torch.manual_seed(0)
    model, loss = make()
    weights = {name: each for name, each in model.named_parameters() if each.requires_grad}
    optimizer = make_optimizer([*weights.values()])
    limit = budget and limit_memory(model, budget, verbose=0)

    def steps():
        for step in range(3):
            value = loss(step)
            value.backward()
            optimizer.step()
            optimizer.zero_grad()

    gc.collect()
    peak = weight_bytes(model) + measure(steps, device=DEVICE).added_bytes
    return peak, weights, limit and limit.plan


@pytest.mark.parametrize("name", CONFIGS)
def test_lora_trains_in_the_peak_of_checkpointing(name, folder):
    def make(checkpoints=False):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=CONFIGS[name](), device_map=DEVICE, use_cache=False
        )
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, lora).train()

        def loss(step):
            ids = on_device(torch_models.labels(4, 128 - 8 * step, below=200))
            return model(input_ids=ids, labels=ids).loss

        return model, loss

    _, plain_weights, _ = train(make)
    budget, _, _ = train(lambda: make(checkpoints=True))
    peak, weights, plan = train(make, budget)
    assert peak <= budget
    assert was_recomputed(plan)
    assert differences(weights, plain_weights) == []


@pytest.mark.parametrize(
    "kind", [bitsandbytes.optim.AdamW8bit, torchao.optim.AdamW8bit], ids=["bitsandbytes", "ao"]
)
def test_an_optimizer_with_state_in_8_bits(kind):
    def make():
        layers = (each for _ in range(12) for each in (nn.Linear(256, 256), nn.Tanh()))
        model, x = on_device((nn.Sequential(*layers).to(DEVICE), torch.randn(512, 256)))
        return model, lambda _: model(x).square().mean()

    plain_peak, plain_weights, _ = train(make, None, kind)
    peak, weights, plan = train(make, "min", kind)
    assert peak <= plan.budget_bytes < plain_peak
    assert differences(weights, plain_weights) == []


def test_a_weight_that_hides_its_tensors_is_refused():
    class Opaque(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return torch.Tensor._make_wrapper_subclass(cls, (4, 4))

    model = nn.Linear(4, 4)
    model.weight = nn.Parameter(torch.Tensor._make_wrapper_subclass(Opaque, (4, 4)), False)
    with pytest.raises(remate.UnsupportedError, match=r"'weight' is a Opaque.*__tensor_flatten__"):
        limit_memory(model, "1GiB")
