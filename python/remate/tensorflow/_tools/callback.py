"""Logs memory and time while `model.fit` runs."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from remate import _core
from remate.tensorflow._limit import _variables
from remate.tensorflow._measure import recorder
from remate.tensorflow._memory.snapshot import bytes_of


class MemoryLogger(keras.callbacks.Callback):  # type: ignore[misc]
    """Logs a step's peak memory and the mean step time, with or without a budget.

    Args:
        every: The training steps between two entries, which are kept in `history`.
        log_dir: A folder in which to write them for TensorBoard.
        verbose: 0 prints nothing.

    Raises:
        ValueError: If `every` is not a positive integer.

    Example:
        >>> model.fit(data, callbacks=[remate.tensorflow.MemoryLogger(every=2)])
    """

    def __init__(
        self, every: int = 100, log_dir: str | os.PathLike[str] | None = None, verbose: int = 1
    ) -> None:
        super().__init__()
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"every must be a whole number of steps, 1 or more, not {every!r}")
        self.history: list[dict[str, float]] = []
        """A dict of `step`, `peak_bytes` and `step_seconds` for each entry."""
        self._every, self._log_dir, self._verbose = every, log_dir, verbose
        self._writer: Any = None
        self._steps = 0
        self._is_first = True
        self._seconds: list[float] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self._is_first = True
        if self._log_dir is not None:
            self._writer = tf.summary.create_file_writer(os.fspath(self._log_dir))

    def on_train_end(self, logs: Any = None) -> None:
        if self._writer is not None:
            self._writer.close()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # Only this one call is wrapped, so that an error in the step leaves no profiler running.
        original = self.model.train_function

        def watched(batches: Any) -> Any:
            self.model.train_function = original
            return self._watch(lambda: original(batches))

        self.model.train_function = watched

    def _watch(self, train: Callable[[], Any]) -> Any:
        count = self.model.steps_per_execution
        is_due = (self._steps + count) // self._every > self._steps // self._every
        results: list[Any] = []
        if is_due:
            held = bytes_of(_variables(self.model))
            measured = recorder.measure(lambda: results.append(train()))
            # Reading the allocator slows a step, so the unmeasured steps' times are preferred.
            seconds = statistics.fmean(self._seconds or [measured.seconds]) / count
            self._log(self._steps + count, held + measured.added_bytes, seconds)
            self._seconds.clear()
        else:
            start = time.perf_counter()
            results.append(train())
            tf.test.experimental.sync_devices()
            if not self._is_first:  # the first step also traces and plans
                self._seconds.append(time.perf_counter() - start)
        self._steps += count
        self._is_first = False
        return results[0]

    def _log(self, step: int, peak_bytes: int, seconds: float) -> None:
        figures = {"peak_bytes": peak_bytes, "step_seconds": seconds}
        self.history.append({"step": step, **figures})
        if self._verbose:
            peak = _core.format_bytes(peak_bytes)
            print(f"\nRemate: step {step}, peak {peak}, {seconds * 1e3:.1f} ms a step", flush=True)
        if self._writer is None:
            return
        # tf.summary.scalar would need the tensorboard package.
        summary = tf.compat.v1.Summary()
        for name, value in figures.items():
            summary.value.add(tag=f"remate/{name}", simple_value=value)
        with self._writer.as_default():
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)
        self._writer.flush()
