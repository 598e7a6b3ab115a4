"""Uses Dynamo to find a function's tensors and ops, and to notice when they change."""

import contextlib
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from remate._errors import UnsupportedError
from remate.torch._compat import compiler
from remate.torch._trace.region import InexactError, NotOneGraphError, Region, merged, tensors_among

RunRegion = Callable[[Region, Sequence[torch.Tensor]], Sequence[torch.Tensor]]

# The first captures have fixed sizes: a batch and a smaller last one. Symbols take longer to trace.
_EXACT_CAPTURES = 2
_MOST_SIZES = 512
_serial = itertools.count()


class _State(threading.local):
    is_running = False


state = _State()
"""Lets a limited module inside a planned call know that it is already covered."""


@contextlib.contextmanager
def running() -> Iterator[None]:
    was_running, state.is_running = state.is_running, True
    try:
        yield
    finally:
        state.is_running = was_running


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


class _Graph:
    """What Dynamo calls in place of a captured graph. It has a `Region` for each set of sizes."""

    def __init__(
        self, module: torch.fx.GraphModule, run_region: RunRegion, is_strict: bool
    ) -> None:
        self._module, self._is_strict = module, is_strict
        # Weak, because Dynamo's cache hides its references from the garbage collector.
        self._run_region = weakref.WeakMethod(run_region)
        self._regions: dict[tuple[Any, ...], Region] = {}

    def run(self, *arguments: Any) -> list[Any]:
        sizes = tuple(
            (each.shape, each.stride()) if isinstance(each, torch.Tensor) else each
            for each in arguments
            if not isinstance(each, torch.nn.Parameter)
        )
        key = sizes, compiler.unguarded_settings()
        region = self._regions.pop(key, None)
        region = region or Region.here(self._module, arguments, self._is_strict)
        self._regions[key] = region
        if len(self._regions) > _MOST_SIZES:
            del self._regions[next(iter(self._regions))]
        results = self._run_region()(region, tensors_among(arguments))  # type: ignore[misc]
        return merged(results, region.sizes_out)


class Intercepted:
    """Calls functions with their whole tensor computation handed to the method `run_region`.

    Dynamo checks on each call that shapes, modes and attributes are as they were traced, and
    replays the function's side effects on Python objects.

    A model may take another path, with other rounding, if it knows that it is being compiled. So
    it is not told, unless it has no graph otherwise and `is_exact` is off.

    With `is_strict`, a function whose trace might do anything other than eager mode raises
    NotOneGraphError before it has had an effect. Only a tool that keeps no results turns that off.
    """

    def __init__(
        self, run_region: RunRegion, *, is_exact: bool = True, is_strict: bool = True
    ) -> None:
        self._is_exact = is_exact
        settings = self._settings = compiler.Settings(is_strict)
        method, captures = weakref.WeakMethod(run_region), itertools.count(1)

        def backend(module: torch.fx.GraphModule) -> Callable[..., Any]:
            settings.any_size = next(captures) >= _EXACT_CAPTURES
            return _Graph(module, method(), is_strict).run  # type: ignore[arg-type]

        # Dynamo caches by code object and tracks sizes by name, so each instance gets its own.
        code = _call.__code__.replace(co_name=f"planned_{next(_serial)}")
        entry = types.FunctionType(code, globals())
        self._compiled = compiler.compile_whole(entry, backend, settings)

    def __call__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._settings.is_strict and (watcher := compiler.watcher()):
            raise InexactError(f"it runs under {watcher}")
        try:
            with running():
                return self._compiled(function, args, kwargs)
        except compiler.UnfaithfulError as error:
            raise InexactError(str(error)) from None
        except compiler.DYNAMO_ERRORS as error:
            if self._is_exact or self._settings.is_told:
                raise NotOneGraphError(f"Dynamo says: {error}") from error
        self._settings.is_told = True
        return self(function, args, kwargs)


def never_ran() -> UnsupportedError:
    return UnsupportedError(
        "the call ran outside Remate's plan, because torch.compile is turned off: "
        "unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE, and use the default compiler stance"
    )
