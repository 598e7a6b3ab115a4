"""remate.Profile, from records whose figures are worked out by hand."""

import json
import math

import pytest

import remate
from remate._core import make_profile, profile_plan, with_measured_costs
from sample_graphs import record, training_graph


@pytest.fixture
def profile():
    records = [
        record("conv", [1.0, 3.0], "forward", "stem", output_bytes=400, workspace=50),
        record("relu", [0.5, 0.5], "forward", "stem", output_bytes=500, memory_bytes=2000),
        record("mean", [0.25, 0.25], "loss", output_bytes=4),
        record("conv", [3.0, 1.0], "forward", "stem", output_bytes=400, workspace=50),
        record("conv_grad", [2.25, 4.25], "backward", "stem", workspace=900, memory_bytes=3072),
    ]
    return make_profile("net", records, 16)


def names(rows):
    return [row.name for row in rows]


def test_totals_and_roll_ups(profile):
    assert (profile.seconds, profile.samples_per_second, profile.peak_bytes) == (8, 2, 3072)
    assert profile.deviation == pytest.approx(math.sqrt(2))
    conv = profile.ops[0]
    assert (conv.runs, conv.seconds, conv.deviation, conv.output_bytes) == (2, 4, 0, 400)
    phases = {"forward": 2.5, "loss": 0.25, "backward": 3.25, "recomputed": 2}
    assert [(row.name, row.seconds) for row in profile.phases] == list(phases.items())
    stem = profile.layers[0]
    assert stem.phase_seconds == {**phases, "loss": 0, "update": 0}
    assert (stem.output_bytes, stem.workspace_bytes) == (900, 900)
    assert profile.plan is profile.graph is None


def test_top_lists_and_thresholds(profile):
    assert names(profile.top(2)) == ["conv", "conv_grad"]
    assert names(profile.top(by="memory", min_bytes=451)) == ["conv_grad", "relu"]
    assert names(profile.top(by="memory", min_seconds=1)) == ["conv_grad", "conv"]
    assert names(profile.top(layers=True)) == ["stem", ""]
    for words in ("8.00 s +- 1.41 s over 2 steps", "2.0 samples per second", "Layers by memory"):
        assert words in str(profile)
    assert "relu" in str(profile)
    assert "relu" not in profile.table(min_seconds=1)
    with pytest.raises(ValueError, match="'time' or 'memory'"):
        profile.top(by="size")


def test_its_trace_has_mean_times_repeats_and_memory(profile, tmp_path):
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ops = [(event["name"], event["dur"]) for event in events if event.get("cat") == "op"]
    assert ops[::3] == [("conv", 2e6), ("conv (repeat)", 2e6)]
    counts = [(event["ts"], event["args"]["bytes"]) for event in events if event["ph"] == "C"]
    assert counts == [(2e6, 2000), (4.75e6, 3072)]


def test_a_planned_step_is_split_by_its_graph(tmp_path):
    graph = training_graph(tmp_path, 2, layer_name=["dense", "loss/mean"].__getitem__)
    plan = remate.plan(graph, "100%")
    profile = profile_plan(plan, [[1, 2, 3, 4, 5, 6], [3, 2, 3, 4, 5, 6]], [7] * 6, None)
    phases = {row.name: (row.seconds, row.output_bytes) for row in profile.phases}
    assert phases == {
        "forward": (2, 1000),
        "loss": (2, 1000),
        "backward": (8, 2200),
        "update": (10, 0),
    }
    assert profile.plan.cost == remate.plan(profile.graph, "100%").cost == 22
    with pytest.raises(ValueError, match="5 readings for a plan of 6 steps"):
        profile_plan(plan, [[1] * 5], [7] * 6, None)


def test_its_times_steer_the_planner(tmp_path, profile):
    graph = training_graph(tmp_path, 6)
    budget = graph.plain_peak_bytes - 1000
    for cheap in (1, 3):
        records = [
            record(f"block{index}/{phase}", [0.5, 0.5, 99] if index == cheap else [2.0] * 3, phase)
            for index in range(6)
            for phase in ("forward", "backward")
        ]
        measured = with_measured_costs(graph, make_profile("net", records, None))
        plan = remate.plan(measured, budget)
        assert [op for op in range(18) if plan.steps.count(op) > 1] == [cheap]
        assert plan.cost == pytest.approx(21 + 6 * 21 / 12 + 0.5)
    with pytest.raises(ValueError, match="another step"):
        with_measured_costs(graph, profile)


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ([], "no op ran"),
        ([record("a", [])], "no times"),
        ([record("a", [1.0]), record("b", [1.0, 2.0])], "'b' has 2 times"),
        ([record("a", [math.nan])], "time of nan"),
        ([record("a", [1.0], "sideways")], "phase 'sideways'"),
        ([record("a", [1.0], workspace=-1)], "-1 bytes"),
    ],
)
def test_a_bad_record_names_its_fault(records, words):
    with pytest.raises(ValueError, match=words):
        make_profile("net", records, None)
