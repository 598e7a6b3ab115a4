"""Code that depends on the frameworks' private interfaces, or on the process's signals."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf


@contextlib.contextmanager
def interfaces_of_this_release() -> Iterator[None]:
    """Explains a private name that fails to import."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"TensorFlow {tf.__version__} lacks an interface that Remate needs ({error}): "
            'upgrade Remate, or pip install "tensorflow==2.22.*"'
        ) from error
