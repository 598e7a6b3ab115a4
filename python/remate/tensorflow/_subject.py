"""Describes a function that is to be planned, and how its plan is chosen."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from remate import _core
from remate._planner import Planner
from remate.tensorflow._compat import private
from remate.tensorflow._trace.arguments import Template, flatten_call
from remate.tensorflow._trace.capture import Capturer
from remate.tensorflow._trace.tracing import Trace

_BASELINE = "the same ops run once each, with XLA and Grappler off"

ChoosePlan = Planner | Callable[[_core.Graph, Callable[[], int], int | None], _core.Plan]
"""A `Planner`, or a function of the graph, a getter of the usable bytes and the batch size."""


def make_planner(
    budget: int | float | str,
    verbose: int,
    time_limit: float | None,
    seed: int,
    costs: _core.Profile | None = None,
) -> Planner:
    return Planner(
        budget, _BASELINE, verbose=verbose, time_limit=time_limit, seed=seed, costs=costs
    )


@dataclass(frozen=True)
class Subject:
    """A function to plan, with all that planning needs to know besides the arguments."""

    body: Callable[..., Any]
    name: str
    variables: Callable[[], Iterable[Any]] = tuple
    """Returns variables that count as resident even if the function does not use them."""
    state: Callable[[], Hashable] = tuple
    """Returns a key. When the key changes, the function is traced again."""
    reserve: Callable[[Sequence[Any]], int] = lambda tensors: 0
    """Bytes to set aside, given the call's tensors."""
    layers: Callable[[], Collection[str]] = tuple
    """Returns the names of the Keras model and its layers, by which reports group ops."""
    reduces_retracing: bool = False
    """Whether a dimension is left open once it has changed, as with `reduce_retracing=True`."""
    open_specs: Callable[[], Sequence[Any]] = tuple
    """Returns the specs that plain TensorFlow would trace with, if they are not the call's own."""
    batch_size: int | None = None
    """The size to plan for when a batch's first dimension is unknown."""
    is_serial: bool = False
    """Whether ops run one at a time even where the plan has room for more."""


def capture_call(
    subject: Subject, capturer: Capturer, args: Any, kwargs: Any, *, probe: bool
) -> _core.Graph:
    """The graph of one call, whose tensors may be given as specs."""
    call, template = flatten_call(args, kwargs, None), Template(args, kwargs)
    with private.eager_mode():
        trace = Trace(subject.body, template, capturer.sizer)
        step = trace.flatten_call(call, template)[1]
        variables = [*trace.concrete.variables, *subject.variables()]
        return capturer.capture(
            step, subject.name, probe=probe, variables=variables, layers=subject.layers()
        ).graphs[0]
