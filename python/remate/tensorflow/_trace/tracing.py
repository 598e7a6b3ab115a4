"""Traces a function with the shapes that plain TensorFlow would use, and sizes the trace."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from remate._errors import UnsupportedError
from remate.tensorflow._trace.arguments import Call, Template
from remate.tensorflow._trace.bounds import Extent, inferred_sizes, refuse_if_unbounded
from remate.tensorflow._trace.flatten import flatten
from remate.tensorflow._trace.nodes import FlatStep, Node, Value
from remate.tensorflow._trace.prelude import Observed, Prelude
from remate.tensorflow._trace.sizes import Sizer

_being_traced: weakref.WeakSet[Any] = weakref.WeakSet()
_NEEDS_DATA = (
    "the step's sizes are in the batch's data, as they are for text, so Remate must see a real "
    "batch: give tensors rather than specs, and call the step outside any tf.function"
)


class NeedsDataError(UnsupportedError):
    """The step cannot be sized from its batch's shapes alone."""


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def mark_trace() -> None:
    """Note that the graph that is being traced is one of Remate's."""
    _being_traced.add(tf.compat.v1.get_default_graph())


def is_inside_a_plan() -> bool:
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and graph not in _being_traced:
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def _trace(body: Callable[..., Any], template: Template, specs: Sequence[Any]) -> Any:
    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def enter(tensors: Sequence[Any]) -> Any:
        mark_trace()
        return template.fill(tensors)

    def planned(tensors: Sequence[Any]) -> Any:
        args, kwargs = enter(tensors)
        return body(*args, **kwargs)

    return tf.function(planned).get_concrete_function(list(specs))


def _has_text(call: Call) -> bool:
    return any(each.dtype == tf.string for each in call.tensors)


def _place(node: Node) -> tuple[Any, ...]:
    return node.name, node.kind, *(value.shape for value in node.inputs)


class Trace:
    """One trace of a function. Its ops and rounding depend on which dimensions are left open."""

    def __init__(self, body: Callable[..., Any], template: Template, sizer: Sizer) -> None:
        self._body, self._sizer = body, sizer
        self.template = template
        self.concrete = _trace(body, template, template.tensor_specs)
        """The concrete function, which keeps py_function callbacks and captured tensors alive."""
        self.is_open = not all(each.shape.is_fully_defined() for each in template.tensor_specs)
        self.prelude: Prelude | None = None

    def extent(self, call: Call) -> Extent:
        if self.prelude is None:
            return call.shapes
        if not call.is_eager:
            raise NeedsDataError(_NEEDS_DATA)
        return call.shapes + self.prelude.run(call.tensors)

    def flatten_call(self, call: Call, template: Template) -> tuple[Extent, FlatStep]:
        """Sizes a call. If shapes are not enough, a `Prelude` runs on each batch from now on."""
        if not all(each.shape.is_fully_defined() for each in call.tensors):
            return call.shapes, self.flatten(call.shapes, None)
        if self.prelude is None:
            try:
                return call.shapes, self.flatten(call.shapes, template)
            except UnsupportedError as error:
                if not call.is_eager and _has_text(call):
                    raise NeedsDataError(_NEEDS_DATA) from error
                if not call.is_eager:
                    raise
            self.prelude = Prelude(self.concrete, self.template.is_part, call.shapes)
        extent = self.extent(call)
        return extent, self.flatten(extent, template)

    def flatten(self, extent: Extent, exact: Template | None) -> FlatStep:
        """Sizes the trace for `extent`: a call's own if `exact` is given, and else a bound."""
        return self._flatten(extent, exact, self._sizer)

    def inferred_sizes(self, extent: Extent) -> list[int]:
        return inferred_sizes(self._flatten(extent, None, self._sizer.apart()))

    def _flatten(self, extent: Extent, exact: Template | None, sizer: Sizer) -> FlatStep:
        specs = self.template.tensor_specs
        batch = [
            Value(spec.dtype, shape, exact is not None or spec.shape.is_fully_defined())
            for spec, shape in zip(specs, extent, strict=False)
        ]
        observed = Observed()
        if self.prelude is not None:
            observed = self.prelude.describe(extent[len(specs) :], sizer.constants)
        closed = functools.cache(lambda: self._closed_sizes(exact, batch))
        step = flatten(
            self.concrete, sizer, batch, observed, lambda node: closed().get(_place(node))
        )
        if exact is not None:
            refuse_if_unbounded(step)
        return step

    def _closed_sizes(
        self, template: Template | None, batch: list[Value]
    ) -> dict[tuple[Any, ...], list[Value]]:
        """Traces again with full shapes, to size ops that rely on `set_shape(x.shape)`."""
        if template is not None and self.is_open and self.prelude is None:
            specs = [tf.TensorSpec(value.shape, value.dtype) for value in batch]
            with contextlib.suppress(UnsupportedError):
                closed = flatten(_trace(self._body, template, specs), self._sizer)
                return {_place(node): node.outputs for node in closed.all_nodes()}
        return {}
