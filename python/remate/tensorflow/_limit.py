"""Keeps `model.fit` within a budget."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from remate import _core
from remate._errors import BudgetError, UnsupportedError
from remate.tensorflow._compat import datasets, fitting, private
from remate.tensorflow._compat.interrupts import uninterrupted
from remate.tensorflow._guard import TapeGuard
from remate.tensorflow._memory.pipeline import Pipeline
from remate.tensorflow._planned import PlannedFunction
from remate.tensorflow._subject import ChoosePlan, Subject, make_planner
from remate.tensorflow._training import check_backend
from remate.tensorflow._validation import plan_validation

_OWNER = "_remate_limit"
_NO_XLA = (
    "XLA orders and fuses ops by itself, which would erase the plan: compile the model with "
    "jit_compile=False"
)


def _variables(model: Any) -> list[Any]:
    return [*model.variables, *(model.optimizer.variables if model.optimizer else [])]


class Limit:
    """A model's budget. Make one with `limit_memory`."""

    def __init__(
        self,
        model: Any,
        choose_plan: ChoosePlan,
        guard: TapeGuard,
        reserve: int | None,
        verbose: int,
    ) -> None:
        self._model = model
        self._choose_plan = choose_plan
        self._guard = guard
        self._reserve = reserve
        self._verbose = verbose
        self._training: PlannedFunction | None = None
        self._pipelines = weakref.WeakValueDictionary[str, Pipeline]()  # by Keras's method
        self._pipeline_bytes = 0
        self._has_unchecked_validation = False
        self._batch_specs: list[Any] = []
        self._turned_xla_off = False
        if model.compiled:
            # Keras does not record whether jit_compile=True was given or resolved from "auto".
            self._settle_options(was_automatic=private.would_choose_xla(model))
        if earlier := vars(model).get(_OWNER):
            # XLA stays off, and this limit takes over the duty to turn it on again.
            self._turned_xla_off |= earlier._turned_xla_off
            earlier._turned_xla_off = False
            earlier.remove()

        # The patches go into `vars(model)`, since Keras would track and save normal attributes.
        self._patches: dict[str, Any] = {
            _OWNER: self,
            "compile": self._wrap_compile(model.compile),
            "make_train_function": self._make_train_function,
            "make_test_function": self._make_test_function,
            **private.data_hook(model, self._take_data),
        }
        self._replaced = {key: vars(model)[key] for key in self._patches if key in vars(model)}
        vars(model).update(self._patches, train_function=None, test_function=None)
        guard.cover(model)

    @property
    def plan(self) -> _core.Plan | None:
        """The plan that the latest training step followed; None before the first."""
        return self._training.plan if self._training else None

    @property
    def graph(self) -> _core.Graph | None:
        """The graph of that plan, with the measured costs."""
        return self._training.graph if self._training else None

    def remove(self) -> None:
        """Let the model train as it did before."""
        attributes = vars(self._model)
        if attributes.get(_OWNER) is not self:
            return
        with uninterrupted():
            self._guard.remove()
            for key, patch in self._patches.items():
                if attributes.get(key) is patch:
                    del attributes[key]
            attributes.update(self._replaced, train_function=None, test_function=None)
            if self._turned_xla_off:
                self._model.jit_compile = True

    def _wrap_compile(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def compile_model(*args: Any, **kwargs: Any) -> None:
            if kwargs.get("jit_compile") is True:
                raise UnsupportedError(_NO_XLA)
            original(*args, **kwargs)
            self._turned_xla_off = False
            self._settle_options(was_automatic=private.would_choose_xla(self._model))

        return compile_model

    def _settle_options(self, *, was_automatic: bool) -> None:
        model = self._model
        if model.run_eagerly:
            raise UnsupportedError("an eager step has no graph to plan: set run_eagerly=False")
        if model.jit_compile and not was_automatic:
            raise UnsupportedError(_NO_XLA)
        if model.jit_compile:
            model.jit_compile = False
            self._turned_xla_off = True
            if self._verbose:
                print('Remate turned jit_compile="auto" off: XLA would erase the plan.', flush=True)

    def _take_data(self, epochs: Any) -> None:
        calls = fitting.keras_calls(self._model)
        methods = [call.method for call in calls]
        starts_fit = epochs is not None and methods[:1] == ["fit"]
        if starts_fit or "fit" not in methods:
            self._release("fit")  # an interrupted fit holds its buffers until it is collected
            self._release("evaluate")
            self._has_unchecked_validation = starts_fit
        if epochs is not None and (starts_fit or fitting.is_validating(self._model)):
            self._watch(methods[0], epochs)

    def _watch(self, method: str, epochs: Any) -> Pipeline:
        pipeline: Pipeline | None = datasets.KerasEpochs.owner_of(epochs)
        if pipeline is None:
            pipeline = Pipeline(epochs, warns=self._reserve is None)
            if pipeline.has_cache and self._verbose:
                print("Remate: cache() keeps the dataset, which is outside the budget.", flush=True)
        self._pipelines[method] = pipeline
        return pipeline

    def _check_validation(self) -> None:
        model = self._model
        fits = [call for call in fitting.keras_calls(model) if call.method == "fit"]
        epochs = fitting.early_validation(model, fits[0]) if fits else None
        if epochs is None:
            return
        try:
            # The function is thrown away, since the order of its batches decides how it is traced.
            plan_validation(self._plan_step(model.test_step), self._watch("evaluate", epochs))
        except BudgetError as error:
            error.add_note("That is for a batch of the validation data: see validation_batch_size.")
            raise
        finally:
            self._pipelines.pop("evaluate", None)

    def _release(self, method: str) -> None:
        if pipeline := self._pipelines.pop(method, None):
            pipeline.epochs.release()

    def _reserve_for(self, tensors: Sequence[Any]) -> int:
        """Returns the bytes to reserve. In validation, the training pipeline counts too."""
        pipelines = dict(self._pipelines)
        drawn = pipelines.pop("evaluate", None) or pipelines.pop("fit", None)
        self._pipeline_bytes = drawn.held_bytes(tensors) if drawn else 0
        self._pipeline_bytes += sum(each.held_bytes(()) for each in pipelines.values())
        return self._pipeline_bytes + (self._reserve or 0)

    def _plan_step(self, step: Callable[[Any], Any]) -> PlannedFunction:
        model = self._model
        self._settle_options(was_automatic=False)

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def on_batch(batch: Any) -> Any:
            strategy = model.distribute_strategy
            return private.reduce_logs(strategy.run(step, args=(batch,)), strategy)

        # As in plain Keras, freezing a layer takes effect at the next `compile`.
        subject = Subject(
            on_batch,
            model.name,
            lambda: _variables(model),
            reserve=self._reserve_for,
            layers=lambda: private.layer_names(model),
            reduces_retracing=True,
            open_specs=lambda: self._batch_specs,
        )
        return PlannedFunction(subject, self._choose_plan)

    def _over_batches(self, planned: PlannedFunction) -> Callable[[Iterator[Any]], Any]:
        def run(batches: Iterator[Any]) -> Any:
            if planned is self._training:
                self._release("evaluate")
            count = self._model.steps_per_execution
            # A batch that Keras draws inside a trace has the dataset's shapes, not its own.
            is_drawn_in_trace = count > 1 or not fitting.draws_lone_batches_eagerly()
            specs = getattr(batches, "element_spec", ()) if is_drawn_in_trace else ()
            self._batch_specs = tf.nest.flatten(specs)
            logs, has_run = None, False
            for batch in itertools.islice(batches, count):
                logs, has_run = self._run(planned, batch), True
                del batch  # before the next one is made
            if not has_run:
                raise StopIteration
            return logs

        return run

    def _run(self, planned: PlannedFunction, batch: Any) -> Any:
        batch = fitting.with_nones(batch)
        try:
            if self._has_unchecked_validation and planned is self._training:
                self._has_unchecked_validation = False
                planned._prepare(None, (batch,), {})  # "50%" must refer to the training step's peak
                self._check_validation()
            return planned(batch)
        except BudgetError as error:
            if self._pipeline_bytes:
                error.add_note(
                    f"The input pipeline holds {_core.format_bytes(self._pipeline_bytes)}, which "
                    "counts as reserve. Its buffers and its numbers of parallel calls set that."
                )
            raise

    def _make_train_function(self, force: bool = False) -> None:
        if force or self._model.train_function is None:
            self._training = self._plan_step(self._model.train_step)
            self._model.train_function = self._over_batches(self._training)

    def _make_test_function(self, force: bool = False) -> None:
        model = self._model
        if not force and model.test_function is not None:
            return
        type(model).make_test_function(model, force=True)
        plain = model.test_function
        planned = self._over_batches(self._plan_step(model.test_step))
        model.test_function = lambda batches: (planned if fitting.is_validating(model) else plain)(
            batches
        )


def limit_memory(
    model: Any,
    budget: int | float | str = "auto",
    *,
    reserve: int | str | None = None,
    verbose: int = 1,
    time_limit: float | None = None,
    seed: int = 0,
) -> Limit:
    """Change a Keras model in place, so that `fit` and `train_on_batch` stay within `budget`.

    Call it before or after `compile`. What the input pipeline holds counts.

    Args:
        model: A Keras 3 model on the TensorFlow backend.
        budget: Bytes, a size such as "8GiB", a share of the plain peak such as "50%", "min", or
            "auto" for what is free.
        reserve: Room for other tensors that you hold, over all local replicas.
        verbose: 0 prints nothing, 1 the plan for the largest batch so far, and 2 every plan.
        time_limit, seed: For the planner. The limit is in seconds.

    Returns:
        The limit, which has the latest plan and can be removed. You need not keep it.

    Raises:
        BudgetError: From `fit`, if no plan fits. No weight has changed.
        UnsupportedError: For `jit_compile=True`, for an op that cannot be sized, and for training
            the model under a `GradientTape` of your own, outside `function`.

    Example:
        >>> limit = remate.tensorflow.limit_memory(model, "8GiB")
        >>> model.fit(x, y)
    """
    check_backend()
    if not isinstance(model, keras.Model):
        raise TypeError(f"model must be a Keras 3 model, not {type(model).__name__}")
    reserved = None if reserve is None else 0 if reserve == 0 else _core.parse_size(reserve)
    planner = make_planner(budget, verbose, time_limit, seed)
    with uninterrupted():
        return Limit(model, planner, TapeGuard(model.name, budget), reserved, verbose)
