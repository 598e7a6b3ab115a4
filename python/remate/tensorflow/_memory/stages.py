"""Counts the most that a `tf.data` pipeline holds at once, when autotuning is off."""

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from remate._errors import UnsupportedError
from remate.tensorflow._compat import datasets, private
from remate.tensorflow._compat.datasets import Stage
from remate.tensorflow._trace.flatten import Flattener
from remate.tensorflow._trace.function import LoneOps
from remate.tensorflow._trace.nodes import Constants, Node, Value, size_in_bytes
from remate.tensorflow._trace.sizes import Sizer

_ALIGNMENT = 64  # a row that starts at a multiple of this is not copied out of its tensor
_EPOCHS_IN_A_SHUFFLE = 4  # the most epochs in a shuffle's buffer, once fused with a repeat
_PASSING = {
    *("AssertCardinality", "Filter", "IgnoreErrors", "Options", "Repeat", "Restructured"),
    *("Shard", "Skip", "Take", "TakeWhile"),
}
_MAKING = {"Argument", "Csv", "Generator", "Random", "Range", "Sql"}


@dataclass(frozen=True)
class _Part:
    """One tensor of an element, at its largest."""

    dtype: Any
    shape: tuple[int, ...]
    is_new: bool = True
    """If False, the buffer belongs to the dataset and does not count."""
    is_guess: bool = False

    @property
    def bytes(self) -> int:
        return size_in_bytes(self.dtype, self.shape) if self.is_new else 0


@dataclass(frozen=True)
class Flow:
    """The memory that a stage and all the stages before it use."""

    parts: tuple[_Part, ...] = ()
    held: int = 0
    """Bytes held at all times, whether or not an element is being made."""
    working: int = 0
    """Further bytes in use while an element is made, the element included."""
    guessed: str = ""
    """The stage that makes `working` a guess, if there is one."""

    @property
    def element(self) -> int:
        return _bytes(self.parts)


def _bytes(parts: Sequence[_Part]) -> int:
    return sum(part.bytes for part in parts)


def _variable(tensor: Any) -> Any:
    spec = private.variable_spec(tensor) if tensor.dtype == tf.resource else None
    return spec if spec is not None and spec.shape.is_fully_defined() else None


def _peak_in_any_order(nodes: Sequence[Node], results: Sequence[Value]) -> int:
    """Bounds the ops' peak in any order: a buffer counts during every op that it could overlap."""
    makers = {value: node for node in nodes for value in node.outputs}
    readers: dict[Value, set[Node]] = {
        value: {node} for value, node in makers.items() if not value.view_of
    }
    earlier: dict[Node, set[Node]] = {}
    for node in nodes:
        needed = [makers[value] for value in node.inputs if value in makers]
        earlier[node] = set(needed).union(*(earlier[other] for other in needed))
        for value in node.inputs:
            readers.get(value.storage, set()).add(node)
    returned = {value.storage for value in results}

    def bytes_during(node: Node) -> int:
        return sum(
            value.bytes
            for value, users in readers.items()
            if node not in earlier[makers[value]]
            and (value in returned or not users <= earlier[node])
        )

    inner = [_peak_in_any_order(body.nodes, body.results) for node in nodes for body in node.bodies]
    return max(map(bytes_during, nodes), default=0) + sum(inner)


class Counter:
    def __init__(self, batch: Sequence[Any]) -> None:
        """`batch` has the specs of a real batch, from which open sizes are guessed."""
        self._batch = batch
        self.doubts: list[str] = []
        """The stages whose guessed sizes are held while a step runs."""
        self.has_cache = False

    def flow(self, stage: Stage) -> Flow:
        kind, settings = stage.kind, stage.settings
        if kind == "Repeat" and stage.inputs[0].kind == "Shuffle":
            return self._shuffle(stage.inputs[0], _EPOCHS_IN_A_SHUFFLE)
        if kind == "Shuffle":
            return self._shuffle(stage, 1)
        sources = list(map(self.flow, stage.inputs))
        source = sources[0] if sources else Flow()
        if kind in _PASSING:
            return source
        match kind:
            case "Tensor" | "TensorSlice":
                return self._slices(stage)
            case "Prefetch":
                slots = settings["buffer_size"]
                return self.ahead(source, slots * source.element) if slots > 0 else source
            case "Cache":
                self.has_cache |= not settings["filename"]
                is_new = bool(settings["filename"])
                parts = tuple(replace(part, is_new=is_new) for part in source.parts)
                return replace(source, parts=parts, working=max(source.working, _bytes(parts)))
            case "Map" | "ParallelMap":
                return self._in_parallel(stage, source, self._map(stage, source), source.element)
            case "Batch" | "PaddedBatch" | "ParallelBatch":
                return self._batch_of(stage, source, settings["batch_size"])
            case "Unbatch" | "Rebatch":
                rows = [int(np.max(settings["batch_sizes"]))] if kind == "Rebatch" else []
                made = self._made(
                    stage, [(*rows, *part.shape[1:]) for part in source.parts], source
                )
                kept = self._keeping(stage, source, 1)
                return replace(made, held=kept.held, working=source.working + 2 * made.element)
            case "Window":
                return replace(self._keeping(stage, source, settings["size"]), parts=())
            case "FlatMap" | "Interleave" | "ParallelInterleave":
                return self._interleave(stage, source)
            case "Zip" | "Concatenate" | "DirectedInterleave":
                return self._join(stage, sources)
        made = self._made(stage)
        if kind not in _MAKING and any(spec.dtype != tf.string for spec in stage.specs):
            self.doubts.append(kind)
        # A generator's arrays are copied on their way in.
        working = 2 * made.element + sum(each.working for each in sources)
        return replace(made, held=sum(each.held for each in sources), working=working)

    def ahead(self, source: Flow, ready: int) -> Flow:
        """Models a thread that makes elements during the step, until `ready` bytes are waiting."""
        if source.guessed:
            self.doubts.append(source.guessed)
        held = source.held + source.working + max(0, ready - source.element)
        return Flow(source.parts, held, source.element)

    def _keeping(self, stage: Stage, source: Flow, count: int) -> Flow:
        if any(part.is_guess and part.is_new for part in source.parts):
            self.doubts.append(stage.kind)
        return replace(source, held=source.held + count * source.element)

    def _guess(self, spec: Any) -> _Part:
        """Guesses an open size: the batch's largest matching tensor or row, or else one sample."""
        shapes = [
            shape
            for each in self._batch
            for shape in (tuple(each.shape), tuple(each.shape[1:]))
            if each.dtype == spec.dtype and spec.shape.rank and spec.shape.is_compatible_with(shape)
        ]
        if shapes:
            return _Part(spec.dtype, max(shapes, key=math.prod), is_guess=True)
        sample = sum(size_in_bytes(each.dtype, tuple(each.shape[1:])) for each in self._batch)
        return _Part(tf.uint8, (sample,), is_guess=True)

    def _made(
        self, stage: Stage, shapes: Sequence[tuple[int, ...]] = (), source: Flow | None = None
    ) -> Flow:
        """Sizes a new element. `shapes`, derived from the source's parts, fill in open sizes."""
        parts = []
        for at, spec in enumerate(stage.specs):
            if spec.dtype == tf.variant:
                parts.append(self._guess(spec))
            elif spec.shape.is_fully_defined():
                parts.append(_Part(spec.dtype, tuple(spec.shape)))
            elif source and len(shapes) == len(stage.specs):
                origin = source.parts[at]
                shape = shapes[at]
                if spec.shape.rank == len(shape):
                    pairs = zip(spec.shape, shape, strict=True)
                    shape = tuple(most if size is None else size for size, most in pairs)
                parts.append(_Part(origin.dtype, shape, is_guess=origin.is_guess))
            else:
                parts.append(self._guess(spec))
        guessed = stage.kind if any(part.is_guess for part in parts) else ""
        return Flow(tuple(parts), 0, _bytes(parts), (source and source.guessed) or guessed)

    def _slices(self, stage: Stage) -> Flow:
        made = self._made(stage)
        parts = tuple(
            replace(part, is_new=stage.kind == "TensorSlice" and part.bytes % _ALIGNMENT > 0)
            for part in made.parts
        )
        return Flow(parts, 0, _bytes(parts), made.guessed)

    def _shuffle(self, stage: Stage, epochs: int) -> Flow:
        size, length = stage.settings["buffer_size"], stage.inputs[0].length
        if length is not None:
            size = min(size, epochs * length) if size > 0 else length
        elif size < 0:
            self.doubts.append(stage.kind)
        return self._keeping(stage, self.flow(stage.inputs[0]), max(size, 1))

    def _batch_of(self, stage: Stage, source: Flow, rows: int) -> Flow:
        rows = min(rows, stage.inputs[0].length or rows)
        if not source.parts:  # it batches a window
            rest = [tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in stage.specs]
            source = self._made(replace(stage, specs=rest))
        made = self._made(stage, [(rows, *part.shape) for part in source.parts], source)
        return self._in_parallel(stage, source, made, rows * source.element)

    def _in_parallel(self, stage: Stage, source: Flow, made: Flow, taken: int) -> Flow:
        """Adds a map or batch stage. Each call holds `taken` input bytes and its result."""
        call = taken + made.working
        working = max(source.working - source.element + taken, call)
        flow = Flow(made.parts, source.held, working, source.guessed or made.guessed)
        if "num_parallel_calls" not in stage.settings:
            return flow
        others = max(1, stage.settings["num_parallel_calls"]) - 1
        return self.ahead(flow, made.element + others * call)

    def _map(self, stage: Stage, source: Flow) -> Flow:
        """Sizes one call of the mapped function: its result, and the peak that it allocates."""
        graph = stage.function
        given = [Value(part.dtype, part.shape) for part in source.parts]
        flattener = Flattener(Sizer(Constants(), LoneOps()), split_sums=False)
        results = None
        if given and [each.dtype for each in given] == [
            each.dtype for each in stage.inputs[0].specs
        ]:
            # Captured tensors do not count towards the pipeline, so only their shapes matter.
            captured = [
                Value(each.dtype, tuple(each.shape), variable=_variable(each))
                for each in graph.inputs[len(given) :]
                if each.shape.is_fully_defined()
            ]
            if len(given + captured) == len(graph.inputs):
                with contextlib.suppress(UnsupportedError, tf.errors.OpError):
                    results = flattener.add_graph(graph, given + captured)
        if results is None or any(value.dtype == tf.variant for value in results):
            made = self._made(stage)
            return replace(made, working=2 * made.element, guessed=stage.kind)

        old = {value for value, part in zip(given, source.parts, strict=True) if not part.is_new}
        is_guess = any(part.is_guess for part in source.parts)
        parts = tuple(
            _Part(
                value.dtype,
                value.shape,
                value.storage not in old,
                is_guess and not spec.shape.is_fully_defined(),
            )
            for value, spec in zip(results, stage.specs, strict=True)
        )
        return Flow(parts, 0, _peak_in_any_order(flattener.nodes, results))

    def _interleave(self, stage: Stage, source: Flow) -> Flow:
        settings = stage.settings
        inner = self.flow(datasets.stage_in(stage.function))
        cycle = settings.get("cycle_length", 1)
        cycle = cycle if cycle > 0 else len(os.sched_getaffinity(0))
        if stage.kind == "ParallelInterleave":
            # These are TensorFlow's defaults, which it does not tune.
            ready, early = settings["buffer_output_elements"], settings["prefetch_input_elements"]
            ready = ready if ready > 0 else 2 * settings["block_length"] + 1
            cycle += early if early >= 0 else 2 * cycle
            inner = self.ahead(inner, ready * inner.element)
        cycle = min(cycle, stage.inputs[0].length or cycle)

        made = [
            tensor
            for op in stage.function.get_operations()
            if op.type not in ("Const", "Identity", "Placeholder", "Reshape")
            for tensor in op.outputs
            if tensor.dtype not in (tf.variant, tf.resource, tf.string)
        ]
        if not all(tensor.shape.is_fully_defined() for tensor in made):
            self.doubts.append(stage.kind)
        own = sum(tensor.dtype.size * (tensor.shape.num_elements() or 0) for tensor in made)
        held = self._keeping(stage, source, cycle).held + cycle * (own + inner.held)
        flow = Flow(inner.parts, held, source.working + inner.working)
        flow = replace(flow, guessed=source.guessed or inner.guessed)
        return self.ahead(flow, 0) if stage.kind == "ParallelInterleave" else flow

    @staticmethod
    def _join(stage: Stage, sources: list[Flow]) -> Flow:
        held = sum(each.held for each in sources)
        guessed = max(each.guessed for each in sources)
        if stage.kind == "Zip":
            parts = tuple(part for each in sources for part in each.parts)
            return Flow(parts, held, sum(each.working for each in sources), guessed)
        chosen = sources[1:] if stage.kind == "DirectedInterleave" else sources
        parts = tuple(
            replace(
                max(alike, key=lambda part: size_in_bytes(part.dtype, part.shape)),
                is_new=any(part.is_new for part in alike),
                is_guess=any(part.is_guess for part in alike),
            )
            for alike in zip(*(each.parts for each in chosen), strict=False)
        )
        return Flow(parts, held, max(_bytes(parts), *(each.working for each in sources)), guessed)
