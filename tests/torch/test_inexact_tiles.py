"""With exact=False, wide layers that never exist whole."""

import copy
import types

import pytest
import torch
from torch.nn import functional

import remate
from remate.torch import limit_memory, measure
from torch_checks import any_device, size_of
from torch_models import DEVICE
from torch_rows import (
    LOGIT_BYTES,
    LOSSES,
    OTHER_USES,
    WIDTH,
    Speaker,
    batch_of,
    from_transformers,
    shifted,
)

pytestmark = any_device


def gradients_of(model, loss, batch, **limit):
    """With the peak above the weights and their gradients."""
    model, batch = copy.deepcopy(model).to(DEVICE), [each.to(DEVICE) for each in batch]
    found = types.SimpleNamespace(peak=0, limit=None)
    if limit:
        found.limit = limit_memory(model, optimizer=torch.optim.SGD(model.parameters()), **limit)
    for _ in range(2):
        model.zero_grad()
        added = measure(lambda: loss(model, *batch).backward()).added_bytes
        if limit:
            assert added + size_of([*model.parameters()], batch) <= found.limit.plan.budget_bytes
        found.gradients = [each.grad for each in model.parameters() if each.grad is not None]
        found.peak = max(found.peak, added - size_of(found.gradients))
    return found


def assert_close(ours, plain, tolerance=1e-5):
    for left, right in zip(ours.gradients, plain.gradients, strict=True):
        assert (left - right).norm() <= tolerance * right.norm()


@pytest.mark.parametrize("name", LOSSES)
def test_with_exact_off_the_logits_never_exist(name):
    model, batch = Speaker(), batch_of(tokens=2048)
    plain = gradients_of(model, LOSSES[name], batch)
    ours = gradients_of(model, LOSSES[name], batch, budget="min", exact=False, verbose=0)
    assert ours.peak < 0.3 * 4 * LOGIT_BYTES
    assert_close(ours, plain, 5e-3 if "bf16" in name or name == "upcast" else 1e-5)


@pytest.mark.parametrize("loss", OTHER_USES)
def test_with_exact_off_any_other_use_of_the_logits_is_right(loss):
    model, batch = Speaker(), batch_of()
    ours = gradients_of(model, loss, batch, budget="min", exact=False, verbose=0)
    assert_close(ours, gradients_of(model, loss, batch), 1e-4)


def test_with_exact_off_a_wide_layer_runs_by_tiles():
    model, batch = Speaker(words=32, inner=512), batch_of(32, 2048)
    exact = gradients_of(model, LOSSES["mean"], batch, budget="min", verbose=0)
    ours = gradients_of(model, LOSSES["mean"], batch, budget="min", exact=False, verbose=0)
    assert ours.peak < 0.25 * exact.peak
    assert_close(ours, exact)


def with_its_input_overwritten(layer, x):
    wide = layer.requires_grad_(False).gate(x)
    x += 1
    return layer.down(wide.relu()) + x


def with_a_view_overwritten(layer, x):
    wide = layer.gate(x).relu()
    narrow = layer.down(wide)
    rows = narrow.view(-1, WIDTH)
    rows += x.view(-1, WIDTH)
    return narrow


def with_one_matrix_for_both(layer, x):
    gate, up = functional.linear(x, torch.cat([layer.gate.weight, layer.up.weight])).chunk(2, -1)
    return layer.down(gate.sigmoid() * up + layer.gate.bias[None])


@pytest.mark.parametrize(
    "run", [with_its_input_overwritten, with_a_view_overwritten, with_one_matrix_for_both]
)
def test_a_wide_layer_that_is_written_otherwise(run):
    def loss(model, ids, _):
        return run(model.layers[1], model.embedding(ids) * 2).square().mean()

    model, batch = Speaker(words=32, inner=512), batch_of(32, 2048)
    ours = gradients_of(model, loss, batch, budget="min", exact=False, verbose=0)
    plain = gradients_of(model, loss, batch)
    assert ours.peak < 0.3 * plain.peak
    assert_close(ours, plain)


def test_the_advice_to_turn_exact_off_works():
    model, batch = Speaker(is_frozen=True), batch_of()
    with pytest.raises(remate.BudgetError, match="exact=False"):
        gradients_of(model, LOSSES["mean"], batch, budget=LOGIT_BYTES, verbose=0)
    ours = gradients_of(model, LOSSES["mean"], batch, budget=LOGIT_BYTES, exact=False, verbose=0)
    assert ours.peak < LOGIT_BYTES


@pytest.mark.parametrize("exact", [True, False])
def test_the_smallest_budget_is_accepted_in_bytes(exact):
    model, batch = Speaker(inner=512), batch_of(tokens=1024)
    options = {"exact": exact, "verbose": 0}
    size = gradients_of(model, shifted, batch, budget="min", **options).limit.plan.budget_bytes
    assert gradients_of(model, shifted, batch, budget=size, **options).peak < size


@pytest.mark.parametrize("kind", ["gemma2", "phi3"])
def test_a_model_from_transformers_with_exact_off(kind):
    def loss(model, ids, labels):
        return model(input_ids=ids, labels=labels).loss

    model, batch = from_transformers(kind), [each.view(8, -1) for each in batch_of(tokens=1024)]
    ours = gradients_of(model, loss, batch, budget="min", exact=False, verbose=0)
    assert ours.peak < 2 * LOGIT_BYTES  # half of this model's
    assert_close(ours, gradients_of(model, loss, batch), 1e-4)
