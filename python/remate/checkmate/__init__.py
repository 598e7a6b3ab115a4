"""The function names of Checkmate (Jain et al., MLSys 2020), as calls into Remate."""

import remate.tensorflow  # noqa: F401 (it checks the framework's version)
from remate.checkmate import tf2  # noqa: F401 (programs reach it as an attribute)
from remate.checkmate._graphs import compile_tf2, dfgraph_from_tf_function, edit_graph
from remate.checkmate._models import get_keras_model, platform_memory
from remate.checkmate._solvers import (
    DFGraph,
    ScheduledResult,
    plot_schedule,
    solve_approx_lp_deterministic_05_threshold,
    solve_checkmate_cvxpy,
    solve_checkpoint_all,
    solve_checkpoint_last_node,
    solve_chen_greedy,
    solve_chen_sqrtn,
    solve_griewank,
    solve_ilp_gurobi,
)

__all__ = [
    "DFGraph",
    "ScheduledResult",
    "compile_tf2",
    "dfgraph_from_tf_function",
    "edit_graph",
    "get_keras_model",
    "platform_memory",
    "plot_schedule",
    "solve_approx_lp_deterministic_05_threshold",
    "solve_checkmate_cvxpy",
    "solve_checkpoint_all",
    "solve_checkpoint_last_node",
    "solve_chen_greedy",
    "solve_chen_sqrtn",
    "solve_griewank",
    "solve_ilp_gurobi",
]
