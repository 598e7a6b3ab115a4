"""`remate` itself, without a framework."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import remate
from sample_graphs import chain
from surface import assert_is_as_released


def load_chain(folder, layers):
    graph = chain(layers, cost=lambda index: 1 + index * 7 % 5)
    (folder / "chain.json").write_text(json.dumps(graph))
    return remate.Graph.load(folder / "chain.json")


def test_public_names_are_as_released():
    assert_is_as_released(remate)


@pytest.mark.parametrize("extra", ["torch", "tensorflow"])
def test_an_old_framework_is_named_with_what_to_install(tmp_path, extra):
    (tmp_path / f"{extra}.py").write_text('__version__ = "2.9.1+cpu"')
    command = [sys.executable, "-c", f"import remate.{extra}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert f'pip install "remate[{extra}]" (found 2.9.1+cpu)' in result.stderr


def test_import_loads_no_framework():
    code = "import sys, remate; print({'tensorflow', 'keras', 'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("budget", [9000, 9e3, "9kB", "50%"])
def test_plan_fits_by_recomputing(tmp_path, budget):
    graph = load_chain(tmp_path, 16)
    assert (graph.plain_peak_bytes, graph.resident_bytes, graph.op_count) == (18000, 1000, 32)
    plan = remate.plan(graph, budget)
    assert plan.peak_bytes <= plan.budget_bytes == 9000
    assert len(plan.steps) > 32
    assert plan.overhead > 0
    assert "planned peak" in str(plan)


def test_graph_and_plan_survive_saving_and_pickling(tmp_path):
    graph = load_chain(tmp_path, 8)
    plan = remate.plan(graph, "min")
    graph.save(tmp_path / "graph.json.gz")
    plan.save(str(tmp_path / "plan.json"))
    for copy in (remate.Graph.load(tmp_path / "graph.json.gz"), pickle.loads(pickle.dumps(graph))):
        assert remate.plan(copy, "min").steps == plan.steps
    for copy in (remate.Plan.load(tmp_path / "plan.json"), pickle.loads(pickle.dumps(plan))):
        assert (copy.steps, copy.peak_bytes, copy.cost) == (plan.steps, plan.peak_bytes, plan.cost)


def test_budget_error_names_a_budget_that_works(tmp_path):
    graph = load_chain(tmp_path, 8)
    with pytest.raises(ValueError, match="resident") as caught:
        remate.plan(graph, 2000)
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, remate.BudgetError)
    assert str(error.smallest_budget) in str(error)
    assert remate.plan(graph, error.smallest_budget).peak_bytes == error.smallest_budget


def test_bad_input_names_its_fault(tmp_path):
    graph = load_chain(tmp_path, 2)
    with pytest.raises(FileNotFoundError, match=r"absent\.json"):
        remate.Graph.load(tmp_path / "absent.json")
    with pytest.raises(ValueError, match="remate-plan"):
        remate.Plan.load(tmp_path / "chain.json")
    with pytest.raises(ValueError, match="unknown unit"):
        remate.plan(graph, "8 gigs")
    with pytest.raises(ValueError, match="clever"):
        remate.plan(graph, "50%", solver="clever")


def test_a_classic_rule_needs_no_budget(tmp_path):
    graph = load_chain(tmp_path, 9)
    by_sqrt = remate.plan(graph, solver="chen-sqrt", candidates="linear")
    assert by_sqrt.budget_bytes == by_sqrt.peak_bytes == 7000
    assert remate.plan(graph, None, solver="keep", keep=("t3", "op5")).steps == by_sqrt.steps
    assert remate.plan(graph, solver="chen-greedy", segment_bytes=2000).steps == by_sqrt.steps
    with pytest.raises(ValueError, match="'auto' needs a budget"):
        remate.plan(graph)
    with pytest.raises(TypeError):
        remate.plan(graph, solver="keep", keep="t3")


def test_the_integer_programs_come_with_the_package(tmp_path):
    graph = load_chain(tmp_path, 6)
    exact = remate.plan(graph, 7000, solver="milp", time_limit=600, prove=True)
    assert exact.gap == pickle.loads(pickle.dumps(exact)).gap == 0
    assert exact.overhead_bound == pytest.approx(exact.overhead, rel=1e-4)
    rounded = remate.plan(graph, 7000, solver="lp-rounding", threshold=0.5)
    assert rounded.cost >= exact.cost
    assert rounded.gap is None


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_ends_the_integer_program(tmp_path):
    graph = load_chain(tmp_path, 40)
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        remate.plan(graph, 6000, solver="milp")


@pytest.mark.usefixtures("interruptible")
def test_planning_releases_the_gil_and_stops_on_ctrl_c(tmp_path):
    graph = load_chain(tmp_path, 20_000)
    # The timer's thread can send the signal only while the planner does not hold the GIL.
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    plans = []
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        # Within one C call, so that a plan is kept even if the interrupt is raised right after.
        plans.extend(map(remate.plan, [graph], ["min"]))
        timer.join()
    assert plans == []


def test_stubs_describe_the_extension():
    from nanobind.stubgen import StubGen

    def declared(text):
        return re.findall(r"(?:def|class) (\w+)", text)

    generator = StubGen(remate._core)
    generator.put(remate._core)
    shipped = (Path(remate.__file__).parent / "_core.pyi").read_text()
    assert declared(shipped) == declared(generator.get()), "run `make stubs`"
