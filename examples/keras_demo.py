"""Train a deep residual network on real images twice, plainly and within a budget, and compare."""

import argparse
import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
# Under oneDNN only this allocator reports its small blocks too.
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits
from tqdm import tqdm

import remate.tensorflow

BATCH_SIZE = 64
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
Images = tuple[np.ndarray, np.ndarray]
TrainStep = Callable[[Any, Any], tuple[Any, Any]]


def load_images(dataset: str) -> tuple[Images, Images]:
    """Training and test images, scaled to [0, 1], with their labels."""
    if dataset == "digits":  # Alpaydin and Kaynak's handwritten digits, shipped with scikit-learn
        digits = load_digits()
        images = tf.image.resize(digits.images[..., None] / 16, (24, 24)).numpy()
        return (images[:1500], digits.target[:1500]), (images[1500:], digits.target[1500:])
    train, test = (
        (images.reshape(*images.shape[:3], -1).astype("float32") / 255, labels.ravel())
        for images, labels in getattr(keras.datasets, dataset).load_data()
    )
    return train, test


def make_model(image_shape: tuple[int, ...], blocks: int) -> keras.Model:
    def convolve(x: Any, filters: int, strides: int = 1) -> Any:
        x = layers.Conv2D(filters, 3, strides, padding="same", use_bias=False)(x)
        return layers.ReLU()(layers.BatchNormalization(momentum=0.8)(x))

    keras.backend.clear_session()  # so that the layers are numbered from the start
    keras.utils.set_random_seed(0)
    images = keras.Input(image_shape)
    x = convolve(images, 16)
    for _ in range(blocks):
        x = x + convolve(convolve(x, 16), 16)
    x = layers.Flatten()(convolve(convolve(x, 32, strides=2), 32, strides=2))
    return keras.Model(images, layers.Dense(10)(layers.Dropout(0.2)(x)), name="residual_network")


def plain_step(model: keras.Model, optimizer: keras.Optimizer) -> TrainStep:
    @tf.function
    def step(x: Any, y: Any) -> tuple[Any, Any]:
        with tf.GradientTape() as tape:
            predictions = model(x, training=True)
            loss = LOSS(y, predictions)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return predictions, loss

    return step


@dataclass
class Result:
    peak_bytes: int
    step_seconds: float
    test_accuracy: float
    state: list[bytes]


def train(name: str, data: tuple[Images, Images], options: argparse.Namespace) -> Result:
    (images, labels), (test_images, test_labels) = data
    model = make_model(images.shape[1:], options.blocks)
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    step: TrainStep
    if name == "plain":
        step = plain_step(model, optimizer)
    else:
        step = remate.tensorflow.compile_step(
            model, LOSS, optimizer, options.budget, predictions=True
        )

    random = np.random.default_rng(0)
    batches = [random.choice(len(images), BATCH_SIZE) for _ in range(options.steps + 2)]
    step(images[batches[0]], labels[batches[0]])  # traces and, with a budget, plans
    added = remate.tensorflow.measure(lambda: step(images[batches[1]], labels[batches[1]]))
    seconds = []
    with tqdm(batches[2:], desc=f"{name:>8}", unit="step") as progress:
        for batch in progress:
            start = time.perf_counter()
            predictions, loss = step(images[batch], labels[batch])
            accuracy = np.mean(np.argmax(predictions, axis=1) == labels[batch])
            seconds.append(time.perf_counter() - start)
            progress.set_postfix(loss=f"{float(loss):.3f}", accuracy=f"{accuracy:.0%}")

    state = [variable.numpy().tobytes() for variable in model.variables + optimizer.variables]
    guesses = np.argmax(model(test_images[:300]), axis=1)
    return Result(
        peak_bytes=sum(map(len, state)) + added.added_bytes,
        step_seconds=statistics.median(seconds) if seconds else math.nan,
        test_accuracy=float(np.mean(guesses == test_labels[:300])),
        state=state,
    )


def write_report(data: Images, options: argparse.Namespace) -> None:
    images, labels = (each[:BATCH_SIZE] for each in data)
    model = make_model(images.shape[1:], options.blocks)
    profile = remate.tensorflow.profile(
        model, LOSS, images, labels, optimizer="adam", budget=options.budget
    )
    options.report.parent.mkdir(parents=True, exist_ok=True)
    profile.plan.report(options.report, time_limit=2)
    profile.plan.plot(options.report.with_suffix(".svg"))
    print(f"\nWhere the memory and the time go: {options.report.resolve().as_uri()}")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="40%", help="such as 60MiB, 40%% or min")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--blocks", type=int, default=6, help="of two convolutions each")
    parser.add_argument(
        "--dataset",
        choices=("digits", "mnist", "cifar10"),
        default="digits",
        help="Keras downloads mnist and cifar10",
    )
    parser.add_argument(
        "--report", type=Path, default=Path("build/report.html"), help="the page to write"
    )
    options = parser.parse_args(arguments)

    # Grappler changes the rounding, so the plain step is compared without it.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    if tf.config.list_physical_devices("GPU"):
        tf.config.experimental.enable_op_determinism()
    data = load_images(options.dataset)
    try:
        budgeted = train("budgeted", data, options)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from error
    plain = train("plain", data, options)

    print(f"\n{'':10}{'measured peak':>15}{'step time':>12}{'test accuracy':>16}")
    for name, result in (("plain", plain), ("budgeted", budgeted)):
        print(
            f"{name:10}{result.peak_bytes / 2**20:11.1f} MiB{result.step_seconds * 1e3:9.0f} ms"
            f"{result.test_accuracy:16.1%}"
        )
    identical = plain.state == budgeted.state
    print(
        f"\n{budgeted.peak_bytes / plain.peak_bytes:.0%} of the memory, "
        f"{budgeted.step_seconds / plain.step_seconds:.2f} times the step time; "
        f"weights {'identical, bit for bit' if identical else 'DIFFER'}"
    )
    write_report(data[0], options)
    return 0 if identical else 1


if __name__ == "__main__":
    raise SystemExit(main())
