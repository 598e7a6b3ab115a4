"""Keeps the measured costs of a tape's calls and autograd nodes, in memory and on disk."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from remate import _probing
from remate.torch import _ops
from remate.torch._compat import private
from remate.torch._layout import Layout
from remate.torch._memory import devices
from remate.torch._tape.tape import Tape

_MOST_ENTRIES = 50_000
_LARGEST_GUESS = 2**44  # above any device, and within what a graph may hold


class Gradient(NamedTuple):
    layout: Layout
    bytes: int
    storage: int
    """The position of the first tensor with this storage, among the node's inputs and outputs."""
    lazy_steps: int = 0
    """How many of conjugation and negation are pending. A reader applies each to a copy."""


class Cost(NamedTuple):
    """The time and memory that one run of an autograd node takes."""

    seconds: float
    peak_bytes: int
    """The most that the node allocates at once, its outputs included."""
    workspace: int = 0
    gradients: Sequence[Gradient | None] = ()
    guess: int = 0
    """Extra workspace to allow for a node that has not been measured yet."""
    key: Hashable = None
    """The key under which a guessed node's cost is to be kept, once it is measured."""
    is_erratic: bool = False
    """Whether a custom backward made a call whose workspace can grow as its input shrinks."""


# The most elements that these ops make, which their first input's size does not bound.
_ELEMENTS_FROM_DATA: dict[str, Callable[[torch.Tensor], Any]] = {
    "repeat_interleave": lambda repeats: repeats.sum(),
    "bincount": lambda numbers: numbers.max() + 1,
    "nonzero": lambda mask: mask.numel() * mask.dim(),
}


def guess_output_bytes(op: Any, args: Any, kwargs: Any, input_bytes: int) -> int:
    def on_meta(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
        return torch.device("meta") if isinstance(value, torch.device) else None

    count = _ELEMENTS_FROM_DATA.get(_ops.kind_of(op)) if _ops.has_dynamic_shape(op) else None
    if count and args[0].numel():
        return 8 * int(count(args[0]))
    if _ops.is_aten(op):
        kinds = torch.Tensor, torch.device, torch.Generator
        try:
            positional, named = private.tree_map_only(kinds, on_meta, (args, kwargs or {}))
            named |= {"device": torch.device("meta")} if private.takes_device(op) else {}
            result = op(*positional, **named)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            pass  # the output's size depends on data, or the call is invalid
        else:
            return sum(each.untyped_storage().nbytes() for each in _ops.tensors_among(result))
    return 8 * input_bytes


def _stored(cost: Cost) -> list[Any]:
    def stored(gradient: Gradient) -> list[Any]:
        layout = gradient.layout
        names = str(layout.dtype).removeprefix("torch."), str(layout.device)
        return [layout.shape, layout.strides, *names, *gradient[1:]]

    return [*cost[:3], [each and stored(each) for each in cost.gradients]]


def _restored(seconds: float, peak: int, workspace: int, gradients: list[Any]) -> Cost:
    def restored(shape: Any, strides: Any, dtype: str, device: str, *rest: Any) -> Gradient:
        layout = Layout(tuple(shape), tuple(strides), getattr(torch, dtype), torch.device(device))
        return Gradient(layout, *rest)

    return Cost(seconds, peak, workspace, [each and restored(*each) for each in gradients])


class Costs:
    """The costs of autograd's nodes. The core has those of ATen calls, and both go to disk here."""

    def __init__(self, *, is_real: bool = True) -> None:
        """`is_real` is False in a dry run, whose costs must stay out of the disk cache."""
        self._is_real = is_real
        self._observed: dict[Hashable, Cost] = {}
        """Costs seen in a real backward. Other libraries' code may change, so none is stored."""
        self._largest: dict[Hashable, tuple[int, tuple[int, ...]]] = {}
        self._known: dict[Hashable, Cost] = {}
        self._used: dict[Hashable, Cost] = {}
        self._found: dict[str, Any] = {}
        self._workspace_shares: dict[str, float] = {}

    def find(self, key: Hashable) -> Cost | None:
        if key in self._observed:
            return self._observed[key]
        cost = self._known.get(key)
        if cost is None and (stored := self._found.get("nodes", {}).get(repr(key))):
            cost = self._known[key] = _restored(*stored)
        if cost is not None:
            self._used[key] = cost
        return cost

    def remember(self, key: Hashable, cost: Cost, name: str, touched_bytes: int) -> Cost:
        self._known[key] = self._used[key] = cost
        share = cost.workspace / max(1, touched_bytes)
        self._workspace_shares[name] = max(share, self._workspace_shares.get(name, 0))
        return cost

    def observe(self, key: Hashable, cost: Cost, kind: Hashable, sizes: tuple[int, ...]) -> None:
        """A `key` of None keeps the cost only as a guess for the next run."""
        if key is not None:
            earlier = self._observed.get(key, cost)
            self._observed[key] = max(earlier, cost, key=lambda each: each.workspace)
        self._largest[kind] = max(self._largest.get(kind, (0, ())), (cost.workspace, sizes))

    def guess_workspace(self, kind: Hashable, sizes: tuple[int, ...]) -> int | None:
        """Scales the workspace of a like node by the square of the most that any tensor has grown.

        The total size would not do, since a large weight hides how much the batch has grown.
        """
        if kind not in self._largest or len(sizes) != len(self._largest[kind][1]):
            return None
        workspace, earlier = self._largest[kind]
        growths = (now / max(1, then) for now, then in zip(sizes, earlier, strict=True))
        return min(int(workspace * max([1, *growths]) ** 2), _LARGEST_GUESS)

    def guess_peak(self, name: str, input_bytes: int, output_bytes: int) -> int:
        share = self._workspace_shares.get(name, 2)
        return output_bytes + int(share * (input_bytes + output_bytes))

    @staticmethod
    def _entry(tape: Tape) -> tuple[str, list[str]]:
        """Names the cache entry. A loose name is safe, since each cost in it has an exact key."""
        step = tape.engine.survey.signature, tape.batch_shapes
        return devices.kernel_setting(tape.device), ["tape", repr(step)]

    def load(self, tape: Tape) -> None:
        self._found = _probing.recall(*self._entry(tape)) if self._is_real else {}
        tape.engine.experience.add_costs(self._found.get("calls", []))

    def store(self, tape: Tape) -> None:
        if not self._is_real:
            return
        used, self._used = self._used, {}
        nodes = {repr(key): _stored(cost) for key, cost in used.items()}
        calls, found = tape.costs(), self._found
        stored_calls = {key for key, *_ in found.get("calls", [])}
        if (
            nodes.keys() - found.get("nodes", {}).keys()
            or {key for key, *_ in calls} - stored_calls
        ):
            self._found = {"calls": calls, "nodes": nodes}
            _probing.remember(*self._entry(tape), self._found)
        if len(self._known) > _MOST_ENTRIES:
            self._known.clear()
        if len(self._observed) > _MOST_ENTRIES:
            self._observed.clear()
