"""Measures each distinct op alone: its time, its workspace and the buffers that it reuses."""

import bisect
import hashlib
import operator
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from typing import Any

import tensorflow as tf

from remate import _core
from remate._probing import Probe, assume_probe, recall, remember
from remate.tensorflow._measure import recorder
from remate.tensorflow._memory import devices
from remate.tensorflow._trace import effects
from remate.tensorflow._trace.function import LoneOps
from remate.tensorflow._trace.nodes import Node, Value

_SMALLEST_REUSED = 4096  # bytes; below this a reuse is not worth a run
# Under oneDNN, smaller blocks come from an allocator that reports nothing.
_SMALLEST_ALWAYS_REPORTED = 256 * 1024
_UNREPORTED_SECONDS = 2e-6  # the profiler leaves out the kernels that it has found this quick


@dataclass(frozen=True)
class _Run:
    seconds: float
    workspace: int
    kept_bytes: int
    uses_onednn: bool


def _can_run_alone(node: Node) -> bool:
    has_effect = node.ordered and not effects.is_safe_to_probe(node.kind)
    is_opaque = any(value.dtype == tf.variant for value in (*node.inputs, *node.outputs))
    # Made-up ends would not match the gradient of a slice, and that kernel has no workspace.
    has_open_ends = node.kind == "StridedSliceGrad" and not node.inputs[-1].exact
    is_whole = not (node.is_view or node.writes or node.bodies or node.is_observed or has_open_ends)
    return is_whole and not (has_effect or is_opaque)


def _key(node: Node) -> str:
    """Returns the op's key in the probe cache, which is the same in every process."""
    inputs = [(value.shape, value.exact, _integers(value)) for value in node.inputs]
    return repr((node.signature(), *inputs))


def _integers(value: Value) -> bytes | None:
    """Hashes an integer constant, since axes, shapes and the like choose the kernel's path."""
    is_known = value.content is not None and value.dtype.is_integer
    return hashlib.sha256(value.content.numpy().tobytes()).digest()[:8] if is_known else None


def _candidates(node: Node) -> list[int]:
    """The inputs that the kernel might overwrite with its first output."""
    if node.copies or not node.outputs or node.outputs[0].bytes < _SMALLEST_REUSED:
        return []
    if not all(value.exact for value in node.inputs):
        return []
    output = node.outputs[0]
    if any(other.bytes == output.bytes for other in node.outputs[1:]):
        return []  # the events would not say which output took the buffer
    return [
        position
        for position, value in enumerate(node.inputs)
        if value.dtype == output.dtype and value.bytes == output.bytes
    ][:3]


def _fresh_bytes(node: Node) -> int:
    """Returns the bytes of the op's outputs and of its inputs that are not resident."""
    made = {value.storage for value in node.inputs if value.storage.tensor is None}
    return sum(value.bytes for value in (*made, *node.outputs))


def _least_in_any_plan(nodes: list[Node]) -> int:
    """Returns a lower bound on any plan: the most fresh bytes that one op needs, even in place."""
    reused = [node.outputs[0].bytes if _candidates(node) else 0 for node in nodes]
    return max(map(operator.sub, map(_fresh_bytes, nodes), reused), default=0)


def _trials(node: Node, most_bytes: int) -> list[int | None]:
    """Returns, for each trial run, the position of the input that the op may overwrite, or None.

    The first trial also warms the kernel up. A plan may fit only because this op overwrites its
    input, and then so must every trial.
    """
    candidates = _candidates(node)
    first = candidates[0] if candidates and _fresh_bytes(node) > most_bytes else None
    return [first] * (1 if candidates and not devices.on_gpu() else 2) + [*candidates]


def _invertible(shape: tuple[int, ...], dtype: Any) -> Any:
    """Identity matrices where the shape allows, and otherwise ones."""
    if len(shape) < 2 or dtype.is_integer or not dtype.is_numeric:
        return tf.ones(shape, dtype)
    return tf.eye(shape[-2], shape[-1], shape[:-2], dtype)


class Prober:
    """Probes ops, and remembers the results for later batches of other shapes."""

    def __init__(self, lone_ops: LoneOps, most_bytes: float) -> None:
        """An op that touches over `most_bytes` is not run. Its outputs' size is its workspace."""
        self._lone_ops, self._most_bytes = lone_ops, most_bytes
        self._probes: dict[str, Probe] = {}

    def measure(self, nodes: list[Node], batch: Mapping[Value, Any]) -> None:
        """Give each node its probe. `batch` holds real tensors to borrow, if there are any."""
        keys = {node: _key(node) for node in nodes if _can_run_alone(node)}
        for node in [each for each in keys if _touched_bytes(each) > self._most_bytes]:
            del keys[node]
            node.probe = Probe(workspace=sum(value.bytes for value in node.outputs))
        # Among equal nodes the first is probed, since it is on the first device.
        new = {key: node for node, key in reversed(keys.items()) if key not in self._probes}
        if new:
            self._complete(new, batch, _least_in_any_plan(list(keys)))
        for node, key in keys.items():
            node.probe = self._probes[key]
            if node.probe.is_view:
                node.outputs[0].view_of = node.inputs[0]
        for node in nodes:
            reason = effects.why_unmeasured(node)
            if reason and _touched_bytes(node) >= _SMALLEST_REUSED:
                node.probe = assume_probe(f"op '{node.name}'", _touched_bytes(node), reason)

    def _complete(
        self, nodes: dict[str, Node], batch: Mapping[Value, Any], most_bytes: int
    ) -> None:
        """Gets the nodes' probes from the cache, and measures those that are missing."""
        setting, keys = devices.kernel_setting(), list(nodes)
        for key, (seconds, workspace, reusable, is_view) in recall(setting, keys).items():
            self._probes[key] = Probe(seconds, workspace, tuple(reusable), is_view)
        if missing := {key: node for key, node in nodes.items() if key not in self._probes}:
            self._measure_distinct(missing, batch, most_bytes)
            found = {key: self._probes[key] for key in keys}
            measured = {key: each for key, each in found.items() if each.seconds or each.is_view}
            remember(setting, keys, {key: astuple(each) for key, each in measured.items()})

    def _measure_distinct(
        self, nodes: dict[str, Node], batch: Mapping[Value, Any], most_bytes: int
    ) -> None:
        free_bytes = devices.free_bytes()
        outcomes: dict[Node, list[int | None] | str] = {}
        with recorder.record() as pieces:
            with recorder.span("known_allocation"):
                tf.fill([_SMALLEST_REUSED // 4], 1.0)
            for index, node in enumerate(nodes.values()):
                if _touched_bytes(node) > free_bytes:
                    outcomes[node] = "it alone needs more memory than is free"
                else:
                    outcomes[node] = self._run_trials(node, str(index), batch, most_bytes)

        runs = _RunReader(pieces[0])
        for index, (key, node) in enumerate(nodes.items()):
            outcome = outcomes[node]
            if isinstance(outcome, str):
                name = f"op '{node.name}' ({node.kind})"
                self._probes[key] = assume_probe(name, _touched_bytes(node), outcome)
            else:
                self._probes[key] = runs.conclude(node, str(index), outcome)

    def _run_trials(
        self, node: Node, label: str, batch: Mapping[Value, Any], most_bytes: int
    ) -> list[int | None] | str:
        """Returns the trials that ran, or why the op failed."""
        # Zero is a valid index, and one a valid divisor. An input to overwrite is always zeros.
        attempts: list[tuple[Callable[..., Any], list[int | None]]] = [
            (tf.zeros, _trials(node, most_bytes)),
            (tf.ones, _trials(node, most_bytes)),
            (_invertible, [None, None]),
        ]
        reason = ""
        for filler, trials in attempts:
            try:
                for number, dying in enumerate(trials):
                    self._run_trial(node, f"{label}_{number}", dying, filler, batch)
            except tf.errors.OpError as error:
                reason = str(error.message)
            else:
                return trials
        return reason

    def _run_trial(
        self,
        node: Node,
        label: str,
        dying: int | None,
        filler: Callable[..., Any],
        batch: Mapping[Value, Any],
    ) -> None:
        # Inputs are borrowed or shared where they can be, so that a probe holds no more than the
        # op does in a plan.
        made: dict[tuple[Any, ...], Any] = {}
        arguments = []
        for position, value in enumerate(node.inputs):
            tensor = tf.constant(value.shape, tf.int64) if position == dying else None
            if tensor is None:
                tensor = _borrow(value, batch)
            if tensor is None:
                key = (value.dtype, value.shape)
                if key not in made:
                    made[key] = filler(value.shape, value.dtype)
                tensor = made[key]
            arguments.append(tensor)
        with recorder.span(f"trial_{label}"):
            outputs = self._lone_ops.run(node, arguments, dying)
            devices.synchronize()
        del outputs  # freed after the span, so that their bytes show as kept


def _touched_bytes(node: Node) -> int:
    return sum(value.bytes for value in (*node.inputs, *node.outputs))


def probed_bytes(nodes: list[Node]) -> tuple[int, int]:
    """Returns the most that probing any of the nodes allocates, without and with workspace."""
    sizes = {node: _fresh_bytes(node) for node in nodes if _can_run_alone(node)}
    whole = (size + max(n.probe.workspace, n.least_workspace) for n, size in sizes.items())
    return max(sizes.values(), default=0), max(whole, default=0)


def _borrow(value: Value, batch: Mapping[Value, Any]) -> Any:
    """An existing tensor that can stand for the value, or None."""
    if value.content is not None:
        return value.content
    storage = value.storage
    if tf.is_symbolic_tensor(storage.tensor):  # of a tf.compat.v1 graph
        return None
    if value.tensor is not None:
        return value.tensor
    if storage.variable is not None and storage.tensor is not None:
        if not tf.raw_ops.VarIsInitializedOp(resource=storage.tensor):  # as under `estimate`
            return None
        tf.raw_ops.DisableCopyOnRead(resource=storage.tensor)
        whole = tf.raw_ops.ReadVariableOp(resource=storage.tensor, dtype=storage.variable.dtype)
    else:
        whole = batch.get(storage, storage.tensor)
    if whole is None or whole.dtype != value.dtype:
        return None
    return tf.reshape(whole, value.shape)


class _RunReader:
    """Finds the trials in a recording."""

    def __init__(self, recording: recorder.Recording) -> None:
        self._recording = recording
        self._marks = {span.name: span for span in recording.spans}
        self._kernels = [span for span in recording.spans if span.name.startswith(LoneOps.NAME)]
        known = recording.events_in(self._marks["remate_known_allocation"])
        sees_all = _core.replay_allocations(known).peak_bytes >= _SMALLEST_REUSED
        self._smallest_reported = 1 if sees_all else _SMALLEST_ALWAYS_REPORTED

    def _read(self, label: str, dying: Value | None) -> _Run:
        trial = self._marks[f"remate_trial_{label}"]
        first = bisect.bisect_left(self._kernels, trial.start, key=lambda span: span.start)
        last = bisect.bisect_right(self._kernels, trial.end, key=lambda span: span.start)
        kernels = self._kernels[first:last]
        timed = [span for span in kernels if span.on_gpu] or kernels
        events = self._recording.events_in(trial)
        sizes = [size for _, size in events]
        if dying is not None and dying.bytes in sizes:  # the op starts once that input is made
            events = events[sizes.index(dying.bytes) + 1 :]
        usage = _core.replay_allocations(events)
        return _Run(
            seconds=sum(span.end - span.start for span in timed) * 1e-12 or _UNREPORTED_SECONDS,
            workspace=max(0, usage.peak_bytes - usage.kept_bytes),
            kept_bytes=usage.kept_bytes,
            uses_onednn=any(":_Mkl" in span.name for span in kernels),
        )

    def conclude(self, node: Node, label: str, trials: list[int | None]) -> Probe:
        runs = [
            self._read(f"{label}_{number}", None if dying is None else node.inputs[dying])
            for number, dying in enumerate(trials)
        ]
        if devices.on_gpu():  # the first run tries out algorithms, with whatever memory is free
            trials, runs = trials[1:], runs[1:]
        workspace = max(run.workspace for run in runs)
        if runs[0].uses_onednn:
            workspace += self._smallest_reported  # for a scratch block too small to be seen
        seconds = min(run.seconds for run in runs)

        size = node.outputs[0].bytes if node.outputs else 0
        if size < self._smallest_reported:
            return Probe(seconds, workspace)
        kept = runs[0].kept_bytes if trials[0] is None else sum(each.bytes for each in node.outputs)
        if kept == 0 and workspace == 0 and _could_be_view(node):
            return Probe(is_view=True)
        reusable = [
            dying
            for dying, run in zip(trials, runs, strict=True)
            if dying is not None and run.kept_bytes == kept - size
        ]
        return Probe(seconds, workspace, tuple(dict.fromkeys(reusable)))


def _could_be_view(node: Node) -> bool:
    same_size = [value for value in node.inputs if value.bytes == node.outputs[0].bytes]
    is_exact = all(value.exact for value in (*node.inputs, *node.outputs))
    return is_exact and len(node.outputs) == 1 and same_size == node.inputs[:1] != []
