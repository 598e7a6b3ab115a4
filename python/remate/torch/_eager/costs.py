"""The time and memory of ATen calls and autograd nodes, measured when each is first met."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from remate._probing import assume_probe
from remate.torch._compat import private
from remate.torch._eager.tape import Call, View, map_arguments
from remate.torch._layout import Layout
from remate.torch._measure import meter
from remate.torch._memory import devices

_MOST_ENTRIES = 200_000
# Python nodes that hand their gradients on as they are. What their hooks hold is counted apart.
_PASS_THROUGH = ("BackwardHookFunction", "RegisterPostBackwardFunction", "_DDPSink")


class Gradient(NamedTuple):
    layout: Layout
    bytes: int
    storage: int
    """Its number among the storages of the node's inputs, and then of its outputs."""


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    """Outputs included."""
    workspace: int = 0
    gradients: Sequence[Gradient | None] = ()


def _describe(argument: Any) -> Hashable:
    if isinstance(argument, View):
        return argument.layout
    if isinstance(argument, list):
        return tuple(map(_describe, argument))
    is_data = isinstance(argument, float | torch.Generator)
    return type(argument).__name__ if is_data else argument


def results_of(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else (result,)


def _timed(
    device: torch.device, function: Callable[[], Any], *, may_repeat: bool = True
) -> tuple[Any, float, int]:
    # On a GPU the first run loads the kernel, and may try out algorithms in whatever is free.
    if device.type == "cuda" and may_repeat:
        function()
    return meter.where_readable(device, functools.partial(meter.run_alone, device, function))


def _output_bytes(call: Call, input_bytes: int) -> int:
    def on_meta(view: View) -> torch.Tensor:
        return replace(view.layout, device=torch.device("meta")).empty()

    arguments = map_arguments(View, on_meta, call.arguments)
    arguments = map_arguments(torch.device, lambda _: torch.device("meta"), arguments)
    try:
        results = results_of(call.invoke(map_arguments(torch.Generator, lambda _: None, arguments)))
    except (RuntimeError, NotImplementedError):  # the size depends on data, as that of indices does
        return 8 * input_bytes
    return sum(each.nbytes for each in results if isinstance(each, torch.Tensor))


_contiguous = functools.lru_cache(4096)(Layout.contiguous)


def _wanted_from(node: Any, device: torch.device) -> list[Layout | None]:
    return [
        following and _contiguous(*private.input_shapes(following)[at], device)
        for following, at in node.next_functions
    ]


class Costs:
    def __init__(self) -> None:
        self._known: dict[Hashable, Cost] = {}
        self._workspace_shares: dict[Hashable, float] = {}
        self._assumed: set[str] = set()

    def _remember(self, key: Hashable, cost: Cost) -> Cost:
        if len(self._known) > _MOST_ENTRIES:
            self._known.clear()
        self._known[key] = cost
        return cost

    def _guess_peak(self, kind: Hashable, input_bytes: int, output_bytes: int) -> int:
        share = self._workspace_shares.get(kind, 2)
        return output_bytes + int(share * (input_bytes + output_bytes))

    def _learn_share(self, kind: Hashable, touched_bytes: int, workspace: int) -> None:
        share = workspace / max(1, touched_bytes)
        self._workspace_shares[kind] = max(share, self._workspace_shares.get(kind, 0))

    def run_call(
        self,
        call: Call,
        run: Callable[[], Any],
        device: torch.device,
        make_room: Callable[[int], None] | None,
    ) -> Any:
        """Run it for real, and fill in its time and workspace."""
        key = call.function, _describe(call.arguments)
        input_bytes = sum(cell.bytes for cell in call.inputs)
        cost = self._known.get(key)
        if make_room and cost and not private.has_dynamic_shape(call.function):
            make_room(cost.peak_bytes)
        elif make_room:
            make_room(
                self._guess_peak(call.function, input_bytes, _output_bytes(call, input_bytes))
            )
        if cost:
            result = run()
        else:
            has_effect = call.writes or call.statistics or call.random
            is_pure = not has_effect and call.function.namespace == "aten"  # type: ignore[attr-defined]
            result, seconds, peak = _timed(device, run, may_repeat=is_pure)
            tensors = [each for each in results_of(result) if isinstance(each, torch.Tensor)]
            made = 0 if call.writes else sum(each.untyped_storage().nbytes() for each in tensors)
            cost = self._remember(key, Cost(seconds, peak, max(0, peak - made)))
            self._learn_share(call.function, input_bytes + made, cost.workspace)
        call.seconds, call.workspace = cost.seconds, cost.workspace
        return result

    def of_node(
        self,
        node: Any,
        given: Sequence[View | None],
        saved: Sequence[View],
        device: torch.device,
        make_room: Callable[[int], None],
    ) -> Cost:
        """Runs it on zeros, unless that is the user's code. Its hooks do not fire."""
        name, wanted = node.name(), _wanted_from(node, device)
        if private.is_python_node(node):
            return self._assume(name, given, saved, wanted, "it is Python code")
        key = name, *(_describe([*each]) for each in (given, saved, wanted))
        if key not in self._known:
            views = [view for view in (*given, *saved) if view is not None]
            input_bytes = sum(view.layout.bytes for view in views)
            output_bytes = sum(layout.bytes for layout in wanted if layout)
            borrowed = sum(view.layout.bytes for view in saved if is_at_hand(view))
            make_room(input_bytes - borrowed + self._guess_peak(name, input_bytes, output_bytes))
            try:
                cost = _probe_node(node, given, saved, wanted, device)
            except (RuntimeError, IndexError) as error:
                cost = self._assume(name, given, saved, wanted, error)
            self._learn_share(name, input_bytes + output_bytes, cost.workspace)
            self._remember(key, cost)
        return self._known[key]

    def _assume(
        self,
        name: str,
        given: Sequence[View | None],
        saved: Sequence[View],
        wanted: Sequence[Layout | None],
        reason: object,
    ) -> Cost:
        if name.startswith(_PASS_THROUGH) and len(given) == len(wanted):
            pairs = enumerate(zip(given, wanted, strict=True))
            same = [
                Gradient(view.layout, 0, at) if view and asked else None
                for at, (view, asked) in pairs
            ]
            return Cost(0, 0, 0, same)
        gradients = [
            Gradient(layout, layout.bytes, len(given) + at) if layout else None
            for at, layout in enumerate(wanted)
        ]
        made = sum(layout.bytes for layout in wanted if layout)
        touched = made + sum(view.layout.bytes for view in (*given, *saved) if view is not None)
        if name not in self._assumed:
            self._assumed.add(name)
            assume_probe(name, touched, reason)
        return Cost(0, made + touched, touched, gradients)


def is_at_hand(view: View) -> bool:
    """FSDP empties the storage of a weight that it has gathered."""
    return view.cell.storage is not None and view.cell.storage.nbytes() >= view.cell.bytes


def _zeros(view: View) -> torch.Tensor:
    layout = view.layout
    count = layout.bytes // layout.dtype.itemsize
    flat = torch.zeros(count, dtype=layout.dtype, device=layout.device)
    return flat.as_strided(layout.shape, layout.strides)


stand_ins: dict[View, torch.Tensor] = {}
"""What a node that is being measured unpacks."""


def _as_engine_would(node: Any, inputs: list[Any], wanted: Sequence[Layout | None]) -> list[Any]:
    with private.below_autograd():
        pairs = zip(results_of(node(*inputs)), wanted, strict=True)
        return [
            None
            if raw is None or layout is None
            else raw.sum_to_size(layout.shape).to(layout.dtype)
            for raw, layout in pairs
        ]


def _probe_node(
    node: Any,
    given: Sequence[View | None],
    saved: Sequence[View],
    wanted: Sequence[Layout | None],
    device: torch.device,
) -> Cost:
    inputs = [None if view is None else _zeros(view) for view in given]
    own = {view: view.on(view.cell.storage) if is_at_hand(view) else _zeros(view) for view in saved}
    stand_ins.update(own)
    try:
        with devices.forked_random_state(device):
            run = functools.partial(_as_engine_would, node, inputs, wanted)
            outputs, seconds, peak = _timed(device, run)
    finally:
        for view in own:
            del stand_ins[view]

    numbers: dict[int, int] = {}
    for number, tensor in enumerate(inputs + outputs):
        if tensor is not None:
            numbers.setdefault(private.storage_id(tensor), number)
    gradients = [
        None
        if tensor is None
        else Gradient(
            Layout.of(tensor),
            tensor.untyped_storage().nbytes(),
            numbers[private.storage_id(tensor)],
        )
        for tensor in outputs
    ]
    made = {each.storage: each.bytes for each in gradients if each and each.storage >= len(inputs)}
    return Cost(seconds, peak, max(0, peak - sum(made.values())), gradients)
