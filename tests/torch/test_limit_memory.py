"""The model as `limit_memory` leaves it, and its examples."""

import gc
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

from remate.torch import limit_memory
from torch_checks import size_of
from torch_models import perceptron

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_no_grad_runs_as_before():
    model, x, _ = perceptron()
    expected = model(x)
    limit = limit_memory(model, "1kB")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(model(x), expected)
    assert limit.plan is None


def test_a_dropped_model_is_freed():
    model, x, _ = perceptron()
    limit_memory(model, "75%", verbose=0)
    model(x).square().sum().backward()
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


def test_optimizer_by_name_and_bad_arguments():
    model, x, _ = perceptron()
    resident = {}
    for name in ("sgd", "AdamW"):
        limit = limit_memory(model, "1GiB", optimizer=name, verbose=0)
        model(x)
        resident[name] = limit.plan.resident_bytes
    one_set = size_of(list(model.parameters()))
    assert resident["AdamW"] - resident["sgd"] == pytest.approx(one_set, abs=100)
    with pytest.raises(ValueError, match="unknown optimizer"):
        limit_memory(model, "1GiB", optimizer="adamx")
    with pytest.raises(ValueError, match="reserve must be a size"):
        limit_memory(model, "1GiB", reserve="10%")


def run_example(*arguments):
    command = [sys.executable, EXAMPLES / arguments[0], *arguments[1:]]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_example_trains():
    assert "step 1: loss" in run_example("torch_train.py", "--steps", "2").stdout


def test_memory_wall():
    plain = run_example("memory_wall.py")
    assert plain.returncode != 0
    assert "allocate memory" in plain.stderr
    budgeted = run_example("memory_wall.py", "--budget", "auto")
    assert budgeted.returncode == 0, budgeted.stderr
    assert "step 2: loss" in budgeted.stdout


def test_auto_under_a_limit_on_address_space():
    budgeted = run_example("memory_wall.py", "--limit", "address", "--budget", "auto")
    assert "step 2: loss" in budgeted.stdout, budgeted.stderr


@pytest.mark.parametrize("interface", ["limit_memory", "compile_step"])
def test_the_process_grows_about_as_much_as_its_tensors(interface):
    script = Path(__file__).with_name("torch_growth.py")
    output = subprocess.check_output([sys.executable, script, interface], text=True)
    budget, ours, plain = map(int, output.split())
    assert ours < 1.5 * budget
    assert ours < 0.5 * plain
