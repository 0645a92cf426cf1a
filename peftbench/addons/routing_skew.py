"""Routing of a chosen unevenness for random weights.

Left alone, random attention makes the tokens more alike in each block, until all of them choose the same few experts.
So the embeddings are enlarged until they outweigh what the blocks add, and the routing is then nearly even.

Then each row of a router's weight is scaled. An expert whose logit varies more is more often among the highest. The
scales are log-normal, so a few experts are busy, most are near the mean, and some are nearly idle.
"""

import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

SIMULATED_CHOICES = 1000  # Of an expert with the mean load.
EMBEDDING_STD = 8.0  # A block of random weights adds values of about 1.
WIDEST_SPREAD = 1.5  # Of the scales' logarithms. Beyond it, the load hardly grows.


class SkewError(ValueError):
    """No scales give that load."""


def scales_with(spread: float, experts: int) -> Tensor:
    """In rising order, and with a mean of 1."""
    quantiles = torch.special.ndtri((torch.arange(experts) + 0.5) / experts)
    scales = torch.exp(spread * quantiles)
    return scales / scales.mean()


@functools.cache
def scales_for(load: float, experts: int, active: int) -> Tensor:
    """Those that give the busiest expert `load` times the mean, if the logits are otherwise independent and alike."""
    tokens = SIMULATED_CHOICES * experts // active
    logits = torch.randn(tokens, experts, generator=torch.Generator().manual_seed(0))

    def load_at(spread: float) -> float:
        chosen = (logits * scales_with(spread, experts)).topk(active).indices
        return int(chosen.flatten().bincount().max()) / SIMULATED_CHOICES

    highest = load_at(WIDEST_SPREAD)
    if load > highest:
        raise SkewError(
            f"--routing-skew {load:g} is out of reach with {active} of {experts} experts a token. "
            f"Use {int(highest * 10) / 10:g} or less."
        )
    low = 0.0
    high = WIDEST_SPREAD
    for _ in range(10):
        middle = (low + high) / 2
        if load_at(middle) < load:
            low = middle
        else:
            high = middle
    return scales_with(low, experts)


def skewed(
    weights: Iterable[tuple[str, Tensor]], routers: dict[str, int], active: int, load: float
) -> Iterator[tuple[str, Tensor]]:
    """The same named weights, with the routers' scaled. `routers` has a seed for each, which picks its busy experts."""
    for name, weight in weights:
        if name in routers:
            order = torch.randperm(len(weight), generator=torch.Generator().manual_seed(routers[name]))
            weight = weight * scales_for(load, len(weight), active)[order, None].to(weight)
        yield name, weight


def with_distinct_tokens(weights: Iterable[tuple[str, Tensor]], embedding: str | None) -> Iterator[tuple[str, Tensor]]:
    """The same named weights, with that one enlarged."""
    for name, weight in weights:
        yield name, weight * (EMBEDDING_STD / float(weight.std())) if name == embedding else weight
