"""Measure the default planner's quality, time and memory, through the `remate` program.

A folder holds graph files and a targets.json, whose "rows" each give a "graph", its
"budget_bytes" and the highest overhead allowed, "at_most". A row may also give a reference
"bound", or the best "published" overhead. Generated graphs test scale and the time limit.
The exit status is 1 if any target is missed.
"""

import json
import math
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from planner_graphs import write_chain, write_residual
from planner_program import RULES, Outcome, make_parser, print_heading, print_row, run

MEGABYTE = 10**6
ROW_MEMORY = 200 * MEGABYTE
SCALE_MEMORY = 1000 * MEGABYTE
SCALE_SECONDS = 10
MILP_SECONDS = 20
MEAN_GAP = 0.005
GROWTH = 15  # of time and of memory, for ten times the ops
PARTS = ("rows", "scale", "limits", "sweeps", "milp")
COLUMNS = ("graph", "budget", "overhead", "bound", "target", "s", "CPU s", "MB", "missed")


@dataclass
class Bench:
    program: Path
    checker: Path | None
    seed: int
    scratch: Path
    misses: int = 0

    def plan(self, graph: Path, budget: int | str, *options: str) -> Outcome:
        outcome = run(
            self.program, "plan", graph, f"--budget={budget}", f"--seed={self.seed}", *options
        )
        if outcome.result and self.checker:
            path = self.scratch / "plan.json"
            path.write_text(json.dumps(outcome.result))
            replay = json.loads(
                subprocess.check_output([sys.executable, self.checker, graph, path])
            )
            for key in ("peak_bytes", "cost"):
                if not math.isclose(replay[key], outcome.result[key], rel_tol=1e-11):
                    sys.exit(f"{graph}: the checker's {key} is {replay[key]}, not the plan's")
        if outcome.result:
            del outcome.result["steps"]  # our own memory counts toward the next child's
        return outcome

    def cheapest_rule(self, graph: Path, budget: int) -> float:
        names = (f"--solver={name}" for name in RULES)
        rows = run(self.program, "compare", graph, f"--budget={budget}", *names).result["solvers"]
        return min((row["overhead"] for row in rows if row["status"] == "fits"), default=math.inf)

    def missed(self, checks: dict[str, bool]) -> str:
        self.misses += not all(checks.values())
        return ", ".join(check for check, met in checks.items() if not met)

    def report(self, name: str, outcome: Outcome, target: str, checks: dict[str, bool]) -> None:
        figures = ("-", "refused", "-")
        if plan := outcome.result:
            share = plan["budget_bytes"] / plan["plain_peak_bytes"]
            figures = (f"{share:.0%}", f"{plan['overhead']:.3%}", f"{plan['overhead_bound']:.3%}")
        times = (f"{outcome.seconds:.2f}", f"{outcome.cpu_seconds:.2f}")
        memory = f"{outcome.memory_bytes / MEGABYTE:.0f}"
        print_row(name, *figures, target, *times, memory, self.missed(checks))

    def remark(self, text: str, met: bool) -> None:
        print(text, self.missed({"(missed)": met}))


def fits(outcome: Outcome, at_most: float, seconds: float, memory_bytes: int) -> dict[str, bool]:
    plan = outcome.result
    return {
        "fit": plan is not None and plan["peak_bytes"] <= plan["budget_bytes"],
        "overhead": plan is None or plan["overhead_bound"] - 1e-12 <= plan["overhead"] <= at_most,
        "time": outcome.seconds <= seconds,
        "memory": outcome.memory_bytes <= memory_bytes,
    }


def read_rows(folder: Path) -> list[dict]:
    rows = json.loads((folder / "targets.json").read_text())["rows"]
    return [row | {"path": next(folder.glob(f"{row['graph']}.json*"))} for row in rows]


def run_rows(bench: Bench, folder: Path) -> None:
    print_heading(folder.name, *COLUMNS)
    gaps: dict[str, list[float]] = {"its own bound": [], "the reference bound": []}
    rows = read_rows(folder)
    for row in rows:
        outcome = bench.plan(row["path"], row["budget_bytes"])
        checks = fits(outcome, row["at_most"], 1 if "published" in row else 2, ROW_MEMORY)
        if plan := outcome.result:
            rule = bench.cheapest_rule(row["path"], row["budget_bytes"])
            checks["a rule is cheaper"] = plan["overhead"] <= rule + 1e-12
            for name, bound in zip(gaps, (plan["overhead_bound"], row.get("bound")), strict=True):
                if bound is not None:
                    gaps[name].append((1 + plan["overhead"]) / (1 + bound) - 1)
        bench.report(row["graph"], outcome, f"{row['at_most']:.3%}", checks)
    print()
    for name, values in gaps.items():
        if values:
            mean = statistics.mean(values)
            has_target = name == "its own bound" and "bound" in rows[0]
            bench.remark(f"Mean cost over {name}: {mean:.2%}", mean <= MEAN_GAP or not has_target)


def run_scale(bench: Bench) -> None:
    print_heading("scale", *COLUMNS)
    graph = bench.scratch / "graph.json"
    # Griewank's optimum for 1000 links and 10 snapshots is 3636 advances, and 1001 other ops.
    at_most = 1.02 * (3636 + 1001) / 2000 - 1
    outcome = bench.plan(write_chain(graph, 2000, uneven=False), 13_000)
    checks = fits(outcome, at_most, 2, ROW_MEMORY)
    bench.report("1,000 equal layers, room for 12", outcome, f"{at_most:.3%}", checks)
    for kind, write in (("chain", write_chain), ("residual", write_residual)):
        smaller: dict[str, Outcome] = {}
        for ops in (10_000, 100_000):
            write(graph, ops)
            for budget in ("50%", "5%", "min"):
                outcome = bench.plan(graph, budget)
                seconds = SCALE_SECONDS if budget == "50%" else math.inf
                checks = fits(outcome, math.inf, seconds, SCALE_MEMORY)
                before = smaller.setdefault(budget, outcome)
                checks["growth"] = (
                    outcome.cpu_seconds <= GROWTH * max(before.cpu_seconds, 1)
                    and outcome.memory_bytes <= GROWTH * before.memory_bytes
                )
                bench.report(f"{kind} of {ops:,} ops at {budget}", outcome, "-", checks)


def run_limits(bench: Bench, folders: list[Path]) -> None:
    print_heading("time limits", *COLUMNS)

    def run_limited(name: str, graph: Path, budget: int | str, limit: float) -> None:
        outcome = bench.plan(graph, budget, f"--time-limit={limit}")
        checks = fits(outcome, math.inf, 1.1 * limit, SCALE_MEMORY)
        bench.report(name, outcome, f"{limit} s", checks)

    for kind, write in (("chain", write_chain), ("residual", write_residual)):
        for ops, limit in ((10_000, 0.3), (100_000, 1.5)):
            graph = write(bench.scratch / "graph.json", ops)
            run_limited(f"{kind} of {ops:,} ops", graph, "5%", limit)
    for folder in folders:
        for name, row in tightest_rows(folder).items():
            run_limited(name, row["path"], row["budget_bytes"], 0.3)


def tightest_rows(folder: Path) -> dict[str, dict]:
    rows = sorted(read_rows(folder), key=lambda row: (row["graph"], -row["budget_bytes"]))
    return {row["graph"]: row for row in rows}


def run_sweeps(bench: Bench, folders: list[Path]) -> None:
    print_heading("sweeps", "graph", "min", "overheads from min up", "CPU s", "missed")
    for folder in folders:
        for name, row in tightest_rows(folder).items():
            outcome = run(bench.program, "sweep", row["path"], "--points=6", f"--seed={bench.seed}")
            points = outcome.result
            overheads = [point["overhead"] for point in points]
            checks = {
                "order": all(looser <= tighter for tighter, looser in pairwise(overheads)),
                "min": points[0]["budget_bytes"] <= row["budget_bytes"],
            }
            share = f"{points[0]['budget_bytes'] / points[-1]['budget_bytes']:.1%}"
            curve = " ".join(f"{overhead:.1%}" for overhead in overheads)
            print_row(name, share, curve, f"{outcome.cpu_seconds:.1f}", bench.missed(checks))


def run_milp(bench: Bench, cases: list[list[str]]) -> None:
    print_heading("milp", *COLUMNS)
    chain = write_chain(bench.scratch / "16 equal layers", 32, uneven=False)
    for graph, budget in [(chain, 9000), *cases]:
        outcome = bench.plan(Path(graph), budget, "--solver=milp", f"--time-limit={MILP_SECONDS}")
        checks = fits(outcome, math.inf, MILP_SECONDS, SCALE_MEMORY)
        checks["proof"] = outcome.result is not None and outcome.result["gap"] == 0
        bench.report(Path(graph).name, outcome, "gap 0", checks)


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--checker",
        type=Path,
        help="a script that takes GRAPH PLAN and prints JSON with peak_bytes and cost",
    )
    for flag, purpose in (("--refuse", "must be refused"), ("--milp", "milp must prove optimal")):
        parser.add_argument(
            flag,
            nargs=2,
            action="append",
            default=[],
            metavar=("GRAPH", "BUDGET"),
            help=f"a budget that {purpose}",
        )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.program, arguments.checker, arguments.seed, Path(scratch))
        if "rows" in arguments.only:
            for folder in arguments.folders:
                run_rows(bench, folder)
        if "scale" in arguments.only:
            run_scale(bench)
        if "limits" in arguments.only:
            run_limits(bench, arguments.folders)
        if "sweeps" in arguments.only:
            run_sweeps(bench, arguments.folders)
        if "milp" in arguments.only:
            run_milp(bench, arguments.milp)
        if arguments.refuse:
            print_heading("refusals", *COLUMNS)
        for graph, budget in arguments.refuse:
            outcome = bench.plan(Path(graph), budget)
            bench.report(Path(graph).name, outcome, "refused", {"refusal": not outcome.result})
    print(f"\nMissed targets: {bench.misses}")
    return 1 if bench.misses else 0


if __name__ == "__main__":
    sys.exit(main())
