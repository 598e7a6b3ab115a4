"""The device that trains: the first GPU, or the host if there is none."""

import functools

import tensorflow as tf

from remate import _core
from remate.tensorflow import _private


@functools.cache
def on_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def training_type() -> str:
    return "GPU" if on_gpu() else "CPU"


def free_bytes() -> int:
    if not on_gpu():
        return _core.free_host_bytes()
    in_use: int = tf.config.experimental.get_memory_info("GPU:0")["current"]
    return _private.gpu_memory_limit() - in_use


def owns_allocator(name: str) -> bool:
    return name.startswith("GPU_0") if on_gpu() else not name.startswith("GPU_")
