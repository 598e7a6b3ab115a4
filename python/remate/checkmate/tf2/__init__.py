"""The TensorFlow side, under the paths that Checkmate has for it."""

from remate.checkmate._graphs import compile_tf2
from remate.checkmate._graphs import compile_tf2 as compile
from remate.checkmate._models import get_keras_model

__all__ = ["compile", "compile_tf2", "get_keras_model"]
