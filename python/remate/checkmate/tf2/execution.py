"""From a schedule to a function that follows it."""

from remate.checkmate._graphs import edit_graph

__all__ = ["edit_graph"]
