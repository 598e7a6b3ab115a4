"""The graph that the solvers take."""

from remate.checkmate._solvers import DFGraph

__all__ = ["DFGraph"]
