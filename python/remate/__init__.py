"""Train neural networks within a memory budget.

The front ends are `remate.tensorflow` and `remate.torch`. This module loads no framework.
"""

from remate import _core
from remate._checking import StepCheck
from remate._core import Estimate, Graph, Plan, Profile, plan
from remate._errors import BudgetError, UnsupportedError
from remate._measurement import Measurement

__version__ = _core.version()
__all__ = [
    "BudgetError",
    "Estimate",
    "Graph",
    "Measurement",
    "Plan",
    "Profile",
    "StepCheck",
    "UnsupportedError",
    "plan",
]
