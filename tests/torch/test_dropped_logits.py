"""Returned logits that nothing has read before backward."""

import copy
import pickle

import pytest
import torch
from torch import nn

import remate
from remate.torch import limit_memory, measure
from torch_checks import any_device, cpu_only, differences, size_of
from torch_loops import Training, compare, descend
from torch_models import DEVICE
from torch_rows import (
    LOGIT_BYTES,
    Speaker,
    batch_of,
    flat,
    from_transformers,
    resident_bytes,
)

pytestmark = any_device


def holding(held, loss=flat):
    """The loop keeps the output until the next one replaces it."""

    def step(models, optimizers, ids, labels):
        held[models[0]] = logits = models[0](ids)
        descend(lambda _: loss(logits, labels))(models, optimizers)

    return step


@pytest.mark.parametrize("is_frozen", [True, False])
def test_logits_that_nobody_reads_are_dropped_and_are_right_if_read_later(is_frozen):
    held = {}
    plain, ours = compare([Speaker(is_frozen=is_frozen)], batch_of(), holding(held), "min")
    assert ours.peak - resident_bytes(ours) < 1.5 * LOGIT_BYTES
    late, expected = held[ours.models[0]], held[plain.models[0]]
    assert (late.shape, late.dtype, late.requires_grad) == (expected.shape, expected.dtype, True)
    assert measure(lambda: late[0, 0, 0]).added_bytes > 0.99 * LOGIT_BYTES
    assert type(late) is torch.Tensor
    assert differences({"logits": late}, {"logits": expected}) == []


def below_python(logits):
    """As an extension in C++ reads it."""
    with torch._C.DisableTorchFunction():
        return logits.clone()


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: pickle.loads(pickle.dumps(logits.detach())),
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: torch.cat([logits])[:],
        lambda logits: torch.add(torch.zeros(()), other=logits),
        lambda logits: torch.inference_mode()(torch.clone)(logits),
        below_python,
        lambda logits: nn.Parameter(logits.data),
    ],
)
def test_dropped_logits_can_be_read_in_any_way(read):
    held = {}
    model, batch = Speaker(), batch_of(tokens=256)
    plain, ours = (Training([model], batch, holding(held), torch.optim.SGD) for _ in range(2))
    limit_memory(ours.models[0], "min", verbose=0)
    for each in (plain, ours):
        each._step_once()
    assert type(held[ours.models[0]]) is not torch.Tensor
    assert torch.equal(read(held[ours.models[0]]).to(DEVICE), held[plain.models[0]])


def test_logits_that_are_read_after_each_backward_are_within_the_budget():
    held, hits = {}, {}

    def step(models, optimizers, ids, labels):
        model = models[0]
        earlier = size_of(held.get(model)) if type(held.get(model)) is torch.Tensor else 0
        held[model] = logits = model(ids)
        flat(logits, labels).backward()
        hits.setdefault(model, []).append(logits.argmax(-1).tolist())
        optimizers[0].step()
        optimizers[0].zero_grad()
        assert not earlier or model not in limits or limits[model].plan.resident_bytes > earlier

    limits, setup = {}, ([Speaker()], batch_of())
    plain, ours = (Training(*setup, step, torch.optim.AdamW) for _ in range(2))
    ours.limit = limits[ours.models[0]] = limit_memory(ours.models[0], "min", verbose=0)
    ours.run(is_within_budget=True)
    assert ours.peak + LOGIT_BYTES <= ours.budget_bytes
    assert hits[ours.models[0]] == hits[plain.run().models[0]]


@pytest.mark.parametrize("change", [lambda weight: weight, lambda weight: weight.data])
def test_dropped_logits_are_not_made_from_a_frozen_weight_that_has_changed(change):
    model, (ids, labels) = Speaker(is_frozen=True), batch_of()
    limit_memory(model, "min", verbose=0)
    logits = model(ids)
    flat(logits, labels).backward()
    change(model.head.weight).mul_(2)
    with pytest.raises(remate.UnsupportedError, match="read it before that change"):
        logits.sum()


def test_logits_that_a_hook_reads_in_backward_are_right_and_are_kept_from_then_on():
    model, (ids, labels), seen = Speaker(), batch_of(), []
    expected = copy.deepcopy(model)(ids).sum()
    limit_memory(model, "min", verbose=0)

    def step():
        logits = model(ids)
        loss = flat(logits, labels)
        loss.register_hook(lambda _: seen.append(logits.sum()))
        loss.backward()

    with pytest.warns(RuntimeWarning, match="had no room for them"):
        step()
    step()
    assert seen == [expected] * 2


@pytest.mark.parametrize("exact", [True, False])
def test_a_read_that_has_no_room_is_reported_and_then_planned_for(exact):
    model, (ids, labels), held = Speaker(is_frozen=True), batch_of(), []
    expected, limit = model(ids), limit_memory(model, "min", exact=exact, verbose=0)

    def step():
        held.append(model(ids))
        flat(held[-1], labels).backward()

    for _ in range(2):
        step()
    assert limit.plan.resident_bytes < LOGIT_BYTES
    with pytest.warns(RuntimeWarning, match="had no room for them"):
        assert torch.equal(held[0], expected)
    held.clear()
    step()
    assert limit.plan.resident_bytes > LOGIT_BYTES


@pytest.mark.parametrize("kind", ["llama", "cohere"])
def test_a_model_from_transformers_whose_outputs_the_loop_holds(kind):
    held = {}

    def step(models, optimizers, ids, labels):
        held[models[0]] = outputs = models[0](input_ids=ids, labels=labels)
        descend(lambda _: outputs.loss)(models, optimizers)

    plain, ours = compare([from_transformers(kind)], batch_of(), step, "min")
    assert ours.peak - resident_bytes(ours) < 0.4 * (plain.peak - resident_bytes(plain))
    assert torch.equal(held[ours.models[0]].logits, held[plain.models[0]].logits)


@pytest.fixture
def one_rank(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@cpu_only
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("use", ["none", "in the loss", "at once"])
def test_the_copy_that_ddp_makes_of_the_logits(use):
    """It makes one when it looks for unused parameters, as it does under Trainer."""
    wrappers = {}

    def look(_module, _inputs, logits):
        if use == "at once":
            logits.detach().max()

    def loss(model, ids, labels):
        if model not in wrappers:
            wrappers[model] = nn.parallel.DistributedDataParallel(
                model, find_unused_parameters=True
            )
        with model.lm_head.register_forward_hook(look):
            outputs = wrappers[model](input_ids=ids, labels=labels)
        return outputs.loss + (flat(outputs.logits * 2, labels) if use == "in the loss" else 0)

    plain, ours = compare([from_transformers("llama")], batch_of(), descend(loss), "min")
    assert ours.peak < (0.5 if use == "none" else 1.05) * plain.peak
