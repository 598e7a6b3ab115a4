"""Puts each ATen call on the tape, and decides whether it is safe to repeat."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from remate.torch import _ops
from remate.torch._compat import kernels, private
from remate.torch._layout import Layout
from remate.torch._memory import devices
from remate.torch._tape.cells import Call, Place, View, map_arguments, tensors_among
from remate.torch._tape.costs import Costs
from remate.torch._tape.storages import Entry
from remate.torch._tape.tape import FunctionUse, Pass, Tape

_MOST_SITES = 1_000_000


@dataclass
class Experience:
    """What ops were seen to do. A site is one call of an op in one layer."""

    met_sites: set[int] = field(default_factory=set)
    suspect_sites: set[int] = field(default_factory=set)
    """Their tensors have changed unseen, so they are checked in every step."""
    untrusted_ops: set[Any] = field(default_factory=set)
    """They did more than their schemas and tags say."""

    def needs_check(self, site: int) -> bool:
        if site in self.met_sites:
            return site in self.suspect_sites
        if len(self.met_sites) > _MOST_SITES:
            self.met_sites.clear()
        self.met_sites.add(site)
        return True


@dataclass
class Layer:
    """A module call that is under way."""

    name: str
    calls: int = 0


def parts_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [part for tensor in tensors for part in _ops.dense_parts(tensor)]


def note_writes(tape: Tape, op: Any, args: Any, kwargs: Any) -> None:
    """For a call that is about to run off this tape."""
    if not _ops.only_views(op):
        effects = _ops.effects_of(op, args, kwargs)
        entries = map(tape.storages.find, parts_of(effects.writes + effects.statistics))
        for entry in dict.fromkeys(filter(None, entries)):
            if not tape.storages.has_changed_unseen(entry):
                tape.storages.split(entry)


class Recorder:
    def __init__(self, tape: Tape, owner: Pass, costs: Costs, experience: Experience) -> None:
        self.tape, self._owner = tape, owner
        self.layers = [Layer("loss")]
        self._storages, self._costs, self._experience = tape.storages, costs, experience
        self._first_node = private.next_backward_number()

    @property
    def owner(self) -> Pass:
        if self._owner.is_finished:  # backward was called inside forward
            self._owner = self.tape.add_pass()
        return self._owner

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        self._storages.advance()
        number = private.next_backward_number() - 1
        if number >= self._first_node or private.is_in_custom_function():
            self.owner.layers.setdefault(number, self.layers[-1].name)
        if op is torch.ops.aten.lift_fresh.default:
            self._adopt(args[0])
        elif not _ops.only_views(op):
            return self._record(op, args, kwargs)
        for part in _ops.dense_parts(args[0]):
            self._storages.meet(part, self.owner)  # the view has yet to share its base's version
        return op(*args, **kwargs)

    def count(self, op: Any, args: Any, kwargs: Any) -> Any:
        """For a call that has nothing to do with the tape, but takes memory during the step."""
        self._storages.advance()
        if _ops.only_views(op):
            return op(*args, **kwargs)
        note_writes(self.tape, op, args, kwargs)
        given = set(map(private.storage_id, parts_of(tensors_among(args, [*kwargs.values()]))))
        level = self._storages.level
        result, cost = self._costs.run(op, args, kwargs, self.tape, is_pure=False)
        for part in parts_of(tensors_among(result)):
            if private.storage_id(part) not in given and not self._storages.find(part):
                self._storages.add(part.untyped_storage(), self.owner, 0).is_unrelated = True
        self._note_level(level, cost.workspace)
        return result

    def _adopt(self, tensor: torch.Tensor) -> None:
        """It was made from Python's or NumPy's data, and NumPy may go on writing to it."""
        if _ops.is_plain(tensor) and not self._storages.find(tensor):
            storage = tensor.untyped_storage()
            self._storages.add(storage, self.owner, 0).is_changing = not storage.resizable()

    def _entries(self, tensors: Sequence[torch.Tensor]) -> list[Entry]:
        owner = self.owner
        return list(dict.fromkeys(self._storages.meet(part, owner) for part in parts_of(tensors)))

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        storages, tape, layer = self._storages, self.tape, self.layers[-1]
        layer.calls += 1
        site = hash((layer.name, layer.calls, op))
        is_checked = self._experience.needs_check(site)
        tape.mark = hash((tape.mark, op))

        tensors = tensors_among(args, [*kwargs.values()])
        effects = _ops.effects_of(op, args, kwargs)
        entries = self._entries(tensors)
        written, statistics = self._entries(effects.writes), self._entries(effects.statistics)
        is_filler = _ops.is_aten(op) and _ops.kind_of(op) in _ops.FILLERS
        read = [] if is_filler else [each for each in entries if each not in written + statistics]
        self._prepare_inputs(op, tensors, entries, read)
        call = None
        if self._may_repeat(op, tensors, effects, read, written):
            call = self._describe(op, args, kwargs, effects, [*read, *written])

        level = storages.level
        overwritten = self._overwrite(written, statistics)
        checked = [each for each in read if not each.is_weight] if is_checked else []
        for entry in checked:
            storages.take_digest(entry, site)
        generator = devices.generator(tape.device)
        state = generator.get_state() if is_checked and call and not effects.draws else None
        is_pure = call is not None and not (effects.draws or written or statistics or is_checked)
        result, cost = self._costs.run(op, args, kwargs, tape, is_pure=is_pure)

        changes = [storages.has_changed_unseen(entry) for entry in checked]
        if any(changes) or (state is not None and not torch.equal(state, generator.get_state())):
            self._experience.untrusted_ops.add(op)
            call = None
        results = tensors_among(result)
        outputs = self._add_outputs(results)
        has_grown = [storages.note_growth(entry) for entry in written]
        self._note_level(level, cost.workspace)
        if call and not any(has_grown) and self._may_remake(op, results):
            call.seconds, call.workspace = cost.seconds, cost.workspace
            if is_filler:
                fill = functools.partial(_ops.filled, Layout.of(result), _ops.FILLERS[call.kind])
                call.function, call.arguments, call.keywords = fill, [], []
            self._connect(call, outputs, dict(zip(overwritten, written, strict=True)))
        for entry in (*outputs.values(), *written):
            entry.is_blank = _ops.rule_of(op).only_allocates
            if is_checked and not entry.is_weight:
                storages.take_digest(entry, site)
            storages.loosen(entry)
        return result

    def _prepare_inputs(
        self, op: Any, tensors: list[torch.Tensor], entries: list[Entry], read: list[Entry]
    ) -> None:
        storages = self._storages
        for entry in entries:
            storages.has_changed_unseen(entry)
        # A mask that sets a result's size must come out the same, even from a GPU's kernels.
        selects = _ops.is_aten(op) and private.has_dynamic_shape(op)
        masks = self._entries([each for each in tensors if selects and each.dtype == torch.bool])
        for entry in read:
            if entry.is_blank or entry in masks:  # a kernel out of sight has filled a blank one
                storages.pin(entry)

    def _may_repeat(
        self,
        op: Any,
        tensors: list[torch.Tensor],
        effects: _ops.Effects,
        read: list[Entry],
        written: list[Entry],
    ) -> bool:
        """Another library's op may do anything, so it runs once."""
        return (
            _ops.is_aten(op)
            and op not in self._experience.untrusted_ops
            and not effects.has_own_random_state
            and all(map(_ops.is_plain, tensors))
            and not any(entry.is_changing for entry in read)
            and all(entry.cell.producer is not None for entry in written)
        )

    def _may_remake(self, op: Any, results: list[torch.Tensor]) -> bool:
        awaits_kernel = _ops.rule_of(op).only_allocates and private.is_in_custom_function()
        is_plain = all(map(_ops.is_plain, results))
        return is_plain and not awaits_kernel and not _ops.is_decision(op, results)

    def _describe(
        self, op: Any, args: Any, kwargs: Any, effects: _ops.Effects, inputs: list[Entry]
    ) -> Call:
        def argument(tensor: torch.Tensor) -> View | Layout:
            if any(tensor is each for each in effects.statistics):
                return Layout.of(tensor)
            entry = self._storages.find(tensor)
            assert entry is not None
            return View(entry.cell, Place.of(tensor))

        call = Call(
            number=self._storages.clock,
            kind=_ops.kind_of(op),
            function=op,
            arguments=map_arguments(torch.Tensor, argument, [*args, *kwargs.values()]),
            keywords=list(kwargs),
            layer=self.layers[-1].name,
            segment=self.tape.segment,
            settings=kernels.settings(),
            inputs=[entry.cell for entry in inputs],
            claims=[entry.cell.readers.take() for entry in inputs],
            made_bytes=sum(each.nbytes for each in effects.statistics),
        )
        if effects.draws:
            tensors = tensors_among(args)
            device = kwargs.get("device") or (tensors[0].device if tensors else "cpu")
            generator = effects.generator or devices.generator(device)
            call.random = generator, generator.clone_state()
            if self.owner.undo:
                self.owner.undo.before_draw(*call.random)
        return call

    def _overwrite(self, written: list[Entry], statistics: list[Entry]) -> list[Any]:
        """Returns the cells that the written storages had."""
        storages, undo, earlier = self._storages, self.owner.undo, []
        for number, entry in enumerate(dict.fromkeys(written + statistics)):
            if undo:
                undo.before_write(entry, storages)
            earlier.append(storages.split(entry, hash((self.tape.mark, -2 - number))))
        return earlier[: len(written)]

    def _add_outputs(self, results: list[torch.Tensor]) -> dict[int, Entry]:
        outputs = {}
        for position, tensor in enumerate(results):
            for part in _ops.dense_parts(tensor):
                if not self._storages.find(part):
                    mark = hash((self.tape.mark, position))
                    outputs[position] = self._storages.add(part.untyped_storage(), self.owner, mark)
        return outputs

    def _connect(self, call: Call, outputs: dict[int, Entry], writes: dict[Any, Entry]) -> None:
        call.outputs = {at: weakref.ref(entry.cell) for at, entry in outputs.items()}
        call.writes = {old: weakref.ref(entry.cell) for old, entry in writes.items()}
        for entry in (*outputs.values(), *writes.values()):
            entry.cell.producer = call
            call.made_bytes += entry.cell.bytes

    def _note_level(self, level_before: int, workspace: int) -> None:
        level, owner = self._storages.level, self.owner
        owner.levels.append((self._storages.clock, level + workspace))
        owner.peak_bytes = max(owner.peak_bytes, level + workspace + self._storages.kept.bytes)
        if private.is_in_custom_function():
            number = private.next_backward_number() - 1
            use = owner.functions.setdefault(number, FunctionUse(level_before))
            use.peak_bytes = max(use.peak_bytes, level + workspace - use.level_before)
            use.made_bytes += max(0, level - level_before)
