"""Train a PyTorch model within a memory budget."""

from remate._frameworks import require

require("torch", "2.11", extra="torch")

from remate.torch._limit import Limit, limit_memory  # noqa: E402
from remate.torch._meter import measure  # noqa: E402
from remate.torch._step import Step, capture, compile_step  # noqa: E402

__all__ = ["Limit", "Step", "capture", "compile_step", "limit_memory", "measure"]
