"""Fine-tunes a language model whose plain step does not fit on the GPU.

Each way starts from the same weights, and its peaks are PyTorch's own statistics, in GiB. The exit
status is 1 if Remate goes over a budget, runs out of memory or ends with other bits than the flag.
"""

import argparse
import gc
import os
import statistics
import time
from dataclasses import dataclass
from typing import Any

os.environ.setdefault("REMATE_CACHE_DIR", "off")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic algorithms

import torch
from published_models import PUBLISHED, published_model

import remate.torch

GIB = 2**30


@dataclass
class Outcome:
    peak_bytes: int
    reserved_bytes: int
    seconds: list[float]
    weights: torch.Tensor

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.seconds[2:])


class Trainer:
    def __init__(self, name: str, length: int | None, steps: int) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = published_model(name, has_lora=True)
            size, usual = PUBLISHED[name].batch
            ids = torch.randint(self.model.config.vocab_size, (size, length or usual))
        self.batch, self._steps = {"input_ids": ids, "labels": ids}, steps
        self._trained = [each for each in self.model.parameters() if each.requires_grad]
        self._start = [each.detach().cpu() for each in self._trained]

    def _step(self, optimizer: torch.optim.Optimizer) -> float:
        start = time.perf_counter()
        self.model(**self.batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def train(self) -> Outcome | None:
        """None if it runs out of memory."""
        for weight, start in zip(self._trained, self._start, strict=True):
            weight.detach().copy_(start)
            weight.grad = None
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        optimizer = torch.optim.AdamW(self._trained, 1e-4)
        try:
            seconds = [self._step(optimizer) for _ in range(self._steps)]
        except torch.OutOfMemoryError:
            return None
        peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        return Outcome(
            *peaks, seconds, torch.cat([e.detach().cpu().flatten() for e in self._trained])
        )


def print_row(name: str, outcome: Outcome | None, flag: Outcome, plan: Any = None) -> None:
    if outcome is None:
        print(f"| {name} | | out of memory | | | | |", flush=True)
        return
    budget = f"{plan.budget_bytes / GIB:.1f}" if plan else ""
    print(
        f"| {name} | {budget} | {outcome.peak_bytes / GIB:.1f} | "
        f"{outcome.reserved_bytes / GIB:.1f} | {outcome.step_seconds / flag.step_seconds:.2f} | "
        f"{outcome.seconds[0]:.1f} | {'yes' if outcome.weights.equal(flag.weights) else 'no'} |",
        flush=True,
    )


def try_budget(
    trainer: Trainer, flag: Outcome, name: str, budget: int | str, **options: Any
) -> bool:
    limit = remate.torch.limit_memory(trainer.model, budget, verbose=0, **options)
    outcome, plan = trainer.train(), limit.plan
    limit.remove()
    print_row(f"Remate, {name}", outcome, flag, plan)
    if outcome is None or plan is None:
        return False
    is_same = outcome.weights.equal(flag.weights) or not options.get("exact", True)
    return is_same and outcome.peak_bytes <= plan.budget_bytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Llama 3.1 8B", choices=PUBLISHED)
    parser.add_argument("--length", type=int)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--card", type=float, default=24, help="a smaller one to imitate, in GiB")
    options = parser.parse_args()
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    trainer = Trainer(options.model, options.length, options.steps)
    columns = ["way", "budget", "peak", "reserved", "step time", "first step, s", "same bits"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    trainer.model.gradient_checkpointing_enable({"use_reentrant": False})
    flag = trainer.train()
    assert flag is not None, "the other ways are compared with the flag, which must fit"
    trainer.model.gradient_checkpointing_disable()
    trainer.model.disable_input_require_grads()  # the flag turns it on
    print_row("plain", trainer.train(), flag)
    print_row("the flag", flag, flag)
    holds = [
        try_budget(trainer, flag, "`auto`", "auto"),
        try_budget(trainer, flag, "the flag's peak", flag.peak_bytes),
        try_budget(trainer, flag, "`min`", "min"),
        try_budget(trainer, flag, "`min`, `exact=False`", "min", exact=False),
    ]
    torch.cuda.set_per_process_memory_fraction(options.card * GIB / torch.cuda.mem_get_info()[1])
    holds.append(try_budget(trainer, flag, f"`auto` on a card of {options.card:g} GiB", "auto"))
    found = remate.torch.estimate(trainer.model, None, **trainer.batch, budget="min")
    print(f"\nThe flag's step takes {flag.step_seconds:.2f} s.\n{found}")
    return 0 if all(holds) else 1


if __name__ == "__main__":
    raise SystemExit(main())
