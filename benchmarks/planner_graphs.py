"""Generated training steps of any depth, for the planner's benchmark."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


class Writer:
    """Streams a graph to its file, since our own memory counts toward a child process's."""

    def __init__(self, tensors: TextIO, ops: TextIO) -> None:
        self._tensors = tensors
        self._ops = ops
        self._tensor_count = 0
        self._op_count = 0
        self.outputs: list[int] = []

    def tensor(self, size: int) -> int:
        entry = {"name": f"t{self._tensor_count}", "bytes": size}
        self._tensors.write("," * bool(self._tensor_count) + json.dumps(entry))
        self._tensor_count += 1
        return self._tensor_count - 1

    def op(self, cost: float, inputs: list[int], size: int) -> int:
        """Add an op and return its one output."""
        output = self.tensor(size)
        entry = {"name": f"op{self._op_count}", "cost": cost, "inputs": inputs, "outputs": [output]}
        self._ops.write("," * bool(self._op_count) + json.dumps(entry))
        self._op_count += 1
        return output


@contextmanager
def writing(path: Path) -> Iterator[Writer]:
    with path.open("w") as file, tempfile.TemporaryFile("w+") as ops:
        file.write('{"format": "remate-graph", "version": 1, "tensors": [')
        writer = Writer(file, ops)
        yield writer
        file.write('], "ops": [')
        ops.seek(0)
        shutil.copyfileobj(ops, file)
        file.write(f'], "outputs": {writer.outputs}}}')


def write_chain(path: Path, ops: int, *, uneven: bool = True) -> Path:
    """Layers and their backward pass. Unless uneven, each op costs 1 and makes 1000 bytes."""
    layers = ops // 2
    sizes = [1000 * (1 + i * 37 % 101 * uneven) for i in range(layers + 1)]
    costs = (1 + i * 53 % 17 * uneven for i in range(ops))
    with writing(path) as graph:
        activations = [graph.tensor(sizes[0])]
        for size in sizes[1:]:
            activations.append(graph.op(next(costs), activations[-1:], size))
        gradient = activations[-1]
        for layer in reversed(range(layers)):
            gradient = graph.op(next(costs), [activations[layer], gradient], sizes[layer])
        graph.outputs.append(gradient)
    return path


def write_residual(path: Path, ops: int) -> Path:
    """Blocks of a norm, two products, an activation and a skip, with their weights' gradients."""
    width, weight = 16_000, 1000
    with writing(path) as graph:
        blocks = []
        stream = graph.tensor(width)
        for block in range(ops // 12):
            factor = 2 + block * 7 % 3
            up, down = graph.tensor(weight), graph.tensor(weight)
            normed = graph.op(1, [stream], width)
            hidden = graph.op(5 * factor, [normed, up], factor * width)
            active = graph.op(factor, [hidden], factor * width)
            branch = graph.op(5 * factor, [active, down], width)
            blocks.append((factor, up, down, stream, normed, hidden, active))
            stream = graph.op(1.5, [stream, branch], width)
        gradient = stream
        for factor, up, down, stream, normed, hidden, active in reversed(blocks):
            graph.outputs.append(graph.op(5 * factor, [gradient, active], weight))
            inner = graph.op(5 * factor, [gradient, down], factor * width)
            inner = graph.op(1.5 * factor, [inner, hidden], factor * width)
            graph.outputs.append(graph.op(5 * factor, [inner, normed], weight))
            inner = graph.op(5 * factor, [inner, up], width)
            inner = graph.op(2, [inner, stream], width)
            gradient = graph.op(1.5, [gradient, inner], width)
        graph.outputs.append(gradient)
    return path
