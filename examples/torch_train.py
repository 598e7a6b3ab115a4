"""An ordinary PyTorch training loop, and the one line that keeps it within a budget."""

import argparse

import torch
from torch import nn

import remate.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--budget", default="80MiB", help="such as 100MiB, 50%% or min")
parser.add_argument("--steps", type=int, default=20)
options = parser.parse_args()

torch.manual_seed(0)
blocks = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(6)]
model = nn.Sequential(nn.Embedding(32, 64), *blocks, nn.Linear(64, 32))
optimizer = torch.optim.AdamW(model.parameters())

limit = remate.torch.limit_memory(model, options.budget, optimizer=optimizer)  # the one line

for step in range(options.steps):
    tokens = torch.randint(32, (16, 128))
    successors = (tokens + 1) % 32
    loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), successors.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
