"""Begins, continues and ends the chains of one limit. The core says when and how finely."""

import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from remate import _core
from remate.torch._compat import modes, private
from remate.torch._memory import devices
from remate.torch._tape.rows import deferred, expression, loss, rules
from remate.torch._tape.rows.deferred import Chain, Deferred
from remate.torch._tape.rows.expression import Call, Kind, Rows, Weight

CALLS = {*rules.PRODUCTS, functional.cross_entropy}
"""The functions that may begin a chain."""
_MAKING = Kind.PRODUCT, Kind.ELEMENTWISE


@dataclass(frozen=True)
class Widths:
    model: int
    """The width of the rows that pass from layer to layer."""
    heads: frozenset[int]
    """The widths that logits may have."""

    @staticmethod
    def of(modules: Sequence[nn.Module], weights: Sequence[torch.Tensor]) -> "Widths":
        matrices = (e for e in weights if not nn.parameter.is_lazy(e) and e.dim() == 2)
        words = [each.num_embeddings for each in modules if isinstance(each, nn.Embedding)]
        last = [each.out_features for each in modules if isinstance(each, nn.Linear)][-1:]
        width = max((min(each.shape) for each in matrices), default=1)
        return Widths(width, frozenset([*sorted(words)[-1:], *last]))


def _wide_bytes(tensor: torch.Tensor) -> int:
    """The tensor's size in float32 at least, which is the type that a loss is computed in."""
    return tensor.numel() * max(4, tensor.element_size())


class Splitter:
    def __init__(self, is_exact: bool, thread: Any) -> None:
        """`thread.recorder` is the calling thread's active recorder, if any."""
        self.is_exact, self._thread = is_exact, thread
        self.rule = _core.TileRule()
        self.widths = Widths(1, frozenset())
        self.saved_bytes = 0
        """The bytes that tiling the loss saves, compared with the plain step."""
        self.dropped_bytes = 0
        """The memory needed to recompute the outputs that this step has dropped."""
        self.read_bytes = 0
        """The bytes of dropped outputs that were read again, and still held as this step began."""
        self._chains: weakref.WeakSet[Chain] = weakref.WeakSet()
        self._read: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._source: tuple[weakref.ref[torch.Tensor], int, weakref.ref[Rows]] | None = None
        self._readable: weakref.WeakSet[Chain] = weakref.WeakSet()
        self.is_splitting = False
        """Whether any step has begun a chain or tiled a loss."""
        self.keeps_outputs = False
        self._is_stopped = False
        """Whether chains are off, because the user's code needs their tensors whole."""

    def open_step(self, widths: Widths, budget: int, resident_bytes: int) -> None:
        self.widths, self.saved_bytes, self.dropped_bytes = widths, 0, 0
        self.read_bytes = sum(each.nbytes() for each in self._read)
        self._readable.clear()
        self.rule.open_step(budget, resident_bytes, widths.model)

    def _recorder(self) -> _core.Recorder | None:
        """The active recorder, or None if calls here are unplanned or may rerun off the tape."""
        recorder, hooks = self._thread.recorder, modes.saved_hooks()
        if recorder is None or hooks is None or hooks[1] is not _core.unpack:
            return None
        tape = recorder.tape
        is_forward = torch.is_grad_enabled() and not private.is_in_custom_function()
        is_ours = tape.engine.splitter is self and tape.is_recording and not tape.is_sharded
        return recorder if is_ours and is_forward and not modes.is_in_backward() else None

    def is_wide(self, rows: Rows) -> bool:
        return bool(self.rule.is_wide(rows.layout.size(-1)))

    def tiles_for(self, targets: Sequence[Rows]) -> int:
        if self.is_exact or any(each.is_attached or self.is_wide(each) for each in targets):
            return 1
        members = expression.behind(targets, expression.has_value)
        return 1 if any(each.cut for each in targets) else self._count_tiles(members)

    def _count_tiles(self, members: Sequence[Rows]) -> int:
        return max(self._count_for(each.layout) for each in members)

    def _count_for(self, layout: torch.Tensor) -> int:
        is_head = layout.size(-1) in self.widths.heads
        size = _wide_bytes(layout) if is_head else layout.nbytes
        return self.rule.count_tiles(rules.row_count(layout), layout.size(-1), size, is_head)

    def _gains_by_tiles(self, layout: torch.Tensor, operands: Sequence[torch.Tensor]) -> bool:
        count = self._count_for(layout)
        if layout.size(-1) not in self.widths.heads:
            return count > 1
        learning = sum(e.nbytes for e in operands if e.is_leaf and e.requires_grad)
        return _core.head_gains_by_tiles(count, layout.nbytes, _wide_bytes(layout), learning)

    def _may_begin(self, _rows: Any = None, weight: Any = None, *_: Any) -> bool:
        """A quick test of the weight's width, since every linear layer passes through here."""
        if type(weight) not in (nn.Parameter, torch.Tensor) or not weight.dim():
            return False
        width = weight.size(0)
        return width in self.widths.heads if self.is_exact else self.rule.is_wide(width)

    def begin_chain(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Tries to split one of CALLS on ordinary tensors. None means: run it as written."""
        if function is functional.linear and not self._may_begin(*args):
            return None
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        if not all(map(rules.is_usual, tensors)) or (recorder := self._recorder()) is None:
            return None
        if function is functional.cross_entropy:
            request = loss.Request.of(args, kwargs)
            return request and self._end_at_tensor(recorder, request)
        if len(args) <= rules.PRODUCTS[function][1] or len(tensors) < 2:
            return None
        call = Call.of(Kind.PRODUCT, function, args, kwargs)
        with modes.suspended():
            layout = rules.product_layout(call, args)
        if layout is None or not self.rule.is_wide(layout.size(-1)):
            return None
        is_whole = self.is_exact or self._is_stopped or not self._gains_by_tiles(layout, tensors)
        if is_whole and not (
            layout.size(-1) in self.widths.heads
            and any(each.requires_grad for each in tensors)
            and self.rule.splits_loss(_wide_bytes(layout), recorder.tape.made_bytes)
        ):
            return None
        recorder.tape.engine.must_record = self.is_splitting = True
        chain, given = Chain(self, is_whole), args[rules.PRODUCTS[function][0]]
        self._chains.add(chain)
        source = self._copy_of(given.detach() if is_whole else given)
        rows = Rows(call, [source if e is given else Weight(e) for e in tensors], layout)
        if not is_whole:
            return deferred.defer(chain, rows, tensors)
        value = function(*args)
        rows.value, rows.is_attached, rows.history = (
            value.detach(),
            True,
            deferred.history_of(value),
        )
        return chain.add(deferred.stand_for(rows, rows.history), rows)

    def _copy_of(self, tensor: torch.Tensor) -> Rows:
        """Copies a chain's input, since the user's code may write to it before the chain runs."""
        known = self._source
        is_known = known and known[0]() is tensor and known[1] == private.version(tensor)
        rows = known[2]() if known and is_known else None
        if rows is None or tensor.grad_fn is None:  # a batch may be refilled through NumPy
            rows = Rows.source(tensor.clone())
            self._source = weakref.ref(tensor), private.version(tensor), weakref.ref(rows)
        return rows

    def continue_chain(self, function: Any, args: Any, kwargs: Any) -> Any:
        members = [each for each in args if isinstance(each, Deferred)]
        chain, recorder = members[0].chain, self._recorder()
        if recorder is None or any(
            each.whole is not None
            or each.chain.has_escaped
            or each.chain.is_sealed
            or (each.rows.is_attached and each.rows.history is None)
            or (each.chain is not chain and (each.chain.is_exact or each.chain.owner is not self))
            for each in members
        ):
            return None
        if function is functional.cross_entropy:
            request = loss.Request.of(args, kwargs)
            return request and self._end_at_chain(recorder, request)
        if not chain.is_exact and not any(
            self.is_wide(rows) for each in members for rows in each.chain.living()
        ):
            return None  # no wide tensor is left, so deferring would save nothing
        if not chain.is_exact and (calls := rules.columns_of(function, args, kwargs)):
            return self._defer_columns(members[0], calls)
        step = rules.step_of(function, args, kwargs, chain.is_exact)
        if step is None or (chain.is_exact and self._is_stopped):
            return None
        call, layout = step
        if layout is members[0].rows.layout:
            return members[0]
        for other in {each.chain for each in members} - {chain}:
            chain.absorb(other)
        tensors = [args[at] for at in call.slots]
        operands = [each.rows if isinstance(each, Deferred) else Weight(each) for each in tensors]
        return deferred.defer(chain, Rows(call, operands, layout), tensors)

    def _defer_columns(self, tensor: Deferred, calls: Sequence[Call]) -> Any:
        with modes.suspended():
            parts = [Rows(call, [tensor.rows], call(tensor.rows.layout)) for call in calls]
        if tensor.rows.cut or not self.is_wide(parts[0]):
            return None
        return tuple(deferred.defer(tensor.chain, each, [tensor]) for each in parts)

    def _tiling(
        self, request: loss.Request, logits: torch.Tensor, steps: list[Rows]
    ) -> loss.Tiling:
        count, width = rules.row_count(logits), logits.size(-1)
        row_bytes = width * max([4, logits.itemsize, *(each.layout.itemsize for each in steps)])
        rows = _core.rows_in_a_loss_tile(
            count, row_bytes, devices.is_for_gpu(request.target.device)
        )
        calls = tuple(each.call for each in steps if each.call)
        return loss.Tiling(calls, request.call, rows, rows * row_bytes)

    def _note_loss(self, recorder: _core.Recorder, logits: torch.Tensor, held_bytes: int) -> None:
        recorder.tape.engine.must_record = self.is_splitting = True
        self.saved_bytes = max(self.saved_bytes, 3 * logits.nbytes - held_bytes)

    def _end_at_tensor(self, recorder: _core.Recorder, request: loss.Request) -> Any:
        logits = request.logits
        is_worth_it = self.rule.splits_loss(_wide_bytes(logits), recorder.tape.made_bytes)
        if not is_worth_it or not logits.is_contiguous():
            return None
        tiling = self._tiling(request, logits, [])
        if tiling.rows >= len(logits):
            return None
        self._note_loss(recorder, logits, logits.nbytes)
        own = logits.clone()  # PyTorch lets the caller write to the logits before backward
        losses = loss.exact_losses(recorder, tiling, own, request.target, None)[-1]
        return request.reduce(losses, None)

    def _end_at_chain(self, recorder: _core.Recorder, request: loss.Request) -> Any:
        last, chain = request.logits.rows, request.logits.chain
        if not chain.is_exact:
            count = self._count_tiles(expression.behind([last], expression.has_value))
            self._note_loss(recorder, last.layout, last.layout.nbytes)
            return request.reduce(loss.inexact_losses(request, count), last.cut)
        root, *steps = expression.behind([last], lambda each: each.is_attached)
        living, tiling = chain.living(), self._tiling(request, root.layout, steps)
        rounds_alike = devices.is_for_gpu(request.target.device) or _core.fills_vectors(
            root.layout.numel(), tiling.rows * root.layout.size(-1), torch.get_num_threads()
        )
        has_tanh = any(each.function in rules.TANH for each in tiling.steps)
        # A branch cannot be tiled, since gradients must add up in the order of the user's calls.
        has_branch = any(not each.is_attached and each not in steps for each in living)
        if root.value is None or has_branch or (has_tanh and (last.cut or not rounds_alike)):
            del living
            (logits,) = deferred.filled(request.logits)
            return self._end_at_tensor(recorder, replace(request, logits=logits))
        self._note_loss(recorder, last.layout, root.layout.nbytes)
        logits, root.is_lent = deferred.in_place_of(root.history, root.value).flatten(0, -2), True
        *places, losses = loss.exact_losses(recorder, tiling, logits, *request.targets(last.cut))
        for rows, place in zip(steps, places, strict=False):
            if rows in living:
                part = rows.cut.kept_part(place) if rows.cut else place
                chain.attach(rows, part.view(rows.layout.shape))
        return request.reduce(losses, last.cut)

    @property
    def open_chains(self) -> list[Chain]:
        return [each for each in self._chains if not each.is_sealed and each.living()]

    def seal(self) -> None:
        """Ends all chains before backward, dropping unread tensors that are cheap to remake."""
        with modes.without_subclasses(), torch.enable_grad():
            for chain in self.open_chains:
                self._seal(chain)

    def _seal(self, chain: Chain) -> None:
        living = chain.living()
        members = expression.behind(living, lambda _: False)
        weights = [each for rows in members for each in rows.operands if isinstance(each, Weight)]
        copied_bytes = sum(each.tensor.nbytes for each in weights if not each.is_frozen)
        sizes = sorted(e.layout.nbytes for e in members if e.call and e.call.kind in _MAKING)
        if chain.has_escaped:  # its values exist already, and are counted
            chain.is_sealed = True
            self._readable.add(chain)
        elif self.keeps_outputs or 2 * copied_bytes > sizes[-1]:
            deferred.filled(*living.values())
        else:
            chain.is_sealed = True
            for weight in weights:
                weight.outlast_update()
            for rows in members:
                rows.value = None if rows.call else rows.value
            if chain.is_exact:
                self._readable.add(chain)
                is_cast = any(each.call and each.call.autocast for each in members)
                casts = [each.tensor.nbytes for each in weights if is_cast]
                self.dropped_bytes += sum(sizes[-2:]) + sum(casts)

    def stop_chains(self) -> None:
        self._is_stopped = True

    def note_read(self, chain: Chain, values: Sequence[torch.Tensor]) -> None:
        self._is_stopped |= chain.has_escaped and any(not e.is_attached for e in chain.living())
        if not chain.is_sealed:
            return
        self._read |= {each.untyped_storage() for each in values}
        if not self.keeps_outputs and (chain not in self._readable or modes.is_in_backward()):
            self.keeps_outputs = True
            warnings.warn(
                "Logits that Remate had dropped were read where the plan had no room for them, "
                "which may have gone over the budget. Later steps keep them.",
                RuntimeWarning,
                stacklevel=1,
            )
