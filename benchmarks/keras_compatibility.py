"""Trains Keras's own layers and applications under each dtype policy, plainly and with a limit.

A case passes if every step is within the budget and the weights end with the same bits.
It prints each case, and the counts.
"""

import argparse
import collections
import gc
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")  # it reports small blocks too

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import remate.tensorflow

POLICIES = ("float32", "mixed_float16", "mixed_bfloat16")
IMAGE, SEQUENCE = (16, 16, 3), (32, 8)
# Values for the arguments that have no default.
ARGUMENTS: dict[str, Any] = {
    **dict.fromkeys(["filters", "units", "output_dim", "key_dim", "head_dim", "n"], 4),
    **dict.fromkeys(["num_heads", "num_query_heads", "output_size"], 2),
    **dict.fromkeys(["height", "width", "input_dim", "num_bins"], 8),
    **dict.fromkeys(["rate", "stddev", "factor", "scale", "height_factor", "width_factor"], 0.2),
    **dict.fromkeys(["kernel_size", "pool_size"], 3),
    **{"num_key_value_heads": 1, "activation": "gelu", "axes": 1, "dims": (2, 1)},
    **{"target_shape": (-1, 4), "function": ops.sin, "value_range": (0, 1)},
}
SPECIAL: dict[str, Callable[[], Any]] = {
    "AugMix": lambda: layers.AugMix(num_chains=1, chain_depth=1),  # each link traces all its ops
    "Bidirectional": lambda: layers.Bidirectional(layers.GRU(4)),
    "CategoryEncoding": lambda: layers.CategoryEncoding(8),
    "Discretization": lambda: layers.Discretization([0.2, 0.6]),
    "EinsumDense": lambda: layers.EinsumDense("abc,cd->abd", (None, 4)),
    "GroupNormalization": lambda: layers.GroupNormalization(4),
    "IntegerLookup": lambda: layers.IntegerLookup(vocabulary=[1, 2, 3]),
    "MelSpectrogram": lambda: layers.MelSpectrogram(32, 16, num_mel_bins=4),
    "Normalization": lambda: layers.Normalization(axis=None, mean=0.5, variance=2.0),
    "Pipeline": lambda: layers.Pipeline([layers.RandomFlip(), layers.Rescaling(2)]),
    "RNN": lambda: layers.RNN(layers.SimpleRNNCell(4)),
    "RandomPosterization": lambda: layers.RandomPosterization(4),
    "STFTSpectrogram": lambda: layers.STFTSpectrogram("log", 8, 4, 8),
    "SpectralNormalization": lambda: layers.SpectralNormalization(layers.Dense(4)),
    "StackedRNNCells": lambda: layers.RNN([layers.GRUCell(4), layers.LSTMCell(4)]),
    "StringLookup": lambda: layers.StringLookup(vocabulary=["1", "2"]),
    "TextVectorization": lambda: layers.TextVectorization(vocabulary=["1", "2"]),
    "TimeDistributed": lambda: layers.TimeDistributed(layers.Dense(4)),
}
# Base classes, and wrappers of code from elsewhere.
NOT_TRAINED = {"FlaxLayer", "InputLayer", "JaxLayer", "Layer", "TFSMLayer", "TorchModuleWrapper"}
NOT_TRAINED |= {"Wrapper", "MaxNumBoundingBoxes"}
TAKE_INTEGERS = ("Embedding", "Hash", "IntegerLookup", "CategoryEncoding")
TAKE_TWO = {"Add", "Average", "Concatenate", "Dot", "Maximum", "Minimum", "Multiply", "Subtract"}
TAKE_TWO |= {"AdditiveAttention", "Attention", "HashedCrossing"}
SMALLEST_SIDES = {"Inception": 75, "Xception": 71}


def make_layer(name: str) -> Any:
    if name in SPECIAL:
        return SPECIAL[name]()
    kind = getattr(layers, name)
    parameters = inspect.signature(kind).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.name in ARGUMENTS]
    layer = kind(**{key: ARGUMENTS[key] for key in needed})
    return layers.RNN(layer) if name.endswith("Cell") else layer


def sample_shape(name: str) -> tuple[int, ...]:
    if name in ("RepeatVector", "MelSpectrogram", "CategoryEncoding"):
        return (128,)
    if name in ("HashedCrossing", "TextVectorization"):
        return (1,)
    if name[-2:] in ("1D", "2D", "3D") or name.endswith("Transpose"):
        dimensions = int(next(filter(str.isdigit, name)))
        return (*(3,) * ("LSTM" in name), *(6,) * dimensions, 4)
    is_preprocessing = "image_preprocessing" in getattr(layers, name).__module__
    return IMAGE if is_preprocessing or name == "Pipeline" else SEQUENCE


def around_layer(name: str) -> keras.Model:
    """A trained weight comes before the layer, so that its gradient runs too."""
    given = keras.Input(sample_shape(name))
    x = trained = layers.PReLU()(given - 0.1)
    if any(part in name for part in TAKE_INTEGERS):
        x = ops.cast(given * 7, "int32")
    elif name in ("StringLookup", "TextVectorization"):
        x = layers.Lambda(lambda x: tf.strings.as_string(tf.cast(x * 3, tf.int32)))(given)
    layer = make_layer(name)
    y = layer([x, x]) if name in TAKE_TWO else layer(x, x) if "Attention" in name else layer(x)
    means = [ops.mean(ops.cast(each, "float32"), range_of(each)) for each in (trained, y)]
    return keras.Model(given, ops.expand_dims(means[0] + means[1], 1))


def range_of(tensor: Any) -> tuple[int, ...]:
    return tuple(range(1, len(tensor.shape)))


def application(name: str) -> keras.Model:
    side = next((side for key, side in SMALLEST_SIDES.items() if key in name), 32)
    make = getattr(keras.applications, name)
    return make(input_shape=(side, side, 3), weights=None, classes=1, classifier_activation=None)


def cases(group: str) -> Iterator[tuple[str, Callable[[], keras.Model]]]:
    if group == "applications":
        for name, _ in inspect.getmembers(keras.applications, inspect.isfunction):
            yield name, partial(application, name)
        return
    for name, kind in inspect.getmembers(layers, inspect.isclass):
        is_alias = name != kind.__name__ and hasattr(layers, kind.__name__)
        if issubclass(kind, layers.Layer) and name not in NOT_TRAINED and not is_alias:
            yield name, partial(around_layer, name)


def train(make: Callable[[], keras.Model], sizes: list[int], budget: str | None) -> list[bytes]:
    keras.utils.set_random_seed(0)
    model = make()
    model.compile("sgd", "mse", jit_compile=False)
    limit = remate.tensorflow.limit_memory(model, budget, verbose=0) if budget else None
    model.optimizer.build(model.trainable_variables)
    variables = model.variables + model.optimizer.variables
    for size in sizes:
        x = np.random.default_rng(size).random((size, *model.input_shape[1:]), "float32")
        step = partial(model.train_on_batch, x, np.ones((size, 1), "float32"))
        if limit is None:
            step()
            continue
        peak = sum(each.numpy().nbytes for each in variables)
        peak += remate.tensorflow.measure(step).added_bytes
        if peak > limit.plan.budget_bytes:
            raise MemoryError(f"a batch of {size} took {peak} of {limit.plan.budget_bytes} bytes")
    return [each.numpy().tobytes() for each in variables]


def outcome(make: Callable[[], keras.Model], sizes: list[int], budget: str) -> tuple[str, str]:
    gc.collect()  # or garbage freed during a step would hide part of its peak
    try:
        expected = train(make, sizes, None)
    except Exception as error:
        return "fails in plain Keras", repr(error)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Remate")
            is_same = train(make, sizes, budget) == expected
    except Exception as error:
        return "FAILS", repr(error)
    if not is_same and train(make, sizes, None) != expected:
        return "differs between plain runs", ""
    return ("passes", "") if is_same else ("FAILS", "the bits differ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=["layers", "applications"])
    parser.add_argument("names", nargs="*", help="by default, all")
    parser.add_argument("--policies", nargs="+", default=POLICIES)
    parser.add_argument("--batches", nargs="+", type=int, default=[8, 3, 2], help="their sizes")
    parser.add_argument("--budget", default="100%")
    options = parser.parse_args()
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    tf.get_logger().setLevel("ERROR")
    counts: collections.Counter[str] = collections.Counter()
    for policy in options.policies:
        keras.config.set_dtype_policy(policy)
        for name, make in cases(options.group):
            if name in options.names or not options.names:
                result, reason = outcome(make, options.batches, options.budget)
                counts[result] += 1
                print(f"{name}, {policy}: {result} {reason:.400}", flush=True)
    print(dict(counts))
    sys.exit(counts["FAILS"] > 0)


if __name__ == "__main__":
    main()
