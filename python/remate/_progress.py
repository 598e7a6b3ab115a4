"""Says on standard error what a long call is doing."""

import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, Self, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_QUIET_SECONDS, _SECONDS_BETWEEN_LINES = 3, 5


class _Thread(threading.local):
    outermost: object = None


_thread = _Thread()


class Progress:
    """A context in which a line is printed every few seconds. A quick call prints none.

    If several are nested on a thread, only the outermost prints.
    """

    def __init__(self, stage: str) -> None:
        self.stage = stage
        self._is_over = threading.Event()
        self._reporter = threading.Thread(
            target=self._report, args=(time.monotonic(),), daemon=True
        )

    def _report(self, start: float) -> None:
        wait = _QUIET_SECONDS
        while not self._is_over.wait(wait):
            line = f"Remate: {self.stage} ({time.monotonic() - start:.0f} s)"
            print(line, file=sys.stderr, flush=True)
            wait = _SECONDS_BETWEEN_LINES

    def __enter__(self) -> Self:
        if _thread.outermost is None:
            self._reporter.start()
            _thread.outermost = self
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        if _thread.outermost is self:
            _thread.outermost = None
            self._reporter.join()


def showing(stage: str) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Makes a decorator that runs a function inside `Progress(stage)`."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def shown(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with Progress(stage):
                return function(*args, **kwargs)

        return shown

    return decorate
