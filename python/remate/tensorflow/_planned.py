"""A function that is traced, planned and run within a budget."""

import functools
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import tensorflow as tf

from remate import _core
from remate._batches import batch_size_of
from remate._errors import UnsupportedError
from remate._planner import Planner
from remate.tensorflow import _device, _effects, _private
from remate.tensorflow._arguments import Template, flatten_call
from remate.tensorflow._capture import Captured, Capturer
from remate.tensorflow._function import Function

_BASELINE = "the same ops run once each, with XLA and Grappler off"
_being_traced: weakref.WeakSet[Any] = weakref.WeakSet()

ChoosePlan = Callable[[_core.Graph, Callable[[], int], int | None], _core.Plan]
"""Takes a graph, a way to ask how many bytes it could use, and its batch size if that is known."""


def make_planner(
    budget: int | float | str,
    verbose: int,
    time_limit: float | None,
    seed: int,
    costs: _core.Profile | None = None,
) -> ChoosePlan:
    return Planner(
        budget, _BASELINE, verbose=verbose, time_limit=time_limit, seed=seed, costs=costs
    ).plan


def is_in_replica() -> bool:
    return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def mark_trace() -> None:
    """Note that the graph that is being traced is one of Remate's."""
    _being_traced.add(tf.compat.v1.get_default_graph())


def is_inside_a_plan() -> bool:
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and graph not in _being_traced:
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def _trace(body: Callable[..., Any], template: Template, specs: Sequence[Any] = ()) -> Any:
    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def enter(tensors: Sequence[Any]) -> Any:
        mark_trace()
        return template.fill(tensors)

    def planned(tensors: Sequence[Any]) -> Any:
        args, kwargs = enter(tensors)
        return body(*args, **kwargs)

    return tf.function(planned).get_concrete_function(list(specs or template.tensor_specs))


@dataclass(frozen=True)
class Subject:
    """What there is to know about a function besides its arguments."""

    body: Callable[..., Any]
    name: str
    variables: Callable[[], Iterable[Any]] = tuple
    """They count as resident even if the function does not use them."""
    state: Callable[[], Hashable] = tuple
    """When this changes, the function is traced again."""
    reserve: Callable[[Sequence[Any]], int] = lambda tensors: 0
    """Bytes to set aside, given the call's tensors."""
    layers: Callable[[], Collection[str]] = tuple
    """The names of its Keras model and layers, by which reports group its ops."""
    reduces_retracing: bool = False
    """Its plain form has one trace for the first shape, and one for all the others."""
    open_specs: Callable[[], Sequence[Any]] = tuple
    """The specs that its plain form is traced with, if they are not the call's own."""


def capture_call(
    subject: Subject, capturer: Capturer, args: Any, kwargs: Any, *, probe: bool
) -> _core.Graph:
    """The graph of one call, whose tensors may be given as specs."""
    traced = _trace(subject.body, Template(args, kwargs))
    variables = subject.variables()
    return capturer.capture(
        traced, subject.name, probe=probe, variables=variables, layers=subject.layers()
    ).graphs[0]


@dataclass(frozen=True)
class _Variant:
    """The function for one shape of arguments."""

    template: Template
    traced: Any  # owns the callbacks of py_function ops, and what the function captured
    graph: _core.Graph
    plan: _core.Plan
    function: Function
    fixed_arguments: list[Any]
    has_late_arguments: bool
    largest_reserve: int
    """The most that can be set aside beside its plan."""


class PlannedFunction:
    """A function that stays within a budget. Make one with `function`."""

    autograph_info__ = None  # or a caller's AutoGraph would convert all of Remate

    def __init__(
        self, subject: Subject, choose_plan: ChoosePlan, capturer: Capturer | None = None
    ) -> None:
        self._subject = subject
        self._choose_plan = choose_plan
        self._capturer = capturer or Capturer()
        self._variants: dict[Hashable, _Variant] = {}
        self._latest: _Variant | None = None

    @property
    def plan(self) -> _core.Plan | None:
        """The plan that the latest call followed; None before the first."""
        return self._latest.plan if self._latest else None

    @property
    def graph(self) -> _core.Graph | None:
        """The graph of that plan, with the measured costs."""
        return self._latest.graph if self._latest else None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly() and is_inside_a_plan():
            return tf.__internal__.autograph.tf_convert(
                self._subject.body, tf.__internal__.autograph.control_status_ctx()
            )(*args, **kwargs)
        if _private.is_taping():
            raise UnsupportedError(
                "a planned function has no gradient: move the GradientTape inside it"
            )
        if is_in_replica():
            # Replicas exchange gradients, so they are planned and run together.
            return tf.distribute.get_replica_context().merge_call(self._call, (args, kwargs))
        return self._call(None, args, kwargs)

    def _prepare(self, strategy: Any, args: Any, kwargs: Any) -> tuple[_Variant, list[Any]]:
        """Plan a call unless that has been done. Its tensors may be given as specs."""
        key, tensors = flatten_call(args, kwargs)
        variant = self._variants.get((key, strategy, self._subject.state()))
        reserve = self._subject.reserve(tensors)
        if variant is None or reserve > variant.largest_reserve:
            template = Template(args, kwargs)
            variant = self._make_variant(strategy, template, tensors, reserve, variant is not None)
            self._variants[key, strategy, self._subject.state()] = variant  # tracing builds layers
        self._latest = variant
        return variant, tensors

    def _call(self, strategy: Any, args: Any, kwargs: Any) -> Any:
        variant, tensors = self._prepare(strategy, args, kwargs)
        if variant.has_late_arguments:
            tensors += _private.late_arguments(variant.traced)
        if tf.executing_eagerly():
            try:
                results = variant.function(tensors + variant.fixed_arguments)
            except tf.errors.ResourceExhaustedError as error:
                message = f"{error.message}\n{_core.explain_exhaustion(variant.plan)}"
                raise type(error)(error.node_def, error.op, message) from None
        else:
            results = variant.function.add_call(tensors + variant.fixed_arguments)
            for result, traced in zip(results, variant.traced.outputs, strict=True):
                result.set_shape(traced.shape)
        return _private.pack_results(variant.traced, results)

    def _make_variant(
        self, strategy: Any, template: Template, tensors: list[Any], reserve: int, is_again: bool
    ) -> _Variant:
        if not tf.compat.v1.executing_eagerly_outside_functions():
            raise UnsupportedError("in a tf.compat.v1 graph, use remate.tensorflow.gradients")
        subject = self._subject

        def on_each_replica(*args: Any, **kwargs: Any) -> Any:
            return strategy.run(subject.body, args, kwargs)

        body = subject.body if strategy is None else on_each_replica
        plain_specs = self._plain_specs(template.tensor_specs)

        def trace_plainly() -> Any:
            return _trace(body, template, plain_specs).graph

        borrowed = tensors if all(type(each) is _private.EagerTensor for each in tensors) else []
        with _private.eager_mode():
            traced = _trace(body, template)
            captured = self._capturer.capture(
                traced,
                subject.name,
                probe=True,
                tensors=borrowed,
                variables=subject.variables(),
                reserve=reserve,
                layers=subject.layers(),
                plain_graph=None if plain_specs == template.tensor_specs else trace_plainly,
            )
            if is_again or (subject.reduces_retracing and len(self._variants) >= 2):
                for node in captured.nodes:
                    _effects.refuse_if_seeded(node, is_new_shape=not is_again)
            batch_size = batch_size_of(spec.shape for spec in template.tensor_specs)
            plans = self._plan(captured, batch_size)
            function, fixed = captured.write(plans)
        is_late = bool(traced.graph.deferred_external_captures)
        spare = len(plans) * min(plan.budget_bytes - plan.peak_bytes for plan in plans)
        return _Variant(
            template,
            traced,
            captured.graphs[0],
            plans[0],
            function,
            fixed,
            is_late,
            reserve + spare,
        )

    def _plain_specs(self, own: list[Any]) -> list[Any]:
        """The shapes that the plain function would be traced with."""
        others = [self._subject.open_specs()]
        if self._subject.reduces_retracing:
            earlier = [variant.template.tensor_specs for variant in self._variants.values()]
            others += [] if earlier[:1] == [own] else earlier
        specs = own
        for other in others:
            if [getattr(each, "dtype", None) for each in other] == [each.dtype for each in own]:
                specs = [
                    tf.TensorSpec(spec.shape.most_specific_compatible_shape(each.shape), spec.dtype)
                    for spec, each in zip(specs, other, strict=True)
                ]
        return specs

    def _plan(self, captured: Captured, batch_size: int | None) -> list[_core.Plan]:
        sharers = 1 if _device.on_gpu() else len(captured.graphs)

        def usable_bytes(graph: _core.Graph) -> int:
            return _device.free_bytes() // sharers + graph.resident_bytes

        return [
            self._choose_plan(graph, functools.partial(usable_bytes, graph), batch_size)
            for graph in captured.graphs
        ]


@overload
def function(
    fn: Callable[..., Any],
    budget: int | float | str = ...,
    *,
    verbose: int = ...,
    time_limit: float | None = ...,
    seed: int = ...,
) -> PlannedFunction: ...


@overload
def function(
    *,
    budget: int | float | str = ...,
    verbose: int = ...,
    time_limit: float | None = ...,
    seed: int = ...,
) -> Callable[[Callable[..., Any]], PlannedFunction]: ...


def function(
    fn: Callable[..., Any] | None = None,
    budget: int | float | str = "auto",
    *,
    verbose: int = 1,
    time_limit: float | None = None,
    seed: int = 0,
) -> Any:
    """Like `tf.function`, but a call's tensors, its variables included, fit in `budget`.

    Without `fn` it is a decorator. The other arguments are those of `compile_step`.
    """
    if fn is None:
        return functools.partial(
            function, budget=budget, verbose=verbose, time_limit=time_limit, seed=seed
        )
    if not callable(fn):
        raise TypeError(f"function takes a callable and then a budget, not {fn!r}")
    subject = Subject(fn, getattr(fn, "__name__", type(fn).__name__))
    planned = PlannedFunction(subject, make_planner(budget, verbose, time_limit, seed))
    return functools.update_wrapper(planned, fn, updated=())
