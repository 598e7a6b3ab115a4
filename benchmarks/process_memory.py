"""Shows how far the process itself grows on the CPU, and what keeping it small costs in time.

Each way has a process of its own, since Remate's care of the heap would serve the others too.
"""

import re
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from language_models import Case, Way, make_batches, make_model

CASE, STEPS, ROUNDS, MIB = Case("Llama"), 12, 3, 2**20


def status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def train(way_name: str) -> None:
    """Prints the tensors' peak above the weights, the process's growth and the step's seconds."""
    torch.manual_seed(0)
    model, (batch,) = make_model(CASE), make_batches(CASE, 1, "cpu")
    budget = None if way_name in ("plain", "flag") else way_name
    short = {name: each[:, :8] for name, each in batch.items()}
    Way(CASE, model, budget and "min").step(short)  # this loads the code
    way = Way(CASE, model, budget)
    if way_name == "flag":
        way.model.gradient_checkpointing_enable({"use_reentrant": False})
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    seconds = statistics.median([way.step(batch) for _ in range(STEPS)][2:])
    growth = status("VmHWM") - before
    state = sum(each.nbytes for own in way.optimizer.state.values() for each in own.values())
    weights = sum(each.nbytes for each in model.parameters())
    print(way.warm_up(batch).peak_bytes - weights + state, growth, seconds)


def run(way_name: str) -> list[float]:
    command = [sys.executable, "-W", "ignore", __file__, way_name]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return [*map(float, output.split())]


def main() -> None:
    ways = ("plain", "flag", "67%")
    rounds = [{name: run(name) for name in ways} for _ in range(ROUNDS)]
    print("| way | tensors, MiB | process, MiB | step time |\n|---|---|---|---|")
    for name in ways:
        peak, growth = (statistics.median(each[name][at] for each in rounds) for at in (0, 1))
        time = statistics.median(each[name][2] / each["plain"][2] for each in rounds)
        print(f"| {name} | {peak / MIB:.0f} | {growth / MIB:.0f} | {time:.2f} |")


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else main()
