"""What both front ends do about the batch size."""

from collections.abc import Callable, Iterable, Sequence

from remate import _core

# Three, so that a size that is quadratic in the batch shows. A batch of one has other views.
_TRIAL_SIZES = (2, 4, 8)
_SMALL_TRIAL_SIZES = (2, 3, 4)


class LargestBatch(int):
    """A batch size, with two more figures from the search that found it."""

    plain: int
    """The largest batch that fits without a plan."""
    overhead: float
    """The expected slowdown of the plan that was found."""


def batch_size_of(shapes: Iterable[Sequence[int]]) -> int | None:
    """The first dimension, if all but the scalars agree on it."""
    sizes = {shape[0] for shape in shapes if len(shape) > 0}
    return int(sizes.pop()) or None if len(sizes) == 1 else None


def _budget_bytes(budget: int | float | str, usable_bytes: Callable[[], int]) -> int:
    if str(budget).strip().lower() == "auto":
        return _core.automatic_budget(usable_bytes())
    try:
        return _core.parse_size(budget)
    except ValueError as error:
        raise ValueError(
            f"max_batch_size needs a budget that is a size or 'auto': {error}"
        ) from None


def find_largest(
    capture_at: Callable[[int], _core.Graph],
    shapes: Sequence[Sequence[int]],
    budget: int | float | str,
    usable_bytes: Callable[[], int],
    max_overhead: float | None,
    time_limit: float | None,
    seed: int,
    set_aside: int = 0,
) -> LargestBatch:
    """`shapes` are those of the example batch. A step holds `set_aside` beyond its capture."""
    given = batch_size_of(shapes)
    if given is None:
        raise ValueError(
            "max_batch_size needs an example batch whose tensors all have the batch size as their "
            f"first dimension, not the shapes {[tuple(shape) for shape in shapes]}"
        )
    if max_overhead is not None and not max_overhead >= 0:
        raise ValueError(f"max_overhead must be None, zero or more, not {max_overhead}")
    limit = _budget_bytes(budget, usable_bytes)
    sizes = _TRIAL_SIZES if given >= _TRIAL_SIZES[-1] else _SMALL_TRIAL_SIZES
    graphs = {size: capture_at(size) for size in sizes}
    found = _core.largest_batch(graphs, set_aside, limit, max_overhead, time_limit, seed)
    result = LargestBatch(found.batch)
    result.plain, result.overhead = found.plain_batch, found.overhead
    return result
