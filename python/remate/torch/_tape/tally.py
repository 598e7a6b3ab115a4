"""Measures code that cannot be planned or run apart, while it runs for real."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from remate.torch._compat import modes
from remate.torch._tape.apart import Shield
from remate.torch._tape.cleanup import Cleanup
from remate.torch._tape.tape import Tape

if TYPE_CHECKING:
    from remate.torch._tape.engine import TapeEngine


class Tally:
    """It counts what the thread's ops take from its start to its stop, workspace included."""

    def __init__(self, engine: TapeEngine, device: torch.device) -> None:
        self._tape = Tape(engine, device)
        self._owner = self._tape.add_pass()
        recorder = engine.recorder(self._tape, "", self._owner)
        self._mode = modes.Calling(recorder.tally)
        self.count = recorder.count
        """Makes one ATen call, in place of `start`. Its inputs count too."""
        self._shield, self._undo = Shield(), Cleanup()
        self.peak_bytes = self.left_bytes = self.input_bytes = 0
        self.seconds = 0.0

    def start(self, *, is_exact: bool = True) -> None:
        """Without `is_exact`, it counts every call, and a few are rounded differently."""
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
