"""Times `limit_memory` beside `gradient_checkpointing_enable()`, on models from transformers.

Each way trains its own copy of a model under the usual loop, on masked batches, and the ways take
turns. A GPU gets published architectures at their full size. It prints the tables in
docs/benchmarks.md, and its exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import copy
import gc
import itertools
import os
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

os.environ.setdefault("REMATE_CACHE_DIR", "off")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic algorithms

import peft
import torch
import transformers
from published_models import PUBLISHED, published_model
from torch.nn.modules import module as module_internals

import remate.torch

VOCABULARY = 2000
AMPLE = "100GiB"
Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Case:
    model: str
    has_lora: bool = False
    is_bf16: bool = False
    is_changing: bool = False

    @property
    def name(self) -> str:
        parts = [self.model, "LoRA" * self.has_lora, "bf16" * self.is_bf16]
        return ", ".join(filter(None, [*parts, "changing" * self.is_changing]))

    @property
    def is_narrow(self) -> bool:
        """Its ops take microseconds, so the host sets its pace, as it often does on a GPU."""
        return self.model == "narrow"


def make_model(case: Case) -> torch.nn.Module:
    if case.model in PUBLISHED:
        return published_model(case.model, has_lora=case.has_lora)
    layers, width = {"narrow": (24, 32), "wide": (6, 896)}.get(case.model, (6, 256))
    sizes = {"vocab_size": VOCABULARY, "hidden_size": width, "num_attention_heads": 4}
    sizes |= {"num_hidden_layers": layers, "use_cache": False}
    gated = {"intermediate_size": 11 * width // 4, "num_key_value_heads": 2}
    t5 = {"num_hidden_layers": 3, "num_decoder_layers": 3, "decoder_start_token_id": 0}
    kind, task, options = {
        "Llama": ("llama", "CausalLM", gated),
        "Qwen2": ("qwen2", "CausalLM", gated),
        "narrow": ("qwen2", "CausalLM", gated),
        "wide": ("qwen2", "CausalLM", gated),
        "BERT": ("bert", "MaskedLM", {"intermediate_size": 4 * width}),
        "T5": ("t5", "Seq2SeqLM", {"d_ff": 4 * width, **t5}),
    }[case.model]
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    return (peft.get_peft_model(model, peft.LoraConfig()) if case.has_lora else model).train()


def make_batches(case: Case, count: int, device: str) -> list[Batch]:
    """The first is the longest, which sets the peak. With changing lengths, no two are alike."""
    size, longest = 2, 64 if case.is_narrow else 256
    if case.model in PUBLISHED:
        size, longest = PUBLISHED[case.model].batch
    lengths = [longest] * count
    if case.is_changing:
        lengths[1:] = random.Random(0).sample(range(longest // 2, longest), count - 1)
    batches = []
    for length in lengths:
        ids = torch.randint(3, VOCABULARY, (size, length), device=device)
        mask = torch.ones_like(ids)
        mask[1, 3 * length // 4 :] = 0
        labels = ids.masked_fill(mask == 0, -100)
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": labels})
    return batches


@contextlib.contextmanager
def without_module_hooks() -> Iterator[None]:
    """A limit's hooks are global, and would slow the ways that it is compared with."""
    with (
        mock.patch.dict(module_internals._global_forward_pre_hooks, clear=True),
        mock.patch.dict(module_internals._global_forward_hooks, clear=True),
    ):
        yield


class Way:
    def __init__(self, case: Case, model: Any, budget: int | str | None = None) -> None:
        self.model, self._case = copy.deepcopy(model), case
        trained = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=1e-5)
        self.limit: Any = budget and remate.torch.limit_memory(
            self.model, budget, optimizer=self.optimizer, verbose=0
        )
        self.seconds: list[float] = []
        self.peak_bytes = 0

    def step(self, batch: Batch) -> float:
        device = batch["labels"].device
        torch.manual_seed(0)
        with contextlib.nullcontext() if self.limit else without_module_hooks():
            start = time.perf_counter()
            with torch.autocast(device.type, torch.bfloat16, enabled=self._case.is_bf16):
                loss = self.model(**batch).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            loss.item()
            return time.perf_counter() - start

    def warm_up(self, batch: Batch) -> "Way":
        """The peak is that of three steps from the very first."""
        held = sum(
            t.nbytes for t in (*self.model.parameters(), *self.model.buffers(), *batch.values())
        )
        gc.collect()
        added = remate.torch.measure(lambda: [self.step(batch) for _ in range(3)]).added_bytes
        self.peak_bytes = held + added
        return self

    def slowdown(self, plain: "Way") -> float:
        pairs = zip(self.seconds, plain.seconds, strict=True)
        return statistics.median(ours / theirs for ours, theirs in pairs) - 1

    def equals(self, other: "Way") -> bool:
        return all(map(torch.equal, self.model.parameters(), other.model.parameters()))


def run(case: Case, rounds: int, device: str) -> tuple[list[str], list[str]]:
    """A row of the table, and the targets that it misses."""
    torch.manual_seed(0)
    with torch.device(device):
        model = make_model(case)
    first, *batches = make_batches(case, rounds + 1, device)
    plain, flag = Way(case, model).warm_up(first), Way(case, model)
    flag.model.gradient_checkpointing_enable({"use_reentrant": False})
    flag.warm_up(first)
    ours, ample = (Way(case, model, each).warm_up(first) for each in (flag.peak_bytes, AMPLE))
    ways = [plain, flag, ours, ample]
    for batch in batches:
        for way in random.sample(ways, len(ways)):
            way.seconds.append(way.step(batch))
    theirs, slowdown, idle = (way.slowdown(plain) for way in ways[1:])
    printed = ours.limit.plan.overhead
    holds = {
        "budget": ours.peak_bytes <= flag.peak_bytes,
        "equal bits": ours.equals(plain) and ample.equals(plain),
        "slowdown": slowdown <= (theirs if case.is_narrow else theirs / 2),
        "ample time": idle <= 0.25,
        "ample peak": ample.peak_bytes <= plain.peak_bytes,
        "printed": abs(printed - slowdown) <= max(0.03, slowdown / 4),
    }
    peaks = [f"{way.peak_bytes / plain.peak_bytes:.2f}" for way in (flag, ample)]
    times = [f"{each:+.0%}" for each in (theirs, slowdown, printed, idle)]
    row = [case.name, f"{1000 * statistics.median(plain.seconds):.0f}", peaks[0], *times, peaks[1]]
    for way in (ours, ample):
        way.limit.remove()
    return row, [target for target, is_met in holds.items() if not is_met]


def cases_for(device: str) -> list[Case]:
    if device != "cpu":
        return [
            Case("Llama 3.2 1B", has_lora=True, is_bf16=True),
            Case("Llama 3.2 1B", has_lora=True, is_bf16=True, is_changing=True),
            *(Case(name, is_bf16=True) for name in ("Qwen2.5 0.5B", "BERT large", "T5 base")),
        ]
    choices = itertools.product(("Llama", "Qwen2", "BERT", "T5"), *[(False, True)] * 3)
    cases = [Case("narrow"), *itertools.starmap(Case, choices)]
    return cases + [Case("wide", has_lora=True, is_changing=each) for each in (False, True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help='such as "Qwen2, LoRA"; all by default')
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    if options.device != "cpu":
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
    cases = cases_for(options.device)
    columns = ["model", "plain ms", "flag's peak", "flag", "Remate there", "printed"]
    columns += ["ample budget", "its peak", "missed"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    all_hold = True
    for case in (each for each in cases if each.name in options.names or not options.names):
        rounds = options.rounds * (5 if case.is_narrow else 1)
        row, missed = run(case, rounds, options.device)
        all_hold &= not missed
        print("|", " | ".join([*row, ", ".join(missed)]), "|", flush=True)
    return 0 if all_hold else 1


if __name__ == "__main__":
    raise SystemExit(main())
