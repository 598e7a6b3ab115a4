"""The private interfaces through which time and memory are read."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import tensorflow as tf

from remate._errors import UnsupportedError
from remate.tensorflow._compat import interfaces_of_this_release

with interfaces_of_this_release():
    from tensorflow.python.profiler.internal import _pywrap_profiler
    from tensorflow.tsl.profiler.protobuf import xplane_pb2


def start_profiler(folder: str, every_op: bool) -> Any:
    """Starts a session. Without `every_op` the profiler skips kernels that have been quick."""
    session = _pywrap_profiler.ProfilerSession()
    try:
        session.start(folder, {"host_tracer_level": 3} if every_op else {})
    except tf.errors.AlreadyExistsError as error:
        raise UnsupportedError(
            "Remate reads memory through TensorFlow's profiler, which is in use: start your "
            "profile once every shape of batch has had a step, and outside measure()"
        ) from error
    return session


def stop_profiler(session: Any, folder: str) -> Any:
    """End the session and return its XSpace."""
    session.export_to_tb()
    (path,) = Path(folder).rglob("*.xplane.pb")
    space = xplane_pb2.XSpace.FromString(path.read_bytes())
    path.unlink()
    return space


@functools.cache
def _allocator_switches() -> tuple[Any, Any, Any]:
    try:
        path = min(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework*"))
        library = ctypes.CDLL(str(path))
        is_on = library._ZN3tsl24CPUAllocatorStatsEnabledEv
        is_on.restype = ctypes.c_bool
        return (
            is_on,
            library._ZN3tsl23EnableCPUAllocatorStatsEv,
            library._ZN3tsl24DisableCPUAllocatorStatsEv,
        )
    except (ValueError, OSError, AttributeError) as error:
        raise UnsupportedError(
            f"this build of TensorFlow {tf.__version__} cannot report CPU allocations: {error}"
        ) from error


def report_cpu_allocations(wanted: bool) -> bool:
    """Sets whether the default CPU allocator reports to the profiler; returns the old setting."""
    is_on, turn_on, turn_off = _allocator_switches()
    was_on = bool(is_on())
    (turn_on if wanted else turn_off)()
    return was_on
