"""Profiles any call in eager mode, with no tracing."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from remate import _core
from remate._errors import UnsupportedError
from remate.torch._compat import private
from remate.torch._measure.stopwatch import Stopwatch


class _Observer(private.TorchDispatchMode):
    """Passes each op that computes through the stopwatch, and notes its kind and layer."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.ops: list[tuple[str, str]] = []
        self.layers = [""]
        self._stopwatch = stopwatch

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view or op.namespace in ("prim", "profiler"):
            return op(*args, **(kwargs or {}))
        self.ops.append((op.overloadpacket.__name__, self.layers[-1]))
        result = self._stopwatch.call(op, *args, **(kwargs or {}))
        self._stopwatch.mark()  # the time until the next op is mostly this mode's own
        return result


@contextlib.contextmanager
def _following_layers(model: torch.nn.Module, layers: list[str]) -> Iterator[None]:
    names = {module: name for name, module in model.named_modules()}

    def enter(module: torch.nn.Module, _: Any) -> None:
        layers.append(names.get(module, layers[-1]))

    def leave(*_: Any) -> None:
        layers.pop()

    # Global hooks, since a layer's own would turn off the transformer layers' fast path.
    hooks = torch.nn.modules.module
    with hooks.register_module_forward_pre_hook(enter), hooks.register_module_forward_hook(leave):
        yield


def inference_records(
    model: torch.nn.Module,
    call: Callable[[], object],
    stopwatch: Stopwatch,
    held_bytes: int,
    *,
    steps: int,
    warmup: int,
) -> list[_core.OpRecord]:
    """Profiles `call` op by op. `model` only gives the layers their names."""
    observer = _Observer(stopwatch)
    sequences = set()

    def run() -> None:
        observer.ops = []
        with observer:
            call()
        sequences.add(tuple(observer.ops))

    with torch.no_grad(), _following_layers(model, observer.layers):
        for _ in range(1 + warmup):
            run()
        sequences.clear()  # a first call may build what later ones reuse
        runs = [stopwatch.time(run)[::2] for _ in range(steps)]
        uses = stopwatch.weigh(run)
    if len(sequences) > 1:
        raise UnsupportedError(
            "the function runs other ops on each call, so they have no mean time"
        )
    return [
        _core.OpRecord(
            name=f"{layer}/{kind}_{number}".lstrip("/"),
            kind=kind,
            layer=layer,
            phase="forward",
            seconds=[seconds[number] for seconds in runs],
            output_bytes=use.kept_bytes,
            workspace=use.workspace,
            memory_bytes=max(0, held_bytes + use.top_bytes),
        )
        for number, ((kind, layer), use) in enumerate(zip(observer.ops, uses, strict=True))
    ]
