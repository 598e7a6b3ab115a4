"""One module for each of Checkmate's solvers."""
