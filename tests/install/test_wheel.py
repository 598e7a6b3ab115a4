"""A wheel built from the source distribution, in a new environment, under a path with spaces."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from samples import ROOT

GRAPH = ROOT / "tests/released/graph-v1.json"


def run(*command):
    result = subprocess.run(command, cwd="/", capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, ROOT)
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder / "my source")
    source = next(folder.glob("my source/*"))
    # The other suites test the optimised core, and this one compiles far sooner without.
    unoptimised = "--config-setting=cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0"
    run(sys.executable, "-m", "build", "--wheel", unoptimised, "--outdir", folder, source)
    shutil.rmtree(source)
    return next(folder.glob("*.whl"))


def environment_with(wheel, folder):
    run(sys.executable, "-m", "venv", folder / "my environment")
    python = folder / "my environment/bin/python"
    # A dependency that must be built would need tools that a user may not have.
    run(python, "-m", "pip", "install", "--only-binary=:all:", wheel)
    return python


def test_it_has_the_licences(wheel):
    with zipfile.ZipFile(wheel) as archive:
        paths = [name for name in archive.namelist() if name.endswith("/LICENSE")]
        texts = {Path(name).parent.name: archive.read(name).decode() for name in paths}
    assert "Apache License" in texts.pop("licenses")
    assert texts.keys() == {"HiGHS", "fmt", "nanobind", "nlohmann-json", "robin-map"}
    assert all("Copyright" in text and "AS IS" in text for text in texts.values())


def test_the_program_runs_and_a_missing_framework_is_named(wheel, tmp_path):
    python = environment_with(wheel, tmp_path)
    printed = run(python.with_name("remate"), "plan", GRAPH, "-b", "10kB", "--solver", "milp")
    assert "the gap is 0" in printed
    for extra in ("torch", "tensorflow"):
        with pytest.raises(AssertionError, match=rf'pip install "remate\[{extra}\]"'):
            run(python, "-c", f"import remate.{extra}")


OTHER_SOLVERS = [
    "import highspy; h = highspy.Highs(); h.minimize(h.addIntegral(lb=1.5));"
    "assert h.getObjectiveValue() == 2",
    "from ortools.linear_solver import pywraplp; s = pywraplp.Solver.CreateSolver('HIGHS');"
    "s.Minimize(s.IntVar(2, 9, 'x')); s.Solve(); assert s.Objective().Value() == 2",
    "from scipy.optimize import milp; assert milp([1], integrality=[1], bounds=(1.5, 9)).fun == 2",
]


def test_it_solves_beside_other_copies_of_highs_in_either_order(wheel, tmp_path):
    python = environment_with(wheel, tmp_path)
    run(python, "-m", "pip", "install", "--no-compile", "highspy", "ortools", "scipy")
    ours = f"import remate; graph = remate.Graph.load({str(GRAPH)!r});"
    ours += "assert remate.plan(graph, '10kB', solver='milp').gap == 0"
    for theirs in OTHER_SOLVERS:
        run(python, "-c", "\n".join([ours, theirs, ours]))
        run(python, "-c", "\n".join([theirs, ours, theirs]))


@pytest.mark.parametrize("suite", ["torch", "tensorflow"])
def test_it_trains_within_a_budget(wheel, tmp_path, suite):
    python = environment_with(wheel, tmp_path)
    # The frameworks take gigabytes, so they are borrowed. Our editable install does not come along.
    packages = next(python.parents[1].glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import remate; print(remate.__file__)").startswith(str(packages))
    test = ROOT / "tests" / suite / "test_random_networks.py"
    assert "1 passed" in run(python, "-m", "pytest", test, "-k", "[0]")
