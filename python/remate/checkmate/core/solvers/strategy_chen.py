"""The rules of Chen et al."""

from remate.checkmate._solvers import solve_chen_greedy, solve_chen_sqrtn

__all__ = ["solve_chen_greedy", "solve_chen_sqrtn"]
