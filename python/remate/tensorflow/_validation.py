"""Plans the validation of a `fit` ahead of time, so that a refusal comes before any update."""

import contextlib
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from remate._errors import BudgetError, UnsupportedError
from remate.tensorflow._compat import fitting
from remate.tensorflow._memory.pipeline import Pipeline
from remate.tensorflow._planned import PlannedFunction
from remate.tensorflow._trace.arguments import flatten_call


def plan_validation(planned: PlannedFunction, pipeline: Pipeline) -> None:
    """Raises BudgetError if a batch that can be foreseen does not fit."""
    if (largest := pipeline.largest_batch()) is not None:
        # Shapes are not enough where sizes are in the data, as they are for text.
        with contextlib.suppress(UnsupportedError):
            planned._prepare(None, (largest,), {})
            return
    _plan_each(planned, map(fitting.with_nones, pipeline.preview()))


def _size_of(tensor: Any) -> int:
    """Counts elements, or for text the characters of a batch that is padded to its longest row."""
    width = tf.reduce_max(tf.strings.length(tensor)) if tensor.dtype == tf.string else 1
    return int(tensor.shape.num_elements()) * max(1, int(width))


def _plan_each(planned: PlannedFunction, batches: Iterable[Any]) -> None:
    """After a refusal it tries only larger batches, so that the error's budget suits them all."""
    worst: BudgetError | None = None
    refused_size = -1
    for batch in batches:
        size = sum(map(_size_of, flatten_call((batch,), {}, None).tensors))
        try:
            if size > refused_size:
                planned._prepare(None, (batch,), {})
        except BudgetError as error:
            refused_size = size
            if worst is None or error.smallest_budget > worst.smallest_budget:
                worst = error.with_traceback(None)  # the traceback would keep the batch
        del batch  # before the next one is made
    if worst is not None:
        raise worst
