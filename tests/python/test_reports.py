"""Plots, traces, DOT files and layer tables, read back by other parsers."""

import csv
import gzip
import json
import pickle
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

import remate
from program import error, output
from sample_graphs import HOSTILE, hostile_plan, training_graph

SVG_TEXT = "{http://www.w3.org/2000/svg}text"


@pytest.fixture(autouse=True)
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = remate.plan(training_graph(tmp_path, 12), 12_750)
    plan.save("plan.json")
    return plan


def texts_of(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter(SVG_TEXT)]


def test_the_memory_plot_draws_each_role_to_scale(plan):
    remate.plan(remate.Graph.load("graph.json"), solver="keep-all").plot("memory.PNG")
    image = Image.open("memory.PNG").convert("RGB")
    x = round(2 * (70 + (864 - 70) * 12.5 / 36))  # the peak's step
    column = [image.getpixel((x, y)) for y in range(140, image.height)]
    colours = [(0x4A, 0x6F, 0xA5), (0xA5, 0x8F, 0xC9), (0xED, 0xA1, 0x45), (0x5F, 0xB8, 0xA5)]
    heights = [column.count(colour) for colour in colours]
    per_byte = 600 / (1.03 * plan.plain_peak_bytes)
    assert heights == pytest.approx([size * per_byte for size in (1200, 2400, 1100, 13000)], abs=3)
    title = image.convert("L").crop((0, 10, 400, 60))
    assert title.getextrema()[0] < 64, "the title was not drawn"


def test_the_schedule_plot_marks_each_run_in_its_stage(plan):
    plan.plot("schedule.svg", kind="schedule")
    root = ElementTree.parse("schedule.svg").getroot()
    left, right, top, bottom = (
        float(root.get(f"data-{side}")) for side in ("left", "right", "top", "bottom")
    )
    drawn = [part for part in root if part.get("class") == "fill repeat"][-1].get("d")
    cells = {
        (
            round(36 * (float(x) - left) / (right - left)),
            round(36 * (float(y) - top) / (bottom - top)),
        )
        for x, y in re.findall(r"M([\d.]+) ([\d.]+)", drawn)
    }
    steps = plan.steps
    repeats = {(op, len(set(steps[:at]))) for at, op in enumerate(steps) if op in steps[:at]}
    assert cells == repeats != set()


def test_the_curve_shows_the_bound_and_the_baselines():
    plots = "--curve curve.svg --schedule s.png --memory m.svg"
    output(f"report graph.json plan.json {plots} --time-limit 0.5")
    rule = remate.plan(remate.Graph.load("graph.json"), solver="chen-sqrt")
    assert {"proven bound", "this plan", f"chen-sqrt +{rule.overhead:.0%}"} <= set(
        texts_of(Path("curve.svg").read_text())
    )
    assert Image.open("s.png").format == "PNG"
    assert "budget 12.5 KiB" in texts_of(Path("m.svg").read_text())


def test_a_trace_nests_its_slices_marks_repeats_and_counts_memory(plan):
    plan.save_trace("trace.json.gz")
    events = json.loads(gzip.decompress(Path("trace.json.gz").read_bytes()))["traceEvents"]
    open_ends = []
    for event in (each for each in events if each["ph"] == "X"):
        start, end = event["ts"], event["ts"] + event["dur"]
        open_ends = [each for each in open_ends if each > start]
        assert len(open_ends) == ["step", "phase", "layer", "op"].index(event["cat"])
        assert all(end <= each for each in open_ends)
        open_ends.append(end)
    ops = [event for event in events if event.get("cat") == "op"]
    repeats = [op in plan.steps[:at] for at, op in enumerate(plan.steps)]
    assert [op["args"]["repeat"] for op in ops] == repeats
    assert [op["name"].endswith(" (repeat)") for op in ops] == repeats
    assert max(event["args"]["bytes"] for event in events if event["ph"] == "C") == plan.peak_bytes
    totals = json.loads(output("inspect trace.json.gz --json"))
    assert totals["total_seconds"] == pytest.approx(plan.cost)


def test_the_layers_add_up_to_the_plan(plan):
    layers = json.loads(output("report graph.json plan.json --json"))
    assert sum(layer["planned_peak_bytes"] for layer in layers) == plan.peak_bytes
    assert sum(layer["plain_peak_bytes"] for layer in layers) == plan.plain_peak_bytes
    assert sum(layer["cost"] + layer["extra_cost"] for layer in layers) == pytest.approx(plan.cost)
    assert sum(layer["extra_runs"] for layer in layers) == len(plan.steps) - 36
    assert "Largest layers" in output(
        "report graph.json plan.json --html plan.html --time-limit 0.1"
    )
    assert Path("plan.html").read_text().startswith("<!doctype html>")


def test_hostile_names_stay_text(tmp_path):
    hostile_plan(tmp_path)[1].save("plan.json")
    line = "report graph.json plan.json"
    assert [layer["layer"] for layer in json.loads(output(f"{line} --json"))] == HOSTILE
    table = output(f"{line} --csv --trace trace.json --memory memory.svg --schedule s.png")
    guarded = [f"'{name}" if name.startswith("=") else name for name in HOSTILE]
    assert [row["layer"] for row in csv.DictReader(table.splitlines())] == guarded
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert {event["name"] for event in events if event.get("cat") == "layer"} == set(HOSTILE)
    assert texts_of(Path("memory.svg").read_text())[0].endswith(HOSTILE[1])


def test_graphviz_reads_the_graph_with_its_names(tmp_path):
    graph, plan = hostile_plan(tmp_path)
    plan.save("plan.json")
    graph.save_dot("plain.dot")
    output("inspect graph.json --dot same.dot")
    assert Path("same.dot").read_text() == Path("plain.dot").read_text()
    assert Path("plain.dot").read_text().count(" -> ") == 4 + 9 + 5
    output("report graph.json plan.json --dot plan.dot")
    texts = texts_of(subprocess.check_output(["dot", "-Tsvg", "plan.dot"]))
    assert {f"{name}/forward" for name in HOSTILE} <= set(texts)
    repeated = {op for op in plan.steps if plan.steps.count(op) > 1}
    assert sum(" times" in text for text in texts) == len(repeated) > 0


def test_a_plan_keeps_its_graph_unless_it_is_loaded_alone(plan):
    alone = remate.Plan.load("plan.json")
    with pytest.raises(ValueError, match=r"Plan\.load\(path, graph\)"):
        alone.report("plan.html")
    assert "<svg" not in pickle.loads(pickle.dumps(alone))._repr_html_()
    loaded = remate.Plan.load("plan.json", remate.Graph.load("graph.json"))
    assert loaded._repr_html_() == pickle.loads(pickle.dumps(plan))._repr_html_()
    assert "<svg" in loaded._repr_html_()
    with pytest.raises(ValueError, match="'schedule' or 'curve', not 'time'"):
        plan.plot("plot.svg", kind="time")


def test_a_graph_without_ops_has_a_report():
    empty = {"format": "remate-graph", "version": 1, "tensors": [], "ops": [], "outputs": []}
    Path("graph.json").write_text(json.dumps(empty))
    output("plan graph.json --budget 1000 --output plan.json")
    output(
        "report graph.json plan.json --html a.html --trace a.json --curve a.png --schedule a.svg"
    )
    assert not re.search(r"\b(nan|inf)\b", Path("a.html").read_text())
    assert "Plain peak: 0 B" in output("inspect graph.json")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("report graph.json plan.json --memory plot.jpg", "must end in .svg or .png"),
        ("report graph.json plan.json --html plan.json", "would replace an input"),
        ("report graph.json plan.json --trace -", "needs a file's name"),
        ("report graph.json plan.json --html absent/plan.html", "cannot write"),
        ("report graph.json plan.json --html plan.html --time-limit 0", "more than zero"),
        ("report graph.json plan.json --json --csv", "not both"),
        ("inspect graph.json --batch 10", "together"),
    ],
)
def test_bad_usage(line, words):
    assert words in error(line, 2)


def test_inspect_says_why_a_graph_does_not_fit():
    graph = remate.Graph.load("graph.json")
    figures = json.loads(output("inspect graph.json --json --top 2 --batch 10 --budget 44kB"))
    assert figures["smallest_budget_bytes"] == remate.plan(graph, "min").peak_bytes == 7750
    assert figures["largest_at_peak"] == [
        {"name": name, "bytes": 1000, "layer": "block0", "role": "activations"}
        for name in ("input", "block0/forward:0")
    ]
    # 3750 bytes are fixed. Plainly 14 tensors of 100 bytes a sample are alive, and at the least 4.
    assert (figures["largest_plain_batch"], figures["largest_batch"]) == (28, 100)
    assert "(7750 bytes), 43.7% of the plain peak" in output("inspect graph.json")
    assert "smallest" not in output("inspect graph.json --quick")


def test_a_budget_error_names_layers_and_a_batch_that_fits(plan):
    graph = remate.Graph.load("graph.json")

    def refusal(budget):
        with pytest.raises(remate.BudgetError) as caught:
            remate._core.StepPlanner(budget).plan(graph, int, None, 0, batch_size=10)
        assert caught.value.smallest_budget == 7750
        return str(caught.value)

    message = refusal(6000)
    assert "'input' (1000 B) in layer 'block0'" in message
    assert message.endswith("The largest batch that would fit is about 5, not 10.")
    assert refusal(4000).endswith("Not even a batch of 1 would fit.")
    assert "would fit" not in refusal("30%")
    assert "1000 B    'input' in layer 'block0'" in remate._core.explain_exhaustion(plan)
