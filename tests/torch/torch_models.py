"""Small versions of real networks, each with a batch."""

import os

import torch
from torch import nn
from torch.nn import functional

DEVICE = os.environ.get("REMATE_TEST_DEVICE", "cpu")
CLASSES = 10


def labels(*shape, below=CLASSES):
    return torch.randint(below, shape)


def resnet50():
    import torchvision

    return torchvision.models.resnet50(num_classes=CLASSES), torch.randn(8, 3, 96, 96), labels(8)


def vision_transformer():
    from torchvision.models import VisionTransformer

    model = VisionTransformer(64, 8, 4, 4, 96, 384, dropout=0.1, num_classes=CLASSES)
    nn.init.normal_(model.heads.head.weight, std=0.02)  # zeros would stop every other gradient
    return model, torch.randn(16, 3, 64, 64), labels(16)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(before, after):
            return nn.Sequential(
                *(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(True)),
                *(nn.Conv2d(after, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(True)),
            )

        self.down = nn.ModuleList([block(3, 16), block(16, 32), block(32, 64)])
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * size, size, 2, 2) for size in (32, 16))
        self.up = nn.ModuleList([block(64, 32), block(32, 16)])
        self.head = nn.Conv2d(16, 4, 1)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([widen(x), skips.pop()], dim=1))
        return self.head(x)


def unet():
    return UNet(), torch.randn(8, 3, 64, 64), labels(8, 64, 64, below=4)


def tokens():
    ids = labels(4, 128, below=500)
    return {"input_ids": ids, "labels": ids}


def gpt2():
    import transformers

    config = transformers.GPT2Config(
        vocab_size=500,
        n_positions=128,
        n_embd=96,
        n_layer=4,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config), tokens(), None


def llama():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=500,
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.LlamaForCausalLM(config), tokens(), None


def tower(depth=4):
    return nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(64, 64), nn.Tanh())))


class Branch(nn.Module):
    """Its path depends on data, so a model that has it is not one graph."""

    def forward(self, x):
        return x.sin() if x.sum().item() > -1e30 else x


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function.apply(x)


def perceptron(*middle):
    """Its activations, of 512 KiB each, far outweigh its weights."""
    model = nn.Sequential(nn.Linear(16, 64), tower(), *middle, tower(), nn.Linear(64, CLASSES))
    return model.to(DEVICE), torch.randn(2048, 16).to(DEVICE), labels(2048).to(DEVICE)
