"""The schedule that keeps everything."""

from remate.checkmate._solvers import solve_checkpoint_all

__all__ = ["solve_checkpoint_all"]
