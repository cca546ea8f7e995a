"""The networks that give every token a box."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .geometry import centres


class Dense(NamedTuple):
    """For each token: its box, and the logits of that box's IoU and of each class."""

    boxes: Tensor  # (B, n, 4)
    quality: Tensor  # (B, n)
    logits: Tensor  # (B, n, classes)


class Maps(NamedTuple):
    """The towers' outputs for B images."""

    general: Dense  # with one class, which stands for any object
    special: Dense
    unit: Tensor  # (B, H, W, m), the last layer in the metric


class Block(nn.Module):
    """Mixes neighbours by a convolution, and like tokens by the encoder's own affinity.

    That affinity takes the place of attention, which would cost a CPU more than all the rest.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        # One 5 x 5 convolution would take a CPU five times as long.
        self.local = nn.Sequential(
            *(nn.Conv2d(width, width, 3, padding=1, groups=width) for _ in range(2))
        )
        self.shared = width // 2
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width + self.shared, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, kernel: Tensor) -> Tensor:
        x = x + self.local(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        y = self.norm(x)
        shared = y[..., : self.shared]
        alike = (kernel @ shared.flatten(1, 2)).reshape_as(shared)
        return x + self.mlp(torch.cat([y, alike], 3))


class Tower(nn.Module):
    """From a map (B, H, W, width) to each token's features, box and logit of that box's IoU."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.out = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 5))

    def forward(self, x: Tensor, kernels: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        places = centres(x.shape[1], x.shape[2], x.device)
        for index, block in enumerate(self.blocks):
            x = block(x, kernels[index % 2])
        features = self.norm(x).flatten(1, 2)
        y = self.out(features).float()
        # A side may end a little short of the token's middle, as that of a tiny object does.
        reach = 4 * y[..., :4].clamp(max=4).exp() - 0.75
        low, high = places - reach[..., :2], places + reach[..., 2:]
        return features, torch.cat([low, torch.maximum(high, low + 0.05)], 2), y[..., 4]


class TokenReader(nn.Module):
    """Projects the tokens of both layers to a tower's width."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.middle, self.last = nn.Linear(channels, width), nn.Linear(channels, width)
        self.dropout = nn.Dropout1d(0.15)

    def forward(self, middle: Tensor, last: Tensor) -> Tensor:
        def read(layer: nn.Module, x: Tensor) -> Tensor:
            # Whole channels are dropped, since neighbours would stand in for a single token's.
            kept = self.dropout(torch.ones_like(x[:, 0, 0, :, None]))[:, None, None, :, 0]
            return layer(F.layer_norm(x, (self.last.in_features,)) * kept)

        return read(self.middle, middle) + read(self.last, last)
