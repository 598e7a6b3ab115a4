"""The search for the largest batch size, which both Python front ends share."""

from collections.abc import Callable, Iterable, Sequence

from remate import _core
from remate._progress import Progress

# Three sizes reveal memory that is quadratic in the batch. A batch of one would have other views.
_TRIAL_SIZES = (2, 4, 8)
_SMALL_TRIAL_SIZES = (2, 3, 4)
_MOST_PROBING_SECONDS = 15

CaptureAt = Callable[[int, bool], _core.Graph]
"""A function that captures the step, given a batch size and whether to probe its ops."""


class LargestBatch(int):
    """A batch size, with two more figures from the search that found it."""

    plain: int
    """The largest batch that fits without a plan."""
    overhead: float
    """The expected slowdown of the plan that was found."""


def batch_size_of(shapes: Iterable[Sequence[int]]) -> int | None:
    """Returns the first dimension if all shapes but the scalars' agree on it, or else None."""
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


def _probe_all(capture_at: CaptureAt, first: int, *others: int) -> dict[int, _core.Graph]:
    """Captures a probed graph at each size. A slow model's probes are scaled from the first."""
    probed = capture_at(first, True)
    seconds_a_sample = 2 * _core.plan(probed, "100%").cost / first  # a probe runs its op twice
    if seconds_a_sample * sum(others) <= _MOST_PROBING_SECONDS:
        return {first: probed} | {size: capture_at(size, True) for size in others}
    unprobed = capture_at(first, False)
    return {first: probed} | {
        size: _core.resize_probed(probed, unprobed, capture_at(size, False), size / first)
        for size in others
    }


def find_largest(
    capture_at: CaptureAt,
    shapes: Sequence[Sequence[int]],
    budget: int | float | str,
    usable_bytes: Callable[[], int],
    max_overhead: float | None,
    probe: bool,
    time_limit: float | None,
    seed: int,
    set_aside: int = 0,
) -> LargestBatch:
    """`shapes` are the example batch's. `set_aside` is the bytes held beyond the captured graph."""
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
    with Progress("") as progress:

        def capture(size: int, is_probed: bool) -> _core.Graph:
            progress.stage = f"capturing a batch of {size}"
            return capture_at(size, is_probed)

        graphs = (
            _probe_all(capture, *sizes) if probe else {size: capture(size, False) for size in sizes}
        )
        progress.stage = "searching for the largest batch"
        found = _core.largest_batch(graphs, set_aside, limit, max_overhead, time_limit, seed)
    result = LargestBatch(found.batch)
    result.plain, result.overhead = found.plain_batch, found.overhead
    return result
