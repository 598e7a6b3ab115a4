"""Train under an operating-system limit on the process's memory (Linux).

python examples/memory_wall.py                  # runs out of memory
python examples/memory_wall.py --budget auto    # trains
"""

import argparse
import re
import resource
from pathlib import Path

import torch
from torch import nn

import remate.torch

LIMITS = {"data": (resource.RLIMIT_DATA, "VmData"), "address": (resource.RLIMIT_AS, "VmSize")}


def limit_process(kind: str, room_bytes: int) -> None:
    """Like `ulimit -d` or `-v`, but counted from here, since PyTorch's own size varies by build."""
    limit, field = LIMITS[kind]
    kibibytes = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    total = 1024 * int(kibibytes) + room_bytes
    resource.setrlimit(limit, (total, total))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--budget", help="leave it out for the plain step")
    parser.add_argument("--room", type=int, default=700, help="MiB that the process may still take")
    parser.add_argument("--limit", choices=LIMITS, default="data")
    options = parser.parse_args()

    torch.set_num_threads(2)  # each thread's stack and heap count toward the limit
    torch.manual_seed(0)
    layers = [(nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU()) for _ in range(40)]
    model = nn.Sequential(*(each for layer in layers for each in layer), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    x, y = torch.randn(24576, 128), torch.randint(10, (24576,))  # 1.4 GiB of activations
    limit_process(options.limit, options.room * 2**20)

    if options.budget:
        remate.torch.limit_memory(model, options.budget, optimizer=optimizer)
    for step in range(3):
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
