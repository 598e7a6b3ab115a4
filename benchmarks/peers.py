"""Measures Remate beside the other ways to save memory: peak, step time and equal results.

All ways train one model in one process, and take turns. It writes FRAMEWORK.json and
FRAMEWORK.png, and its exit status is 1 if a target is missed.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import remate

os.environ.setdefault("REMATE_CACHE_DIR", "off")

PLAIN = "plain"
EVERY_BLOCK = "checkpoint every block"
HALVED, AMPLE, SMALLEST = "Remate, activations halved", "Remate, ample budget", "Remate, min"
AT_PEER = "Remate at the peak of: "
STARTUP_MODEL = "ResNet-50"


@dataclass
class Way:
    peak_bytes: int
    is_equal: bool
    expected: float | None
    """The slowdown that Remate's plan predicts."""
    seconds: list[float] = field(default_factory=list)
    ratio: float = 0
    """The median, over the rounds, of its time over the plain step's."""
    quartiles: tuple[float, float] = (0, 0)


class Contest:
    def __init__(self, subject: Any) -> None:
        self.ways: dict[str, Way] = {}
        self._subject = subject
        self._steps: dict[str, Callable[[], object]] = {}
        self._reference: object = None

    def enter(self, name: str, step: Callable[[], object], planned: Any = None) -> None:
        subject = self._subject
        subject.reset()
        for _ in range(2):
            step()
        digest = subject.digest()
        self._reference = self._reference or digest
        peak = subject.peak_of(step)
        if planned and peak > planned.plan.budget_bytes:
            sys.exit(f"{name}: the peak of {peak} bytes is over the budget")
        self.ways[name] = Way(peak, digest == self._reference, planned and planned.plan.overhead)
        self._steps[name] = step

    def enter_remate(self, name: str, budget: int | str, **options: Any) -> None:
        try:
            self.enter(name, *self._subject.remate(budget, **options))
        except remate.BudgetError as error:
            print(f"{name}: refused; the smallest budget is {error.smallest_budget}")

    def race(self, rounds: int) -> None:
        for _ in range(rounds):
            for name, step in self._steps.items():
                start = time.perf_counter()
                step()
                self.ways[name].seconds.append(time.perf_counter() - start)
        for way in self.ways.values():
            pairs = zip(way.seconds, self.ways[PLAIN].seconds, strict=True)
            low, way.ratio, high = statistics.quantiles([ours / plain for ours, plain in pairs])
            way.quartiles = low, high


def halved_budget(subject: Any, plain_peak: int) -> int:
    return (subject.floor_bytes() + plain_peak) // 2


def compare(subject: Any, rounds: int, skipped: list[str]) -> dict[str, Way]:
    contest = Contest(subject)
    contest.enter(PLAIN, subject.plain())
    plain_peak = contest.ways[PLAIN].peak_bytes
    for name, make in subject.peers().items():
        if not any(word in name for word in skipped):
            contest.enter(name, make())
            options = {"backend": "inductor"} if "Inductor" in name else {}
            contest.enter_remate(AT_PEER + name, contest.ways[name].peak_bytes, **options)
    contest.enter_remate(AMPLE, 2 * plain_peak)
    contest.enter_remate(HALVED, halved_budget(subject, plain_peak))
    contest.enter_remate(SMALLEST, "min")
    if subject.is_language_model:
        contest.enter_remate(f"{SMALLEST}, exact=False", "min", exact=False)
    contest.race(rounds)
    return contest.ways


def judge(ways: dict[str, Way], subject: Any) -> Iterator[tuple[str, float, float]]:
    """Each target, its figure, and the most that the figure may be."""
    peers = {name: way for name, way in ways.items() if "Remate" not in name and name != PLAIN}
    for name, peer in peers.items():
        ours = ways[AT_PEER + name].ratio if AT_PEER + name in ways else float("inf")
        yield f"step time over that of: {name}", ours / peer.ratio, 1
        if name == EVERY_BLOCK:
            yield f"slowdown over that of: {name}", (ours - 1) / (peer.ratio - 1), 0.6
    for name, most in ((HALVED, 1.08), (AMPLE, 1.02)):
        yield f"step time: {name}", ways[name].ratio if name in ways else float("inf"), most
    if subject.is_language_model and peers:
        floor, lowest = subject.floor_bytes(), min(peer.peak_bytes for peer in peers.values())
        share = (ways[SMALLEST].peak_bytes - floor) / (lowest - floor)
        yield "lowest peak above the floor, over the peers'", share, 0.6


def print_ways(name: str, ways: dict[str, Way]) -> None:
    print(f"\n### {name}: the plain step takes {statistics.median(ways[PLAIN].seconds):.2f} s\n")
    print("| way | peak MiB | step time | quartiles | expected | equal |\n" + "|---" * 6 + "|")
    for label, way in ways.items():
        expected = "" if way.expected is None else f"{1 + way.expected:.2f}"
        print(
            f"| {label} | {way.peak_bytes / 2**20:.0f} | {way.ratio:.2f} "
            f"| {way.quartiles[0]:.2f} to {way.quartiles[1]:.2f} | {expected} "
            f"| {'yes' if way.is_equal else 'no'} |"
        )


def _is_exact_remate(name: str) -> bool:
    return "Remate" in name and "exact=False" not in name and "Inductor" not in name


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.2 * max(3, len(results)), 4.2), layout="constrained")
    for axes, (model, result) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        points = {
            name: (way["peak_bytes"] / 2**20, way["ratio"]) for name, way in result["ways"].items()
        }
        ours = sorted(at for name, at in points.items() if _is_exact_remate(name))
        axes.plot(*zip(*ours, strict=True), "o-", color="black", markersize=4, label="Remate")
        for name, at in points.items():
            if name.startswith(AT_PEER) and "Inductor" in name:
                axes.scatter(*at, facecolor="none", color="black", s=90, label="Remate, Inductor")
        peers = (name for name in points if "Remate" not in name)
        for name, marker in zip(peers, "*sD^vPX<", strict=False):
            axes.scatter(*points[name], marker=marker, s=50, label=name, zorder=3)
        axes.set(title=model, xlabel="measured peak (MiB)", ylabel="step time / plain")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=80)


def time_startup(framework: str, device: str, budget: int) -> Iterator[tuple[str, float, float]]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, framework, f"--device={device}", f"--start={budget}"]
        for name, most in (("seconds to the first step", 20), ("the same from the cache", 10)):
            output = subprocess.check_output(command, env=os.environ | {"REMATE_CACHE_DIR": cache})
            yield name, float(output.split()[-1]), most


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["torch", "tensorflow"])
    parser.add_argument("--models", nargs="+", help="all by default")
    parser.add_argument("--skip", nargs="+", default=[], help="words in the names of peers")
    parser.add_argument("--device", default="cpu", help="for PyTorch")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    parser.add_argument("--start", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.device == "cuda" and not importlib.import_module("torch").cuda.is_available():
        print("Skipped: there is no CUDA device")
        return 0
    front = importlib.import_module(f"peers_{options.framework}")
    if options.start:
        subject = front.Subject(STARTUP_MODEL, options.device)
        start = time.perf_counter()
        subject.remate(options.start)[0]()
        print(time.perf_counter() - start)
        return 0

    options.output.mkdir(parents=True, exist_ok=True)
    results, misses = {}, 0
    for name in options.models or front.MODELS:
        subject = front.Subject(name, options.device)
        ways = compare(subject, options.rounds, options.skip)
        targets = list(judge(ways, subject))
        if name == STARTUP_MODEL:
            budget = halved_budget(subject, ways[PLAIN].peak_bytes)
            targets += time_startup(options.framework, options.device, budget)
        print_ways(name, ways)
        for target, figure, most in targets:
            misses += figure > most
            print(f"- {target}: {figure:.2f}, at most {most}" + " (missed)" * (figure > most))
        sys.stdout.flush()
        results[name] = {
            "floor_bytes": subject.floor_bytes(),
            "ways": {label: asdict(way) for label, way in ways.items()},
            "targets": targets,
        }
        (options.output / f"{options.framework}.json").write_text(json.dumps(results, indent=1))
    draw(results, options.output / f"{options.framework}.png")
    return 1 if misses else 0


if __name__ == "__main__":
    raise SystemExit(main())
