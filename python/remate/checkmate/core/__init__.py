"""Graphs and solvers, under the paths that Checkmate has for them."""
