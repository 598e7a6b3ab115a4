"""The schedule that keeps nothing."""

from remate.checkmate._solvers import solve_checkpoint_last_node

__all__ = ["solve_checkpoint_last_node"]
