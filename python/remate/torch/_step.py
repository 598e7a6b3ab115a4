"""The whole training step, update included, under one plan."""

import functools
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from remate import _core
from remate._errors import BudgetError, UnsupportedError
from remate.torch import _advice
from remate.torch._compat import distributed, private
from remate.torch._memory import devices, optimizers
from remate.torch._memory.loop import Loop
from remate.torch._memory.offload.movables import take_inventory
from remate.torch._memory.offload.offload import Offload, Where, make_offload
from remate.torch._memory.stepping import Stepping
from remate.torch._planning import (
    OutlinePlanner,
    Planned,
    distinct_bytes,
    make_planner,
)
from remate.torch._tape.engine import TapeEngine
from remate.torch._tape.module_hooks import record_call, watching_updates
from remate.torch._trace import dynamo
from remate.torch._trace.objective import (
    NO_GRADIENT,
    NO_LOSS,
    Loss,
    call_forward,
    check_arguments,
    outline_step,
    trace_step,
)
from remate.torch._trace.region import NotOneGraphError, Region
from remate.torch._trace.update import add_update, in_model_order


class Step:
    """A training step that stays within a budget. Make one with `compile_step`."""

    def __init__(
        self,
        model: torch.nn.Module,
        loss: Loss,
        optimizer: Optimizer,
        planner: OutlinePlanner,
        predictions: bool,
        max_grad_norm: float | None,
        *,
        exact: bool = True,
        needs_one_graph: bool = False,
        offload: Offload | None = None,
    ) -> None:
        self._model, self._loss, self._optimizer = model, loss, optimizer
        self._planner = planner
        self._predictions = predictions
        self._max_grad_norm = max_grad_norm
        self._intercepted = dynamo.Intercepted(
            self._run, is_exact=exact and not needs_one_graph, is_strict=not needs_one_graph
        )
        self._exact = exact
        self._variants: WeakKeyDictionary[Region, dict[Any, Planned]] = WeakKeyDictionary()
        self._tape: TapeEngine | None = None
        self._latest: tuple[_core.Plan, _core.Graph] | None = None
        self._needs_one_graph = needs_one_graph
        self._steps_taken = 0
        self._offload = offload
        if offload is not None:  # a traced step cannot offload
            self._tape = self._new_tape()
            offload.start(self._tape.loop)

    def _new_tape(self) -> TapeEngine:
        loop = Loop([self._model], self._planner, self._optimizer, 0, self._offload)
        return TapeEngine(loop, is_exact=self._exact)

    @property
    def plan(self) -> _core.Plan | None:
        """The plan that the latest call followed; None before the first."""
        return self._latest[0] if self._latest else None

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that was given to `compile_step`, or that was made from its name."""
        return self._optimizer

    @property
    def graph(self) -> _core.Graph | None:
        """The graph that `plan` was made for, with the update and the measured costs."""
        return self._latest[1] if self._latest else None

    def __call__(self, *args: Any, predictions: bool | None = None, **kwargs: Any) -> Any:
        """Train on `*inputs, y`, or on the model's own arguments if there is no loss.

        Keywords go to the model. Returns the loss, or `(predictions, loss)`.
        """
        predictions = self._predictions if predictions is None else predictions
        call = self._model, self._loss, predictions, args, kwargs
        _advice.check_context()
        outputs, loss = (
            self._train(call) if self._tape is None else self._train_on_tape(self._tape, call)
        )
        return (outputs, loss) if predictions else loss

    def _train(self, call: tuple[Any, ...]) -> Any:
        before, note = self._steps_taken, None
        if name := _advice.quantised_weight(self._model):
            if self._needs_one_graph:
                raise UnsupportedError(f"a trace cannot follow the quantised weight '{name}'")
        elif self._needs_one_graph or not distributed.is_wrapped(self._model):
            try:
                results = call_forward(self._intercepted, *call)
            except NotOneGraphError as error:
                if self._needs_one_graph:
                    raise
                note = error.note()
            else:
                if self._steps_taken == before:
                    raise dynamo.never_ran()
                return results
        engine = self._new_tape()
        results = self._train_on_tape(engine, call)
        self._tape = engine
        if note:
            self._planner.note_eager(note)
        return results

    def _train_on_tape(self, engine: TapeEngine, call: tuple[Any, ...]) -> Any:
        self._model.zero_grad()
        self._optimizer.zero_grad()
        _, _, returns_predictions, *_ = call
        engine.splitter.keeps_outputs = returns_predictions  # predictions are sure to be read
        outputs, loss = call_forward(functools.partial(record_call, engine), *call)
        if loss is None or not loss.requires_grad:
            raise ValueError(NO_LOSS if loss is None else NO_GRADIENT)
        with private.below_autograd():
            loss.backward()
            self._latest = engine.latest
            stepped = optimizers.parameters_of(self._optimizer)
            if self._max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(
                    in_model_order(stepped, self._model), self._max_grad_norm
                )
            with watching_updates(engine):
                self._optimizer.step()
        self._model.zero_grad()
        self._optimizer.zero_grad()
        return private.tree_map_only(torch.Tensor, torch.Tensor.detach, (outputs, loss))

    def _run(self, region: Region, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        optimizer = self._optimizer
        self._planner.begin_step(devices.training_device(inputs), self.plan)
        for parameter in optimizers.parameters_of(optimizer):
            if private.has_gradient_hooks(parameter):
                raise UnsupportedError("compile_step cannot run gradient hooks: use limit_memory")
            parameter.grad = None
        if region.has_checkpoints:
            self._planner.note_checkpoints()
        variants = self._variants.setdefault(region, {})
        key = optimizers.settings_of(optimizer), optimizers.is_separable(optimizer)
        if key not in variants:
            variants[key] = self._plan(region, inputs)
        planned = variants[key]
        self._latest = planned.plan, planned.graph
        with private.below_autograd():
            try:
                next(planned.runner([*inputs, *planned.constants]))
            except StopIteration as finished:
                results: list[torch.Tensor] = finished.value
        private.note_step(optimizer)
        self._steps_taken += 1
        return results

    def _plan(self, region: Region, inputs: Sequence[torch.Tensor]) -> Planned:
        optimizer = self._optimizer
        trace = trace_step(
            region, inputs, optimizer, exact=self._exact, channels_last=self._planner.uses_inductor
        )
        self._planner.prober.measure(trace, inputs)
        outline = outline_step(self._model, trace, inputs)
        add_update(outline, self._model, optimizer, self._max_grad_norm)
        state_now = optimizers.state_bytes_of(optimizer, list(optimizer.state))
        try:
            return self._planner.plan(outline, self._model, state_now)
        except BudgetError as error:
            smallest = self._smallest_with_offload(error.smallest_budget, outline.device)
            refusal = _advice.suggest_offload(error, smallest, outline.device)
            raise (
                _advice.suggest_inexact(refusal) if trace.could_split_loss else refusal
            ) from None

    def _smallest_with_offload(self, smallest: int, device: torch.device) -> int:
        """Estimates the smallest budget with offloading, where gradients await the update."""
        trained = [e for e in optimizers.parameters_of(self._optimizer) if e.requires_grad]
        found = take_inventory(
            self._model, device, Stepping(self._optimizer), trained, 0, is_supposed=True
        )
        staying = distinct_bytes(trained) + found.needs.workspace + found.largest_weight_bytes
        return smallest - found.weight_bytes - found.state_bytes + staying


def compile_step(
    model: torch.nn.Module,
    loss: Loss,
    optimizer: Optimizer | str,
    budget: int | float | str = "auto",
    *,
    max_grad_norm: float | None = None,
    predictions: bool = False,
    offload: Where | None = None,
    exact: bool = True,
    backend: str = "eager",
    costs: _core.Profile | None = None,
    verbose: int = 1,
    time_limit: float | None = None,
    seed: int = 0,
) -> Step:
    """Make a training step whose tensors, weights and optimizer state included, fit in `budget`.

    One call does `zero_grad`, forward, the loss, backward and `optimizer.step`. The step plans on
    its first call, and again for each new shape.

    Args:
        model: The module to train.
        loss: Called as `loss(predictions, y)`. With None the model returns its own loss.
        optimizer: The object, or the name of one to make with its defaults.
        budget, offload, exact, backend, verbose, time_limit, seed: As for `limit_memory`.
        max_grad_norm: Clips the gradients, as `clip_grad_norm_` does.
        predictions: True makes the step return `(predictions, loss)`.
        costs: A `profile` of this step, whose times the planner then uses.

    Returns:
        The step. Call it with the inputs and then `y`.

    Raises:
        BudgetError: From the step, if no plan fits. No weight has changed.
        UnsupportedError: From the step, for gradient hooks and for what `limit_memory` refuses.
        TypeError, ValueError: For an argument that is none of the above.

    Example:
        >>> step = remate.torch.compile_step(model, loss, optimizer, "8GiB")
        >>> value = step(x, y)
    """
    check_arguments(model, loss)
    if isinstance(optimizer, str):
        optimizer = optimizers.optimizer_class(optimizer)(model.parameters())
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim object or its name, not {type(optimizer).__name__}"
        )
    planner = make_planner(budget, verbose, time_limit, seed, backend, costs)
    options = planner, predictions, max_grad_norm
    return Step(
        model, loss, optimizer, *options, exact=exact, offload=make_offload(offload, backend)
    )
