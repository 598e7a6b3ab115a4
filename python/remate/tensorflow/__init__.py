"""Train with TensorFlow and Keras within a memory budget."""

from remate._frameworks import require

require("tensorflow", "2.19", extra="tensorflow")
require("keras", "3.8", extra="tensorflow")

from remate.tensorflow._gradients import (  # noqa: E402
    gradients,
    gradients_collection,
    gradients_memory,
    gradients_speed,
)
from remate.tensorflow._limit import Limit, limit_memory  # noqa: E402
from remate.tensorflow._measure.recorder import measure, peak_memory  # noqa: E402
from remate.tensorflow._planned import PlannedFunction, function  # noqa: E402
from remate.tensorflow._step import Step, capture, compile_step  # noqa: E402
from remate.tensorflow._tools.callback import MemoryLogger  # noqa: E402
from remate.tensorflow._tools.check_step import check_step  # noqa: E402
from remate.tensorflow._tools.estimate import estimate  # noqa: E402
from remate.tensorflow._tools.max_batch_size import max_batch_size  # noqa: E402
from remate.tensorflow._tools.profile import profile  # noqa: E402

__all__ = [
    "Limit",
    "MemoryLogger",
    "PlannedFunction",
    "Step",
    "capture",
    "check_step",
    "compile_step",
    "estimate",
    "function",
    "gradients",
    "gradients_collection",
    "gradients_memory",
    "gradients_speed",
    "limit_memory",
    "max_batch_size",
    "measure",
    "peak_memory",
    "profile",
]
