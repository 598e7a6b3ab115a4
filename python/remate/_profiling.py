"""What both front ends' `profile` share."""


def check_counts(steps: int, warmup: int) -> None:
    for name, count, least in (("steps", steps, 1), ("warmup", warmup, 0)):
        if not isinstance(count, int) or count < least:
            raise ValueError(f"{name} must be a whole number, {least} or more, not {count!r}")
