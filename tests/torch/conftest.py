import os

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning threads crawl on a busy machine
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic algorithms

import pytest
import torch

pytest.register_assert_rewrite("torch_checks")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
