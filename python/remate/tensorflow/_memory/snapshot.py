"""The variables that a planned call changes, and how to put them back."""

import contextlib
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from remate._errors import UnsupportedError
from remate.tensorflow._planned import PlannedFunction
from remate.tensorflow._trace.arguments import _is_array
from remate.tensorflow._trace.capture import _buffers
from remate.tensorflow._trace.nodes import size_in_bytes


def bytes_of(held: Iterable[Any]) -> int:
    """Returns the total size of some tensors and variables, Keras's or TensorFlow's."""
    return sum(size_in_bytes(tf.as_dtype(each.dtype), tuple(each.shape)) for each in held)


def as_tensors(structure: Any) -> Any:
    """Converts arrays to tensors up front, so that no measured call copies its batch."""
    return tf.nest.map_structure(
        lambda leaf: tf.convert_to_tensor(leaf) if _is_array(leaf) else leaf, structure
    )


class PreparedCall:
    """One call of a function, which is traced and planned but has not run."""

    def __init__(self, function: PlannedFunction, args: Any, kwargs: Any) -> None:
        self.variant, traced, self.tensors = function._prepare(None, args, kwargs)
        self.variables: dict[str, Any] = {}
        listed = [*function._subject.variables(), *traced.variables]
        seen = set()
        for name, variable in _buffers(listed):
            if id(variable) not in seen:
                seen.add(id(variable))
                self.variables[f"{name} ({len(seen)})" if name in self.variables else name] = (
                    variable
                )

    def held_bytes(self) -> int:
        return bytes_of([*self.variables.values(), *self.tensors])

    @contextlib.contextmanager
    def preserved(self) -> Iterator[Callable[[], None]]:
        """Restores the variables at the end, and whenever the function that it yields is called.

        The values wait in a file, since a second copy may not fit in memory.
        """
        with tempfile.TemporaryFile() as file:
            for variable in self.variables.values():
                pickle.dump(variable.numpy(), file)

            def restore() -> None:
                file.seek(0)
                for variable in self.variables.values():
                    # Copied, or the variable may borrow NumPy's buffer until the next step.
                    variable.assign(tf.raw_ops.DeepCopy(x=pickle.load(file)))

            try:
                yield restore
            finally:
                restore()


def refuse_strategy(strategy: Any, caller: str) -> None:
    if strategy is not None:
        raise UnsupportedError(
            f"{caller} works on one device: make the model outside the strategy's scope, and give "
            "it one replica's batch"
        )
