"""The device that trains: the first GPU, or the host if there is none."""

import functools
import os

import tensorflow as tf

from remate import _core
from remate.tensorflow._compat import private


@functools.cache
def on_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def training_type() -> str:
    return "GPU" if on_gpu() else "CPU"


def kernel_setting() -> object:
    """Returns the settings, besides an op's arguments, that decide which kernel runs it."""
    gpus = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    threads = tf.config.threading.get_intra_op_parallelism_threads(), len(os.sched_getaffinity(0))
    return tf.__version__, private.uses_onednn(), private.is_deterministic(), threads, list(gpus)


def synchronize() -> None:
    """Wait for this process's GPUs. A call on the CPU has finished when it returns."""
    for device in tf.config.list_logical_devices("GPU") if on_gpu() else ():
        if private.is_local(device.name):
            with tf.device(device.name):
                tf.raw_ops.SyncDevice()


def free_bytes() -> int:
    if not on_gpu():
        return _core.free_host_bytes()
    in_use: int = tf.config.experimental.get_memory_info("GPU:0")["current"]
    return private.gpu_memory_limit() - in_use


def owns_allocator(name: str) -> bool:
    return name.startswith("GPU_0") if on_gpu() else not name.startswith("GPU_")
