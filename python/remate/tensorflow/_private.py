"""Every use of the private interfaces of TensorFlow and Keras."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from remate._errors import UnsupportedError

try:
    from keras.src.backend.tensorflow import trainer
    from tensorflow.core.framework import function_pb2
    from tensorflow.python.client import device_lib
    from tensorflow.python.eager import context, execute, record
    from tensorflow.python.framework import composite_tensor, op_def_registry, ops
    from tensorflow.python.framework.config import is_op_determinism_enabled
    from tensorflow.python.ops import control_flow_util_v2, gradients_impl, handle_data_util
    from tensorflow.python.profiler.internal import _pywrap_profiler
    from tensorflow.python.util import _pywrap_util_port
    from tensorflow.tsl.profiler.protobuf import xplane_pb2
except ImportError as error:
    raise ImportError(
        f"TensorFlow {tf.__version__} lacks an interface that Remate needs ({error}): "
        'upgrade Remate, or pip install "tensorflow==2.22.*"'
    ) from error

FunctionDef = function_pb2.FunctionDef
CompositeTensor = composite_tensor.CompositeTensor
EagerTensor = ops.EagerTensor
shape_of = EagerTensor._shape_tuple
eager_mode = context.eager_mode
is_taping = record.could_possibly_record
copy_handle_data = handle_data_util.copy_handle_data
plain_gradients = gradients_impl.gradients  # taken now, since users patch over it

_callees: weakref.WeakKeyDictionary[Any, list[object]] = weakref.WeakKeyDictionary()


@functools.cache
def op_def(kind: str) -> Any:
    return op_def_registry.get(kind)


def variable_spec(handle: Any) -> Any:
    """The dtype and shape behind a resource handle, or None if it is not a variable's."""
    described = handle_data_util.get_handle_data(handle)
    if described is None or len(described.shape_and_type) != 1:
        return None
    (only,) = described.shape_and_type
    return tf.TensorSpec(tf.TensorShape(only.shape), tf.as_dtype(only.dtype))


def late_arguments(concrete: Any) -> list[Any]:
    """Arguments that TensorFlow makes anew for each call, such as a collective's key."""
    makers = concrete.graph.deferred_external_captures
    return list(tf.nest.flatten([make() for make in makers], expand_composites=True))


def pack_results(concrete: Any, tensors: Sequence[Any]) -> Any:
    return concrete.function_type.pack_output(tensors)


def called_graph(op: Any, function_name: str, arguments: Sequence[Any]) -> Any:
    """The body of a function that `op` calls, with the shapes of these arguments."""
    shapes = [argument.shape for argument in arguments]
    return control_flow_util_v2.get_func_graph(op, shapes, function_name)


def replace_input(op: Any, position: int, tensor: Any) -> None:
    op._update_input(position, tensor)


def run_after(op: Any, earlier: Any) -> None:
    """`tf.control_dependencies` omits the edge to a data input, and oneDNN then finds a cycle."""
    op._add_control_input(earlier)


def add_function(definition: Any) -> None:
    context.context().add_function_def(definition)


def remove_function(name: str) -> None:
    if context.context().has_function(name):
        context.remove_function(name)


def _verbatim_config() -> Any:
    config = context.context().config
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    options = config.graph_options.optimizer_options
    options.global_jit_level = options.OFF
    return config


def verbatim_options() -> tuple[Any, ...]:
    """Options for one call, under which neither Grappler nor XLA rewrites the function."""
    config = _verbatim_config().SerializeToString(deterministic=True)
    return ("executor_type", "", "config_proto", config)


@contextlib.contextmanager
def without_grappler() -> Iterator[None]:
    """For the `tf.function`s that this thread calls."""
    before = context.context().function_call_options
    options = context.FunctionCallOptions(config_proto=_verbatim_config())
    context.context().function_call_options = options
    try:
        yield
    finally:
        context.context().function_call_options = before


def call_function(
    name: str, output_count: int, arguments: Sequence[Any], options: tuple[Any, ...]
) -> list[Any]:
    return list(execute.execute(name, output_count, arguments, options, context.context()))


def add_call(
    owner: object,
    name: str,
    dtypes: Sequence[Any],
    arguments: Sequence[Any],
    options: tuple[Any, ...],
) -> list[Any]:
    """Add a call of a registered function to the default graph, which then holds `owner`."""
    graph = tf.compat.v1.get_default_graph()
    _callees.setdefault(graph, []).append(owner)
    inputs = [graph.capture(argument) for argument in arguments]
    attribute = tf.compat.v1.AttrValue
    attributes = {
        "Tin": attribute(list={"type": [each.dtype.as_datatype_enum for each in inputs]}),
        "Tout": attribute(list={"type": [dtype.as_datatype_enum for dtype in dtypes]}),
        "f": attribute(func={"name": name}),
        "config_proto": attribute(s=options[-1]),
    }
    return list(
        graph.create_op("StatefulPartitionedCall", inputs, dtypes, attrs=attributes).outputs
    )


def strategy_of(variables: Sequence[Any]) -> Any:
    """The strategy in whose scope these Keras variables were made, or None."""
    return next((getattr(each.value, "_distribute_strategy", None) for each in variables), None)


def layer_names(model: Any) -> set[str]:
    return {layer.name for layer in model._flatten_layers()}


def would_choose_xla(model: Any) -> bool:
    """What `jit_compile="auto"` comes to for this model on this machine."""
    return bool(model._resolve_auto_jit_compile())


def is_fitting(model: Any) -> bool:
    """Whether an evaluation is the validation inside `fit`."""
    return getattr(model, "_eval_epoch_iterator", None) is not None


def reduce_logs(logs: Any, strategy: Any) -> Any:
    return trainer.reduce_per_replica(logs, strategy, reduction="auto")


def is_local(device_name: str) -> bool:
    """Under a multi-worker strategy, TensorFlow lists the other workers' devices too."""
    return device_name.startswith(context.context().host_address_space())


def is_deterministic() -> bool:
    return bool(is_op_determinism_enabled())


def uses_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def gpu_memory_limit() -> int:
    devices = device_lib.list_local_devices(context.context().config)
    return next(int(device.memory_limit) for device in devices if device.device_type == "GPU")


def start_profiler(folder: str, every_op: bool) -> Any:
    """Without `every_op` it leaves out the kernels that have been quick."""
    session = _pywrap_profiler.ProfilerSession()
    try:
        session.start(folder, {"host_tracer_level": 3} if every_op else {})
    except tf.errors.AlreadyExistsError as error:
        raise UnsupportedError(
            "Remate reads memory through TensorFlow's profiler, which is in use: start your "
            "profile after the first step, and outside measure()"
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


@contextlib.contextmanager
def cpu_allocator_events() -> Iterator[None]:
    """Make the default CPU allocator tell the profiler what it does."""
    is_on, turn_on, turn_off = _allocator_switches()
    was_on = is_on()
    turn_on()
    try:
        yield
    finally:
        if not was_on:
            turn_off()
