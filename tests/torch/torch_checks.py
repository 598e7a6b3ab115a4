"""The promises, checked against the allocator and against eager PyTorch."""

import copy
import gc
import json

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

import remate.torch
from torch_models import DEVICE

any_device = pytest.mark.devices("cpu", "cuda")
cpu_only = pytest.mark.devices("cpu")


def on_device(structure):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), structure)


def cross_entropy(logits, labels):
    """A GPU has no deterministic kernel for the labels of an image, so there they are rows."""
    if logits.is_cuda and labels.dim() > 1:
        logits, labels = logits.movedim(1, -1).flatten(0, -2), labels.flatten()
    return functional.cross_entropy(logits, labels)


def size_of(*structures):
    tensors = {id(leaf): leaf for leaf in tree_leaves(structures) if isinstance(leaf, torch.Tensor)}
    return sum(tensor.nbytes for tensor in tensors.values())


def was_recomputed(plan):
    return len(plan.steps) > len(set(plan.steps))


def repeated_kinds(planned, tmp_path):
    planned.graph.save(tmp_path / "graph.json")
    ops = json.loads((tmp_path / "graph.json").read_text())["ops"]
    steps = planned.plan.steps
    return {ops[index]["kind"] for index in set(steps) if steps.count(index) > 1}


def differences(ours, theirs):
    """The names under which two dicts of tensors or None are not the same, bit for bit."""

    def bits(tensor):
        dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
        return dense.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)

    def same(left, right):
        if left is None or right is None:
            return left is right
        is_alike = (left.dtype, left.shape) == (right.dtype, right.shape)
        return is_alike and torch.equal(bits(left), bits(right))

    assert ours.keys() == theirs.keys()
    return [name for name in ours if not same(ours[name], theirs[name])]


class Trainee:
    """A copy of a model with an optimizer of its own. `y=None`: the model computes its loss."""

    def __init__(self, model, x, y, optimizer=torch.optim.AdamW):
        self.model = copy.deepcopy(model).to(DEVICE)
        self.x, self.y = on_device((x, y))
        self.optimizer = optimizer(self.model.parameters())
        self.losses = []

    def loss(self, x, y):
        return self.model(**x).loss if y is None else cross_entropy(self.model(x), y)

    def loop_step(self, x, y):
        loss = self.loss(x, y)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def budgeted(self, interface, budget, **options):
        """A function of x and y that trains, and the object that has its plan."""
        if interface != "compile_step":
            options |= {"optimizer": self.optimizer, "verbose": 0}
            return self.loop_step, remate.torch.limit_memory(self.model, budget, **options)
        loss = None if self.y is None else cross_entropy
        step = remate.torch.compile_step(
            self.model, loss, self.optimizer, budget, verbose=0, **options
        )
        return (lambda x, y: step(**x) if y is None else step(x, y)), step

    def peak_of(self, train, x, y):
        weights = [*self.model.parameters(), *self.model.buffers()]
        gradients = [weight.grad for weight in self.model.parameters()]
        held = size_of(weights, gradients, list(self.optimizer.state.values()), x, y)
        del gradients  # the step may free them
        gc.collect()  # or garbage freed during the step would hide part of its peak
        added = remate.torch.measure(lambda: self.losses.append(train(x, y).item())).added_bytes
        return held + added

    def train(self, train, planned=None, batches=None, bound="peak_bytes"):
        """Returns each step's measured peak, which must not be over the plan's."""
        torch.manual_seed(1)
        peaks = []
        for x, y in on_device(batches) or [(self.x, self.y)] * 3:
            peaks.append(self.peak_of(train, x, y))
            if planned:
                assert planned.plan.peak_bytes <= planned.plan.budget_bytes
                assert peaks[-1] <= getattr(planned.plan, bound)
                assert len(peaks) > 1 or was_recomputed(planned.plan)
        self.random_state = {"cpu": torch.get_rng_state()}
        if next(self.model.parameters()).is_cuda:
            self.random_state["cuda"] = torch.cuda.get_rng_state()
        return peaks

    def state(self):
        state = {**self.model.state_dict(), **self.random_state}
        for name, weight in self.model.named_parameters():
            state[f"{name}.grad"] = weight.grad
            own = self.optimizer.state.get(weight, {})
            state.update({f"{name}.{key}": value for key, value in own.items()})
        return state

    def assert_equals(self, eager):
        assert self.losses == eager.losses
        assert differences(self.state(), eager.state()) == []


def check(
    interface,
    setup,
    budget="75%",
    *,
    batches=None,
    wrap=lambda train, _: train,
    bound="peak_bytes",
    **options,
):
    """Train `setup` eagerly and within the budget. `wrap` changes both loops alike.

    Where the passes of a step have several plans, `bound` is "budget_bytes".
    """
    eager, ours = Trainee(*setup, **options), Trainee(*setup, **options)
    eager.train(wrap(eager.loop_step, eager), batches=batches)
    train, planned = ours.budgeted(interface, budget)
    ours.train(wrap(train, ours), planned, batches, bound)
    ours.assert_equals(eager)
    return planned


def check_network(setup):
    """With the activations halved and at the smallest budget, through both interfaces."""
    eager = Trainee(*setup)
    plain_peak = max(eager.train(eager.loop_step))
    gradients = size_of(list(eager.model.parameters()))
    floor = size_of(list(eager.model.state_dict(keep_vars=True).values()), setup[1:]) + gradients
    floor += size_of(list(eager.optimizer.state.values()))
    halved = floor + (plain_peak - floor) // 2

    for interface, budget in (
        ("limit_memory", halved),
        ("limit_memory", "min"),
        ("compile_step", halved),
        ("compile_step", "min"),
    ):
        ours = Trainee(*setup)
        train, planned = ours.budgeted(interface, budget)
        peak = max(ours.train(train, planned))
        ours.assert_equals(eager)
        assert peak <= halved
        # On a GPU a plan counts the allocator's largest blocks, and `measure` what was asked for.
        assert DEVICE == "cuda" or planned.plan.peak_bytes - peak <= max(0.02 * peak, 2e6)


def train_both(setup, budget, batches, after_each=lambda: None):
    """Returns the limit, and the peaks of its steps and of the plain ones."""
    eager, ours = Trainee(*setup), Trainee(*setup)
    plain_peaks = eager.train(eager.loop_step, batches=batches)
    train, limit = ours.budgeted("limit_memory", budget)

    def step(x, y):
        loss = train(x, y)
        after_each()
        return loss

    peaks = ours.train(step, batches=batches)
    ours.assert_equals(eager)
    assert max(peaks) <= limit.plan.budget_bytes
    return limit, peaks, plain_peaks
