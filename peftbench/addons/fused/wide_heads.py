"""Causal attention for heads that are too wide for flash attention, such as Gemma 4's of size 512.

At that size the matmuls outweigh the passes over the scores, so plain matmuls on a tile of queries at a time are
several times quicker than torch's memory-efficient kernel. No scores are kept: the backward pass redoes them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

WIDEST_FOR_FLASH = 256
TILE_SCORES = 2**26  # At most, over all rows and heads. They are float32.


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == torch.float32:
        return left @ right
    return torch.bmm(left, right, out_dtype=torch.float32)


def tiles(query: Tensor) -> Iterator[slice]:
    groups, length, members, _ = query.shape
    size = max(1, TILE_SCORES // (groups * members * length))
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def weights_of(query: Tensor, key: Tensor, tile: slice) -> Tensor:
    """The softmax of a tile's queries over the keys up to its end, with a row for each query and head."""
    groups, _, members, _ = query.shape
    size = tile.stop - tile.start
    scores = float32_product(query[:, tile].flatten(1, 2), key[:, : tile.stop].mT)
    is_ahead = query.new_ones(size, size, dtype=torch.bool).triu_(1)
    scores.view(groups, size, members, -1)[..., tile].masked_fill_(is_ahead[:, None], -torch.inf)
    return scores.softmax(-1).to(query.dtype)


class TiledAttention(torch.autograd.Function):
    """Keys and values are groups x length x head size. Queries are scaled, with a group's heads after the length."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        out = torch.empty_like(query)
        for tile in tiles(query):
            out[:, tile] = (weights_of(query, key, tile) @ value[:, : tile.stop]).view_as(out[:, tile])
        ctx.save_for_backward(query, key, value, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value, out = ctx.saved_tensors
        d_query = torch.empty_like(query)
        d_key = torch.zeros_like(key, dtype=torch.float32)
        d_value = torch.zeros_like(value, dtype=torch.float32)
        for tile in tiles(query):
            seen = slice(tile.stop)
            d_tile = d_out[:, tile].flatten(1, 2)
            weights = weights_of(query, key, tile)
            d_value[:, seen] += float32_product(weights.mT, d_tile)
            d_weights = float32_product(d_tile, value[:, seen].mT)
            d_weights -= (d_tile.float() * out[:, tile].flatten(1, 2)).sum(-1, keepdim=True)
            d_scores = weights.mul_(d_weights)
            d_query[:, tile] = (d_scores @ key[:, seen]).view_as(d_query[:, tile])
            d_key[:, seen] += float32_product(d_scores.mT, query[:, tile].flatten(1, 2))
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype)


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Tensors are rows x heads x length x head size. The result has the length before the heads."""
    rows, heads, length, size = query.shape
    shared = key.shape[1]
    scaled = query if scale == 1 else query * scale
    by_group = scaled.reshape(rows * shared, heads // shared, length, size).transpose(1, 2).contiguous()
    out = TiledAttention.apply(by_group, key.flatten(0, 1), value.flatten(0, 1))
    return out.view(rows, shared, length, -1).transpose(1, 2).reshape(rows, length, heads, size)
