"""`estimate` gives what `limit_memory` then measures, without the model's memory."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

import remate
import torch_models
from remate.torch import capture, compile_step, estimate, limit_memory, measure
from test_isolation import AT_REST, what_is_on
from test_quantised import CONFIGS, weight_bytes
from torch_checks import cross_entropy, differences, size_of
from torch_offload import away_bytes, classify, needs_offload, wide_perceptron

SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "vocab_size": 500}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}


def language_model(config, *, padding=None, lora=False, auto="AutoModelForCausalLM", **options):
    model = getattr(transformers, auto).from_config(config, **options)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    ids = torch.randint(config.vocab_size, (4, 128))
    batch = {"input_ids": ids, "labels": ids}
    if padding is not None:
        batch["attention_mask"] = torch.ones_like(ids)
        batch["attention_mask"][0, 128 - padding :] = 0
    return model.train(), batch, None


def wordy():
    return language_model(transformers.LlamaConfig(**SIZES | {"vocab_size": 8000}), lora=True)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        """Only running it shows this workspace."""
        return ctx.saved_tensors[0].square().repeat(3, 1, 1).sum(0) * gradient


SETUPS = {
    "U-Net": torch_models.unet,
    "full mask": lambda: language_model(transformers.LlamaConfig(**SIZES), padding=0),
    "padding": lambda: language_model(transformers.Qwen2Config(**SIZES), padding=9),
    "dropout and tied weights": lambda: language_model(
        transformers.BertConfig(**SIZES), padding=5, auto="AutoModelForMaskedLM"
    ),
    "tiled loss": wordy,
    "inexact": wordy,
    "experts": lambda: language_model(transformers.MixtralConfig(**SIZES)),
}


def on_meta(model):
    twins = {
        id(each): nn.Parameter(each.to("meta"), each.requires_grad) for each in model.parameters()
    }
    return copy.deepcopy(model, twins | {id(each): each.to("meta") for each in model.buffers()})


def estimated(model, x, y, **options):
    if y is None:
        return estimate(model, None, **x, **options)
    return estimate(model, cross_entropy, x, y, **options)


def measured_peak(model, x, y, **limit):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    limit = limit and limit_memory(model, verbose=0, **limit)

    def step():
        (model(**x).loss if y is None else cross_entropy(model(x), y)).backward()
        optimizer.step()
        optimizer.zero_grad()

    peaks = []
    for _ in range(3):
        state = [*optimizer.state.values()]
        held = weight_bytes(model) + size_of(state, x, y) - away_bytes([*model.parameters()], state)
        peaks.append(held + measure(step).added_bytes)
    if limit:
        limit.remove()
    return max(peaks)


def assert_is_just_above(found, measured):
    assert measured <= found <= 1.03 * measured


@pytest.mark.parametrize("name", SETUPS)
def test_both_peaks_are_within_3_percent_and_never_under(name):
    model, x, y = SETUPS[name]()
    exact = name != "inexact"
    found = estimated(on_meta(model), x, y, budget="min", exact=exact)
    assert_is_just_above(found.plain_peak, measured_peak(model, x, y))
    smallest = found.smallest_budget
    assert_is_just_above(smallest, measured_peak(model, x, y, budget=smallest, exact=exact))
    assert smallest < 0.9 * found.plain_peak


def test_a_custom_function_gets_the_budget_that_limit_memory_gives_it():
    model, x, y = torch_models.perceptron(torch_models.Applying(Cube))
    found = estimated(on_meta(model), x, y, budget="min")
    assert_is_just_above(found.plain_peak, measured_peak(model, x, y))
    assert measured_peak(model, x, y, budget=found.smallest_budget) <= found.smallest_budget
    limit = limit_memory(model, "min", verbose=0)
    model.zero_grad()
    classify(model, x, y).backward()
    assert found.smallest_budget == limit.plan.budget_bytes


def test_it_fits_from_the_budget_that_limit_memory_accepts():
    model, x, y = torch_models.perceptron()
    smallest = estimated(model, x, y, budget="min").smallest_budget
    below, half = (estimated(model, x, y, budget=each) for each in (smallest * 9 // 10, "50%"))
    assert (below.fits, half.fits, half.budget) == (False, True, half.plain_peak // 2)
    assert 0 < half.slowdown < below.slowdown
    assert sum(half.by_owner.values()) == half.peak <= half.budget
    assert half.by_owner["weights"] == size_of([*model.parameters()])
    assert all(name in repr(half) for name in half.by_owner)
    with pytest.raises(remate.BudgetError) as refusal:
        measured_peak(model, x, y, budget=below.budget)
    assert refusal.value.smallest_budget == smallest


def test_experts_in_a_loop_are_taken_at_their_worst_routing():
    config = transformers.MixtralConfig(**SIZES)
    model, x, y = language_model(config, experts_implementation="eager")
    found = estimated(on_meta(model), x, y, budget="min")
    assert found.plain_peak >= measured_peak(model, x, y)
    for layer in model.model.layers:  # all tokens then choose the same two
        layer.mlp.gate.weight.data.zero_()
        layer.mlp.gate.weight.register_hook(torch.zeros_like)
    assert_is_just_above(found.smallest_budget, measured_peak(model, x, y, budget="min"))


@pytest.mark.parametrize("name", CONFIGS)
def test_quantised_weights(name, tmp_path):
    model, x, y = language_model(transformers.LlamaConfig(**SIZES))
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(
        tmp_path, quantization_config=CONFIGS[name](), device_map="cpu"
    )
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train()
    smallest = estimated(model, x, y, budget="min").smallest_budget
    assert_is_just_above(smallest, measured_peak(model, x, y, budget=smallest))


@needs_offload
def test_offload(tmp_path):
    model, (x, y) = wide_perceptron()
    found = estimated(on_meta(model), x, y, budget="min", offload=tmp_path / "not made")
    assert found.smallest_budget < 0.5 * found.plain_peak
    peak = measured_peak(model, x, y, budget=found.smallest_budget, offload=tmp_path)
    assert_is_just_above(found.smallest_budget, peak)


def test_a_gpu_gets_its_own_kernels_and_its_optimizers_workspace():
    config = transformers.GPT2Config(
        n_embd=256, n_layer=2, n_head=8, n_positions=4096, vocab_size=99
    )
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(config)
    ids = torch.ones(1, 4096, dtype=torch.int64)
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    cpu, gpu = (
        estimated(model, batch, None, budget="1TB", device=each) for each in ("cpu", "cuda")
    )
    scores = 8 * 4096 * 4096 * 4
    assert gpu.plain_peak < 2 * scores < cpu.plain_peak
    assert (cpu.device, gpu.device) == ("cpu", "cuda")


def test_nothing_is_changed_or_left_on():
    model, x, y = torch_models.perceptron(nn.BatchNorm1d(64), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    limit = limit_memory(model, "60%", verbose=0)
    classify(model, x, y).backward()

    def state():
        gradients = {f"{name}.grad": each.grad for name, each in model.named_parameters()}
        return model.state_dict() | gradients | {"random": torch.get_rng_state()}

    before, plan = copy.deepcopy(state()), limit.plan
    found = estimated(model, x, y, optimizer=optimizer)
    assert found.by_owner["optimizer state"] == size_of([*model.parameters()])
    assert differences(state(), before) == []
    assert (what_is_on(), optimizer.state, limit.plan) == (AT_REST, {}, plan)
    classify(model, x, y).backward()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "mps"}, "device must be"),
        ({"optimizer": "Adamantium"}, "unknown optimizer"),
        ({"budget": "much"}, "much"),
        ({"offload": "cpu"}, "give a folder"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        estimated(*torch_models.perceptron(), **options)
    assert what_is_on() == AT_REST


def test_each_function_takes_an_optimizers_name():
    model, x, y = torch_models.perceptron()
    named = capture(model, cross_entropy, x, y, optimizer="AdamW")
    given = capture(model, cross_entropy, x, y, optimizer=torch.optim.AdamW(model.parameters()))
    assert named.resident_bytes == given.resident_bytes
    step = compile_step(model, cross_entropy, "adamw", "1GB", verbose=0)
    assert step(x, y) > step(x, y)
    assert type(step.optimizer) is torch.optim.AdamW


def run_command(folder, config, options):
    text = config if isinstance(config, str) else json.dumps(config)
    (folder / "config.json").write_text(text)
    for name in ("torch", "json", "modeling"):
        (folder / f"{name}.py").write_text("open('ran', 'w')")
    program = shutil.which("remate", path=Path(sys.executable).parent)
    command = [program, "estimate", ".", *options.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert not (folder / "ran").exists()
    return done


def test_the_command_finds_a_batch_and_a_context_that_fit(tmp_path):
    config = transformers.LlamaConfig(**SIZES, max_position_embeddings=2**16).to_dict()
    config["auto_map"] = {"AutoModelForCausalLM": "modeling.Model"}
    options = "--batch 2 --length 256 --lora-rank 8 --budget 12MiB --device cpu --json"
    found = json.loads(run_command(tmp_path, config, options).stdout)
    assert found["fits"]

    model = language_model(transformers.LlamaConfig(**SIZES), lora=True)[0]
    for size, length in ((found["largest_batch"], 256), (2, found["longest_context"])):
        ids = torch.ones(size, length, dtype=torch.int64)
        batch = {"input_ids": ids, "labels": ids, "attention_mask": ids.tril(length - 2)}
        assert measured_peak(model, batch, None, budget="12MiB") <= 12 * 2**20
        assert estimated(model, batch, None, budget="min").smallest_budget > 10 * 2**20


def test_the_command_says_when_nothing_fits(tmp_path):
    config = transformers.LlamaConfig(**SIZES).to_dict()
    done = run_command(tmp_path, config, "--length 16 --lora-rank 4 --4bit -b 1MiB")
    assert done.returncode == 1
    assert all(words in done.stdout for words in ("for cuda", "none at 16 tokens", "weights"))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ('{"model_type": ', "not JSON"),
        ([], "no 'model_type'"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "modeling.C"}}, "no model of type 'own'"),
        ({"model_type": "llama", "hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_the_command_names_what_is_wrong_with_a_config(config, words, tmp_path):
    done = run_command(tmp_path, config, "--budget 1GB")
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr.splitlines()[-1]


LARGE = """
import re, torch, transformers, remate.torch
def most():  # getrusage would start from the parent's peak, which hides any growth
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2))
ids = torch.ones(16, 8192, dtype=torch.int64)
before = most()
found = remate.torch.estimate(model, None, input_ids=ids, labels=ids, budget="min")
print(found.smallest_budget, most() - before)
"""


def test_the_process_does_not_take_the_steps_memory():
    output = subprocess.run([sys.executable, "-c", LARGE], capture_output=True, check=True).stdout
    smallest, growth = map(int, output.split())
    assert smallest > 30 * 2**30
    assert growth < 2**29
