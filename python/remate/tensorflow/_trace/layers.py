"""Finds each op's Keras layer from its name scopes."""

import re
from collections.abc import Collection, Sequence

from remate._core import Phase
from remate.tensorflow._trace.nodes import Node

_OUTER_SCOPES = re.compile(r"^((gradient_tape|gradients|replica_\d+)/)+")
_REPEAT = re.compile(r"_\d+$")  # TensorFlow numbers a scope that is entered again


def _known_scopes(scopes: Sequence[str], layers: Collection[str]) -> list[str]:
    known = []
    for scope in scopes:
        if scope not in layers and _REPEAT.sub("", scope) not in layers:
            break
        known.append(scope)
    return known


def label_layers(nodes: Sequence[Node], phases: Sequence[Phase], layers: Collection[str]) -> None:
    """Sets each node's layer. `layers` names the model and its layers; later ops are the loss."""
    previous = ""
    for node, phase in zip(nodes, phases, strict=True):
        scopes = _OUTER_SCOPES.sub("", node.name).split("/")[:-1]
        if known := _known_scopes(scopes, layers):
            node.layer = "/".join(known[1:] or known)
        elif phase == Phase.UPDATE:
            node.layer = scopes[0] if scopes else previous
        elif phase == Phase.BACKWARD and not node.name.startswith("gradient"):
            node.layer = previous  # a sum of gradients has no scope
        elif previous:
            node.layer = "loss"
        previous = node.layer
