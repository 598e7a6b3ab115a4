"""Prints a budget, and how far a new process's memory grows within it and then without it."""

import re
import sys
from pathlib import Path

import torch
from torch import nn

from torch_checks import Trainee
from torch_models import labels, tower

BUDGET = 80 * 2**20


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def growth(budget, rows):
    trainee = Trainee(nn.Sequential(tower(48)), torch.randn(rows, 64), labels(rows))
    train = trainee.budgeted(sys.argv[1], budget)[0] if budget else trainee.loop_step
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    for _ in range(4):
        train(trainee.x, trainee.y)
    return status("VmHWM") - before


growth(BUDGET, 64)  # this loads the code
print(BUDGET, growth(BUDGET, 16384), growth(None, 16384))
