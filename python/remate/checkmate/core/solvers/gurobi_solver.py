"""The integer program, which runs on HiGHS here."""

from remate.checkmate._solvers import solve_ilp_gurobi

__all__ = ["solve_ilp_gurobi"]
