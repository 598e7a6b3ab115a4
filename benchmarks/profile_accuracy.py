"""Compares a profile's total with the real step, and a plan's expected slowdown with the measured.

Profiles and real steps take turns, as do the plain and planned steps, so that they see the same
machine. The figures are medians.
"""

import argparse
import importlib
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

CLASSES = 10
Setup = tuple[Any, Any, Any, Any, Any]  # model, loss, optimizer, x, y


def torch_setup(name: str, batch: int, side: int) -> Setup:
    import torch
    from torchvision import models

    if name == "transformer":
        model = models.VisionTransformer(side, 8, 4, 4, 128, 512, dropout=0.1, num_classes=CLASSES)
    else:
        model = models.get_model(name, num_classes=CLASSES)
    x, y = torch.randn(batch, 3, side, side), torch.randint(CLASSES, (batch,))
    return model, torch.nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), 1e-4), x, y


def tensorflow_setup(name: str, batch: int, side: int) -> Setup:
    import keras

    model = getattr(keras.applications, name)(
        input_shape=(side, side, 3), weights=None, classes=CLASSES, classifier_activation=None
    )
    x, y = keras.random.normal((batch, side, side, 3)), keras.random.randint((batch,), 0, CLASSES)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return model, loss, keras.optimizers.SGD(1e-4), x, y


def seconds_of(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def compare(front: Any, setup: Setup, budget: str, rounds: int) -> list[str]:
    model, loss, optimizer, x, y = setup
    plain = front.compile_step(model, loss, optimizer, "100%", verbose=0)
    for _ in range(2):
        plain(x, y)
    shares = []
    for _ in range(3):
        found = front.profile(model, loss, x, y, optimizer=optimizer)
        plain(x, y)  # the profile has put the weights back
        real = statistics.fmean(seconds_of(lambda: float(plain(x, y))) for _ in range(5))
        shares.append(found.seconds / real)
    planned = front.compile_step(model, loss, optimizer, budget, costs=found, verbose=0)
    ways = [lambda: float(plain(x, y)), lambda: float(planned(x, y))]
    for way in ways * 2:
        way()
    times = [[seconds_of(way) for way in ways] for _ in range(rounds)]
    slowdown = statistics.median(second / first for first, second in times) - 1
    return [
        f"{real * 1e3:.0f} ms",
        f"{statistics.median(shares):.2f}",
        f"{planned.plan.overhead:.1%}",
        f"{slowdown:.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["torch", "tensorflow"])
    parser.add_argument("models", nargs="+", help="of torchvision or Keras, or 'transformer'")
    parser.add_argument("--budget", default="40%")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--side", type=int, default=96, help="of an image")
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    front = importlib.import_module(f"remate.{options.framework}")
    make = torch_setup if options.framework == "torch" else tensorflow_setup

    print("| model | step | profile / step | expected slowdown | measured |\n|---|---|---|---|---|")
    for name in options.models:
        setup = make(name, options.batch, options.side)
        cells = compare(front, setup, options.budget, options.rounds)
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
