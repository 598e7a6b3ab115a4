"""PyTorch's own samples of its ops and layers train to the same bytes when they are recomputed."""

import itertools
import os
import random

import pytest
import torch

import torch_samples
from torch_checks import was_recomputed
from torch_forcing import ENTRY_POINTS, Forced, Run

pytestmark = [
    pytest.mark.devices("cpu", "cuda"),
    pytest.mark.filterwarnings("ignore", "error:Remate could not measure"),
]

SOURCES = torch_samples.sources()
TRIES_ALL = os.environ.get("REMATE_TEST_SAMPLES") == "all"
NAMES = sorted(SOURCES) if TRIES_ALL else random.Random(0).sample(sorted(SOURCES), 24)
CALLS_IN_A_MODEL = 32 if TRIES_ALL else 6
DECISIONS = {"argsort", "argmax", "argmin", "multinomial", "nonzero", "argwhere"}


def trainable_groups(calls):
    """Yields models with their plain runs. A call that PyTorch cannot train twice alike is out."""
    try:
        model = Forced(torch_samples.Calls(calls))
        plain = Run(model)
        is_sound = not Run(model).differences_from(plain)
    except Exception:
        is_sound = False
    if is_sound:
        yield model, plain
    elif len(calls) > 1:
        yield from trainable_groups(calls[: len(calls) // 2])
        yield from trainable_groups(calls[len(calls) // 2 :])


def models_of(name):
    calls = list(SOURCES[name]())
    if not TRIES_ALL:
        calls = random.Random(0).sample(calls, min(len(calls), CALLS_IN_A_MODEL))
    for start in range(0, len(calls), CALLS_IN_A_MODEL):
        yield from trainable_groups(calls[start : start + CALLS_IN_A_MODEL])


@pytest.mark.parametrize("name", NAMES)
def test_samples_train_to_the_same_bytes(name):
    with torch.random.fork_rng():
        models = list(models_of(name))
    if not models:
        pytest.skip("PyTorch itself trains none of its samples reproducibly")
    for (model, plain), entry_point in itertools.product(models, ENTRY_POINTS):
        run = Run(model, entry_point, time_limit=0.1)
        assert not run.differences_from(plain), entry_point
        # Indices are chosen once, and an empty result has nothing to make again.
        has_no_repeat = name in DECISIONS or not model.scale.numel()
        assert was_recomputed(run.planned.plan) or has_no_repeat, entry_point
