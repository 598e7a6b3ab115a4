"""The public names and signatures of a module, as lines of text."""

import inspect
import re
from pathlib import Path

# Only Remate makes the other classes' instances.
CONSTRUCTED = {"BudgetError", "MemoryLogger"}


def _parameters(function):
    if hasattr(function, "__nb_signature__"):
        scope = {}
        header = function.__nb_signature__[0][0]
        defaults = function.__nb_signature__[0][2] or ()
        header = re.sub(r"\\=?(\d+)", lambda found: repr(defaults[int(found[1])]), header)
        exec(f"from __future__ import annotations\n{header}: pass", scope)
        function = scope[function.__name__]
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
    ]
    text = str(inspect.Signature(parameters))
    return re.sub(r"<function (\w+) at 0x\w+>", r"\1", text)


def _class_lines(name, kind):
    yield name + (_parameters(kind) if name in CONSTRUCTED else "")
    members = {**vars(kind), **dict.fromkeys(getattr(kind, "__dataclass_fields__", ()))}
    for member in sorted(members):
        if member == "__call__" or not (member.startswith("_") or member.endswith("__")):
            value = getattr(kind, member, None)
            yield f"{name}.{member}" + (_parameters(value) if callable(value) else "")


def surface_of(module):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if isinstance(value, type):
            yield from _class_lines(name, value)
        else:
            yield name + _parameters(value)


def assert_is_as_released(module):
    """Programs rely on each pinned line. Add new ones, and change one only to extend it."""
    pinned = Path(__file__).with_name("released") / f"{module.__name__}.txt"
    assert list(surface_of(module)) == pinned.read_text().splitlines()
