"""Sizes the all-gathers by which replicas exchange a sparse gradient, such as an embedding's.

They first gather their numbers of rows, and then their rows, padded to the largest number.
"""

import collections

from remate.tensorflow._trace.nodes import Node, unsupported

KIND = "CollectiveGatherV2"


def gathered_rows(node: Node) -> int:
    return int(node.inputs[1].content) * node.inputs[0].shape[0]


class RowCounts:
    """The largest number of rows in each exchange. Replicas make their exchanges in one order."""

    def __init__(self) -> None:
        self._largest: dict[int, int] = {}
        self._nodes: dict[str, list[Node]] = collections.defaultdict(list)
        self._has_grown = False

    def bound(self, node: Node) -> list[int]:
        """Bounds the result of a gather of counts, by those of the replicas that came before."""
        own = self._nodes[node.definition.device]
        count = int(node.inputs[0].content.numpy().max())
        self._has_grown |= count > self._largest.get(len(own), count)
        largest = self._largest[len(own)] = max(count, self._largest.get(len(own), count))
        own.append(node)
        return [largest] * gathered_rows(node)

    def settle(self) -> bool:
        """Ends a pass over the step. Returns False if a replica had more rows than was assumed."""
        for first, *_ in self._nodes.values():
            if int(first.inputs[1].content) > len(self._nodes):
                raise unsupported(
                    first,
                    "the size of another worker's sparse gradient is unknown; make the gradient "
                    "dense with tf.convert_to_tensor before it is applied",
                )
        has_grown, self._has_grown = self._has_grown, False
        self._nodes.clear()
        return not has_grown
