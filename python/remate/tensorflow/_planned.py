"""A function that is traced, planned and run within a budget."""

import functools
import inspect
import types
from collections.abc import Callable, Hashable
from typing import Any, overload

import tensorflow as tf

from remate import _core
from remate._errors import UnsupportedError
from remate.tensorflow._compat import private
from remate.tensorflow._subject import ChoosePlan, Subject, make_planner
from remate.tensorflow._trace.arguments import Call, Template, flatten_call
from remate.tensorflow._trace.capture import Capturer
from remate.tensorflow._trace.tracing import Trace, is_inside_a_plan
from remate.tensorflow._variants import Variant, Variants

_OWN_PLANS_FIRST = 2  # plans made for exact shapes before any family: a full and a partial batch


def is_in_replica() -> bool:
    return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()


class PlannedFunction:
    """A function that stays within a budget. Make one with `function`."""

    autograph_info__ = None  # or a caller's AutoGraph would convert all of Remate

    def __init__(
        self, subject: Subject, choose_plan: ChoosePlan, capturer: Capturer | None = None
    ) -> None:
        self._subject = subject
        self._choose_plan = choose_plan
        self._capturer = capturer or Capturer()
        self._by_structure: dict[Hashable, list[Variants]] = {}
        self._by_shapes: dict[Hashable, tuple[Variants, list[Variants]]] = {}
        self._latest: Variant | None = None

    @property
    def plan(self) -> _core.Plan | None:
        """The plan that the latest call followed; None before the first."""
        return self._latest.plan if self._latest else None

    @property
    def graph(self) -> _core.Graph | None:
        """The graph of that plan, with the measured costs."""
        return self._latest.graph if self._latest else None

    @property
    def __signature__(self) -> inspect.Signature:
        """`inspect` would take an object with `__get__` for a built-in method, which has none."""
        return inspect.signature(self._subject.body)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly() and is_inside_a_plan():
            return tf.__internal__.autograph.tf_convert(
                self._subject.body, tf.__internal__.autograph.control_status_ctx()
            )(*args, **kwargs)
        if private.is_taping():
            raise UnsupportedError(
                "a planned function has no gradient: move the GradientTape inside it"
            )
        if is_in_replica():
            # Replicas exchange gradients, so they are planned and run together.
            return tf.distribute.get_replica_context().merge_call(self._call, (args, kwargs))
        return self._call(None, args, kwargs)

    def _prepare(self, strategy: Any, args: Any, kwargs: Any) -> tuple[Variant, Any, list[Any]]:
        """Plans a call unless that has been done. Its tensors may be given as specs.

        Returns the call's `Variant`, the traced concrete function and the call's tensors.
        """
        subject = self._subject
        call = flatten_call(args, kwargs, subject.batch_size)
        found = self._by_shapes.get(self._keys(strategy, call)[1])
        variants, siblings = found or self._find_trace(strategy, call, Template(args, kwargs))
        self._latest = variants.get(
            call,
            lambda: Template(args, kwargs),
            subject.reserve(call.tensors),
            may_share=sum(map(len, siblings)) >= _OWN_PLANS_FIRST,
        )
        return self._latest, variants.trace.concrete, call.tensors

    def _keys(self, strategy: Any, call: Call) -> tuple[Hashable, Hashable]:
        is_open = not call.is_eager and any(None in each.shape for each in call.tensors)
        structure = call.structure, is_open, strategy, self._subject.state()
        return structure, (structure, call.shapes, call.composites)

    def _find_trace(
        self, strategy: Any, call: Call, template: Template
    ) -> tuple[Variants, list[Variants]]:
        """Finds or makes the trace that `tf.function` would use for the call.

        Returns that trace's plans, and the plans of every trace with the same `Call.structure`.
        """
        subject = self._subject
        if subject.batch_size is None and not tf.compat.v1.executing_eagerly_outside_functions():
            raise UnsupportedError("in a tf.compat.v1 graph, use remate.tensorflow.gradients")

        def on_each_replica(*args: Any, **kwargs: Any) -> Any:
            return strategy.run(subject.body, args, kwargs)

        template = template.widened(subject.open_specs())
        earlier = self._by_structure.get(self._keys(strategy, call)[0], [])
        # Traces only get wider, so the first that fits is the closest.
        found = next((each for each in earlier if each.trace.template.accepts(template)), None)
        if found is None:
            for each in earlier if subject.reduces_retracing else ():
                template = template.widened(each.trace.template.specs)
            body = subject.body if strategy is None else on_each_replica
            with private.eager_mode():
                trace = Trace(body, template, self._capturer.sizer)
            found = Variants(trace, subject, self._choose_plan, self._capturer)
            # Tracing builds layers, which changes the keys.
            earlier = self._by_structure.setdefault(self._keys(strategy, call)[0], [])
            earlier.append(found)
        self._by_shapes[self._keys(strategy, call)[1]] = found, earlier
        return found, earlier

    def _call(self, strategy: Any, args: Any, kwargs: Any) -> Any:
        variant, traced, tensors = self._prepare(strategy, args, kwargs)
        arguments = [*tensors, *private.late_arguments(traced), *variant.fixed_arguments]
        if tf.executing_eagerly():
            try:
                results = variant.function(arguments)
            except tf.errors.ResourceExhaustedError as error:
                message = f"{error.message}\n{_core.explain_exhaustion(variant.plan)}"
                raise type(error)(error.node_def, error.op, message) from None
        else:
            results = variant.function.add_call(arguments)
            for result, output in zip(results, traced.outputs, strict=True):
                result.set_shape(output.shape)
        return private.pack_results(traced, results)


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

    Args:
        fn: The function to trace. Without it, the result is a decorator.
        budget, verbose, time_limit, seed: As for `limit_memory`.

    Raises:
        BudgetError: From a call, if no plan fits. No variable has changed.
        UnsupportedError: For an op or a loop whose memory cannot be sized, which it names.
        TypeError: If `fn` is not callable.

    Example:
        >>> predict = remate.tensorflow.function(lambda x: model(x), "8GiB")
        >>> predictions = predict(x)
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
