"""Writes a plan's instructions as a Python generator, which pauses where the caller takes over."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from keyword import iskeyword
from typing import Any

import torch

from remate._core import Instruction, InstructionKind, watch_heap
from remate.torch._memory import devices
from remate.torch._trace.nodes import Node, Value

_WATCHED_BYTES = 2**20

Runner = Callable[[Sequence[torch.Tensor]], Generator[Any, Any, list[torch.Tensor]]]


@dataclass(frozen=True)
class Fused:
    """One compiled call that replaces several instructions. Its lists hold slot numbers."""

    call: Callable[..., Any]
    inputs: list[int]
    outputs: list[int]
    freed: list[int]


def _copy_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor with its whole storage, strides and gaps, since views are rebuilt on it."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def generator_of(node: Node) -> torch.Generator:
    return node.generator or devices.generator((node.outputs + node.writes)[0].layout.device)


def _names(slots: Sequence[int]) -> str:
    return "".join(f"t{slot}, " for slot in slots)


class _Writer:
    def __init__(self, nodes: Sequence[Node], *, is_for_compiler: bool = False) -> None:
        self._is_for_compiler = is_for_compiler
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
        for key, argument in node.kwargs.items():
            text = self._render(argument, slots, cloned)
            arguments.append(f"**{{{key!r}: {text}}}" if iskeyword(key) else f"{key}={text}")
        function = node.call
        if step.spent is not None and not self._is_for_compiler:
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

    def _free(self, slots: Sequence[int]) -> list[str]:
        slots = [slot for slot in slots if slot not in self._unset]
        return [f"del {_names(slots)}"] if slots and not self._is_for_compiler else []

    def fused_lines(self, step: Fused) -> list[str]:
        call = f"{self._name(step.call)}({_names(step.inputs)})"
        return [f"[{_names(step.outputs)}] = {call}", *self._free(step.freed)]

    def lines(self, step: Instruction) -> list[str]:
        if step.kind == InstructionKind.FREE:
            return self._free(step.inputs)
        node = self._nodes[step.node]
        if step.kind == InstructionKind.COPY:
            copy = torch.clone if self._is_for_compiler else _copy_storage
            return [f"t{step.outputs[0]} = {self._name(copy)}(t{step.inputs[0]})"]
        if step.kind == InstructionKind.SAVE_RANDOM:
            return [f"t{step.outputs[0]} = {self._name(generator_of(node))}.clone_state()"]
        if step.kind == InstructionKind.RESTORE_RANDOM:
            return [f"{self._name(generator_of(node))}.set_state(t{step.inputs[0]}.get_state())"]
        if step.kind == InstructionKind.CUT and node.yields:
            # Empty the list, or the caller's reference to it would keep the tensors alive.
            handed = f"given = yield [{_names(step.inputs)}]"
            return [handed, f"[{_names(step.outputs)}] = given", "given.clear()"]
        if node.call is None:
            self._unset.update(step.outputs)
            return []
        return self._run(step, node)


def _define(name: str, parameters: str, body: list[str], scope: dict[str, Any]) -> Any:
    source = f"def {name}({parameters}):\n    " + "\n    ".join(body)
    exec(compile(source, "<remate plan>", "exec"), scope)
    return scope.pop(name)


def write_function(
    steps: Sequence[Instruction], nodes: Sequence[Node], inputs: list[int], outputs: list[int]
) -> Callable[..., Any]:
    """Writes a stretch of a plan as a function to compile. It must not pause or draw numbers."""
    writer = _Writer(nodes, is_for_compiler=True)
    body = [line for step in steps for line in writer.lines(step)]
    function: Callable[..., Any] = _define(
        "stretch", _names(inputs), [*body, f"return [{_names(outputs)}]"], writer.scope
    )
    return function


def write_runner(
    steps: Sequence[Instruction | Fused],
    results: Sequence[int],
    nodes: Sequence[Node],
    resident_count: int,
) -> Runner:
    writer, unwatched = _Writer(nodes), 0
    writer.scope["watch_heap"] = watch_heap
    body = ["yield from ()", f"[{_names(range(resident_count))}] = residents"]
    for step in steps:
        body += writer.fused_lines(step) if isinstance(step, Fused) else writer.lines(step)
        if not isinstance(step, Fused) and step.kind == InstructionKind.RUN:
            made = [each for each in nodes[step.node].outputs if each.view_of is None]
            unwatched += sum(each.bytes for each in made if each.layout.device.type == "cpu")
        if unwatched > _WATCHED_BYTES:
            body.append(f"watch_heap({unwatched})")
            unwatched = 0
    body.append(f"return [{_names(results)}]")
    runner: Runner = _define("follow_plan", "residents", body, writer.scope)
    return runner
