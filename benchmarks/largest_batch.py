"""Checkmate's experiment: the largest batch within a budget, for at most one extra forward pass.

With --train it also trains at that batch, so choose a budget that this machine has.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")  # it reports small blocks too

import keras
import numpy as np
from keras import layers

import remate.tensorflow

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def unet() -> keras.Model:
    """Ronneberger's widths, with padded convolutions, on 416 x 608 images."""

    def block(x: Any, filters: int) -> Any:
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        return x

    x = images = keras.Input((416, 608, 3))
    skips = []
    for filters in (64, 128, 256, 512):
        skips.append(block(x, filters))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 1024)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x)
        x = block(layers.Concatenate()([x, skip]), skip.shape[-1])
    return keras.Model(images, layers.Conv2D(2, 1)(x))


def make_model(name: str) -> keras.Model:
    if name == "U-Net":
        return unet()
    return getattr(keras.applications, name)(weights=None, classifier_activation=None)


def make_batch(model: keras.Model, size: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    images = random.standard_normal((size, *model.input_shape[1:]), "float32")
    *shape, classes = model.output_shape[1:]
    return images, random.integers(classes, size=(size, *shape), dtype="int32")


def forward_share(model: keras.Model, probe: bool) -> float:
    batch = make_batch(model, 2)
    graph = remate.tensorflow.capture(model, LOSS, *batch, optimizer="sgd", probe=probe)
    with tempfile.TemporaryDirectory() as folder:
        graph.save(path := Path(folder, "graph.json"))
        ops = [op for op in json.loads(path.read_text())["ops"] if op["phase"] != "update"]
    return sum(op["cost"] for op in ops if op["phase"] == "forward") / sum(op["cost"] for op in ops)


def train(model: keras.Model, size: int, budget: str) -> str:
    step = remate.tensorflow.compile_step(model, LOSS, "sgd", budget, verbose=0)
    check = remate.tensorflow.check_step(step, *make_batch(model, size))
    return f"{step.plan}\n{check}\n{check.peak_bytes} of {check.budget_bytes} bytes"


def main() -> None:
    names = ["MobileNet", "U-Net", "VGG19", "ResNet50"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--budget", default="16GB")
    parser.add_argument(
        "--no-probe",
        dest="probe",
        action="store_false",
        help="as Checkmate: estimated costs, and no workspace",
    )
    parser.add_argument("--train", action="store_true")
    options = parser.parse_args()

    print("| model | plain | planned | ratio | overhead | one forward pass | seconds |")
    print("|---|---|---|---|---|---|---|")
    for name in options.models:
        model = make_model(name)
        limit = forward_share(model, options.probe)
        start = time.perf_counter()
        largest = remate.tensorflow.max_batch_size(
            model,
            LOSS,
            *make_batch(model, 1),
            budget=options.budget,
            max_overhead=limit,
            optimizer="sgd",
            probe=options.probe,
        )
        seconds = time.perf_counter() - start
        ratio = f"{largest / largest.plain:.1f}" if largest.plain else ""
        print(
            f"| {name} | {largest.plain} | {largest} | {ratio} | {largest.overhead:.0%} "
            f"| {limit:.0%} | {seconds:.0f} |",
            flush=True,
        )
        if options.train:
            print(train(model, largest, options.budget))


if __name__ == "__main__":
    main()
