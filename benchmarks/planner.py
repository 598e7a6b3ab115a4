"""Measure the default planner's quality, time and memory, through the `remate` program.

A folder holds graph files and a targets.json, whose "rows" each give a "graph", its
"budget_bytes" and the highest overhead allowed, "at_most". A row may also give a reference
"bound", and the best "published" overhead. Generated graphs test scale and the time limit.
The exit status is 1 if any target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MEGABYTE = 10**6
ROW_MEMORY = 200 * MEGABYTE
SCALE_MEMORY = 1000 * MEGABYTE
SCALE_SECONDS = 10


@dataclass
class Outcome:
    plan: dict[str, Any] | None
    status: int
    seconds: float
    cpu_seconds: float
    memory_bytes: int


@dataclass
class Bench:
    program: Path
    checker: Path | None
    scratch: Path
    misses: int = 0

    def plan(self, graph: Path, budget: int | str, *options: str) -> Outcome:
        output = self.scratch / "plan.json"
        command = [self.program, "plan", graph, f"--budget={budget}", "--output", output, *options]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
            _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        plan = json.loads(output.read_text()) if status == 0 else None
        if plan and self.checker:
            replay = json.loads(
                subprocess.check_output([sys.executable, self.checker, graph, output])
            )
            if replay["peak_bytes"] != plan["peak_bytes"]:
                sys.exit(f"{graph}: the checker's peak is {replay['peak_bytes']}, not the plan's")
        memory = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return Outcome(plan, os.waitstatus_to_exitcode(status), seconds, cpu_seconds, memory)

    def report(self, name: str, outcome: Outcome, target: str, checks: dict[str, bool]) -> None:
        missed = [check for check, met in checks.items() if not met]
        self.misses += bool(missed)
        figures = "- | refused | -"
        if plan := outcome.plan:
            share = plan["budget_bytes"] / plan["plain_peak_bytes"]
            figures = f"{share:.0%} | {plan['overhead']:.3%} | {plan['overhead_bound']:.3%}"
        print(
            f"| {name} | {figures} | {target} | {outcome.seconds:.2f} | {outcome.cpu_seconds:.2f} "
            f"| {outcome.memory_bytes / MEGABYTE:.0f} | {', '.join(missed)} |",
            flush=True,
        )


def print_heading(title: str) -> None:
    print(f"\n{title}\n\n| graph | budget | overhead | bound | target | s | CPU s | MB | missed |")
    print("|---" * 9 + "|")


def fits(outcome: Outcome, at_most: float, seconds: float, memory_bytes: int) -> dict[str, bool]:
    plan = outcome.plan
    return {
        "fit": plan is not None and plan["peak_bytes"] <= plan["budget_bytes"],
        "overhead": plan is None or plan["overhead"] <= at_most,
        "time": outcome.seconds <= seconds,
        "memory": outcome.memory_bytes <= memory_bytes,
    }


def run_folder(bench: Bench, folder: Path) -> None:
    print_heading(folder.name)
    gaps: dict[str, list[float]] = {"its own bound": [], "the reference bound": []}
    for row in json.loads((folder / "targets.json").read_text())["rows"]:
        outcome = bench.plan(next(folder.glob(f"{row['graph']}.json*")), row["budget_bytes"])
        checks = fits(outcome, row["at_most"], 1 if "published" in row else 2, ROW_MEMORY)
        bench.report(row["graph"], outcome, f"{row['at_most']:.3%}", checks)
        for name, bound in zip(
            gaps, ((outcome.plan or {}).get("overhead_bound"), row.get("bound")), strict=True
        ):
            if outcome.plan and bound is not None:
                gaps[name].append((1 + outcome.plan["overhead"]) / (1 + bound) - 1)
    print()
    for name, values in gaps.items():
        if values:
            print(f"Mean cost over {name}: {statistics.mean(values):.2%}")


def write_chain(path: Path, layers: int, *, uneven: bool) -> Path:
    """Layers and their backward pass, op by op: our own memory counts toward a child's."""
    sizes = [1000 * (1 + i * 37 % 101 * uneven) for i in range(layers + 1)]
    sizes += reversed(sizes[:-1])
    with path.open("w") as file:
        file.write(f'{{"format": "remate-graph", "version": 1, "outputs": [{2 * layers}]')
        file.write(', "tensors": [' + ",".join(f'{{"name": "t", "bytes": {s}}}' for s in sizes))
        for i in range(2 * layers):
            inputs = [i] if i < layers else [2 * layers - 1 - i, i]
            op = {"name": "f", "cost": 1 + i * 53 % 17 * uneven, "inputs": inputs}
            file.write(("," if i else '], "ops": [') + json.dumps(op | {"outputs": [i + 1]}))
        file.write("]}")
    return path


def run_generated(bench: Bench) -> None:
    print_heading("generated")
    graph = bench.scratch / "graph.json"
    # Griewank's optimum for 1000 links and 10 snapshots is 3636 advances, and 1001 other ops.
    at_most = 1.02 * (3636 + 1001) / 2000 - 1
    outcome = bench.plan(write_chain(graph, 1000, uneven=False), 13_000)
    checks = fits(outcome, at_most, 2, ROW_MEMORY)
    bench.report("1,000 equal layers, room for 12", outcome, f"{at_most:.3%}", checks)
    for layers in (5_000, 50_000):
        write_chain(graph, layers, uneven=True)
        for budget in ("50%", "5%", "min"):
            outcome = bench.plan(graph, budget)
            seconds = SCALE_SECONDS if budget == "50%" else float("inf")
            checks = fits(outcome, float("inf"), seconds, SCALE_MEMORY)
            bench.report(f"{2 * layers:,} ops at {budget}", outcome, "-", checks)
    for layers, limit in ((5_000, 0.3), (50_000, 1.5)):
        outcome = bench.plan(write_chain(graph, layers, uneven=True), "5%", f"--time-limit={limit}")
        checks = fits(outcome, float("inf"), 1.1 * limit, SCALE_MEMORY)
        bench.report(f"{2 * layers:,} ops at 5%, limit {limit} s", outcome, "-", checks)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--program", type=Path, default=Path(sys.executable).with_name("remate"))
    parser.add_argument(
        "--checker",
        type=Path,
        help="a script that takes GRAPH PLAN and prints JSON with peak_bytes",
    )
    parser.add_argument(
        "--refuse",
        nargs=2,
        action="append",
        default=[],
        metavar=("GRAPH", "BUDGET"),
        help="a budget that must be refused",
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.program, arguments.checker, Path(scratch))
        for folder in arguments.folders:
            run_folder(bench, folder)
        run_generated(bench)
        for graph, budget in arguments.refuse:
            outcome = bench.plan(Path(graph), budget)
            checks = {"refusal": outcome.status == 1}
            bench.report(f"{Path(graph).name} at {budget}", outcome, "refused", checks)
    print(f"\nRows that miss a target: {bench.misses}")
    return 1 if bench.misses else 0


if __name__ == "__main__":
    sys.exit(main())
