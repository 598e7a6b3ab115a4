"""Train a PyTorch model within a memory budget."""

from remate._frameworks import require

require("torch", "2.11", extra="torch")

from remate.torch._limit import Limit, limit_memory  # noqa: E402
from remate.torch._measure.meter import measure  # noqa: E402
from remate.torch._step import Step, compile_step  # noqa: E402
from remate.torch._tools.capture import capture  # noqa: E402
from remate.torch._tools.check_step import check_step  # noqa: E402
from remate.torch._tools.estimate import estimate  # noqa: E402
from remate.torch._tools.max_batch_size import max_batch_size  # noqa: E402
from remate.torch._tools.profile import profile  # noqa: E402

__all__ = [
    "Limit",
    "Step",
    "capture",
    "check_step",
    "compile_step",
    "estimate",
    "limit_memory",
    "max_batch_size",
    "measure",
    "profile",
]
