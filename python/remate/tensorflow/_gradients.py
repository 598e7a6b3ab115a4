"""Replacements for `tf.gradients` that recompute instead of keeping every activation."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from remate import _core
from remate.tensorflow._compat import private
from remate.tensorflow._memory import devices
from remate.tensorflow._subject import make_planner
from remate.tensorflow._trace import rewire
from remate.tensorflow._trace.subgraph import Subgraph

_RULES = ("collection", "memory", "speed")


def _kept_names(subgraph: Subgraph, tensors: Sequence[Any], *, all_must_match: bool) -> list[str]:
    makers = {value: node.name for node in subgraph.ops for value in node.outputs}
    names = []
    for tensor in tensors:
        value = subgraph.values.get(tensor.ref())
        if value is None and all_must_match:
            raise ValueError(f"the checkpoint '{tensor.name}' is not on the way to ys")
        if value is not None and value.storage in makers:
            names.append(makers[value.storage])
    if not names:
        raise ValueError(
            "no checkpoint is an activation on the way to ys: add some with "
            'tf.compat.v1.add_to_collection("checkpoints", tensor), or pass checkpoints="memory" '
            "or a budget"
        )
    return names


def _follow_rule(subgraph: Subgraph, checkpoints: str | Sequence[Any], graph: Any) -> _core.Plan:
    if isinstance(checkpoints, str) and checkpoints != "collection":
        return _core.plan(subgraph.capture.graph, solver=checkpoints)
    is_listed = not isinstance(checkpoints, str)
    tensors = tf.nest.flatten(checkpoints if is_listed else graph.get_collection("checkpoints"))
    names = _kept_names(subgraph, tensors, all_must_match=is_listed)
    return _core.plan(subgraph.capture.graph, solver="keep", keep=names)


def gradients(
    ys: Any,
    xs: Any,
    grad_ys: Any = None,
    checkpoints: str | Sequence[Any] = "collection",
    budget: int | float | str | None = None,
    *,
    batch_size: int | None = None,
    verbose: int = 1,
    **kwargs: Any,
) -> list[Any]:
    """`tf.gradients`, keeping only some activations and recomputing the others.

    Args:
        ys, xs, grad_ys, **kwargs: As for `tf.gradients`.
        checkpoints: What to keep: "collection" for the graph's collection "checkpoints", "memory",
            "speed" or a list of tensors.
        budget: With one, the planner chooses in place of `checkpoints`.
        batch_size: For a budget, if the graph leaves the first dimension open.
        verbose: As for `limit_memory`.

    Raises:
        BudgetError: If no plan fits the budget.
        UnsupportedError: For `tf.compat.v1` control flow.
        TypeError, ValueError: If `checkpoints` is none of the above.

    Example:
        >>> @tf.function
        ... def saliency(x):
        ...     return remate.tensorflow.gradients(model(x), [x], checkpoints="memory")
        >>> (gradient,) = saliency(x)
    """
    if isinstance(checkpoints, str):
        if checkpoints not in _RULES:
            raise ValueError(f"checkpoints must be one of {_RULES} or a list, not {checkpoints!r}")
    elif not all(isinstance(each, tf.Tensor) for each in tf.nest.flatten(checkpoints)):
        raise TypeError("checkpoints must be a rule's name or a list of tensors")
    planner = None if budget is None else make_planner(budget, verbose, None, 0)

    plain = private.plain_gradients(ys, xs, grad_ys, **kwargs)
    leaves = tf.nest.flatten(plain, expand_composites=True)
    results = [leaf for leaf in leaves if leaf is not None]
    if not results:
        return list(plain)
    targets = [tf.convert_to_tensor(y) for y in tf.nest.flatten(ys)]
    with private.eager_mode():
        subgraph = Subgraph(targets, results, exact=budget is not None, batch_size=batch_size)
        graph = subgraph.capture.graph
        if planner is None:
            plan = _follow_rule(subgraph, checkpoints, targets[0].graph)
        else:
            plan = planner.plan(graph, devices.free_bytes, None)
    planned = iter(rewire.follow(subgraph, plan, results))
    leaves = [None if leaf is None else next(planned) for leaf in leaves]
    return list(tf.nest.pack_sequence_as(plain, leaves, expand_composites=True))


def _with_rule(rule: str) -> Callable[..., list[Any]]:
    def by_rule(ys: Any, xs: Any, grad_ys: Any = None, **kwargs: Any) -> list[Any]:
        return gradients(ys, xs, grad_ys, checkpoints=rule, **kwargs)

    by_rule.__name__ = by_rule.__qualname__ = f"gradients_{rule}"
    by_rule.__doc__ = f'`gradients` with checkpoints="{rule}", to patch over `tf.gradients`.'
    return by_rule


gradients_collection = _with_rule("collection")
gradients_memory = _with_rule("memory")
gradients_speed = _with_rule("speed")
