"""What a forward pass changes besides its outputs, so that a refusal can change nothing.

The core keeps a copy of each buffer that is written to.
"""

import torch

from remate.torch._compat import private
from remate.torch._memory import devices


class Undo:
    def __init__(self, device: torch.device) -> None:
        generators = (torch.default_generator, devices.generator(device))
        self._states = {
            private.generator_id(each): (each, each.clone_state()) for each in generators
        }
        self._tables: dict[int, tuple[dict[str, object], dict[str, object]]] = {}

    def before_call(self, module: torch.nn.Module) -> None:
        table = private.buffer_table(module)
        if table and id(table) not in self._tables:
            self._tables[id(table)] = table, dict(table)

    def before_draw(self, generator: torch.Generator, state: torch.Generator) -> None:
        self._states.setdefault(private.generator_id(generator), (generator, state))

    def apply(self) -> None:
        for table, then in self._tables.values():
            table.update(then)
        for generator, state in self._states.values():
            generator.set_state(state.get_state())
