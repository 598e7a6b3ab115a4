"""The PyTorch models of the benchmark, each with its blocks and a batch. A GPU gets large ones."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

Setup = tuple[nn.Module, list[nn.Module], Tensor, Tensor]


class Sizes(NamedTuple):
    width: int
    heads: int
    depth: int
    length: int
    vocabulary: int
    batch: int


SMALL, LARGE = Sizes(256, 4, 6, 256, 4096, 4), Sizes(768, 12, 12, 1024, 32768, 16)


class Attention(nn.Module):
    def __init__(self, sizes: Sizes, is_rotary: bool) -> None:
        super().__init__()
        self.qkv = nn.Linear(sizes.width, 3 * sizes.width, bias=not is_rotary)
        self.out = nn.Linear(sizes.width, sizes.width, bias=not is_rotary)
        self.heads, self.is_rotary = sizes.heads, is_rotary
        rates = 1e4 ** -torch.linspace(0, 1, sizes.width // sizes.heads // 2).repeat(2)
        angles = torch.arange(sizes.length)[:, None] * rates
        self.register_buffer("cosines", angles.cos())
        self.register_buffer("sines", angles.sin())

    def rotate(self, x: Tensor) -> Tensor:
        left, right = x.chunk(2, -1)
        return x * self.cosines.to(x.dtype) + torch.cat([-right, left], -1) * self.sines.to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.is_rotary:
            query, key = self.rotate(query), self.rotate(key)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        inner = width * 11 // 4
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)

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
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(sizes.length, sizes.width) / 50)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight


def language_model(
    sizes: Sizes, first: nn.Module, block: Callable[[], nn.Module], norm: nn.Module
) -> Setup:
    blocks = [block() for _ in range(sizes.depth)]
    embed = nn.Embedding(sizes.vocabulary, sizes.width)
    head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)
    model = nn.Sequential(embed, first, *blocks, norm, head, nn.Flatten(0, 1))
    x, y = torch.randint(sizes.vocabulary, (2, sizes.batch, sizes.length))
    return model, blocks, x, y.flatten()


def gpt(is_large: bool) -> Setup:
    sizes = LARGE if is_large else SMALL
    width = sizes.width

    def block() -> nn.Module:
        inner = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        return Block(
            nn.Sequential(nn.LayerNorm(width), Attention(sizes, is_rotary=False), nn.Dropout(0.1)),
            nn.Sequential(nn.LayerNorm(width), *inner, nn.Dropout(0.1)),
        )

    return language_model(sizes, Positions(sizes), block, nn.LayerNorm(width))


def llama(is_large: bool) -> Setup:
    sizes = LARGE if is_large else SMALL
    width = sizes.width

    def block() -> nn.Module:
        attend = nn.Sequential(nn.RMSNorm(width), Attention(sizes, is_rotary=True))
        return Block(attend, nn.Sequential(nn.RMSNorm(width), Gated(width)))

    return language_model(sizes, nn.Identity(), block, nn.RMSNorm(width))


def images(is_large: bool) -> tuple[Tensor, Tensor]:
    x = torch.randn(128, 3, 224, 224) if is_large else torch.randn(8, 3, 128, 128)
    return x, torch.randint(10, (len(x),))


def vision_transformer(is_large: bool) -> Setup:
    sizes = (224, 16, 12, 12, 768, 3072) if is_large else (128, 8, 6, 3, 192, 768)
    model = torchvision.models.VisionTransformer(*sizes, num_classes=10)
    nn.init.normal_(model.heads.head.weight, std=0.02)  # zeros would stop every other gradient
    return model, list(model.encoder.layers), *images(is_large)


def resnet50(is_large: bool) -> Setup:
    model = torchvision.models.resnet50(num_classes=10)
    blocks = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
    return model, blocks, *images(is_large)


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        widths = (width, 2 * width, 4 * width, 8 * width)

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


def unet(is_large: bool) -> Setup:
    width, batch, side = (64, 32, 256) if is_large else (16, 8, 128)
    model, x = UNet(width), torch.randn(batch, 3, side, side)
    return model, [*model.down, *model.up], x, torch.randint(4, (batch, side, side))


MODELS: dict[str, Callable[[bool], Setup]] = {
    "GPT": gpt,
    "Llama": llama,
    "ViT": vision_transformer,
    "ResNet-50": resnet50,
    "U-Net": unet,
}
