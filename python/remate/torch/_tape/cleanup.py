"""A stack of things to undo, which survives Ctrl-C."""

import functools
from collections.abc import Callable
from typing import Any


class Cleanup:
    """Like ExitStack, but it keeps an interrupted callback, so each must be safe to run twice."""

    def __init__(self) -> None:
        self._steps: list[Callable[[], Any]] = []

    def callback(self, function: Callable[..., Any], *args: Any) -> None:
        self._steps.append(functools.partial(function, *args))

    def enter_context(self, manager: Any) -> Any:
        self.callback(manager.__exit__, None, None, None)
        try:
            return manager.__enter__()
        except BaseException:
            self._steps.pop()
            raise

    def close(self) -> None:
        while self._steps:
            try:
                self._steps[-1]()
            except Exception:  # a failed callback would only fail again
                self._steps.pop()
                raise
            self._steps.pop()
