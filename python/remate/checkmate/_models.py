"""The models and machines that Checkmate's experiments name."""

import difflib
import inspect
import re
from collections.abc import Iterable, Sequence
from typing import Any

import keras
from keras import layers

_GPU_BYTES = {
    "p2xlarge": 12 * 10**9,
    "p32xlarge": 16 * 10**9,
    "p32xlarge_fp16": 16 * 10**9,
    "flops": 12 * 10**9,
}
_APPLICATIONS = dict(inspect.getmembers(keras.applications, inspect.isfunction))
MODEL_NAMES = ["test", "linear16", *_APPLICATIONS]


def _unknown(what: str, name: str, known: Iterable[str]) -> ValueError:
    known = list(known)
    near = difflib.get_close_matches(name, known) or known
    return ValueError(f"there is no {what} {name!r}: try {', '.join(near)}")


def platform_memory(platform: str) -> int:
    """The bytes of GPU memory that Checkmate's paper takes for an AWS instance type.

    Args:
        platform: The type, with no dot in its name.

    Raises:
        ValueError: For an unknown one, with a list of those that are known.

    Example:
        >>> remate.checkmate.platform_memory("p2xlarge")
    """
    if platform not in _GPU_BYTES:
        raise _unknown("platform", platform, _GPU_BYTES)
    return _GPU_BYTES[platform]


def _two_branches(images: Any) -> Any:
    stem = layers.Conv2D(64, 3, activation="relu", name="in_conv")(images)
    branches = [layers.Conv2D(128, 1, activation="relu", name=f"conv{n}")(stem) for n in (1, 2)]
    return layers.Add()(branches)


def _chain(features: Any, depth: int) -> Any:
    for number in range(depth):
        features = layers.Conv2D(64, 3, use_bias=False, name=f"conv{number}")(features)
    return features


def get_keras_model(
    model_name: str,
    input_shape: Sequence[int | None] | None = (224, 224, 3),
    num_classes: int = 1000,
    pretrained: bool = False,
) -> Any:
    """A classifier that ends in a softmax.

    Args:
        model_name: "test", "linearN" for a chain of N layers, or one of `keras.applications`.
        input_shape: Of one image.
        num_classes: The size of its output.
        pretrained: True loads an application's weights for ImageNet.

    Raises:
        ValueError: For an unknown name, or a model with no pretrained weights.

    Example:
        >>> remate.checkmate.get_keras_model("linear4", (32, 32, 3), 10)
    """
    shape = (224, 224, 3) if input_shape is None else tuple(input_shape)
    if model_name in _APPLICATIONS:
        weights = "imagenet" if pretrained else None
        return _APPLICATIONS[model_name](input_shape=shape, classes=num_classes, weights=weights)

    linear = re.fullmatch(r"linear(\d+)", model_name)
    if not linear and model_name != "test":
        raise _unknown("model", model_name, MODEL_NAMES)
    if pretrained:
        raise ValueError(f"the model {model_name!r} has no pretrained weights")
    images = keras.Input(shape)
    features = _chain(images, int(linear[1])) if linear else _two_branches(images)
    pooled = layers.GlobalAveragePooling2D(name="flatten")(features)
    predictions = layers.Dense(num_classes, activation="softmax", name="predictions")(pooled)
    return keras.Model(images, predictions, name=model_name)
