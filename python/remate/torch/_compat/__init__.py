"""PyTorch's private names, and the wrappers and trainers that a model may be in."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def interfaces_of_this_release() -> Iterator[None]:
    """Explains a private name that fails to import."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"PyTorch {torch.__version__} lacks an interface that Remate needs ({error}): "
            'upgrade Remate, or pip install "torch==2.16.*"'
        ) from error
