"""The plans of one trace: a few for exact shapes, and the rest for families of shapes."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from remate import _core
from remate._batches import batch_size_of
from remate._errors import BudgetError, UnsupportedError
from remate._planner import Planner
from remate.tensorflow._compat import private
from remate.tensorflow._measure import workspaces
from remate.tensorflow._measure.probe import probed_bytes
from remate.tensorflow._memory import devices
from remate.tensorflow._subject import ChoosePlan, Subject
from remate.tensorflow._trace import bounds, effects
from remate.tensorflow._trace.arguments import Call, Template
from remate.tensorflow._trace.bounds import Extent
from remate.tensorflow._trace.capture import Captured, Capturer
from remate.tensorflow._trace.function import Function
from remate.tensorflow._trace.nodes import FlatStep, size_in_bytes
from remate.tensorflow._trace.tracing import Trace

_GROWTHS = (1.5, 1.15)  # factors by which a family's bound may exceed the largest sizes so far
_MOST_OVERHEAD_OF_GROWTH = 0.3  # above this, room for batches that may never come costs too much
_HELD_BATCHES = 4  # batches that a pipeline is assumed to hold, to scale its reserve
_OFTEN = 64  # steps, after which a shape is worth a plan of its own
_MOST_OWN_PLANS = 32
_CONSTANTS_BYTES = 8192  # a plan leaves a few hundred bytes of them


@dataclass(frozen=True)
class Variant:
    """A plan and its function, for one `Extent` or for a family: all extents up to a bound."""

    extent: Extent
    graph: _core.Graph
    plan: _core.Plan
    function: Function
    fixed_arguments: list[Any]
    largest_reserve: int
    """The largest reserve with which the plan still fits the budget."""
    probed_bytes: tuple[int, int]


@dataclass(frozen=True)
class _Family:
    variant: Variant
    inferred: _core.InferredSizes


class Variants:
    def __init__(
        self, trace: Trace, subject: Subject, choose_plan: ChoosePlan, capturer: Capturer
    ) -> None:
        self.trace = trace
        self._subject, self._choose_plan, self._capturer = subject, choose_plan, capturer
        self._own: dict[Extent, Variant] = {}
        self._families: list[_Family] = []
        self._latest: Variant | None = None  # the most recently made
        self._history = _core.ShapeHistory()
        self._uses: collections.Counter[Extent] = collections.Counter()
        self._too_large: list[Extent] = []  # bounds for which no plan fitted the budget
        self._can_share = True

    def __len__(self) -> int:
        return len(self._own) + len(self._families)

    def get(
        self, call: Call, template: Callable[[], Template], reserve: int, *, may_share: bool
    ) -> Variant:
        """Returns a plan for the call, made if need be. `may_share` allows a new family."""
        extent = self.trace.extent(call)
        own = self._own.get(extent)
        if own is not None and reserve <= own.largest_reserve:
            return own
        self._history.add(extent)
        for family in self._families:
            shared = family.variant
            is_covered = reserve <= shared.largest_reserve and _core.covers(shared.extent, extent)
            if is_covered and self._infers_no_more(family.inferred, extent):
                if self._deserves_own_plan(shared, extent):
                    with contextlib.suppress(BudgetError):
                        return self._make_own(call, template(), reserve)
                return shared
        if may_share and own is None and (made := self._make_family(call, extent, reserve)):
            return made
        return self._make_own(call, template(), reserve)

    def _infers_no_more(self, inferred: _core.InferredSizes, extent: Extent) -> bool:
        """Checks the sizes that a batch's reshapes infer. Once one has fallen, sharing ends."""
        if self._can_share and not inferred.are_known_to_fit(extent):
            try:
                with private.eager_mode():
                    self._can_share = inferred.add(extent, self.trace.inferred_sizes(extent))
            except (UnsupportedError, tf.errors.OpError):
                return False  # the batch's own plan names the cause
        return self._can_share

    def _deserves_own_plan(self, family: Variant, extent: Extent) -> bool:
        if self.trace.prelude or family.plan.overhead == 0 or len(self._own) >= _MOST_OWN_PLANS:
            return False
        self._uses[extent] += 1
        return self._uses[extent] == _OFTEN

    def _make_own(self, call: Call, template: Template, reserve: int) -> Variant:
        with private.eager_mode():
            extent, step = self.trace.flatten_call(call, template)
            borrowed = call.tensors if call.is_eager else []
            captured = self._capture(step, borrowed, reserve, is_again=extent in self._own)
            choose = self._choose_plan
            rule = choose.plan if isinstance(choose, Planner) else choose
            sharers = 1 if devices.on_gpu() else len(captured.graphs)

            def usable_bytes(graph: _core.Graph) -> int:
                return devices.free_bytes() // sharers + graph.resident_bytes

            try:
                plans = [
                    rule(graph, functools.partial(usable_bytes, graph), batch_size_of(call.shapes))
                    for graph in captured.graphs
                ]
            except BudgetError as error:
                if self.trace.is_open or self.trace.prelude:
                    _add_room_for_constants(error)
                raise
            self._own[extent] = self._write(extent, captured, plans, reserve)
        self._history.add(extent)  # a prelude that this call began has lengthened the extent
        return self._own[extent]

    def _make_family(self, call: Call, extent: Extent, reserve: int) -> Variant | None:
        """Plans a family with the most generous bound that fits the budget, or returns None."""
        planner, latest = self._choose_plan, self._latest
        if not (isinstance(planner, Planner) and latest and call.is_eager):
            return None
        largest = self._bound(1)
        for bound in dict.fromkeys([*map(self._bound, _GROWTHS), largest, extent]):
            if not self._can_share or any(_core.covers(bound, each) for each in self._too_large):
                continue
            grown = _batch_bytes(call, bound) - _batch_bytes(call, extent)
            room = reserve and reserve + _HELD_BATCHES * grown
            with private.eager_mode():
                step = self._flatten_bound(bound, is_seen=bound == extent)
                if step is None or (bound != extent and not _can_probe(step, latest)):
                    continue
                inferred = _core.InferredSizes(bound, bounds.inferred_sizes(step))
                if not self._infers_no_more(inferred, extent):
                    continue
                captured = self._capture(step, [], room, is_again=False)
                plans = [planner.within(each, latest.plan.budget_bytes) for each in captured.graphs]
                if not all(plans):
                    self._too_large.append(bound)
                    continue
                found = [plan for plan in plans if plan]
                if bound in (largest, extent) or found[0].overhead <= _MOST_OVERHEAD_OF_GROWTH:
                    family = self._write(bound, captured, list(map(planner.show, found)), room)
                    self._families.append(_Family(family, inferred))
                    self._families.sort(key=lambda each: each.variant.plan.overhead)
                    return family
        return None

    def _bound(self, growth: float) -> Extent:
        return tuple(map(tuple, self._history.bound(growth)))

    def _flatten_bound(self, bound: Extent, *, is_seen: bool) -> FlatStep | None:
        """Sizes the step at a bound, or returns None if no family can use that bound.

        A bound's sizes may contradict each other, as when one must be another plus 1.
        """
        try:
            step = self.trace.flatten(bound, None)
        except (UnsupportedError, tf.errors.OpError):
            self._can_share = not is_seen
            return None
        if not is_seen and bounds.contradict(step):
            return None
        self._can_share = bounds.sizes_only_rise(step) and workspaces.have_bounds(step)
        workspaces.widen(step)
        return step if self._can_share else None

    def _capture(
        self, step: FlatStep, borrowed: Sequence[Any], reserve: int, *, is_again: bool
    ) -> Captured:
        cause = "pipeline" if is_again else "data" if self.trace.prelude else "shape"
        for node in step.needed_nodes() if self._latest else ():
            effects.refuse_if_seeded(node, cause)
        subject = self._subject
        return self._capturer.capture(
            step,
            subject.name,
            probe=True,
            tensors=borrowed,
            variables=[*self.trace.concrete.variables, *subject.variables()],
            reserve=reserve,
            layers=subject.layers(),
        )

    def _write(
        self, extent: Extent, captured: Captured, plans: list[_core.Plan], reserve: int
    ) -> Variant:
        function, fixed = captured.write(plans, is_serial=self._subject.is_serial)
        spare = len(plans) * min(plan.budget_bytes - plan.peak_bytes for plan in plans)
        sizes = probed_bytes(captured.nodes)
        self._latest = Variant(
            extent, captured.graphs[0], plans[0], function, fixed, reserve + spare, sizes
        )
        return self._latest


def _add_room_for_constants(error: BudgetError) -> None:
    """In a larger budget more shapes may be planned before this one, and each leaves constants."""
    error.smallest_budget += _CONSTANTS_BYTES
    error.args = error.args[0], error.smallest_budget
    error.add_note(f"To leave room for other shapes' plans, ask for {error.smallest_budget} bytes.")


def _batch_bytes(call: Call, extent: Extent) -> int:
    return sum(map(size_in_bytes, (tensor.dtype for tensor in call.tensors), extent))


def _can_probe(step: FlatStep, latest: Variant) -> bool:
    """Whether the step's largest probe fits the budget, if workspace grows with the tensors."""
    tensors, with_workspace = latest.probed_bytes
    own_tensors, known = probed_bytes(step.needed_nodes())
    grown = with_workspace * max(1, own_tensors / max(1, tensors))
    return latest.graph.resident_bytes + max(grown, known) <= latest.plan.budget_bytes
