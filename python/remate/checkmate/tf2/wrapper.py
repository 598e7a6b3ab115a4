"""A training step within a budget."""

from remate.checkmate._graphs import compile_tf2

__all__ = ["compile_tf2"]
