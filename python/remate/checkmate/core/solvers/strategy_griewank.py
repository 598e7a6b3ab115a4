"""Binomial schedules."""

from remate.checkmate._solvers import solve_griewank

__all__ = ["solve_griewank"]
