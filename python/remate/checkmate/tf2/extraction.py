"""From a concrete function to a graph."""

from remate.checkmate._graphs import dfgraph_from_tf_function

__all__ = ["dfgraph_from_tf_function"]
