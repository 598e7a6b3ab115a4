"""What TensorFlow's ops do besides what their definitions say."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from remate._errors import UnsupportedError
from remate.tensorflow._compat import private
from remate.tensorflow._trace.nodes import Node, unsupported

_HARMLESS_EFFECTS = ("Random", "TruncatedNormal", "Multinomial")
_NUMPY_CALLBACKS = {"PyFunc", "PyFuncStateless"}
_CALLBACKS = _NUMPY_CALLBACKS | {"EagerPyFunc"}
# These ops overwrite their input even if others still hold it. Each maps to a safe replacement.
_IN_PLACE = {
    "InplaceAdd": "tf.tensor_scatter_nd_add",
    "InplaceSub": "tf.tensor_scatter_nd_sub",
    "InplaceUpdate": "tf.tensor_scatter_nd_update",
}
_CAUSES_OF_A_PLAN = {
    "shape": "over batches of other shapes",
    "data": "over batches whose data gives other sizes",
    "pipeline": "when the pipeline holds more",
}


@functools.cache
def _takes_seed(kind: str) -> bool:
    """An op with a `seed` attribute has its own generator, even if it is not marked stateful."""
    return any(attribute.name == "seed" for attribute in private.op_def(kind).attr)


def _is_custom(kind: str) -> bool:
    return not hasattr(tf.raw_ops, kind)


def may_hide_state(kind: str) -> bool:
    """Whether a repeat could give another result, even if the op is declared to be stateless."""
    return _is_custom(kind) or kind in _CALLBACKS or _takes_seed(kind)


def is_safe_to_probe(kind: str) -> bool:
    """Whether an extra run of an op with effects is harmless. A probe has its own generator."""
    if kind in _CALLBACKS:
        return False
    return kind.startswith(_HARMLESS_EFFECTS) or not private.op_def(kind).is_stateful


def why_unmeasured(node: Node) -> str | None:
    """Returns a reason if the op may allocate unseen tensors but cannot be probed, or else None."""
    if node.kind == "EagerPyFunc":
        return "a tf.py_function can allocate tensors, unlike a tf.numpy_function"
    if node.ordered and _is_custom(node.kind) and not is_safe_to_probe(node.kind):
        return "a custom op with a state cannot run an extra time"
    return None


def refuse_if_seeded(node: Node, cause: str) -> None:
    """Raises for a seeded stateful op, whose sequence would restart in each new plan's function."""
    if not (_takes_seed(node.kind) and private.op_def(node.kind).is_stateful):
        return
    if any(node.definition.attr[key].i for key in ("seed", "seed2") if key in node.definition.attr):
        when = _CAUSES_OF_A_PLAN[cause]
        raise unsupported(
            node,
            f"plain Keras continues its seeded sequence {when}, and a new plan would start it "
            "again; draw with keras.random and a keras.random.SeedGenerator"
            + (", or pad the batches to one shape" if cause == "shape" else ""),
        )


def _bytes_in(array: Any) -> Any:
    return array.reshape(-1).view(np.uint8)


def _call_on_copies(callback: Callable[..., Any], *arguments: Any) -> Any:
    copies = {
        position: argument.copy()
        for position, argument in enumerate(arguments)
        if isinstance(argument, np.ndarray) and not argument.dtype.hasobject
    }
    result = callback(*(copies.get(at, argument) for at, argument in enumerate(arguments)))
    for position, copy in copies.items():
        if not np.array_equal(_bytes_in(copy), _bytes_in(arguments[position])):
            raise UnsupportedError(
                f"a tf.numpy_function wrote to its argument {position}, and a recomputed tensor "
                "would lack that change: make it write to a copy(), and return that"
            )
    return result


def isolate_callback(node: Node) -> None:
    """Runs a NumPy callback on copies, or it could change its input tensors or keep them alive."""
    if node.kind in _NUMPY_CALLBACKS:
        private.wrap_callback(node.definition, _call_on_copies)


def refuse_if_in_place(node: Node) -> None:
    if node.kind in _IN_PLACE:
        raise unsupported(node, f"it overwrites its input; use {_IN_PLACE[node.kind]}")


def refuse_if_hidden(node: Node) -> None:
    """Raise for an op that writes or holds memory where a plan cannot see it."""
    refuse_if_in_place(node)
    if node.kind == "EagerPyFunc" and private.is_gradient_callback(node.definition):
        raise unsupported(
            node,
            "the gradient of a tf.py_function keeps tensors that Remate cannot see; give the "
            "function a tf.custom_gradient, or put tf.stop_gradient on its result",
        )
