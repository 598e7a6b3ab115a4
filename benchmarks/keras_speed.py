"""Times Keras steps against the plain step of the same run, in turns, with Grappler off in both.

It prints the figures under "Speed" in docs/tensorflow.md, and fails if one misses its target.
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import peers_tensorflow  # first, since it sets TensorFlow's environment

# isort: split
import keras
import numpy as np
import tensorflow as tf
from keras import layers

import remate.tensorflow

LENGTHS = random.Random(0).sample(range(64, 257), 45)
FIRST_FEW = 5


def seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def ample_ratio(name: str, rounds: int) -> float:
    subject = peers_tensorflow.Subject(name, "cpu")
    plain, ours = subject.plain(), subject.remate("100GiB")[0]
    for step in (plain, ours) * 2:
        step()
    ratios = []
    for _ in range(rounds):
        times = {step: seconds(step) for step in random.sample([plain, ours], 2)}
        ratios.append(times[ours] / times[plain])
    return statistics.median(ratios)


def attention() -> keras.Model:
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(500, 64)(tokens)
    for _ in range(3):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
    model = keras.Model(tokens, layers.Dense(10)(x))
    model.compile("adam", peers_tensorflow.LOSS)
    return model


def lengths_ratio(budget: str) -> float:
    """No length comes twice. The time includes any planning after the first few."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    plain, ours = attention(), attention()
    limit = remate.tensorflow.limit_memory(ours, budget, verbose=0)
    times, plans = [], set()
    for length in LENGTHS:
        batch = np.random.default_rng(length).integers(10, size=(2, 8, length), dtype="int32")
        times.append([seconds(partial(model.train_on_batch, *batch)) for model in (plain, ours)])
        plans.add(id(limit.plan))
    plain_total, our_total = np.sum(times[FIRST_FEW:], 0)
    first = sum(each for _, each in times[:FIRST_FEW])
    print(f"{len(plans)} plans, and {first:.1f} s for the first {FIRST_FEW} steps")
    return float(our_total / plain_total)


def main() -> None:
    cases: dict[str, tuple[Callable[[], float], float]] = {
        f"{name}, ample": (partial(ample_ratio, name, 30), 1.03) for name in peers_tensorflow.MODELS
    }
    for budget in ("1GiB", "56MiB"):
        cases[f"new lengths, {budget}"] = partial(lengths_ratio, budget), 1.5
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="", help="of the names of the cases to run")
    part, is_missed = parser.parse_args().part, False
    for name, (run, target) in cases.items():
        if part in name:
            ratio = run()
            is_missed |= ratio > target
            print(f"{name}: {ratio:.2f} of the plain step (target {target})", flush=True)
    sys.exit(is_missed)


if __name__ == "__main__":
    main()
