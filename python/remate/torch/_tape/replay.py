"""Makes a backward follow its plan."""

import functools
import warnings
from typing import Any

from remate import _core
from remate._errors import BudgetError
from remate.torch._compat import modes, private
from remate.torch._tape.backward import Walk
from remate.torch._tape.costs import Costs
from remate.torch._tape.observation import Observer
from remate.torch._tape.planning import Step
from remate.torch._tape.request import Request, nodes_from
from remate.torch._tape.tape import Pass, Tape


class Replay:
    def __init__(self, tape: Tape, passes: list[Pass], plan: _core.Plan, request: Request) -> None:
        self.plan = plan
        self._tape, self._passes, self._request = tape, passes, request
        self._handles: list[Any] = []

    def begin(self) -> None:
        self._finish_passes()
        self._follow_plan()

    def _finish_passes(self) -> None:
        for owner in self._passes:
            owner.finish()

    def _follow_plan(self) -> None:
        if (loop := self._tape.engine.loop).offload is not None:
            loop.offload.begin_backward(loop.model, any(each.hooked for each in self._passes))
        self._tape.begin_backward()
        if stages := self._tape.hooked_stages():
            nodes = {private.number_of(node): node for node in nodes_from(self._request)}
            for number, stage in stages.items():
                hook = functools.partial(self._tape.reach, stage)
                self._handles.append(nodes[number].register_prehook(hook))

    def confirm(self, result: Any) -> None:
        """Called after backward. What `grad` returns is counted, since the caller may hold it."""
        if gradients := private.tensors_in(result):
            self._tape.leave(gradients)
            self._tape.engine.loop.has_loose_gradients = True

    def end(self) -> None:
        """Ends the backward and drops all references, since a traceback may keep this object."""
        if not vars(self):
            return
        for handle in self._handles:
            handle.remove()
        self._finish_passes()
        self._tape.end_backward()
        if self._tape.has_saved:
            with modes.suspended():
                self._tape.note_gradients(_core.Census(self._tape.engine.loop.model).gradient_bytes)
        vars(self).clear()


class FirstReplay(Replay):
    """A backward with nodes that are measured as they run, so it may be refused once it is over."""

    def __init__(
        self, step: Step, passes: list[Pass], plan: _core.Plan, walk: Walk, costs: Costs
    ) -> None:
        super().__init__(step.tape, passes, plan, walk.request)
        self._find_plan, self._guesses, self._costs = step.find_plan, walk.guesses, costs
        leaves = [*step.loop.model.parameters(), *step.leaves]
        self._cleared = [each for each in leaves if each.grad is None]
        self._adds_to_gradients = any(each.grad is not None for each in step.leaves)

    def begin(self) -> None:
        self._follow_plan()
        self._observer = Observer(self._tape, self._costs, self._guesses)
        self._handles += self._observer.handles

    def end(self) -> None:
        if observer := vars(self).get("_observer"):
            observer.close()
        super().end()

    def confirm(self, result: Any) -> None:
        super().confirm(result)
        graph = _core.enlarged(_core.graph_of(self.plan), 0, self._observer.workspaces)
        try:
            plan = self._find_plan(graph, orders=[self.plan.steps])
        except BudgetError:
            plan = None
        loop = self._tape.engine.loop
        loop.latest = loop.planner.show(plan or self._plan_again(graph)), graph

    def _plan_again(self, graph: _core.Graph) -> _core.Plan:
        try:
            plan = self._find_plan(graph)
        except BudgetError as error:
            for leaf in self._cleared:
                leaf.grad = None
            self._tape.take_back(self._passes)
            if self._adds_to_gradients:
                error.add_note("This backward has already added to the gradients: clear them.")
            raise
        warnings.warn(
            "A custom Function's first backward took more than the room that Remate had left for "
            "it, so this step went over the budget. Later ones are planned from what it took.",
            RuntimeWarning,
            stacklevel=1,
        )
        return plan
