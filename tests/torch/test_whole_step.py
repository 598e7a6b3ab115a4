"""The budget covers the loss, the optimizer, custom Functions and gradients inside the step."""

import gc
import types

import accelerate
import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional

import remate
from remate.torch import check_step, limit_memory
from torch_checks import Trainee, any_device, differences, was_recomputed
from torch_loops import compare, descend
from torch_models import DEVICE, Applying, labels, perceptron, tower

pytestmark = any_device


def distillation():
    x, y, soft = torch.randn(512, 64), labels(512, below=1000), torch.randn(512, 1000)

    def loss(model, x, y, soft):
        logits = model(x)
        ours, theirs = (logits / 2).log_softmax(1), (soft / 2).softmax(1)
        hard = functional.cross_entropy(logits, y)
        return hard + 4 * functional.kl_div(ours, theirs, reduction="batchmean")

    return nn.Sequential(tower(40), nn.Linear(64, 1000)), (x, y, soft), loss


def contrast():
    def loss(model, left, right, y):
        left, right = (functional.normalize(model(each)) for each in (left, right))
        scores = left @ right.t() / 0.1
        return functional.cross_entropy(scores, y) + functional.cross_entropy(scores.t(), y)

    return tower(24), (torch.randn(1024, 64), torch.randn(1024, 64), torch.arange(1024)), loss


def dice():
    def loss(model, x, y):
        logits = model(x)
        shares, truth = logits.softmax(1), functional.one_hot(y, 21).float()
        overlap = 2 * (shares * truth).sum(0) / (shares + truth).sum(0)
        return functional.cross_entropy(logits, y) + 1 - overlap.mean()

    batch = torch.randn(4096, 64), labels(4096, below=21)
    return nn.Sequential(tower(8), nn.Linear(64, 21)), batch, loss


def gradient_penalty():
    def loss(model, real, fake):
        share = torch.rand(len(real), 1, device=DEVICE)
        between = real.lerp(fake, share).requires_grad_()
        (slope,) = torch.autograd.grad(model(between).sum(), between, create_graph=True)
        return (model(fake) - model(real)).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()

    model = nn.Sequential(tower(5), nn.Dropout(0.1), nn.LayerNorm(64), nn.SiLU(), nn.Linear(64, 1))
    return model, (torch.randn(1024, 64), torch.randn(1024, 64)), loss


def second_derivative():
    def loss(model, x):
        x = x.detach().requires_grad_()
        value = model(x)
        (first,) = torch.autograd.grad(value.sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), x, create_graph=True)
        return (second + value).square().mean()

    return nn.Sequential(nn.Linear(1, 64), tower(4), nn.Linear(64, 1)), (torch.rand(1024, 1),), loss


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = tower(8)

    def forward(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)[0]


def gradient_inside_forward():
    return Forces(), (torch.randn(1024, 64),), lambda model, x: model(x).square().mean()


@pytest.mark.parametrize(
    "make",
    [distillation, contrast, dice, gradient_penalty, second_derivative, gradient_inside_forward],
)
def test_losses(make):
    model, batch, loss = make()
    plain, ours = compare([model], batch, descend(loss), "min")
    assert was_recomputed(ours.limit.plan)
    assert ours.limit.plan.budget_bytes < 0.9 * plain.peak
    halfway = (ours.limit.plan.budget_bytes + plain.peak) // 2
    assert was_recomputed(compare([model], batch, descend(loss), halfway)[1].limit.plan)


def test_a_gradient_penalty_with_room_repeats_nothing():
    model, batch, loss = gradient_penalty()
    plain, ours = compare([model], batch, descend(loss), "1GiB")
    assert ours.count_tanh() == plain.count_tanh() > 0


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_backward_that_only_creates_a_graph_is_held_to_the_budget():
    model, x, _ = perceptron()
    limit_memory(model, "1MB", verbose=0)
    with pytest.raises(remate.BudgetError):
        model(x).square().mean().backward(create_graph=True)


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 64).round() / 64

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Wasteful(torch.autograd.Function):
    """Its backward takes twelve times its input, and draws from NumPy."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        slopes = ctx.saved_tensors[0].cos().expand(12, -1, -1) * numpy.random.rand()
        return gradient * slopes.mean(0)


def mean_square(model, x):
    return model(x).square().mean()


def test_a_chain_of_custom_functions_is_recomputed():
    layers = [(nn.Linear(64, 64), nn.Tanh(), Applying(Round)) for _ in range(24)]
    model, batch = nn.Sequential(*(each for own in layers for each in own)), [torch.randn(2048, 64)]
    compare([model], batch, descend(mean_square), lambda plain: int(0.45 * plain.peak))


def wasteful():
    return nn.Sequential(tower(12), Applying(Wasteful), tower(2)), [torch.randn(2048, 64)]


@pytest.mark.parametrize("budget", ["min", "75%", 11_000_000])
def test_a_custom_backward_is_measured_and_runs_once(budget):
    model, batch = wasteful()
    _, ours = compare([model], batch, descend(mean_square), budget)
    assert ours.limit.plan.peak_bytes - ours.peak < 1_200_000
    assert ours.walks[-1] == 0


class WithTable(torch.autograd.Function):
    """Like a fused loss, it saves a weight that is much larger than its batch."""

    @staticmethod
    def forward(ctx, x, table):
        ctx.save_for_backward(x, table)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return Wasteful.backward(ctx, gradient), None


class Tabled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.table = tower(24), nn.Parameter(torch.zeros(2**22), requires_grad=False)

    def forward(self, x):
        return WithTable.apply(self.body(x), self.table)


def test_a_custom_backward_gets_room_for_a_larger_batch():
    x, counts = torch.randn(2048, 64), {}

    def loss(model, x):
        counts[model] = counts.get(model, 512) + 384
        return mean_square(model, x[: counts[model]])

    compare([Tabled()], [x], descend(loss), 2**24 + 12_000_000)


def test_the_plan_of_a_first_custom_backward_is_printed(capsys):
    model, (x,) = wasteful()
    limit_memory(model.to(DEVICE), "min")
    mean_square(model, x.to(DEVICE)).backward()
    assert capsys.readouterr().out.count("Remate plan") == 1


def test_a_custom_backward_that_does_not_fit_is_refused_before_any_update():
    model, batch = wasteful()
    model, x = (
        nn.Sequential(model, nn.BatchNorm1d(64), nn.Dropout()).to(DEVICE),
        batch[0].to(DEVICE),
    )
    before = {name: each.clone() for name, each in model.state_dict().items()}
    random_state = torch.get_rng_state()
    limit_memory(model, "7MB", verbose=0)
    with pytest.raises(remate.BudgetError) as caught:
        mean_square(model, x).backward()
    assert all(each.grad is None for each in model.parameters())
    assert differences(model.state_dict(), before) == []
    assert torch.equal(torch.get_rng_state(), random_state)
    compare([model], batch, descend(mean_square), caught.value.smallest_budget)


def heavy():
    """Its weights outweigh its activations."""
    layers = (each for _ in range(4) for each in (nn.Linear(384, 384), nn.Tanh()))
    return nn.Sequential(*layers), [torch.randn(256, 384)]


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.state, self.count = inner, inner.param_groups, {}, 0

    def zero_grad(self):
        self.inner.zero_grad()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for weight in self.param_groups[0]["params"] if self.count % 3 == 0 else ():
            slow = self.state.setdefault(weight, {"slow": weight.clone()})["slow"]
            weight.copy_(slow.lerp_(weight, 0.5))


OPTIMIZERS = {
    "plain SGD": lambda weights: torch.optim.SGD(weights, 0.1),
    "fused": lambda weights: torch.optim.AdamW(weights, fused=True),
    "foreach": lambda weights: torch.optim.AdamW(weights, foreach=True),
    "AMSGrad": lambda weights: torch.optim.Adam(weights, amsgrad=True),
    "Muon": torch.optim.Muon,
    "wrapped": lambda weights: Lookahead(torch.optim.AdamW(weights)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_real_optimizer_is_found(name):
    model, batch = heavy()
    for layer in model[::2]:
        layer.bias = None
    _, ours = compare([model], batch, descend(mean_square), "min", optimizer=OPTIMIZERS[name])
    assert ours.limit.plan.budget_bytes < 1.1 * ours.peak


def test_an_optimizer_that_is_made_after_backward_must_fit_too():
    model, (x,) = heavy()
    model, x = model.to(DEVICE), x.to(DEVICE)
    limit = limit_memory(model, "11MB", optimizer="SGD", verbose=0)
    mean_square(model, x).backward()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
    for _ in range(2):
        with pytest.raises(remate.BudgetError, match="resident"):
            optimizer.step()
    assert differences(model.state_dict(), before) == []
    limit.remove()


def test_each_round_may_have_a_new_optimizer():
    def step(models, _, x):
        descend(mean_square)(models, [torch.optim.SGD(models[0].parameters(), 0.1)], x)

    model, batch = heavy()
    compare([model], batch, step, "7MB", optimizer=lambda _: types.SimpleNamespace(state={}))


def test_the_parts_of_a_batch_count_while_gradients_accumulate():
    def step(models, optimizers, x):
        for part in x.chunk(6):
            mean_square(models[0], part).backward()
        optimizers[0].step()
        optimizers[0].zero_grad()

    batch = [torch.randn(6 * 1024, 64)]
    _, ours = compare([tower(8)], batch, step, "min")
    assert was_recomputed(ours.limit.plan)


def test_an_optimizer_that_cannot_be_sized_is_not_passed_over_in_silence():
    model, (x,) = heavy()
    optimizer = torch.optim.LBFGS(model.parameters())
    limit_memory(model, "1GiB", verbose=0)
    with pytest.warns(RuntimeWarning, match="could not measure a step of LBFGS"):
        mean_square(model, x).backward()
    del optimizer


@pytest.fixture
def accelerator(request):
    yield accelerate.Accelerator(cpu=DEVICE == "cpu", **request.param)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    gc.collect()


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("accelerator", [{"gradient_accumulation_steps": 2}], indirect=True)
def test_a_prepared_optimizer_under_accumulation(accelerator, is_given):
    def step(models, optimizers, x):
        for _ in range(2):
            with accelerator.accumulate(models[0]):
                accelerator.backward(mean_square(models[0], x))
                optimizers[0].step()
                optimizers[0].zero_grad()

    def prepared(weights):
        optimizer = accelerator.prepare(torch.optim.Adam(weights, amsgrad=True))
        accelerator.sync_gradients = False
        return optimizer

    model, batch = heavy()
    compare([model], batch, step, "min", optimizer=prepared, is_given=is_given)


@pytest.mark.parametrize("accelerator", [{"mixed_precision": "bf16"}], indirect=True)
def test_accelerates_copy_of_the_outputs_counts(accelerator):
    def step(models, optimizers, x, y):
        if not hasattr(models[0], "_original_forward"):
            accelerator.prepare(models[0])
        descend(lambda model, x, y: functional.cross_entropy(model(x), y))(models, optimizers, x, y)

    model = nn.Sequential(tower(24), nn.Linear(64, 500))
    _, ours = compare([model], (torch.randn(1024, 64), labels(1024)), step, "min")
    assert was_recomputed(ours.limit.plan)


def test_a_refused_step_can_be_retried():
    model, x, y = perceptron(nn.BatchNorm1d(64), nn.Dropout())
    step = descend(lambda model, x, y: functional.cross_entropy(model(x), y))

    def retrying(models, optimizers, x, y):
        try:
            step(models, optimizers, x, y)
        except remate.BudgetError as error:
            limit_memory(models, error.smallest_budget, verbose=0)
            step(models, optimizers, x, y)

    compare([model], (x, y), retrying, "1MB", is_within_budget=False)


def test_check_step_takes_a_limit():
    trainee = Trainee(*perceptron(nn.BatchNorm1d(64), nn.Dropout()))
    limit = limit_memory(trainee.model, "70%", verbose=0)
    before = {name: each.clone() for name, each in trainee.model.state_dict().items()}
    scheduler = torch.optim.lr_scheduler.StepLR(trainee.optimizer, 2)
    found = check_step(limit, lambda: (trainee.loop_step(trainee.x, trainee.y), scheduler.step()))
    assert scheduler.last_epoch == 0
    assert found, str(found)
    assert was_recomputed(limit.plan)
    assert differences(trainee.model.state_dict(), before) == []
    assert not trainee.optimizer.state
    trainee.loop_step(trainee.x, trainee.y)
    peak = trainee.peak_of(trainee.loop_step, trainee.x, trainee.y)
    assert found.peak_bytes == pytest.approx(peak, rel=0.01)


def test_check_step_sees_a_limit_fail():
    trainee, rates = Trainee(*perceptron()), iter(range(1, 100))
    limit = limit_memory(trainee.model, "70%", verbose=0)

    def drifting():
        torch.zeros(2_000_000, device=DEVICE)
        return trainee.loop_step(trainee.x * next(rates), trainee.y)

    found = check_step(limit, drifting)
    assert found.peak_bytes > found.budget_bytes
    assert found.identical is False
    assert "two plain runs from the same state differ" in str(found)
    with pytest.raises(TypeError, match="function that runs one step"):
        check_step(limit, trainee.x)
    with pytest.raises(ValueError, match="did not train"):
        check_step(limit_memory(trainee.model, "70%"), lambda: None)


def test_a_view_that_is_read_after_its_base_was_written_to():
    """Autograd then gives the view a new node, with a later number than its reader's."""

    def loss(model, x):
        hidden = model(x)
        view = hidden.view(-1)
        hidden += 1
        return view.square().mean()

    model = nn.Sequential(*(each for _ in range(8) for each in (nn.Linear(64, 64), nn.Tanh())))
    plain, ours = compare([model[:-1]], [torch.randn(2048, 64)], descend(loss), "min")
    assert ours.peak < 0.7 * plain.peak
