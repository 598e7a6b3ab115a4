"""The rounded linear program, which runs on HiGHS here."""

from remate.checkmate._solvers import solve_checkmate_cvxpy

__all__ = ["solve_checkmate_cvxpy"]
