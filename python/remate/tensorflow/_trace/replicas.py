"""Splits a step that runs on several devices, so that each device's part gets its own plan.

Whatever passes between parts is sent and awaited by ops that keep their order. So every part
meets the others in the order of the original step, and no plan can deadlock.
"""

from dataclasses import replace

import tensorflow as tf

from remate.tensorflow._memory import devices
from remate.tensorflow._trace.function import make_definition
from remate.tensorflow._trace.nodes import Constants, FlatStep, Node, Value, parse_device


def _index(device: str) -> int | None:
    """Returns the device's index among those that train, or None, as for the host beside a GPU."""
    device_type, index = parse_device(device)
    return index if device_type == devices.training_type() else None


def _home(value: Value) -> int | None:
    return _index(value.tensor.device) if value.variable is not None else None


class _Splitter:
    def __init__(self, indices: list[int], token: Value) -> None:
        self.parts = {index: FlatStep([], [], [], []) for index in indices}
        self.sent: dict[Value, str] = {}
        self._token = token
        self._first = indices[0]
        self._owner: dict[Node | Value, int] = {}
        self._arrivals: dict[tuple[Value, int], tuple[Value, Node]] = {}

    def owner(self, value: Value) -> int:
        return self._owner.get(value, self._first)

    def add(self, node: Node) -> None:
        homes = [*map(_home, node.inputs), _index(node.definition.device)]
        homes += [self._owner.get(value) for value in node.inputs]
        here = next((home for home in homes if home is not None), self._first)

        waits = [earlier for earlier in node.after if self._owner[earlier] == here]
        for other in sorted({self._owner[earlier] for earlier in node.after} - {here}):
            awaited = [earlier for earlier in node.after if self._owner[earlier] == other]
            waits.append(self._transfer(self._token, other, here, awaited)[1])
        for position, value in enumerate(node.inputs):
            if self._owner.get(value, here) != here:
                if (value, here) not in self._arrivals:
                    self._arrivals[value, here] = self._transfer(
                        value, self._owner[value], here, []
                    )
                node.inputs[position], wait = self._arrivals[value, here]
                waits.append(wait)
                for output in node.outputs:
                    if output.view_of is value:
                        output.view_of = node.inputs[position]
        node.after = waits
        self.parts[here].nodes.append(node)
        self._owner.update(dict.fromkeys([node, *node.outputs], here))

    def _transfer(
        self, value: Value, source: int, target: int, after: list[Node]
    ) -> tuple[Value, Node]:
        """Sends a value to another part, and returns the received value and the op that awaits it.

        Parts run at their own pace, so the sender counts it to the end and the receiver throughout.
        """
        name = f"remate_send_{len(self.sent)}"
        leaving = Value(value.dtype, value.shape, value.exact, holding=value.holding)
        arrived = replace(leaving, name="from another replica")
        self.sent[arrived] = f"{name}:output:0"
        send = Node(make_definition("Identity", name, T=value.dtype), [value], [leaving], after)
        wait_definition = make_definition("Identity", f"{name}/wait", T=value.dtype)
        wait = Node(wait_definition, [arrived], [Value(value.dtype, (0,))])
        for node, index in ((send, source), (wait, target)):
            node.ordered = True
            node.definition.device = f"/device:{devices.training_type()}:{index}"
            self.parts[index].nodes.append(node)
        self.parts[source].kept.append(leaving)
        self.parts[target].captured.append(arrived)
        return arrived, wait


def split(step: FlatStep, constants: Constants) -> tuple[list[FlatStep], dict[Value, str]]:
    """Returns one part for each device, and the sender's output name for each received value.

    Each part holds the constants, its own variables and the other residents that it reads.
    """
    homes = {_home(value) for value in step.captured}
    homes.update(_index(node.definition.device) for node in step.nodes)
    indices = sorted(index for index in homes if index is not None)
    if len(indices) < 2:
        return [replace(step, captured=step.captured + constants.values())], {}

    splitter = _Splitter(indices, constants.get(0.0, tf.float32))
    for node in step.nodes:
        splitter.add(node)
    parts = splitter.parts
    for value in step.results:
        parts[splitter.owner(value)].results.append(value)
    for value in step.kept:
        parts[splitter.owner(value)].kept.append(value)
    used = {
        index: {*part.results, *part.kept, *(value for node in part.nodes for value in node.inputs)}
        for index, part in parts.items()
    }
    for value in step.batch + step.captured:
        users = [index for index in indices if value in used[index] or _home(value) == index]
        for index in users or indices[:1]:
            parts[index].captured.append(value)
    for part in parts.values():
        part.captured += constants.values()
    return list(parts.values()), splitter.sent
