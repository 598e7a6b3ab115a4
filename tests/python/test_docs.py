"""The manual's links lead somewhere, and its samples that need no framework run."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import remate
from program import PROGRAM, output
from sample_graphs import training_graph
from samples import PAGES, ROOT, assert_is_sound, blocks, python_samples, run_sample


@pytest.mark.parametrize("sample", python_samples(None, remate))
def test_python_sample(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plans = run_sample(sample, {"graph": training_graph(tmp_path, 8)}, remate)
    assert len(plans) == sample.count("remate.plan(")
    for plan in plans:
        assert_is_sound(plan)
    assert min(plan.peak_bytes / plan.plain_peak_bytes for plan in plans) <= 0.7


def test_command_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    training_graph(tmp_path, 14)
    output("plan graph.json --budget 50% --output plan.json")
    output("report graph.json plan.json --trace trace.json")
    lines = re.findall(r"^    (remate .*)", (ROOT / "docs/cli.md").read_text(), re.MULTILINE)
    assert len(lines) > 10
    path = f"{Path(PROGRAM).parent}:{os.environ['PATH']}"
    for line in lines:
        command = ["bash", "-o", "pipefail", "-c", line]
        subprocess.run(command, env=os.environ | {"PATH": path}, check=True)


def test_the_sample_plan_fits_the_sample_graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _, text in blocks("json"):
        Path(json.loads(text)["format"]).write_text(text)
    assert json.loads(output("verify remate-graph remate-plan --json"))["peak_bytes"] == 1668


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), f"{name}#{anchor}"
