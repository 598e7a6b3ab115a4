"""Compare solvers as Checkmate's paper does: cost over the best known, across budgets.

The budgets are spaced evenly between `min` and the plain peak, without either. A solver's ratio
is the geometric mean over the budgets that it fits, whose count follows in brackets. The best
known is the cheapest plan of any solver, and the last row is the proven bound over that: so the
optimum lies between the last row and 1.
"""

import statistics
import sys
from collections import defaultdict
from pathlib import Path

from planner_program import RULES, make_parser, print_heading, print_row, run

SOLVERS = ("auto", "milp", "lp-rounding", *RULES)
BOUND = "proven bound"


def measure_ratios(
    program: Path, graph: Path, budgets: int, seconds: float
) -> dict[str, list[float]]:
    smallest = run(program, "plan", graph, "--budget=min").result
    low, high = smallest["budget_bytes"], smallest["plain_peak_bytes"]
    ratios = defaultdict(list)
    for point in range(1, budgets + 1):
        budget = low + (high - low) * point // (budgets + 1)
        options = (f"--budget={budget}", f"--time-limit={seconds}")
        comparison = run(program, "compare", graph, *options).result
        rows = [row for row in comparison["solvers"] if row["status"] == "fits"]
        best = 1 + min(row["overhead"] for row in rows)
        for row in rows:
            name = f"{row['solver']} {row['candidates'] or ''}".strip()
            ratios[name].append((1 + row["overhead"]) / best)
        ratios[BOUND].append((1 + comparison["overhead_bound"]) / best)
    return ratios


def describe(ratios: list[float] | None) -> str:
    return f"{statistics.geometric_mean(ratios):.3f} ({len(ratios)})" if ratios else "-"


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("graphs", nargs="+", type=Path, metavar="GRAPH")
    parser.add_argument("--budgets", type=int, default=6, help="how many (default: 6)")
    parser.add_argument("--time-limit", type=float, default=20, help="for each solver and budget")
    arguments = parser.parse_args()
    columns = [
        measure_ratios(arguments.program, graph, arguments.budgets, arguments.time_limit)
        for graph in arguments.graphs
    ]
    names = sorted(
        {name for column in columns for name in column},
        key=lambda name: (len(SOLVERS) if name == BOUND else SOLVERS.index(name.split()[0]), name),
    )
    graphs = (graph.name.partition(".")[0] for graph in arguments.graphs)
    print_heading("Cost over the best known (budgets that fit)", "solver", *graphs)
    for name in names:
        print_row(name, *(describe(column.get(name)) for column in columns))
    return 0


if __name__ == "__main__":
    sys.exit(main())
