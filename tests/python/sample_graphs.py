"""Graphs whose plans and reports can be worked out by hand."""

import json

import remate

HOSTILE = [
    "</script><script>window.broken = 1</script>",
    '"><img src=x onerror="window.broken = 1">',
    "=cmd|' /C calc'!A0",
    "<!-- &amp; {data} ]]> \\N \\",
    "слой/卷积/🙂",
]


def chain(layers, cost=lambda _: 1):
    """Equal layers and their backward pass. Each 1000 bytes saved costs one more run, at first."""
    reads = [[i] for i in range(layers)] + [[layers - 1 - i, layers + i] for i in range(layers)]
    return {
        "format": "remate-graph",
        "version": 1,
        "name": "chain",
        "tensors": [{"name": f"t{i}", "bytes": 1000} for i in range(len(reads) + 1)],
        "ops": [
            {"name": f"op{i}", "cost": cost(i), "inputs": inputs, "outputs": [i + 1]}
            for i, inputs in enumerate(reads)
        ],
        "outputs": [len(reads)],
    }


def training_graph(folder, layers, name="net", layer_name="block{}".format):
    """A chain with a batch of 10, activations of 1000 bytes, weights of 100 and state of 200."""
    tensors, ops = [], []

    def tensor(name, size):
        tensors.append({"name": name, "bytes": size})
        return len(tensors) - 1

    def op(index, phase, inputs, sizes, **rest):
        layer = layer_name(index)
        outputs = [tensor(f"{layer}/{phase}:{at}", size) for at, size in enumerate(sizes)]
        named = {"name": f"{layer}/{phase}", "layer": layer, "phase": phase}
        ops.append({**named, "cost": 1e-3, "inputs": inputs, "outputs": outputs, **rest})
        return outputs

    activations, weights = [tensor("input", 1000)], []
    for index in range(layers):
        weights.append(tensor(f"weight{index}", 100))
        activations += op(index, "forward", [activations[-1], weights[-1]], [1000])
    gradient = activations[-1]
    for index in reversed(range(layers)):
        reads = [gradient, activations[index], weights[index]]
        gradient, for_weight = op(index, "backward", reads, [1000, 100], workspace=50)
        changed = [weights[index], tensor(f"moments{index}", 200)]
        op(index, "update", [for_weight, *changed], [], overwrites=changed)
    graph = {"format": "remate-graph", "version": 1, "name": name, "cost_unit": "seconds"}
    path = folder / "graph.json"
    path.write_text(json.dumps({**graph, "tensors": tensors, "ops": ops, "outputs": []}))
    return remate.Graph.load(path)


def hostile_plan(folder):
    graph = training_graph(folder, len(HOSTILE), " ".join(HOSTILE[:2]), HOSTILE.__getitem__)
    return graph, remate.plan(graph, "min")


def record(name, seconds, phase="forward", layer="", **sizes):
    sizes = {"output_bytes": 0, "workspace": 0, **sizes}
    return remate._core.OpRecord(
        name=name, kind="", layer=layer, phase=phase, seconds=seconds, **sizes
    )
