"""What there is to know about a function that is to be planned, and how its plan is chosen."""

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
"""A rule takes a graph, a way to ask how many bytes it could use, and its batch size if known."""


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
    """A function, and all that matters about it besides its arguments."""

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
    """Its plain form leaves a dimension open once that has changed."""
    open_specs: Callable[[], Sequence[Any]] = tuple
    """The specs that its plain form is traced with, if they are not the call's own."""
    batch_size: int | None = None
    """With this it can be called on a batch of unknown size, and is planned as for this size."""
    is_serial: bool = False
    """Its ops run one at a time even where the plan has room for more."""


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
