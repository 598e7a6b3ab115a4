"""The rounded linear program."""

from remate.checkmate._solvers import solve_approx_lp_deterministic_05_threshold

__all__ = ["solve_approx_lp_deterministic_05_threshold"]
