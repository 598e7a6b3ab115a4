"""What the solvers return."""

from remate.checkmate._solvers import ScheduledResult

__all__ = ["ScheduledResult"]
