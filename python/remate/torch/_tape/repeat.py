"""Runs a recorded call again, with the same result and no other effect."""

from collections.abc import Callable, Collection, Container
from typing import Any

import torch

from remate._errors import UnsupportedError
from remate.torch import _ops
from remate.torch._compat import kernels, private
from remate.torch._layout import Layout
from remate.torch._tape.cells import Call, Cell, View, calls_behind, map_arguments, tensors_among


def changed_input(call: Call) -> UnsupportedError:
    return UnsupportedError(
        f"Remate must run {call.kind} in {call.layer or 'the model'} again for backward, but a "
        "weight or input of it was modified by an inplace operation after the forward pass: make "
        "that change after backward, or make it to a clone()"
    )


def is_intact(cell: Cell) -> bool:
    return cell.storage is not None and not (cell.watch and cell.watch.has_changed)


def held_storage(cell: Cell, reader: Call) -> torch.UntypedStorage:
    if cell.storage is None or not is_intact(cell):
        raise changed_input(reader)
    if not cell.is_at_hand:
        raise UnsupportedError(
            f"Remate must run {reader.kind} in {reader.layer or 'the model'} again, but the "
            "storage of one of its weights has been freed"
        )
    return cell.storage


def _invoke(call: Call, arguments: list[Any]) -> Any:
    if call.random is None:
        return call.invoke(arguments)
    generator, then = call.random
    now = generator.get_state()
    try:
        generator.set_state(then.get_state())
        return call.invoke(arguments)
    finally:
        generator.set_state(now)


def repeat(
    call: Call, storage_of: Callable[[Cell, Call], torch.UntypedStorage], dying: Container[Cell]
) -> dict[Cell, torch.UntypedStorage]:
    """It writes over an input only if that is `dying`. Call it below autograd."""
    storages = {cell: storage_of(cell, call) for cell in call.inputs}
    for cell in call.writes:
        if cell not in dying:
            storages[cell] = storages[cell].clone()

    def tensor(argument: View | Layout) -> torch.Tensor:
        if isinstance(argument, Layout):
            return _ops.filled(argument, 1)
        return argument.place.on(storages[argument.cell])

    arguments = map_arguments(View | Layout, tensor, call.arguments)
    results = tensors_among(kernels.call_under(call.settings, _invoke, call, arguments))
    made = [(new(), storages[old]) for old, new in call.writes.items()]
    made += [(cell(), results[at].untyped_storage()) for at, cell in call.outputs.items()]
    return {cell: storage for cell, storage in made if cell and cell.producer is call}


def remake(cells: Collection[Cell]) -> dict[Cell, torch.UntypedStorage]:
    """Makes them from what the tape holds, without a plan. The tape gets nothing more to hold."""
    calls = calls_behind(cells, lambda cell: cell.storage is not None)
    last_reader = {cell: call for call in calls for cell in call.inputs if cell not in cells}
    made: dict[Cell, torch.UntypedStorage] = {}

    def storage_of(cell: Cell, reader: Call) -> torch.UntypedStorage:
        return made[cell] if cell in made else held_storage(cell, reader)

    with private.below_autograd():
        for call in calls:
            dying = [cell for cell in call.inputs if cell in made and last_reader.get(cell) is call]
            made.update(repeat(call, storage_of, dying))
            for cell in dying + [c for c in call.made if c not in last_reader and c not in cells]:
                del made[cell]
    return made
