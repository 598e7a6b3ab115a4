import os

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning threads crawl on a busy machine
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic algorithms

import pytest
import torch

from torch_models import DEVICE

pytest.register_assert_rewrite("torch_checks", "torch_loops", "torch_meters")


def pytest_collection_modifyitems(items):
    """With REMATE_TEST_DEVICE=cuda, the tests that can run there do, and no others."""
    for item in items:
        devices = item.get_closest_marker("devices")
        if DEVICE not in (devices.args if devices else ["cpu"]):
            item.add_marker(pytest.mark.skip(f"it is not for REMATE_TEST_DEVICE={DEVICE}"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def gpu(monkeypatch):
    from torch_meters import simulate_gpu  # only once its assertions are set to be rewritten

    return simulate_gpu(monkeypatch)


@pytest.fixture(autouse=True, scope="session")
def _ready_gpu():
    """cuBLAS's workspaces are allocated beforehand, or the room for them would hide any excess."""
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE == "cuda":
            torch.use_deterministic_algorithms(True)
            layer = torch.nn.Linear(64, 64).cuda()
            layer(torch.ones(64, 64, device="cuda", requires_grad=True)).sum().backward()
            patch.setattr("remate.torch._memory.devices._BLAS_THREADS", 0)
        yield
