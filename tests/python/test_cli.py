"""The native `remate` program, run as a user runs it."""

import csv
import gzip
import json
import os
import pty
from pathlib import Path

import pytest

from program import error, output, remate
from sample_graphs import chain

LAYERS = 10
PLAIN_PEAK = (LAYERS + 2) * 1000


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("graph.json").write_text(json.dumps(chain(LAYERS)))


def test_version_and_help():
    assert output("--version").startswith("remate 0.")
    for command in (
        "plan",
        "verify",
        "inspect",
        "report",
        "compare",
        "sweep",
        "export",
        "estimate",
    ):
        assert f"\n  {command} " in output("--help")
        subject = "MODEL" if command == "estimate" else "GRAPH"
        assert output(f"{command} --help").startswith(f"Usage: remate {command} {subject}")
        assert output(f"help {command}") == output(f"{command} --bad -h")


def test_plan_then_verify():
    printed = json.loads(output("plan --budget 75% graph.json --output plan.json.gz --json"))
    assert printed == json.loads(gzip.decompress(Path("plan.json.gz").read_bytes()))
    assert printed["format"] == "remate-plan"
    assert printed["budget_bytes"] == printed["peak_bytes"] == 9000
    assert printed["cost"] == len(printed["steps"]) == 23
    assert printed["overhead_bound"] == pytest.approx(0.15)
    checked = json.loads(output("verify graph.json plan.json.gz --json"))
    assert (checked["valid"], checked["peak_bytes"], checked["cost"]) == (True, 9000, 23)
    assert "The plan is valid" in output("verify graph.json plan.json.gz")


def test_plan_prints_a_table():
    assert "+15.0%" in output("plan graph.json -b 9kB --seed 3 --threads 1 --time-limit 60")


def test_commands_work_in_a_pipe():
    plan = output("plan - --budget 9000 --output -", input=json.dumps(chain(LAYERS)))
    assert json.loads(output("verify graph.json - --json", input=plan))["peak_bytes"] == 9000


def test_a_refusal_gives_a_budget_that_works():
    message = error("plan graph.json --budget 3000 --output plan.json", 1)
    assert "proven impossible" in message
    assert not Path("plan.json").exists()
    smallest = message.split("The smallest budget found is ")[1].split()[0]
    for budget in (smallest, "min"):
        plan = json.loads(output(f"plan graph.json --budget {budget} --json"))
        assert plan["peak_bytes"] <= plan["budget_bytes"] == int(smallest)


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"steps": [0]}, 1, "'op1' never runs"),
        ({"budget_bytes": 8999}, 1, "over its budget"),
        ({"graph_fingerprint": "0"}, 2, "plan.json: the plan was made for another graph"),
        ({"steps": "all"}, 2, "plan.json: steps: expected a list"),
    ],
)
def test_verify_refuses(change, status, words):
    plan = json.loads(output("plan graph.json --budget 9000 --json"))
    Path("plan.json").write_text(json.dumps(plan | change))
    assert words in error("verify graph.json plan.json", status)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "a command is missing"),
        ("pan", "unknown command 'pan'"),
        ("plan --budget min", "GRAPH is missing"),
        ("plan graph.json", "--budget is missing"),
        ("plan graph.json --budget", "--budget needs a value"),
        ("plan graph.json 50%", "unexpected argument '50%'"),
        ("plan graph.json -b 50% --fast", "unknown option '--fast'"),
        ("plan graph.json -b 50% -x", "unknown option '-x'"),
        ("plan graph.json -b 50% --json=1", "--json takes no value"),
        ("plan graph.json -b 0.5", "write 50%"),
        ("plan graph.json -b auto", "only a front end"),
        ("plan graph.json -b 50% --solver best", "unknown solver 'best'"),
        ("plan graph.json -b 50% --time-limit 1s", "--time-limit takes a number"),
        ("plan graph.json -b 50% --time-limit -1", "more than zero seconds"),
        ("plan graph.json -b 50% --threads -1", "--threads takes a whole number"),
        ("plan graph.json -b 100% -o ./graph.json", "would replace an input"),
        ("plan graph.json -b 100% -o absent/plan.json", "cannot write"),
        ("plan graph.json --solver milp", "--budget is missing"),
        ("plan graph.json --solver chen-sqrt --candidates all", "articulation or linear"),
        ("plan graph.json --solver chen-greedy --segment-bytes 5%", "--segment-bytes takes"),
        ("plan graph.json --solver keep --keep t3 opp5", "did you mean 'op5'"),
        ("plan graph.json -b 50% --keep t3", "is for solver 'keep'"),
        ("compare graph.json", "--budget is missing"),
        ("compare graph.json -b 50% --solver best", "unknown solver 'best'"),
        ("compare graph.json -b 50% --keep opp5", "did you mean 'op5'"),
        ("export graph.json program.txt -b 50%", "must end in .mps or .lp"),
        ("export graph.json absent/program.lp -b 50%", "cannot write"),
        ("export graph.json program.lp -b 999", "1000 that are resident"),
        ("inspect absent.json", "absent.json: cannot read"),
        ("verify graph.json graph.json", "expected 'remate-plan'"),
        ("verify - -", "both"),
        ("sweep graph.json --points 1", "from 2 to"),
        ("sweep graph.json --json --csv", "not both"),
    ],
)
def test_bad_usage_or_input(line, words):
    assert words in error(line, 2)


@pytest.mark.parametrize(
    ("cost", "words"),
    [("NaN", "no NaN"), ("-Infinity", "no NaN or Infinity"), ("// one", "no comments")],
)
def test_what_json_lacks_is_named(cost, words):
    Path("graph.json").write_text(json.dumps(chain(LAYERS)).replace('"cost": 1', f'"cost": {cost}'))
    assert words in error("inspect graph.json", 2)


def test_a_tiny_budget_gets_a_hint():
    assert "did you mean 8GiB?" in error("plan graph.json --budget 8", 1)
    assert "did you mean" not in error("plan graph.json --budget 3000", 1)


@pytest.mark.parametrize(
    ("options", "cost"),
    [
        ("chen-sqrt --candidates linear", 26),
        ("chen-greedy --segment-bytes 1kB", 24),
        ("keep --keep t2 op3 --keep t5", 22),
        ("lp-rounding -b 9000 --random-rounding", 23),
        ("milp -b 9000 --prove", 23),
    ],
)
def test_solver_options(options, cost):
    plan = json.loads(output(f"plan graph.json --solver {options} --json"))
    assert (plan["solver"], plan["cost"]) == (options.split()[0], cost)
    assert plan.get("gap") == (0 if plan["solver"] == "milp" else None)


def test_compare():
    figures = json.loads(output("compare graph.json -b 9000 --keep t5 --json"))
    assert figures["overhead_bound"] == pytest.approx(0.15)
    rows = {(row["solver"], row["candidates"]): row for row in figures["solvers"]}
    assert len(rows) == 13
    assert rows["auto", None]["cost"] == rows["milp", None]["cost"] == 23
    assert rows["keep-all", None]["peak_bytes"] == PLAIN_PEAK
    for row in rows.values():
        assert row["status"] == ("fits" if row["peak_bytes"] <= 9000 else "over budget")
    table = output("compare graph.json -b 3000 --solver auto --solver revolve").splitlines()
    assert [line.split()[0] for line in table[2:]] == ["auto", "revolve"]
    assert table[2].endswith("impossible")


@pytest.mark.parametrize(("name", "section"), [("program.mps", "ROWS"), ("program.lp", "bin")])
def test_export(name, section):
    assert output(f"export graph.json {name} --budget 75%") == ""
    assert {section, "run_19_0", "held_10_3"} <= set(Path(name).read_text().split())


def test_inspect():
    figures = json.loads(output("inspect graph.json --json"))
    assert (figures["ops"], figures["tensors"], figures["plain_cost"]) == (20, 21, 20)
    assert (figures["resident_bytes"], figures["peak_bound_bytes"]) == (1000, 4000)
    assert (figures["plain_peak_bytes"], figures["peak_op"]) == (PLAIN_PEAK, "op10")
    assert "(12000 bytes) at op 'op10'" in output("inspect graph.json")


def test_sweep():
    line = "sweep graph.json -b 100% -b 3000 -b 9000"
    points = json.loads(output(f"{line} --json"))
    expected = [(3000, None, "impossible"), (9000, 23, "fits"), (PLAIN_PEAK, 20, "fits")]
    assert [(p["budget_bytes"], p["cost"], p["status"]) for p in points] == expected
    rows = list(csv.DictReader(output(f"{line} --csv").splitlines()))
    assert [list(row) for row in rows] == [list(point) for point in points]
    assert [row["peak_bytes"] for row in rows] == ["", "9000", "12000"]
    table = output("sweep graph.json --points 3").splitlines()
    assert len(table) == 4
    assert "100.0%" in table[-1]


def test_progress_shows_on_a_terminal_and_is_cleared():
    screen, terminal = pty.openpty()
    assert remate("plan graph.json --budget 50%", stderr=terminal).returncode == 0
    os.close(terminal)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    assert "planning [" in shown
    assert shown.endswith(" \r")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_output_that_cannot_be_written_is_an_error():
    with Path("/dev/full").open("w") as full:
        result = remate("inspect graph.json", stdout=full)
    assert result.returncode == 2
    assert "cannot write" in result.stderr
