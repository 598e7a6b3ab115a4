"""The calls behind a deferred tensor. All its dimensions but the last count as rows."""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from remate._errors import UnsupportedError
from remate.torch._compat import private
from remate.torch._tape.digest import digest_of

_numbers = itertools.count()


class Kind(enum.Enum):
    PRODUCT = enum.auto()
    ELEMENTWISE = enum.auto()
    RESHAPE = enum.auto()
    """A reshape keeps every row, in order."""
    CUT = enum.auto()
    """A cut leaves some rows out, as a shift by one token does."""


def autocast_type(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


@dataclass(frozen=True)
class Call:
    """A deferred call without its tensors, so that autograd's graph can keep it at no cost."""

    kind: Kind
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    slots: tuple[int, ...]
    """The positions of the tensors among the arguments."""
    device: torch.device
    autocast: torch.dtype | None

    @staticmethod
    def of(kind: Kind, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        slots = tuple(at for at, each in enumerate(args) if isinstance(each, torch.Tensor))
        rest = tuple(None if at in slots else each for at, each in enumerate(args))
        device = args[slots[0]].device
        return Call(kind, function, rest, dict(kwargs), slots, device, autocast_type(device))

    def __call__(self, *tensors: torch.Tensor) -> torch.Tensor:
        args = list(self.args)
        for at, tensor in zip(self.slots, tensors, strict=True):
            args[at] = tensor
        with contextlib.ExitStack() as stack:
            if self.autocast != autocast_type(self.device):
                kind = self.device.type
                stack.enter_context(torch.autocast(kind, self.autocast, bool(self.autocast)))
            result: torch.Tensor = self.function(*args, **self.kwargs)
        return result

    def on_tile(self, kept: torch.Tensor | None, *tensors: torch.Tensor) -> torch.Tensor:
        """Makes the call on a 2-D tile. A cut zeroes the rows not `kept`, and drops none."""
        if self.kind is Kind.RESHAPE:
            return tensors[0].view_as(tensors[0])
        if self.kind is Kind.CUT:
            assert kept is not None
            return tensors[0].masked_fill(~kept[:, None], 0)
        return self(*tensors)


class Weight:
    """An operand that every row reads whole."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
        self.tensor = tensor.detach() if self.is_frozen else tensor
        self._version, self._digest = private.version(tensor), 0

    def outlast_update(self) -> None:
        if self.is_frozen:  # a write through `.data` leaves the version as it is
            self._digest = digest_of(self.tensor.untyped_storage())
        else:
            self.tensor = self.read().clone()
            self._version = private.version(self.tensor)

    def read(self) -> torch.Tensor:
        if private.version(self.tensor) != self._version or (
            self._digest and self._digest != digest_of(self.tensor.untyped_storage())
        ):
            raise UnsupportedError(
                "Remate had dropped this output to save memory, and cannot make it again, since "
                "a weight that it came from has been changed: read it before that change"
            )
        return self.tensor


@dataclass(eq=False)
class Rows:
    """A tensor in a chain: the result of `call`, or an existing tensor if `call` is None."""

    call: Call | None
    operands: list[Rows | Weight]
    layout: torch.Tensor
    """A meta tensor with the result's shape and type."""
    value: torch.Tensor | None = None
    is_attached: bool = False
    """Whether the tensor has its node in autograd's graph already, and lacks only its values."""
    history: torch.Tensor | None = None
    """A placeholder with no data of its own, which holds that node."""
    is_lent: bool = False
    """Whether a loss has saved `value` for backward, so that other readers must get a copy."""
    is_bypassed: bool = False
    """Whether later calls have run by tiles, so that their gradient skips this tensor."""
    number: int = field(default_factory=_numbers.__next__)

    @staticmethod
    def source(tensor: torch.Tensor) -> Rows:
        layout = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return Rows(None, [], layout, tensor)

    @property
    def parents(self) -> list[Rows]:
        return [each for each in self.operands if isinstance(each, Rows)]

    @property
    def base(self) -> Rows:
        """The tensor that this one may be a view of, through reshapes and cuts."""
        is_view = self.call and self.call.kind in (Kind.RESHAPE, Kind.CUT)
        return self.parents[0].base if is_view else self

    @property
    def cut(self) -> Rows | None:
        if self.call and self.call.kind is Kind.CUT:
            return self
        return next(filter(None, (each.cut for each in self.parents)), None)

    def kept_part(self, rows: torch.Tensor) -> torch.Tensor:
        """For a cut, returns a view of the `rows` that it keeps, with its input's dimensions."""
        assert self.call is not None
        return self.call(rows.view(*self.parents[0].layout.shape[:-1], -1))


def behind(targets: Iterable[Rows], is_given: Callable[[Rows], bool]) -> list[Rows]:
    """Lists the targets and their ancestors in call order, stopping at those that are given."""
    found, waiting = set(), list(targets)
    while waiting:
        if (rows := waiting.pop()) not in found:
            found.add(rows)
            waiting += [] if is_given(rows) else rows.parents
    return sorted(found, key=lambda each: each.number)


def has_value(rows: Rows) -> bool:
    return rows.value is not None


def evaluate(
    targets: Sequence[Rows], make: Callable[[Rows, list[torch.Tensor]], torch.Tensor]
) -> list[torch.Tensor]:
    """Computes the targets with `make`, and drops each other result after its last use.

    `make` gets no operands for a tensor that has a value already.
    """
    order = behind(targets, has_value)
    uses = Counter(each for rows in order if rows.value is None for each in rows.parents)
    uses.update(targets)
    values: dict[Rows, torch.Tensor] = {}

    def take(operand: Rows | Weight) -> torch.Tensor:
        if isinstance(operand, Weight):
            return operand.read()
        uses[operand] -= 1
        return values[operand] if uses[operand] else values.pop(operand)

    for rows in order:
        values[rows] = make(rows, [] if has_value(rows) else [*map(take, rows.operands)])
    return [values[each] for each in targets]


def whole(rows: Rows, operands: list[torch.Tensor]) -> torch.Tensor:
    if rows.value is not None:
        return rows.value.clone() if rows.is_lent else rows.value
    assert rows.call is not None
    return rows.call(*operands)


def by_tiles(
    targets: Sequence[Rows], count: int, kept: torch.Tensor | None = None
) -> list[torch.Tensor]:
    """Computes the targets by tiles with ordinary calls, which the plan may repeat one by one."""
    chain = behind(targets, has_value)
    for parent in (each for rows in chain if rows.value is None for each in rows.parents):
        parent.is_bypassed = parent.call is not None
    values = ((each, each.value) for each in chain)
    sources = {
        rows: (value.flatten(0, -2) if value.dim() > 1 else value).chunk(count)
        for rows, value in values
        if value is not None
    }
    count = len(next(iter(sources.values())))
    masks = [None] * count if kept is None else kept.chunk(count)

    def tiles_at(at: int) -> list[torch.Tensor]:
        def make(rows: Rows, operands: list[torch.Tensor]) -> torch.Tensor:
            if rows in sources:
                return sources[rows][at]
            assert rows.call is not None
            return rows.call.on_tile(masks[at], *operands)

        return evaluate(targets, make)

    was_cached = torch.is_autocast_cache_enabled()
    try:  # with a cached cast, the tiles' gradients for a weight would add up in half precision
        torch.set_autocast_cache_enabled(False)
        return [torch.cat(parts) for parts in zip(*map(tiles_at, range(count)), strict=True)]
    finally:
        torch.set_autocast_cache_enabled(was_cached)
