"""Replaces the model's own non-reentrant checkpoints with the plan, where that changes nothing."""

from collections.abc import Callable
from typing import Any

from remate import _core
from remate.torch._compat import modes, private
from remate.torch._tape.tape import Pass, Segment, Tape

_HOOKS: modes.Hooks = _core.pack_without_version, _core.unpack


def call(tape: Tape, owner: Pass, function: Callable[[], Any]) -> Any:
    """Makes a call that the model has put inside a non-reentrant `torch.utils.checkpoint`."""
    engine = tape.engine
    engine.must_record = True
    if not engine.survey.has_running_state:
        engine.loop.planner.note_checkpoints()
        # The checkpoint's exit pops our hooks. It has saved nothing, so it recomputes nothing.
        modes.pop_saved_hooks()
        modes.push_saved_hooks(_HOOKS)
        return function()
    # A checkpoint may update running statistics again in backward, so this one has to stay.
    marks, first = vars(modes.top_saved_hooks(True)[0]), private.next_backward_number()
    if "remate" not in marks:
        marks["remate"] = Segment(range(first, first), tape.made_bytes)
        owner.segments.append(marks["remate"])
    result, segment = function(), marks["remate"]
    segment.nodes = range(segment.nodes.start, private.next_backward_number())
    segment.made_bytes = tape.made_bytes - segment.bytes_before
    return result
