"""A second run starts from what the first one left on disk."""

import pytest
import torch

from remate.torch._measure import probe
from torch_checks import check
from torch_models import perceptron


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Trains as a new process would, and returns how many ops it probed and plans it searched."""
    monkeypatch.setenv("REMATE_CACHE_DIR", str(tmp_path))
    probed, measure = [], probe._measure
    monkeypatch.setattr(probe, "_measure", lambda *all: probed.append(all) or measure(*all))

    def train(budget="75%"):
        probed.clear()
        step = check("compile_step", perceptron(torch.nn.Dropout()), budget)
        return len(probed), step._planner._planner.searches

    return train


def test_only_what_has_changed_is_done_again(run, tmp_path):
    probes, searches = run()
    assert (probes > 10, searches) == (True, 1)
    assert run() == (0, 0)
    assert run("70%") == (0, 1)

    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        assert run() == (probes, 1)
    finally:
        torch.set_num_threads(threads)

    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-20])
    assert run() == (probes, 1)
    assert run() == (0, 0)
