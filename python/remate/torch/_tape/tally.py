"""Measures code that can be neither planned nor probed alone, while it runs for real."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from remate import _core
from remate.torch._compat import modes
from remate.torch._tape.apart import Shield
from remate.torch._tape.cleanup import Cleanup
from remate.torch._tape.tape import Tape

if TYPE_CHECKING:
    from remate.torch._tape.engine import TapeEngine


class Tally:
    """Counts the memory and time of a thread's ops from `start` to `stop`, workspace included."""

    def __init__(self, engine: TapeEngine, device: torch.device) -> None:
        self._tape = Tape(engine, device)
        self._owner = self._tape.add_pass()
        recorder = engine.recorder(self._tape, "", self._owner)
        self._mode = modes.Calling(recorder.tally)
        self.count = recorder.count
        """Makes and counts one ATen call and its inputs, for callers that do not use `start`."""
        self._shield, self._undo = Shield(), Cleanup()
        self.peak_bytes = self.left_bytes = self.input_bytes = 0
        self.seconds = 0.0

    @property
    def hazards(self) -> _core.Hazards:
        return self._tape.hazards

    def start(self, *, is_exact: bool = True) -> None:
        """With `is_exact`, calls that a mode would round differently run apart, uncounted."""
        self._undo.enter_context(modes.compiles_nothing(must=False))
        if is_exact:
            modes.FUNCTION_MODES.insert(self._shield)
        modes.DISPATCH_MODES.insert(self._mode)

    def stop(self) -> None:
        self._undo.close()
        modes.FUNCTION_MODES.remove(self._shield)
        modes.DISPATCH_MODES.remove(self._mode)
        with modes.suspended():
            self.input_bytes = self._tape.holdings().batch
            self._tape.forget_past()
            held = self._tape.holdings()
        self.peak_bytes, self.left_bytes = self._owner.peak_bytes, held.outputs
        self.seconds = self._tape.seconds
