"""The exceptions that Remate adds to Python's."""


class BudgetError(ValueError):
    """No plan was found within the budget. Planning with `smallest_budget` bytes succeeds."""

    __module__ = "remate"

    def __init__(self, message: str, smallest_budget: int) -> None:
        super().__init__(message, smallest_budget)
        self.smallest_budget = smallest_budget

    def __str__(self) -> str:
        return str(self.args[0])


class UnsupportedError(RuntimeError):
    """The step does something whose memory or result Remate cannot guarantee."""

    __module__ = "remate"
