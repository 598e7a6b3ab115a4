"""Runs the `remate` program for the planner's benchmarks, and measures it."""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

NO_PLAN_FITS = 1
RULES = ("chen-sqrt", "chen-greedy", "revolve", "keep-all", "keep-none", "speed", "memory")


@dataclass
class Outcome:
    result: Any  # the command's JSON, or None if no plan fits
    seconds: float
    cpu_seconds: float
    memory_bytes: int


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--program", type=Path, default=Path(sys.executable).with_name("remate"))
    return parser


def run(program: Path, *arguments: str | Path) -> Outcome:
    start = time.perf_counter()
    command = [program, *arguments, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    code = os.waitstatus_to_exitcode(status)
    if code not in (0, NO_PLAN_FITS):
        sys.exit(f"{' '.join(map(str, command))} ended with {code}: {output.decode()}")
    return Outcome(
        json.loads(output) if code == 0 else None,
        seconds,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    )


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")
