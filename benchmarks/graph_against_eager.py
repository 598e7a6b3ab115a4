"""Times a small network's training in eager TensorFlow, under tf.function and under Remate.

The budget needs no recomputation, so this shows what a planned call costs by itself.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import remate.tensorflow

BATCH = 500
TURN = 25  # steps, after which the next way runs, so that all see the same machine


def make_step(way: str) -> Callable[[Any, Any], Any]:
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(100, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    optimizer = keras.optimizers.SGD(0.005, momentum=0.9)
    if way == "Remate":
        return remate.tensorflow.compile_step(model, loss, optimizer, "1GiB", verbose=0)

    def step(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_variables), model.trainable_variables)
        return value

    return step if way == "eager" else tf.function(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--warm-ups", type=int, default=3)
    parser.add_argument("--trials", type=int, default=10)
    options = parser.parse_args()

    random = np.random.default_rng(0)
    x = tf.constant(random.random((BATCH, 784), dtype="float32"))
    y = tf.constant(random.integers(10, size=BATCH))
    steps = {way: make_step(way) for way in ("eager", "tf.function", "Remate")}
    seconds = {way: [0.0] * (options.warm_ups + options.trials) for way in steps}
    for trial in range(options.warm_ups + options.trials):
        for done in range(0, options.steps, TURN):
            for way, step in steps.items():
                start = time.perf_counter()
                for _ in range(min(TURN, options.steps - done)):
                    step(x, y)
                tf.test.experimental.sync_devices()
                seconds[way][trial] += time.perf_counter() - start

    means = {way: statistics.mean(times[options.warm_ups :]) for way, times in seconds.items()}
    for way, times in seconds.items():
        deviation = statistics.stdev(times[options.warm_ups :])
        ratio = means[way] / means["tf.function"]
        print(f"{way:12} {means[way]:7.3f} s ± {deviation:.3f}   {ratio:5.2f} x tf.function")


if __name__ == "__main__":
    main()
