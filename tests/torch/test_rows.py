"""Wide tensors that exist only a tile of rows at a time, and outputs that nobody reads."""

import copy
import pickle
import types
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import remate
from remate.torch import limit_memory, measure
from torch_checks import any_device, cpu_only, differences, on_device, size_of, was_recomputed
from torch_loops import Training, compare, descend
from torch_models import DEVICE

WORDS, WIDTH, TOKENS = 4096, 32, 512
LOGIT_BYTES = 4 * WORDS * TOKENS

pytestmark = any_device


class Gated(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.gate, self.up = nn.Linear(WIDTH, inner), nn.Linear(WIDTH, inner, bias=False)
        self.down = nn.Linear(inner, WIDTH)

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


class Speaker(nn.Module):
    def __init__(self, words=WORDS, inner=64, is_frozen=False):
        super().__init__()
        self.embedding = nn.Embedding(words, WIDTH).requires_grad_(not is_frozen)
        self.layers = nn.Sequential(Gated(inner), Gated(inner))
        self.head = nn.Linear(WIDTH, words).requires_grad_(not is_frozen)

    def forward(self, ids):
        return self.head(self.layers(self.embedding(ids)))


def batch_of(words=WORDS, tokens=TOKENS):
    ids = torch.randint(words, (2, tokens // 2))
    return ids, ids.roll(1).masked_fill(torch.rand(ids.shape) < 0.2, -100)


def flat(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def in_bf16(loss):
    def run(model, ids, labels):
        with torch.autocast(DEVICE, torch.bfloat16):
            return loss(model, ids, labels)

    return run


def shifted(model, ids, labels):
    logits = model(ids).float()[:, :-1].contiguous()
    return functional.cross_entropy(logits.view(-1, logits.size(-1)), labels[:, 1:].reshape(-1))


def capped(model, ids, labels):
    return flat(torch.tanh(model(ids) / 3.0) * 3.0, labels)


def upcast_outside(model, ids, labels):
    with torch.autocast(DEVICE, torch.bfloat16):
        logits = model(ids)
    return flat(logits.to(torch.float32), labels)


LOSSES = {
    "mean": lambda model, ids, labels: flat(model(ids), labels),
    "sum": lambda model, ids, labels: flat(model(ids), labels, reduction="sum") / 7,
    "each": lambda model, ids, labels: flat(model(ids), labels, reduction="none").square().mean(),
    "shifted": shifted,
    "capped": capped,
    "bf16": in_bf16(lambda model, ids, labels: flat(model(ids), labels)),
    "bf16 shifted": in_bf16(shifted),
    "bf16 capped": in_bf16(capped),
    "upcast": upcast_outside,
}


def resident_bytes(training):
    """With the gradients."""
    return training._held_bytes() + size_of([*training.optimizers[0].param_groups[0]["params"]])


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


class Squash(torch.autograd.Function):
    """It writes to its input behind the dispatcher, as fused losses do."""

    @staticmethod
    def forward(ctx, logits):
        result = logits.square().mean()
        logits.data.mul_(2 / logits.numel())
        ctx.save_for_backward(logits.detach())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0] * gradient


def with_penalty_after(model, ids, labels):
    logits = (model(ids) / 3.0).tanh() * 3.0
    return flat(logits, labels) + logits.logsumexp(-1).square().mean() + logits[0].mean()


def with_penalty_before(model, ids, labels):
    logits = model(ids)
    scaled, penalty = logits * 0.3, logits.logsumexp(-1).square().mean()
    return penalty + flat(scaled, labels) + flat(logits, labels)


def with_a_branch(model, ids, labels):
    logits = model(ids)
    first, second = logits * 0.3, logits / 0.7
    return flat(logits, labels) + flat(second, labels) + first.square().mean()


def with_two_losses(model, ids, labels):
    logits = model(ids) * 0.3
    part = logits[:, 1:]
    losses = flat(part, labels[:, 1:]), flat(logits, labels.roll(1))
    return sum(losses) + part.square().mean()


def written_in_place(model, ids, labels):
    logits = model(ids)
    rows = logits.view(-1, WORDS)
    logits[..., 0] = -5
    logits *= 2
    return functional.cross_entropy(rows, labels.flatten())


def with_a_gradient_penalty(model, ids, labels):
    loss = capped(model, ids, labels)
    (gradient,) = torch.autograd.grad(loss, model.layers[0].gate.weight, create_graph=True)
    return loss + 100 * gradient.square().sum()


def for_some_weights(model, ids, labels):
    flat(model(ids), labels).backward(inputs=[*model.layers.parameters()])
    return flat(model(ids), labels)


def hooked(model, ids, labels):
    logits = model(ids)
    logits.register_hook(lambda gradient: gradient * 3)
    return flat(logits, labels)


def written_after_the_loss(model, ids, labels):
    logits = model(ids)
    loss = flat(logits, labels)
    logits.data.div_(0.1)
    loss = loss + flat(logits, labels)
    with torch.no_grad():
        logits[..., 0] = -1e4
    return loss


def weakly_held(model, ids, labels):
    logits = model(ids) * 0.3
    reference = weakref.ref(logits)
    return flat(logits, labels) + reference().square().mean()


def twice_backward(model, ids, labels):
    logits = model(ids)
    flat(logits, labels).backward(retain_graph=True)
    return logits.square().mean()


OTHER_USES = [
    with_penalty_after,
    with_penalty_before,
    with_a_branch,
    with_two_losses,
    written_in_place,
    with_a_gradient_penalty,
    for_some_weights,
    hooked,
    written_after_the_loss,
    weakly_held,
    twice_backward,
    lambda model, ids, labels: Squash.apply(model(ids)),
    lambda model, ids, labels: Squash.apply((model(ids) * 0.3).view(-1, WORDS)),
    lambda model, ids, labels: flat(model(ids), labels, label_smoothing=0.1),
    lambda model, ids, labels: flat(model(ids).clamp(-1, 1), labels),
    lambda model, ids, labels: functional.cross_entropy(model(ids).transpose(1, 2), labels),
]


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


def from_transformers(kind):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": WIDTH // 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=2 * WORDS, use_cache=False, pad_token_id=0, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train()


@pytest.mark.parametrize("kind", ["llama", "cohere"])
def test_a_model_from_transformers_whose_outputs_the_loop_holds(kind):
    held = {}

    def step(models, optimizers, ids, labels):
        held[models[0]] = outputs = models[0](input_ids=ids, labels=labels)
        descend(lambda _: outputs.loss)(models, optimizers)

    plain, ours = compare([from_transformers(kind)], batch_of(), step, "min")
    assert ours.peak - resident_bytes(ours) < 0.4 * (plain.peak - resident_bytes(plain))
    assert torch.equal(held[ours.models[0]].logits, held[plain.models[0]].logits)


@pytest.mark.parametrize("kind", ["gemma2", "phi3"])
def test_a_model_from_transformers_with_exact_off(kind):
    def loss(model, ids, labels):
        return model(input_ids=ids, labels=labels).loss

    model, batch = from_transformers(kind), [each.view(8, -1) for each in batch_of(tokens=1024)]
    ours = gradients_of(model, loss, batch, budget="min", exact=False, verbose=0)
    assert ours.peak < 2 * LOGIT_BYTES  # half of this model's
    assert_close(ours, gradients_of(model, loss, batch), 1e-4)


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
