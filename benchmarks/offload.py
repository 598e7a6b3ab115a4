"""Trains a Llama in less than its resident bytes, and times that against computing and moving."""

import argparse
import contextlib
import copy
import json
import re
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import remate
from remate.torch import check_step, limit_memory

ROUNDS, WARM_STEPS, MIB, TARGET = 5, 2, 2**20, 1.15
SHARES = {"full": 0.8, "LoRA": 0.5}


class Loop:
    def __init__(self, model: torch.nn.Module, ids: torch.Tensor) -> None:
        self.model, self._ids = model, ids
        weights = [each for each in model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(weights, fused=True)

    def step(self) -> None:
        self.model(input_ids=self._ids, labels=self._ids).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def seconds(self) -> float:
        """Its first step finds the heap as the other loop has left it, and does not count."""
        marks = []
        for _ in range(3):
            self.step()
            if self._ids.is_cuda:
                torch.cuda.synchronize()
            marks.append(time.perf_counter())
        return (marks[-1] - marks[0]) / 2

    def resident_bytes(self) -> int:
        state = (each for own in self.optimizer.state.values() for each in own.values())
        return sum(each.nbytes for each in (*self.model.parameters(), *state))


def make_model(kind: str) -> Any:
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(
        vocab_size=4096, num_attention_heads=12, use_cache=False, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    if kind == "LoRA":
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    return model


@contextlib.contextmanager
def little_free_memory(size: int) -> Iterator[None]:
    """A limit that is set then finds no room for the page cache, and goes through to the disk."""
    found = re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (1024 * int(found[1]) + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def moving_seconds(plan: remate.Plan, graph: remate.Graph, folder: str) -> float:
    graph.save(path := Path(folder, "graph.json"))
    rates = json.loads(path.read_text())["bandwidth"]
    return float(max(plan.loaded_bytes / rates["load"], plan.stored_bytes / rates["store"]))


def run(kind: str, place: str, device: str, folder: str) -> bool:
    torch.manual_seed(0)
    model, ids = make_model(kind).to(device), torch.randint(4096, (2, 256), device=device)
    plain, ours = Loop(copy.deepcopy(model), ids), Loop(model, ids)
    plain.step()
    resident = plain.resident_bytes()
    with little_free_memory(resident) if place == "disk" else contextlib.nullcontext():
        where = "cpu" if place == "host" else folder
        limit = limit_memory(model, int(SHARES[kind] * resident), offload=where, verbose=0)
    for _ in range(WARM_STEPS):
        ours.step()
    rounds = [(plain.seconds(), ours.seconds()) for _ in range(ROUNDS)]
    assert limit.plan is not None
    assert limit.graph is not None
    moving = moving_seconds(limit.plan, limit.graph, folder)
    ratio = statistics.median(own / max(theirs, moving) for theirs, own in rounds)
    computing = statistics.median(theirs for theirs, _ in rounds)
    plan, check = limit.plan, check_step(limit, ours.step)
    print(
        f"| {kind} | {place} | {resident / MIB:.0f} | {check.peak_bytes / resident:.2f} | "
        f"{plan.stored_bytes / MIB:.0f} | {plan.loaded_bytes / MIB:.0f} | "
        f"{moving / computing:.2f} | {1 + plan.overhead:.2f} | {ratio:.2f} | "
        f"{'yes' if check.identical else 'NO'} |",
        flush=True,
    )
    return bool(check) and ratio <= TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary one)")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(
        "| training | place | resident, MiB | peak | stored, MiB | loaded, MiB | "
        "moving | expected | step time | same bits |"
    )
    print("|---" * 10 + "|")
    places = ["page cache", "disk"] if options.device == "cpu" else ["host"]
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        met = [run(kind, place, options.device, folder) for place in places for kind in SHARES]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
