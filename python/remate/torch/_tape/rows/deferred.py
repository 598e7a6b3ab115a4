"""A tensor whose values are computed only if something reads them. It then becomes ordinary."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from remate._errors import UnsupportedError
from remate.torch import _ops
from remate.torch._compat import distributed, modes, private
from remate.torch._tape.rows import expression
from remate.torch._tape.rows.expression import Call, Kind, Rows, Weight

_PROPERTIES = "shape dtype device ndim layout nbytes itemsize requires_grad is_cuda is_cpu is_meta"
_METHODS = "size dim numel nelement element_size is_floating_point is_complex is_contiguous __len__"
_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
}
_NODE = torch.Tensor.grad_fn.__get__  # type: ignore[union-attr]
_OWN_ATTRIBUTES = "chain", "rows", "whole"
_BYPASSED = "remate bypassed"


class Owner(Protocol):
    def continue_chain(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Defers a call and returns its result, or None if it needs its operands' values."""

    def tiles_for(self, targets: Sequence[Rows]) -> int:
        """Returns the number of tiles in which to compute the targets, where 1 means whole."""

    def is_wide(self, rows: Rows) -> bool: ...

    def stop_chains(self) -> None: ...

    def note_read(self, chain: Chain, values: Sequence[torch.Tensor]) -> None: ...


class Chain:
    """The deferred tensors of one chain. Some may be views of others, so they are made together."""

    def __init__(self, owner: Owner, is_exact: bool) -> None:
        self.owner, self.is_exact = owner, is_exact
        self.is_sealed = False
        """Whether a backward has begun, which closes the chain to further calls."""
        self.has_escaped = False
        """Whether a member was read where it could not become ordinary, as in a custom Function."""
        self.members: dict[Rows, weakref.ref[Deferred]] = {}

    def living(self) -> dict[Rows, Deferred]:
        pairs = ((rows, each()) for rows, each in self.members.items())
        return {rows: tensor for rows, tensor in pairs if tensor is not None}

    def add(self, tensor: Deferred, rows: Rows) -> Deferred:
        tensor.chain, tensor.rows, tensor.whole = self, rows, None
        self.members[rows] = weakref.ref(tensor)
        return tensor

    def absorb(self, other: Chain) -> None:
        for rows, tensor in other.living().items():
            self.add(tensor, rows)

    def replace(self, tensor: Deferred, other: torch.Tensor) -> torch.Tensor:
        """Turns `tensor` into `other` in place. If PyTorch refuses, `tensor` forwards to it."""
        rows = tensor.rows
        del self.members[rows]
        is_swapped = _swap(tensor, other) or _swap(tensor, other.view_as(other))
        if not is_swapped:
            tensor.whole = other
        result = tensor if is_swapped else other
        if rows.is_bypassed and result.grad_fn is not None:
            result.grad_fn.metadata[_BYPASSED] = self.owner  # type: ignore[index]
        return result

    def attach(self, rows: Rows, history: torch.Tensor) -> None:
        """Gives a member the autograd node of `history`, from a tiled loss, for later readers."""
        tensor = self.living()[rows]
        rows.is_attached, rows.is_bypassed, rows.history = True, True, history
        del self.members[rows]
        _swap(tensor, stand_for(rows, history))
        self.add(tensor, rows)

    def copy_of(self, tensor: Deferred) -> torch.Tensor:
        """Clones a member inside a custom Function, like DDP's, which gives the copy its node."""
        if tensor.whole is not None or self.has_escaped or self.is_sealed:
            return _numbers_of(tensor).clone()
        call = Call.of(Kind.ELEMENTWISE, torch.clone, [tensor], {})
        with modes.suspended():
            rows = Rows(call, [tensor.rows], call(tensor.rows.layout), is_attached=True)
        return self.add(_blank(rows, call.device), rows)

    def fill(self, wanted: Deferred) -> None:
        living = self.living()
        if not self.is_exact and not self.has_escaped and not self.owner.is_wide(wanted.rows):
            living = {rows: each for rows, each in living.items() if not self.owner.is_wide(rows)}
        bases = [*dict.fromkeys(rows.base for rows in living)]
        count = 1 if self.has_escaped else self.owner.tiles_for(bases)

        def make(rows: Rows, operands: list[torch.Tensor]) -> torch.Tensor:
            value = self._value_in_place(rows, operands, living.get(rows))
            return self.replace(living[rows], value) if rows in living else value

        with _as_in_forward():
            tiled = (
                dict(zip(bases, expression.by_tiles(bases, count), strict=True))
                if count > 1
                else {}
            )
            for rows, value in tiled.items():
                rows.value = value.view(rows.layout.shape)
            self.owner.note_read(self, expression.evaluate([*living], make))
        for rows in tiled:  # the user's code may write to these values
            rows.value = None

    def _value_in_place(
        self, rows: Rows, operands: list[torch.Tensor], tensor: Deferred | None
    ) -> torch.Tensor:
        if not rows.is_attached:
            return expression.whole(rows, operands)
        with torch.no_grad():
            value = expression.whole(rows, operands)
        if tensor is not None and (self.has_escaped or rows.history is None):
            # A custom Function gave the tensor its autograd node, or may have replaced that.
            return in_place_of(tensor, value)
        if tensor is None or rows.is_bypassed:
            return in_place_of(rows.history, value)
        # Reuse the node, so that a hook added after the loss still sees the loss's gradient.
        assert rows.history is not None
        with modes.suspended():
            rows.history.data = value
        return rows.history

    def escape(self) -> None:
        """Computes the members without autograd, for code that already holds their nodes."""
        self.has_escaped, living = True, [*self.living()]
        with torch.no_grad():
            values = [each.detach() for each in expression.evaluate(living, expression.whole)]
        self.owner.note_read(self, values)
        for rows, value in zip(living, values, strict=True):
            rows.value, rows.is_attached, rows.is_lent = value, True, False


@contextlib.contextmanager
def _as_in_forward() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _swap(tensor: Deferred, other: torch.Tensor) -> bool:
    users = {name: each for name, each in vars(tensor).items() if name not in _OWN_ATTRIBUTES}
    try:
        torch.utils.swap_tensors(tensor, other)
    except RuntimeError:
        return False
    vars(tensor).update(users)
    return True


def check_gradient_exists(node: Any) -> None:
    """Raises if tiles have bypassed the autograd node, so that no gradient will reach it."""
    if node is not None and (owner := node.metadata.get(_BYPASSED)):
        owner.stop_chains()
        raise UnsupportedError(
            "this tensor has no gradient of its own, since Remate ran the calls after it by tiles: "
            "add the hook before those calls, or run the step again, as they will now run whole"
        )


class Deferred(torch.Tensor):
    chain: Chain
    rows: Rows
    whole: torch.Tensor | None
    """The real tensor behind this one, if the two could not be swapped."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with modes.without_subclasses():
            if func in _METADATA or (func == _NODE and distributed.is_called_by_wrapper()):
                return func(*args, **kwargs)
            if func is torch.Tensor.clone and not kwargs and private.is_in_custom_function():
                return args[0].chain.copy_of(args[0])
            first = next((each for each in args if isinstance(each, Deferred)), None)
            result = None if first is None else first.chain.owner.continue_chain(func, args, kwargs)
        if result is not None:
            return result
        args, kwargs = filled(args, kwargs)
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with modes.without_subclasses():
            args, kwargs = private.tree_map_only(Deferred, _numbers_of, (args, kwargs or {}))
        return func(*args, **kwargs)


def _numbers_of(tensor: Deferred) -> torch.Tensor:
    if tensor.whole is not None:
        return tensor.whole
    if not tensor.chain.has_escaped or tensor.rows.value is None:
        tensor.chain.escape()
    assert tensor.rows.value is not None
    return tensor.rows.value


def _filled(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, Deferred) and tensor.whole is None:
        if private.is_in_custom_function() and not torch.is_inference_mode_enabled():
            return _numbers_of(tensor)
        tensor.chain.fill(tensor)
    is_left = isinstance(tensor, Deferred) and tensor.whole is not None
    return tensor.whole if is_left else tensor  # type: ignore[attr-defined]


def is_among(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(isinstance(each, Deferred) for each in _ops.tensors_among(args, [*kwargs.values()]))


def filled(*arguments: Any) -> tuple[Any, ...]:
    """Returns the arguments with ordinary tensors in place of deferred ones."""
    with modes.without_subclasses():
        return private.tree_map_only(Deferred, _filled, arguments)  # type: ignore[no-any-return]


def _blank(rows: Rows, device: torch.device) -> Deferred:
    return private.dataless(Deferred, rows.layout, device)  # type: ignore[no-any-return]


def hollow(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Returns a tensor of this shape whose storage has a single element."""
    with modes.suspended():
        return torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)


class _PassOn(torch.autograd.Function):
    """Makes a tensor that passes its gradient on, unchanged, to another of the same shape."""

    @classmethod
    def run(cls, history: torch.Tensor | None, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        return cls.apply(history, make)  # type: ignore[no-any-return]

    @staticmethod
    def forward(ctx: Any, _history: torch.Tensor | None, make: Callable[[], torch.Tensor]) -> Any:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        return gradient, None


def in_place_of(history: torch.Tensor | None, value: torch.Tensor) -> torch.Tensor:
    return _PassOn.run(history, value.detach)


def history_of(tensor: torch.Tensor) -> torch.Tensor:
    return _PassOn.run(tensor, lambda: hollow(tensor.shape, tensor.dtype, tensor.device))


def stand_for(rows: Rows, history: torch.Tensor) -> Any:
    return _PassOn.run(history, lambda: _blank(rows, history.device))


class _Pending(torch.autograd.Function):
    """The autograd node of a deferred call. It gets a gradient only after `Chain.escape`."""

    @staticmethod
    def forward(ctx: Any, rows: Rows, call: Call, *_tensors: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call, ctx.operands = call, rows.operands
        return _blank(rows, call.device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        def leaf(operand: Rows | Weight, is_wanted: bool) -> torch.Tensor:
            if isinstance(operand, Weight):
                return operand.read().detach().requires_grad_(is_wanted)
            with torch.no_grad():
                (value,) = expression.evaluate([operand], expression.whole)
            return value.detach().requires_grad_(is_wanted)

        wanted = ctx.needs_input_grad[2:]
        if gradient is None:
            return None, None, *(None for _ in wanted)
        leaves, is_recorded = [*map(leaf, ctx.operands, wanted)], torch.is_grad_enabled()
        with torch.enable_grad():
            result = ctx.call(*leaves)
        learning = [each for each in leaves if each.requires_grad]
        found = iter(torch.autograd.grad(result, learning, gradient, create_graph=is_recorded))
        return None, None, *(next(found) if is_wanted else None for is_wanted in wanted)


def defer(chain: Chain, rows: Rows, tensors: Sequence[torch.Tensor]) -> Deferred:
    """Defers `rows.call`. `tensors` are its operands, as the user's code has them."""
    return chain.add(_Pending.apply(rows, rows.call, *tensors), rows)
