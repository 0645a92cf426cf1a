"""What the probes share: cheap stand-ins for a module's matrices, random tokens, and the comparison."""

from typing import Any

import torch
from torch import Tensor, nn

TOKENS = 4


class Unsupported(Exception):
    """The message completes "left alone, because"."""


class StandIn(nn.Module):
    """A linear map with one random entry a row. They are large, so that any clamp or soft cap shows."""

    def __init__(self, layer: Any, random: torch.Generator) -> None:
        super().__init__()
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.picks = torch.randint(layer.in_features, (layer.out_features,), generator=random, device="cpu")
        self.gains = 8 * draw(random, layer.out_features)

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.picks] * self.gains


class StandInMixture(nn.Module):
    """It takes the tokens and nothing else. The fused block calls the real one, so any map will do."""

    def __init__(self, returns_pair: bool) -> None:
        super().__init__()
        self.returns_pair = returns_pair

    def forward(self, x: Tensor) -> Any:
        out = 8 * x.roll(1, -1)
        return (out, None) if self.returns_pair else out


class StandInRouter(nn.Module):
    def forward(self, x: Tensor) -> tuple[None, Tensor, Tensor]:
        return None, x[:, :1], x[:, 1:2]


class StandInExperts(nn.Module):
    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return x.roll(1, -1) * chosen + weights


def draw(random: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=random, dtype=torch.float32, device="cpu")


def agree(found: Any, wanted: Tensor) -> bool:
    comparable = isinstance(found, Tensor) and found.shape == wanted.shape
    return comparable and bool((found - wanted).norm() <= 1e-5 * wanted.norm())
