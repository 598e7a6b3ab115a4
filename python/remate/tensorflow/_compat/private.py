"""Every use of the private interfaces of TensorFlow and Keras."""

import contextlib
import copy
import ctypes
import functools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from remate._errors import UnsupportedError

try:
    from keras.src.backend.tensorflow import trainer
    from tensorflow.core.framework import function_pb2
    from tensorflow.python.client import device_lib
    from tensorflow.python.eager import context, execute, record, tape
    from tensorflow.python.framework import (
        composite_tensor,
        function_def_to_graph,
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
    from tensorflow.python.profiler.internal import _pywrap_profiler
    from tensorflow.python.util import _pywrap_util_port
    from tensorflow.tsl.profiler.protobuf import xplane_pb2
except ImportError as error:
    raise ImportError(
        f"TensorFlow {tf.__version__} lacks an interface that Remate needs ({error}): "
        'upgrade Remate, or pip install "tensorflow==2.22.*"'
    ) from error

FunctionDef = function_pb2.FunctionDef
EpochIterator = trainer.TFEpochIterator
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
    """`tf.control_dependencies` omits the edge to a data input, and oneDNN then finds a cycle."""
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
    """Frozen or not, and without those of the layers inside it."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def variables_of(weight: Any) -> Sequence[Any]:
    """The variable on each device. Keras's `value` is a cast copy under mixed precision."""
    own = weight._value
    if own is None:  # it was made while shapes are inferred, and gets its variable afterwards
        return []
    return list(own.values) if isinstance(own, tf.distribute.DistributedValues) else [own]


def add_build_hook(layer: Any, hook: Callable[[Any], None]) -> None:
    """Each call of the layer gives it to `hook`, once it is built and before it computes."""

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
    """What `jit_compile="auto"` comes to for this model on this machine."""
    return bool(model._resolve_auto_jit_compile())


def data_hook(model: Any, hook: Callable[[Any], None]) -> dict[str, Any]:
    """Attributes with which the model shows `hook` each epoch iterator before it draws a batch.

    `train_on_batch` has none, and shows None.
    """
    original = model._maybe_symbolic_build

    def maybe_symbolic_build(iterator: Any = None, data_batch: Any = None) -> None:
        hook(iterator)
        original(iterator=iterator, data_batch=data_batch)

    return {"_maybe_symbolic_build": maybe_symbolic_build}


class KerasEpochs:
    """The iterator over epochs that `fit` makes of its data. It is held weakly."""

    _OWNER = "_remate_pipeline"

    def __init__(self, epochs: Any, owner: object) -> None:
        vars(epochs)[self._OWNER] = owner
        self._epochs: Any = weakref.proxy(epochs)
        dataset = epochs._distributed_dataset
        self.is_distributed = isinstance(dataset, tf.distribute.DistributedDataset)
        self.replicas = len(dataset._strategy.extended.worker_devices) if self.is_distributed else 1
        adapter = epochs.data_adapter
        self._yields_tensors = _has_tensors(getattr(adapter, "_first_batches", ()))
        if getattr(adapter, "enqueuer", None) is not None:
            standardize = adapter._standardize_batch

            def look_at(batch: Any) -> Any:
                self._yields_tensors |= _has_tensors(batch)
                return standardize(batch)

            adapter._standardize_batch = look_at

    @classmethod
    def owner_of(cls, epochs: Any) -> Any:
        return vars(epochs).get(cls._OWNER)

    @property
    def source(self) -> Any:
        """The dataset, before a strategy splits its batches."""
        dataset = self._epochs._distributed_dataset
        if not self.is_distributed:
            return dataset
        if hasattr(dataset, "_original_dataset"):
            return dataset._original_dataset
        return (getattr(dataset, "_datasets", None) or dataset._cloned_datasets)[0]

    def change(self, transform: Callable[[Any], Any]) -> None:
        """Draw from `transform(dataset)`. The caller's own dataset stays as it is."""
        dataset = self._epochs._distributed_dataset
        if self.is_distributed:
            dataset = copy.copy(dataset)
            key = "_datasets" if hasattr(dataset, "_datasets") else "_cloned_datasets"
            setattr(dataset, key, list(map(transform, getattr(dataset, key))))
        else:
            dataset = transform(dataset)
        self._epochs._distributed_dataset = dataset

    def queued(self) -> int:
        """How many batches of tensors Keras keeps in Python. Arrays are outside the allocator."""
        adapter = self._epochs.data_adapter
        if not self._yields_tensors:
            return 0
        if hasattr(adapter, "_first_batches"):
            return len(adapter._first_batches)
        return int(adapter.py_dataset.max_queue_size + adapter.py_dataset.workers + 1)

    def release(self) -> None:
        """Free the buffers of a pass that was cut short. Keras starts the next one afresh."""
        with contextlib.suppress(ReferenceError):
            self._epochs._current_iterator = self._epochs._epoch_iterator = None


def _has_tensors(batch: Any) -> bool:
    return any(map(tf.is_tensor, tf.nest.flatten(batch)))


@dataclass(frozen=True)
class Stage:
    """One transformation of a `tf.data` pipeline."""

    kind: str
    inputs: list["Stage"]
    specs: list[Any]
    """Of an element's tensors."""
    settings: dict[str, Any]
    function: Any = None
    """The graph of what it maps over the elements."""
    length: int | None = None

    @property
    def is_opaque(self) -> bool:
        """Whether it has stages inside that cannot be seen."""
        unseen = ("AutoShard", "GroupByWindow", "Load", "Remote", "Variant")
        return self.kind in unseen or self.kind.startswith("computed ")

    @property
    def may_tune_prefetch(self) -> bool:
        return self.is_opaque or (self.kind == "Prefetch" and self.settings["buffer_size"] < 0)

    def walk(self) -> Iterator["Stage"]:
        yield self
        is_nested = self.kind in ("FlatMap", "Interleave", "ParallelInterleave")
        for source in [*self.inputs, *([stage_in(self.function)] if is_nested else [])]:
            yield from source.walk()


_SETTINGS = (
    *("batch_size", "batch_sizes", "block_length", "buffer_output_elements", "buffer_size"),
    *("cycle_length", "filename", "num_parallel_calls", "prefetch_input_elements", "size"),
)


def _stage(name: str, inputs: list[Stage], specs: Any, given: dict[str, Any], **rest: Any) -> Stage:
    kind = re.sub(r"^_|^Legacy|Dataset|V\d$", "", name)
    values = {key: tf.get_static_value(each) for key, each in given.items() if each is not None}
    # What a setting comes to is unknown if it is computed, and then so is the stage.
    if any(value is None for value in values.values()):
        return Stage(f"computed {kind}", inputs, specs, {}, **rest)
    settings = {key: np.asarray(value).tolist() for key, value in values.items()}
    return Stage(kind, inputs, specs, settings, **rest)


def stage_of(dataset: Any) -> Stage:
    if isinstance(dataset, tf.compat.v1.data.Dataset) and hasattr(dataset, "_dataset"):
        return stage_of(dataset._dataset)
    mapped = getattr(dataset, "_map_func", None)
    length = int(dataset.cardinality())
    return _stage(
        type(dataset).__name__,
        list(map(stage_of, dataset._inputs())),
        list(map(tf.TensorSpec, dataset._flat_shapes, dataset._flat_types)),
        {key: getattr(dataset, f"_{key}", None) for key in _SETTINGS},
        function=mapped.function.graph if mapped else None,
        length=length if length >= 0 else None,
    )


def stage_in(function: Any) -> Stage:
    """The pipeline that the function of a `flat_map` or an `interleave` returns."""
    return _stage_behind(function.outputs[0].op)


def _stage_behind(op: Any) -> Stage:
    if op.type == "Identity":
        return _stage_behind(op.inputs[0].op)
    attributes = op.node_def.attr
    sources = [each.op for each in op.inputs if each.dtype == tf.variant]
    if "Dataset" not in op.type:
        return Stage("Argument" if op.type == "Placeholder" else "Variant", [], [], {})
    specs = [tf.TensorSpec((), tf.string)]  # a file's reader declares none
    if "output_shapes" in attributes:
        types = next(key for key in ("output_types", "Toutput_types") if key in attributes)
        shapes = map(tf.TensorShape, attributes["output_shapes"].list.shape)
        specs = list(map(tf.TensorSpec, shapes, attributes[types].list.type))
    # Lists of arguments come before the settings, so those are counted from the end.
    names = [argument.name for argument in op.op_def.input_arg]
    given = dict(zip(reversed(names), reversed(list(op.inputs)), strict=False))
    if op.type == "PaddedBatchDatasetV2":
        given = {"batch_size": op.inputs[1]}
    function = None
    if "f" in attributes:
        sources = sources[:1]
        function = op.graph._get_function(attributes["f"].func.name)
        function = function_def_to_graph.function_def_to_graph(function.cached_definition)
    settings = {key: given[key] for key in _SETTINGS if key in given}
    return _stage(op.type, list(map(_stage_behind, sources)), specs, settings, function=function)


def _rewritten(dataset: Any) -> Any:
    """Like any of TensorFlow's rewrites, it takes a copy of an in-memory dataset for a moment."""
    rewrite = "disable_prefetch_legacy_autotune"
    return tf.raw_ops.OptimizeDatasetV2(
        input_dataset=dataset._variant_tensor,
        optimizations_enabled=[rewrite],
        optimizations_disabled=tf.constant([], tf.string),
        optimizations_default=tf.constant([], tf.string),
        optimization_configs=[f"{rewrite}:autotune:true"],
        **dataset._flat_structure,
    )


def without_tuned_prefetch(dataset: Any) -> Any:
    """`prefetch(AUTOTUNE)` has a tuner of its own, which no option turns off.

    Only stages without a state are built again, so shuffles and caches keep theirs.
    """
    stage = stage_of(dataset)
    if not any(each.may_tune_prefetch for each in stage.walk()):
        variant = dataset._variant_tensor
    elif stage.kind in ("Map", "Options", "Prefetch") and hasattr(dataset, "_input_dataset"):
        source = without_tuned_prefetch(dataset._input_dataset)
        if stage.kind == "Map":
            function = dataset._map_func.function
            variant = tf.raw_ops.MapDataset(
                input_dataset=source._variant_tensor,
                other_arguments=function.captured_inputs,
                f=function,
                use_inter_op_parallelism=dataset._use_inter_op_parallelism,
                preserve_cardinality=dataset._preserve_cardinality,
                **dataset._flat_structure,
            )
        elif stage.kind == "Options":
            variant = source.with_options(dataset.options())._variant_tensor
        else:
            variant = source.prefetch(max(0, stage.settings["buffer_size"]))._variant_tensor
    else:
        variant = _rewritten(dataset)
    result = tf.data.experimental.from_variant(variant, dataset.element_spec)
    result._remate_original = dataset  # it owns the callbacks, the seeds and the cache
    return result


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
    """Set whether the default CPU allocator reports to the profiler, and return whether it did."""
    is_on, turn_on, turn_off = _allocator_switches()
    was_on = bool(is_on())
    (turn_on if wanted else turn_off)()
    return was_on


def uninitialised_variable(shape: Any, dtype: Any, name: str, trainable: bool) -> Any:
    """It can be traced, and has no memory."""
    return resource_variable_ops.UninitializedVariable(
        shape=shape, dtype=dtype, name=name, trainable=trainable
    )
