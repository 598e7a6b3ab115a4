"""From TensorFlow to Checkmate's graphs, and from its schedules back."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from remate import _core
from remate._batches import batch_size_of
from remate._errors import BudgetError
from remate.checkmate._solvers import Budget, DFGraph, Schedule, ScheduledResult
from remate.tensorflow._planned import PlannedFunction
from remate.tensorflow._step import Step
from remate.tensorflow._subject import ChoosePlan, Subject, capture_call, make_planner
from remate.tensorflow._trace.capture import Capturer
from remate.tensorflow._training import make_training


@dataclass(frozen=True)
class _Origin:
    """What `op_dict` holds. With the same measurements, another trace gives the same graph."""

    capturer: Capturer
    outline: Any
    batch_size: int


def _subject(concrete: Any) -> Subject:
    if not isinstance(concrete, tf.types.experimental.ConcreteFunction):
        raise TypeError(
            f"expected the result of get_concrete_function, not a {type(concrete).__name__}"
        )
    return Subject(concrete, concrete.graph.name)


def _outline(concrete: Any) -> Any:
    """What all traces of one function share."""
    return len(concrete.outputs), sorted(tuple(each.shape) for each in concrete.trainable_variables)


def _with_batch(spec: Any, batch_size: int) -> Any:
    if not isinstance(spec, tf.TensorSpec) or not spec.shape.rank or spec.shape[0] is not None:
        return spec
    return tf.TensorSpec([batch_size, *spec.shape[1:]], spec.dtype)


def dfgraph_from_tf_function(fn: Any, batch_size: int | None = None) -> DFGraph:
    """The graph of a concrete function, with each op's time and workspace measured.

    Args:
        fn: The concrete function.
        batch_size: For a first dimension that it leaves open. By default it is 1, as in Checkmate.

    Raises:
        TypeError: If `fn` is not a concrete function.
        UnsupportedError: For an op or a loop whose memory cannot be sized, which it names.

    Example:
        >>> g = remate.checkmate.dfgraph_from_tf_function(concrete, 256)
    """
    subject, capturer = _subject(fn), Capturer()
    signature = fn.structured_input_signature
    fill = functools.partial(_with_batch, batch_size=batch_size or 1)
    args, kwargs = tf.nest.map_structure(fill, signature)
    graph = capture_call(subject, capturer, args, kwargs, probe=True)
    specs = [each for each in tf.nest.flatten((args, kwargs)) if isinstance(each, tf.TensorSpec)]
    size = batch_size or batch_size_of(spec.shape for spec in specs) or 1
    return DFGraph(graph, _Origin(capturer, _outline(fn), size))


def _for_batches_up_to(size: int, concrete: Any) -> Callable[..., Any]:
    """A budget holds only up to the planned size, and a graph learns its size as it runs."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        message = (
            f"the schedule keeps its budget for batches of up to {size}: pass a larger "
            "batch_size= to dfgraph_from_tf_function"
        )
        tensors = filter(tf.is_tensor, tf.nest.flatten((args, kwargs)))
        unsized = [each for each in tensors if each.shape.rank and each.shape[0] is None]
        checks = [
            tf.raw_ops.Assert(condition=tf.shape(each)[0] <= size, data=[message])
            for each in unsized
        ]
        with tf.control_dependencies(checks):
            return concrete(*args, **kwargs)

    return checked


def edit_graph(fxn: Any, op_dict: Any, schedule: Schedule | None) -> PlannedFunction:
    """A callable that computes what the concrete function does, in the schedule's order.

    For a batch of another size, the schedule's solver runs again.

    Args:
        fxn: The concrete function, or another trace of the same one.
        op_dict: That of its graph.
        schedule: That of a solver's feasible result.

    Raises:
        TypeError, ValueError: If the three do not belong together.

    Example:
        >>> g = remate.checkmate.dfgraph_from_tf_function(concrete, 256)
        >>> schedule = remate.checkmate.solve_chen_sqrtn(g).schedule
        >>> planned = remate.checkmate.edit_graph(concrete, g.op_dict, schedule)
    """
    subject = _subject(fxn)
    if not isinstance(op_dict, _Origin):
        raise TypeError("op_dict must be that of a graph from dfgraph_from_tf_function")
    if not isinstance(schedule, Schedule):
        raise ValueError(f"schedule must be that of a feasible result, not {schedule!r:.40}")
    if _outline(fxn) != op_dict.outline:
        raise ValueError(f"'{subject.name}' is not the function that op_dict was made from")
    body = _for_batches_up_to(op_dict.batch_size, fxn) if schedule.has_budget else fxn
    # Ops that fit side by side at the planned batch size would not at a larger one.
    subject = replace(subject, body=body, batch_size=op_dict.batch_size, is_serial=True)
    return PlannedFunction(subject, lambda graph, *_: schedule.plan_for(graph), op_dict.capturer)


def _scheduled(
    scheduler: Callable[..., ScheduledResult], graph: _core.Graph, budget: int, options: Any
) -> _core.Plan:
    # The classic rules take no budget, and are held to it afterwards.
    is_rule = "budget" not in inspect.signature(scheduler).parameters and getattr(
        scheduler, "func", scheduler
    ).__module__.startswith("remate.")
    result = scheduler(DFGraph(graph, None), *([] if is_rule else [budget]), **options)
    if result.plan is None:
        raise result.error or ValueError("the scheduler returned no schedule")
    plan = _core.verify(graph, result.plan)
    if plan.peak_bytes > budget:
        needed, given = map(_core.format_bytes, (plan.peak_bytes, budget))
        message = f"solver '{plan.solver}' needs {needed}, but the budget is {given}"
        raise BudgetError(f"{message}: leave scheduler out, and a plan fits", plan.peak_bytes)
    return plan


def compile_tf2(
    model: Any,
    loss: Any,
    optimizer: Any,
    input_spec: Any = None,
    label_spec: Any = None,
    scheduler: Callable[..., ScheduledResult] | None = None,
    budget: Budget = "auto",
    **kwargs: Any,
) -> Step:
    """A training step within `budget`, which returns `(predictions, loss)`.

    Args:
        model, loss, optimizer, budget: As for `remate.tensorflow.compile_step`.
        input_spec, label_spec: Each a `tf.TensorSpec` or an example batch. With full shapes the
            step is planned at once, and otherwise on its first call.
        scheduler: A `solve_` function, or your own `scheduler(g, budget, **kwargs)`. By default it
            is Remate's planner.
        **kwargs: For the scheduler. The default takes `time_limit`, `seed` and `verbose`.

    Raises:
        BudgetError: If the schedule does not fit.
        UnsupportedError: For an op or a loop whose memory cannot be sized, which it names.

    Example:
        >>> step = remate.checkmate.compile_tf2(model, loss, optimizer, x, y, budget="8GiB")
        >>> predictions, value = step(x, y)
    """
    choose_plan: ChoosePlan
    if scheduler is None:
        choose_plan = make_planner(
            budget, **{"verbose": 1, "time_limit": None, "seed": 0, **kwargs}
        )
    else:
        default = make_planner(budget, verbose=0, time_limit=None, seed=0)

        def schedule(
            graph: _core.Graph, usable_bytes: Callable[[], int], batch_size: int | None
        ) -> _core.Plan:
            size = default.plan(graph, usable_bytes, batch_size).budget_bytes
            return _scheduled(scheduler, graph, size, kwargs)

        choose_plan = schedule

    step = Step(make_training(model, loss, optimizer), choose_plan, predictions=True)
    specs = [each for each in tf.nest.flatten((input_spec, label_spec)) if hasattr(each, "shape")]
    is_given = input_spec is not None and label_spec is not None
    if is_given and all(tf.TensorShape(each.shape).is_fully_defined() for each in specs):
        step._prepare(input_spec, label_spec)
    return step
