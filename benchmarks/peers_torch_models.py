"""The PyTorch models of the benchmark, each with its blocks and a batch."""

from collections.abc import Callable

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

Setup = tuple[nn.Module, list[nn.Module], Tensor, Tensor]

WIDTH, HEADS, DEPTH, LENGTH, VOCABULARY = 256, 4, 6, 256, 4096


class Attention(nn.Module):
    def __init__(self, is_rotary: bool) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=not is_rotary)
        self.out = nn.Linear(WIDTH, WIDTH, bias=not is_rotary)
        self.is_rotary = is_rotary
        rates = 1e4 ** -torch.linspace(0, 1, WIDTH // HEADS // 2).repeat(2)
        self.register_buffer("angles", torch.arange(LENGTH)[:, None] * rates)

    def rotate(self, x: Tensor) -> Tensor:
        left, right = x.chunk(2, -1)
        return x * self.angles.cos() + torch.cat([-right, left], -1) * self.angles.sin()

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.is_rotary:
            query, key = self.rotate(query), self.rotate(key)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, inner: int = 704) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, attend: nn.Module, transform: nn.Module) -> None:
        super().__init__()
        self.attend, self.transform = attend, transform

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(x)
        return x + self.transform(x)


class Positions(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(LENGTH, WIDTH) / 50)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight


def language_model(first: nn.Module, blocks: list[nn.Module], norm: nn.Module, batch: int) -> Setup:
    head = nn.Linear(WIDTH, VOCABULARY, bias=False)
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH), first, *blocks, norm, head, nn.Flatten(0, 1)
    )
    x, y = torch.randint(VOCABULARY, (2, batch, LENGTH))
    return model, blocks, x, y.flatten()


def gpt(batch: int) -> Setup:
    def block() -> nn.Module:
        inner = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        return Block(
            nn.Sequential(nn.LayerNorm(WIDTH), Attention(is_rotary=False), nn.Dropout(0.1)),
            nn.Sequential(nn.LayerNorm(WIDTH), *inner, nn.Dropout(0.1)),
        )

    return language_model(Positions(), [block() for _ in range(DEPTH)], nn.LayerNorm(WIDTH), batch)


def llama(batch: int) -> Setup:
    def block() -> nn.Module:
        attend = nn.Sequential(nn.RMSNorm(WIDTH), Attention(is_rotary=True))
        return Block(attend, nn.Sequential(nn.RMSNorm(WIDTH), Gated()))

    return language_model(nn.Identity(), [block() for _ in range(DEPTH)], nn.RMSNorm(WIDTH), batch)


def vision_transformer(batch: int) -> Setup:
    model = torchvision.models.VisionTransformer(128, 8, DEPTH, 3, 192, 768, num_classes=10)
    nn.init.normal_(model.heads.head.weight, std=0.02)  # zeros would stop every other gradient
    x = torch.randn(2 * batch, 3, 128, 128)
    return model, list(model.encoder.layers), x, torch.randint(10, (len(x),))


def resnet50(batch: int) -> Setup:
    model = torchvision.models.resnet50(num_classes=10)
    blocks = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
    x = torch.randn(2 * batch, 3, 128, 128)
    return model, blocks, x, torch.randint(10, (len(x),))


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()

        def block(before: int, after: int) -> nn.Module:
            return nn.Sequential(
                *(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(True)),
                *(nn.Conv2d(after, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(True)),
            )

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([widen(x), skips.pop()], dim=1))
        return self.head(x)


def unet(batch: int) -> Setup:
    model, x = UNet(), torch.randn(2 * batch, 3, 128, 128)
    return model, [*model.down, *model.up], x, torch.randint(4, (len(x), 128, 128))


MODELS: dict[str, Callable[[int], Setup]] = {
    "GPT": gpt,
    "Llama": llama,
    "ViT": vision_transformer,
    "ResNet-50": resnet50,
    "U-Net": unet,
}
