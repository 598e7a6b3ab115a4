"""Steps that need more memory than an earlier one, although their batch is no larger."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import remate
from torch_checks import Trainee, train_both
from torch_models import labels


def assert_last_is_refused(model, budget, batches):
    """The earlier steps fit with room to spare, and no plan can fit the last one."""
    eager, trainee = (Trainee(model, *batches[0]) for _ in range(2))
    assert eager.peak_of(eager.loop_step, *batches[-1]) > budget
    train, _ = trainee.budgeted("limit_memory", budget)
    assert max(trainee.train(train, batches=batches[:-1])) <= budget
    with pytest.raises(remate.BudgetError):
        train(*batches[-1])


def volumes(*counts):
    """PyTorch unfolds a lone small volume, which takes more than a batch of two does."""
    return [(torch.randn(count, 8, 32, 32, 16), labels(count, below=8)) for count in counts]


def volume_classifier(depth):
    stem = [each for _ in range(depth) for each in (nn.Conv3d(8, 8, 1), nn.ReLU())]
    head = nn.Conv3d(8, 8, 3, padding=1), nn.AdaptiveAvgPool3d(1), nn.Flatten()
    return nn.Sequential(*stem, *head)


def test_a_convolution_whose_workspace_grows_as_the_batch_shrinks():
    assert_last_is_refused(volume_classifier(1), 12_000_000, volumes(2, 2, 2, 1))


def test_what_forward_keeps_makes_way_for_such_a_convolution():
    batches = volumes(2, 2, 1, 1)
    limit, _, plain_peaks = train_both((volume_classifier(16), *batches[0]), "18MB", batches)
    assert min(plain_peaks) > limit.plan.budget_bytes


class SideBranch(nn.Module):
    """Autograd saves nothing of the branch, which learns nothing."""

    def __init__(self, branch):
        super().__init__()
        self.branch, self.head = branch, nn.Linear(16, 10)
        self.frozen = nn.Sequential(nn.Linear(16, 1024), nn.GELU()).requires_grad_(False)
        self.convolution = nn.Conv3d(8, 8, 3, padding=1).requires_grad_(False)

    def forward(self, x):
        return self.head(x + self.branch(self, x).mean())


def pairwise(rows):
    return (rows @ rows.T).abs()


def counted(rows, chosen):
    x = torch.randn(rows, 16)
    x[:, 0] = torch.arange(rows) < chosen
    return x, labels(rows)


BRANCHES = {
    "mask": lambda _, x: pairwise(x[x[:, 0] > 0]),
    "integer": lambda _, x: pairwise(x[: x[:, 0].long().sum()]),
    "list": lambda _, x: pairwise(x[: sum(x[:, 0].long().tolist())]),
    "frozen layer": lambda model, x: model.frozen(x[: int(sum(x[:, 0].tolist()))]),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_an_unsaved_size_that_depends_on_data(name):
    batches = [counted(2048, chosen) for chosen in (40, 40, 40, 2000)]
    assert_last_is_refused(SideBranch(BRANCHES[name]), 8_000_000, batches)


def test_a_convolution_on_fewer_of_the_same_batch():
    def branch(model, x):
        return model.convolution(torch.ones(int(sum(x[:, 0].tolist())), 8, 32, 32, 16))

    batches = [counted(64, chosen) for chosen in (2, 2, 2, 1)]
    assert_last_is_refused(SideBranch(branch), 12_000_000, batches)


def test_an_unsaved_size_that_grows_as_the_batch_shrinks():
    model = SideBranch(lambda _, x: torch.ones(2049 - len(x), 2048).sin())
    assert_last_is_refused(model, 8_000_000, [counted(rows, 0) for rows in (2048, 2048, 2048, 9)])


class Product(nn.Module):
    """It has had no workspace so far, and then copies an expanded matrix."""

    is_expanded = False

    def mean(self):
        matrix = torch.ones(1, 1).expand(1024, 2048) if self.is_expanded else torch.ones(1, 2048)
        return (matrix @ torch.ones(2048, 2)).mean()

    def forward(self, x):
        return x + self.mean()


def deep_trainee(*last):
    layers = [each for _ in range(12) for each in (nn.Linear(16, 16), nn.Tanh())]
    return Trainee(nn.Sequential(*layers, *last), torch.randn(16384, 16), labels(16384))


def test_what_forward_keeps_makes_way_for_any_new_call():
    trainee = deep_trainee(Product())
    train, limit = trainee.budgeted("limit_memory", "16MB")
    for is_expanded in (False, True):
        trainee.model[-1].is_expanded = is_expanded
        trainee.train(train, limit)


def test_what_forward_keeps_makes_way_for_a_new_call_beside_the_model():
    trainee, product = deep_trainee(), Product()
    loss = trainee.loss
    trainee.loss = lambda x, y: loss(x, y) + product.mean()
    train, limit = trainee.budgeted("limit_memory", "16MB")
    for is_expanded in (False, True):
        product.is_expanded = is_expanded
        trainee.train(train, limit)


class Counting(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.count = function, 1

    def forward(self, x):
        return x + self.function(torch.tensor([self.count])).sum()


@pytest.mark.parametrize("function", [torch.repeat_interleave, torch.bincount])
def test_what_forward_keeps_makes_way_for_a_result_whose_size_is_in_the_data(function):
    trainee = deep_trainee(Counting(function))
    train, limit = trainee.budgeted("limit_memory", "16MB")
    for count in (1, 2**20):
        trainee.model[-1].count = count
        trainee.train(train, limit)


def test_a_forward_that_a_wrong_guess_took_over_the_budget_is_reported(monkeypatch):
    monkeypatch.setattr("remate.torch._tape.costs._ELEMENTS_FROM_DATA", {})
    trainee = deep_trainee(Counting(torch.repeat_interleave))
    train, limit = trainee.budgeted("limit_memory", "16MB")
    trainee.train(train, limit)
    trainee.model[-1].count = 2**20
    with pytest.warns(RuntimeWarning, match="forward went over the budget"):
        assert trainee.peak_of(train, trainee.x, trainee.y) > limit.plan.budget_bytes


def with_backward(compute):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, hidden, x):
            context.save_for_backward(x)
            return hidden * 2

        @staticmethod
        def backward(context, gradient):
            return gradient * compute(*context.saved_tensors).mean(), None

    class Model(nn.Linear):
        def forward(self, x):
            return Function.apply(super().forward(x), x)

    return Model(16, 10)


def test_a_custom_backward_whose_sizes_depend_on_data():
    model = with_backward(lambda x: pairwise(x[x[:, 0] > 0]))
    batches = [counted(2048, chosen) for chosen in (40, 40, 40, 2000)]
    assert_last_is_refused(model, 8_000_000, batches)


def test_a_convolution_in_a_custom_backward():
    def convolve(x):
        weight = torch.ones(8, 8, 3, 3, 3)
        return functional.conv3d(torch.ones(len(x), 8, 32, 32, 16), weight, padding=1)

    batches = [counted(rows, 0) for rows in (2, 2, 2, 1)]
    assert_last_is_refused(with_backward(convolve), 12_000_000, batches)
