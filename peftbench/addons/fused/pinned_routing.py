"""For a check: each token's experts follow from its id alone, so that rounding cannot change them.

Two computations that round differently send a few tokens to different experts. One such token moves a gradient many
times more than all the rounding does, so a check of free routing would pass or fail by luck, and see no small fault.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

PATTERNS = 4096  # Token ids that are this far apart share their experts.


class Pinned(TorchFunctionMode):
    """Inside it, the top k among the experts are those that the token prefers. Their values are the router's own."""

    def __init__(self, preferences: Tensor) -> None:
        super().__init__()
        self.preferences = preferences  # tokens x experts

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk) or args[0].numel() != self.preferences.numel():
            return found
        scores = args[0]
        if scores.shape[-1] != self.preferences.shape[-1]:  # Some routers first choose among groups of experts.
            return found
        chosen = self.preferences.view_as(scores).topk(found.indices.shape[-1]).indices
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))


def pin_routing(embedding: nn.Module, routers: Iterable[nn.Module], experts: int) -> None:
    """Models that are pinned like this route alike, however their rows are padded or packed."""
    random = torch.Generator().manual_seed(0)
    token_ids: list[Tensor] = []

    def note_ids(_embedding: nn.Module, inputs: Any) -> None:
        token_ids[:] = [inputs[0].flatten()]

    def route(forward: Callable[..., Any], preferences: Tensor, *args: Any, **kwargs: Any) -> Any:
        [ids] = token_ids
        with Pinned(preferences.to(ids.device)[ids % PATTERNS]):
            return forward(*args, **kwargs)

    embedding.register_forward_pre_hook(note_ids)
    for router in routers:
        popularity = torch.randn(experts, generator=random) / 2  # So that the loads are uneven.
        preferences = popularity + torch.randn(PATTERNS, experts, generator=random)
        router.forward = functools.partial(route, router.forward, preferences)
