"""Writes a plan's instructions as a Python generator, which pauses where the caller takes over."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch

from remate._core import Instruction, InstructionKind, Program
from remate.torch import _device
from remate.torch._nodes import Node, Value

Runner = Callable[[Sequence[torch.Tensor]], Generator[Any, Any, list[torch.Tensor]]]


def _copy_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Views are rebuilt on the copy, so it keeps the strides and any gaps."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def generator_of(node: Node) -> torch.Generator:
    own: torch.Generator | None = node.kwargs.get("generator")
    return own or _device.generator((node.outputs + node.writes)[0].layout.device)


def _names(slots: Sequence[int]) -> str:
    return "".join(f"t{slot}, " for slot in slots)


class _Writer:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.scope: dict[str, Any] = {}
        self._nodes = nodes
        self._unset: set[int] = set()

    def _name(self, constant: Any) -> str:
        name = f"c{id(constant)}"
        self.scope[name] = constant
        return name

    def _render(self, argument: Any, slots: Iterator[int], cloned: Sequence[Value]) -> str:
        if isinstance(argument, Value):
            return f"t{next(slots)}" + (".clone()" if argument in cloned else "")
        if isinstance(argument, list | tuple):
            return f"[{', '.join(self._render(item, slots, cloned) for item in argument)}]"
        if argument is None or type(argument) in (int, bool):
            return repr(argument)
        return self._name(argument)

    def _run(self, step: Instruction, node: Node) -> list[str]:
        slots, cloned = iter(step.inputs), node.statistics if step.repeat else []
        arguments = [self._render(argument, slots, cloned) for argument in node.args]
        arguments += [
            f"**{{{key!r}: {self._render(argument, slots, cloned)}}}"
            for key, argument in node.kwargs.items()
        ]
        function = node.call
        if step.spent is not None:
            function, arguments = node.overwrite, [f"t{step.spent}", *arguments]
        call = f"{self._name(function)}({', '.join(arguments)})"
        if node.yields:
            return [f"yield {call}"]
        if not step.outputs:
            return [call]
        if node.positions is None:
            return [f"t{step.outputs[0]} = {call}"]
        picks = "".join(f"several[{position}], " for position in node.positions)
        return [f"several = {call}", f"{_names(step.outputs)} = {picks}", "del several"]

    def lines(self, step: Instruction) -> list[str]:
        if step.kind == InstructionKind.FREE:
            slots = [slot for slot in step.inputs if slot not in self._unset]
            return [f"del {_names(slots)}"] if slots else []
        node = self._nodes[step.node]
        if step.kind == InstructionKind.COPY:
            return [f"t{step.outputs[0]} = {self._name(_copy_storage)}(t{step.inputs[0]})"]
        if step.kind == InstructionKind.SAVE_RANDOM:
            return [f"t{step.outputs[0]} = {self._name(generator_of(node))}.clone_state()"]
        if step.kind == InstructionKind.RESTORE_RANDOM:
            return [f"{self._name(generator_of(node))}.set_state(t{step.inputs[0]}.get_state())"]
        if step.kind == InstructionKind.CUT and node.yields:
            # The list is emptied, or the caller's reference would keep what it holds alive.
            handed = f"given = yield [{_names(step.inputs)}]"
            return [handed, f"[{_names(step.outputs)}] = given", "given.clear()"]
        if node.call is None:
            self._unset.update(step.outputs)
            return []
        return self._run(step, node)


def write_runner(program: Program, nodes: Sequence[Node], resident_count: int) -> Runner:
    writer = _Writer(nodes)
    body = ["yield from ()", f"[{_names(range(resident_count))}] = residents"]
    for step in program.instructions:
        body += writer.lines(step)
    body.append(f"return [{_names(program.results)}]")
    source = "def follow_plan(residents):\n    " + "\n    ".join(body)
    exec(compile(source, "<remate plan>", "exec"), writer.scope)
    runner: Runner = writer.scope.pop("follow_plan")
    return runner
