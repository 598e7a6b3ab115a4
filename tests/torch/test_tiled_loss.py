"""A loss that runs a tile of rows at a time, to the same bits."""

import pytest
import torch
from torch.nn import functional

import remate
from remate.torch import limit_memory
from torch_checks import any_device, on_device, was_recomputed
from torch_loops import compare, descend
from torch_models import DEVICE
from torch_rows import (
    LOGIT_BYTES,
    LOSSES,
    OTHER_USES,
    WORDS,
    Speaker,
    batch_of,
    flat,
    resident_bytes,
)

pytestmark = any_device


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_needs_the_logits_once_and_keeps_the_bits(name):
    plain, ours = compare([Speaker(is_frozen=True)], batch_of(), descend(LOSSES[name]), "min")
    is_half = "bf16" in name or name == "upcast"
    # A CPU that lacks bfloat16 makes the whole product in float32 first.
    assert ours.peak - resident_bytes(ours) < (1.75 if is_half else 1.5) * LOGIT_BYTES
    assert plain.peak - resident_bytes(plain) > 3 * LOGIT_BYTES
    assert was_recomputed(ours.limit.plan)
    assert ours.walks[-1] == 0


def test_a_share_is_of_the_step_with_its_whole_loss():
    plain, ours = compare([Speaker()], batch_of(), descend(LOSSES["mean"]), "60%")
    assert 0.55 * plain.peak < ours.budget_bytes <= 0.61 * plain.peak
    assert ours.limit.plan.plain_peak_bytes == pytest.approx(plain.peak, rel=0.05)


def test_with_room_to_spare_nothing_is_deferred():
    model = Speaker().to(DEVICE)
    limit_memory(model, "1GiB", verbose=0)
    assert type(model(batch_of()[0].to(DEVICE))) is torch.Tensor


@pytest.mark.parametrize("loss", OTHER_USES)
def test_any_other_use_of_the_logits_keeps_the_bits_and_the_budget(loss):
    _, ours = compare([Speaker()], batch_of(), descend(loss), "min")
    assert ours.peak > LOGIT_BYTES


@pytest.mark.parametrize("is_read_first", [False, True])
def test_the_logits_gradient_can_be_asked_for_after_the_loss(is_read_first):
    def step(models, optimizers, ids, labels):
        logits = models[0](ids)
        loss = flat(logits, labels)
        if is_read_first:
            logits.argmax(-1)
        (gradient,) = torch.autograd.grad(loss, logits, retain_graph=True)
        scale = gradient.abs().max().item()
        del gradient
        logits.register_hook(lambda given: given / scale)
        descend(lambda _: loss)(models, optimizers)

    compare([Speaker()], batch_of(), step, "min", optimizer=torch.optim.SGD)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("asks_backward", [False, True])
def test_a_gradient_that_tiles_have_bypassed_is_refused_and_exists_in_the_next_step(
    exact, asks_backward
):
    def gradient_of(model):
        logits = model(ids) * 0.3
        loss = flat(logits, labels)
        if not asks_backward:
            logits.retain_grad()
        loss.backward(inputs=[logits] if asks_backward else None)
        return logits.grad

    model, (ids, labels) = on_device((Speaker().to(DEVICE), batch_of()))
    expected = gradient_of(model)
    limit_memory(model, "min", exact=exact, verbose=0)
    with pytest.raises(remate.UnsupportedError, match="run the step again"):
        gradient_of(model)
    assert torch.equal(gradient_of(model), expected)


def test_attributes_outlast_the_first_read():
    model = Speaker().to(DEVICE)
    limit_memory(model, "min", verbose=0)
    logits = model(batch_of()[0].to(DEVICE))
    logits.tag = "mine"
    assert type(logits) is not torch.Tensor
    logits.sum()
    assert type(logits) is torch.Tensor and vars(logits) == {"tag": "mine"}


def test_a_row_that_is_cut_away_may_overflow():
    def loss(model, ids, labels):
        hidden = model.layers(model.embedding(ids))
        spike = torch.zeros_like(hidden)
        spike[:, -1] = torch.inf
        logits = model.head(hidden + spike)[:, :-1]
        return functional.cross_entropy(logits.reshape(-1, WORDS), labels[:, 1:].reshape(-1))

    _, ours = compare([Speaker(is_frozen=True)], batch_of(), descend(loss), "min")
    assert all(each.isfinite().all() for each in ours.models[0].parameters())


def test_a_label_out_of_range_raises_as_it_would():
    model, (ids, labels) = Speaker(), batch_of()
    limit_memory(model, "min", verbose=0)
    with pytest.raises(IndexError, match="out of bounds"):
        flat(model(ids), labels + WORDS + 100)
