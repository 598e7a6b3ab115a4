"""Models and losses whose logits set the peak."""

import weakref

import peft
import torch
import transformers
from torch import nn
from torch.nn import functional

from torch_checks import size_of
from torch_models import DEVICE

WORDS, WIDTH, TOKENS = 4096, 32, 512
LOGIT_BYTES = 4 * WORDS * TOKENS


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


def from_transformers(kind):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": WIDTH // 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=2 * WORDS, use_cache=False, pad_token_id=0, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train()
