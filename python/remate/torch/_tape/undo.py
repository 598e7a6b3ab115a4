"""What a forward pass changes besides its outputs, so that a refusal can change nothing."""

import torch

from remate.torch._compat import private
from remate.torch._memory import devices
from remate.torch._tape.cells import Cell
from remate.torch._tape.storages import Entry, Storages


class Undo:
    def __init__(self, device: torch.device) -> None:
        generators = (torch.default_generator, devices.generator(device))
        self._states = {
            private.generator_id(each): (each, each.clone_state()) for each in generators
        }
        self._tables: dict[int, tuple[dict[str, object], dict[str, object]]] = {}
        self._copies: dict[torch.UntypedStorage, Cell] = {}

    def before_call(self, module: torch.nn.Module) -> None:
        table = private.buffer_table(module)
        if table and id(table) not in self._tables:
            self._tables[id(table)] = table, dict(table)

    def before_draw(self, generator: torch.Generator, state: torch.Generator) -> None:
        self._states.setdefault(private.generator_id(generator), (generator, state))

    def before_write(self, entry: Entry, storages: Storages) -> None:
        if entry.is_buffer and entry.storage not in self._copies:
            storages.make_room(entry.cell.bytes)
            copy = self._copies[entry.storage] = Cell(entry.cell.bytes, entry.storage.clone())
            storages.pinned.add(copy, copy.bytes)

    def apply(self) -> None:
        for storage, copy in self._copies.items():
            assert copy.storage is not None
            storage.copy_(copy.storage)
        for table, then in self._tables.values():
            table.update(then)
        for generator, state in self._states.values():
            generator.set_state(state.get_state())
