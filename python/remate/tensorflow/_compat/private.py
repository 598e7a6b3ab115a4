"""The private interfaces to TensorFlow's graphs and variables, and to Keras's models."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from remate.tensorflow._compat import interfaces_of_this_release

with interfaces_of_this_release():
    from keras.src.backend.tensorflow import trainer
    from keras.src.losses import losses
    from tensorflow.core.framework import function_pb2
    from tensorflow.python.client import device_lib
    from tensorflow.python.eager import context, execute, record, tape
    from tensorflow.python.framework import (
        composite_tensor,
        op_def_registry,
        ops,
    )
    from tensorflow.python.framework.config import is_op_determinism_enabled
    from tensorflow.python.ops import (
        control_flow_util_v2,
        gradients_impl,
        handle_data_util,
        resource_variable_ops,
        script_ops,
    )
    from tensorflow.python.util import _pywrap_util_port, _pywrap_utils

FunctionDef = function_pb2.FunctionDef
EpochIterator = trainer.TFEpochIterator
LossFunctionWrapper = losses.LossFunctionWrapper
CompositeTensor = composite_tensor.CompositeTensor
EagerTensor = ops.EagerTensor
shape_of = EagerTensor._shape_tuple
eager_mode = context.eager_mode
is_taping = record.could_possibly_record
copy_handle_data = handle_data_util.copy_handle_data
plain_gradients = gradients_impl.gradients  # bound at import, since users patch it with Remate's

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
    if not (makers := concrete.graph.deferred_external_captures):
        return []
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
    """Adds a control edge, even to a data input. Without that edge oneDNN finds a cycle.

    `tf.control_dependencies` would omit it.
    """
    op._add_control_input(earlier)


def add_function(definition: Any) -> None:
    context.context().add_function_def(definition)


def add_to_library(name: str) -> None:
    """Copy a registered function, and all that it calls, into the default graph."""
    carrier = tf.compat.v1.GraphDef()
    waiting, seen = [name], {name}
    while waiting:
        definition = context.context().get_function_def(waiting.pop())
        carrier.library.function.append(definition)
        attributes = [each for node in definition.node_def for each in node.attr.values()]
        called = {each.name for value in attributes for each in (value.func, *value.list.func)}
        waiting += called - seen - {""}
        seen |= called
    tf.graph_util.import_graph_def(carrier)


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
    """Turns Grappler off for the `tf.function`s that this thread calls inside the block."""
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
    inputs = list(map(graph.capture, arguments)) if graph.building_function else list(arguments)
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


def layers_in(model: Any) -> list[Any]:
    """The model itself and all layers in it."""
    return list(model._flatten_layers())


def layer_names(model: Any) -> set[str]:
    return {layer.name for layer in layers_in(model)}


def own_weights(layer: Any) -> list[Any]:
    """Returns the layer's weights, frozen or not, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def variables_of(weight: Any) -> Sequence[Any]:
    """Returns the weight's variable on each device. Keras's `value` can be a cast copy."""
    own = weight._value
    if own is None:  # a weight made during shape inference gets its variable later
        return []
    return list(own.values) if isinstance(own, tf.distribute.DistributedValues) else [own]


def add_build_hook(layer: Any, hook: Callable[[Any], None]) -> None:
    """Makes each call of the layer run `hook(layer)`, after building and before computing."""

    def maybe_build(*args: Any) -> None:
        type(layer)._maybe_build(layer, *args)
        hook(layer)

    vars(layer)["_maybe_build"] = maybe_build


def remove_build_hook(layer: Any) -> None:
    vars(layer).pop("_maybe_build", None)


def would_record(variable: Any) -> bool:
    """Whether a tape on this thread could give the gradient of a read of this variable."""
    if variable._trainable:
        tape.variable_accessed(variable)
    return bool(record.should_record_backprop([variable.handle]))


def past_autograph(error: Exception) -> Exception:
    """AutoGraph turns an error of a type that it does not know into a StagingError."""
    vars(error)["ag_pass_through"] = True
    return error


def is_gradient_callback(definition: Any) -> bool:
    """Whether an EagerPyFunc op is the gradient of another."""
    callback = script_ops._py_funcs.get(definition.attr["token"].s.decode())
    return callback is not None and bool(callback._is_grad_func)


def wrap_callback(definition: Any, wrapper: Callable[..., Any]) -> None:
    """Make a PyFunc op call `wrapper`, with its own callback as the first argument."""
    callback = script_ops._py_funcs.get(definition.attr["token"].s.decode())
    if callback is None:
        return
    # The registry is weak, and the traced graph holds only the callback.
    wrapped = vars(callback).setdefault("remate_wrapped", functools.partial(wrapper, callback))
    definition.attr["token"].s = script_ops._py_funcs.insert(wrapped).encode()


def would_choose_xla(model: Any) -> bool:
    """Whether `jit_compile="auto"` would turn XLA on for this model on this machine."""
    return bool(model._resolve_auto_jit_compile())


def data_hook(model: Any, hook: Callable[[Any], None]) -> dict[str, Any]:
    """Returns patches that make the model pass each epoch iterator to `hook` before using it.

    `train_on_batch` has no iterator, and passes None.
    """
    original = model._maybe_symbolic_build

    def maybe_symbolic_build(iterator: Any = None, data_batch: Any = None) -> None:
        hook(iterator)
        original(iterator=iterator, data_batch=data_batch)

    return {"_maybe_symbolic_build": maybe_symbolic_build}


def reduce_logs(logs: Any, strategy: Any) -> Any:
    return trainer.reduce_per_replica(logs, strategy, reduction="auto")


def is_local(device_name: str) -> bool:
    """Under a multi-worker strategy, TensorFlow lists the other workers' devices too."""
    return device_name.startswith(context.context().host_address_space())


def is_deterministic() -> bool:
    return bool(is_op_determinism_enabled())


def uses_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def onednn_takes(dtype: Any) -> bool:
    """Whether this CPU has the instructions that oneDNN needs for the type."""
    return bool(_pywrap_utils.IsDataTypeSupportedByOneDNNOnThisCPU(dtype))


def gpu_memory_limit() -> int:
    devices = device_lib.list_local_devices(context.context().config)
    return next(int(device.memory_limit) for device in devices if device.device_type == "GPU")


def uninitialised_variable(shape: Any, dtype: Any, name: str, trainable: bool) -> Any:
    """Returns a variable that can be traced but holds no memory."""
    return resource_variable_ops.UninitializedVariable(
        shape=shape, dtype=dtype, name=name, trainable=trainable
    )
