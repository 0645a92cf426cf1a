"""Causal attention for heads that are too wide for flash attention, such as Gemma 4's of size 512.

At that size the matmuls outweigh the passes over the scores, so plain matmuls on a tile of queries at a time are
several times quicker than torch's memory-efficient kernel. No scores are kept: the backward pass redoes them.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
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


@triton.jit(do_not_specialize=["start", "length"])
def tile_softmax_kernel(
    scores: tl.tensor, weights: tl.tensor, log_sums: tl.tensor, firsts: tl.tensor, d_weights: tl.tensor,
    d_scores: tl.tensor, out: tl.tensor, d_out: tl.tensor, start: tl.tensor, stop: tl.tensor, length: tl.tensor,
    MEMBERS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For one query. The forward pass, which has no `d_weights`, writes the log-sum-exp that the backward one reads."""
    row = tl.program_id(0).to(tl.int64)
    place = start + (row // MEMBERS % (stop - start)).to(tl.int32)
    token = row // MEMBERS // (stop - start) * length + place
    query = token * MEMBERS + row % MEMBERS
    first = 0 if firsts is None else tl.load(firsts + token)
    columns = tl.arange(0, BLOCK)
    if d_weights is None:
        top = -float("inf")
        total = 0.0
        for begin in range(first // BLOCK * BLOCK, place + 1, BLOCK):
            keys = tl.multiple_of(begin, BLOCK) + columns
            values = tl.load(scores + row * stop + keys, keys < stop)
            values = tl.where((keys >= first) & (keys <= place), values, -float("inf"))
            new_top = tl.maximum(top, tl.max(values))
            total = total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
            top = new_top
        log_sum = top + tl.log(total)
        tl.store(log_sums + query, log_sum)
    else:
        log_sum = tl.load(log_sums + query)
        d_mean = 0.0
        for begin in range(0, SIZE, BLOCK):
            at = query * SIZE + begin + columns
            inside = begin + columns < SIZE
            d_mean += tl.sum(tl.load(out + at, inside, 0.0).to(tl.float32) * tl.load(d_out + at, inside, 0.0))
    for begin in range(0, stop, BLOCK):
        keys = begin + columns
        at = row * stop + keys
        values = tl.load(scores + at, keys < stop)
        shares = tl.exp(tl.where((keys >= first) & (keys <= place), values - log_sum, -float("inf")))
        tl.store(weights + at, shares, keys < stop)
        if d_weights is not None:
            tl.store(d_scores + at, shares * (tl.load(d_weights + at, keys < stop) - d_mean), keys < stop)


def weights_of(
    query: Tensor, key: Tensor, tile: slice, log_sums: Tensor, firsts: Tensor | None,
    backward: tuple[Tensor | None, ...] = (None,) * 4,
) -> Tensor:  # fmt: skip
    """The softmax of a tile's queries over the keys up to its end, with a row for each query and head."""
    _, length, members, size = query.shape
    scores = float32_product(query[:, tile].flatten(1, 2), key[:, : tile.stop].mT)
    weights = torch.empty_like(scores, dtype=query.dtype)
    tile_softmax_kernel[len(scores) * scores.shape[1],](
        scores, weights, log_sums, firsts, *backward, tile.start, tile.stop, length, members, size, 1024
    )
    return weights


class TiledAttention(torch.autograd.Function):
    """Keys and values are groups x length x head size. Queries are scaled, with a group's heads after the length.

    For packed rows, `firsts` is groups x length, and holds where each token's document begins.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, firsts: Tensor | None) -> Tensor:
        out = torch.empty_like(query)
        log_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
        for tile in tiles(query):
            weights = weights_of(query, key, tile, log_sums, firsts)
            torch.bmm(weights, value[:, : tile.stop], out=out[:, tile].flatten(1, 2))
        ctx.save_for_backward(query, key, value, out, log_sums, firsts)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        query, key, value, out, log_sums, firsts = ctx.saved_tensors
        d_out = d_out.contiguous()
        d_query = torch.empty_like(query)
        d_key = torch.zeros_like(key, dtype=torch.float32)
        d_value = torch.zeros_like(value, dtype=torch.float32)
        for tile in tiles(query):
            seen = slice(tile.stop)
            d_tile = d_out[:, tile].flatten(1, 2)
            d_weights = float32_product(d_tile, value[:, seen].mT)
            d_scores = torch.empty_like(d_weights, dtype=query.dtype)
            weights = weights_of(query, key, tile, log_sums, firsts, (d_weights, d_scores, out, d_out))
            del d_weights
            d_value[:, seen] += float32_product(weights.mT, d_tile)
            torch.bmm(d_scores, key[:, seen], out=d_query[:, tile].flatten(1, 2))
            d_key[:, seen] += float32_product(d_scores.mT, query[:, tile].flatten(1, 2))
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype), None


def firsts_of(starts: Tensor, rows: int, length: int) -> Tensor:
    """Where in its row each token's document begins. `starts` count through all the rows."""
    tokens = torch.arange(rows * length, dtype=starts.dtype, device=starts.device)
    return (starts[torch.bucketize(tokens, starts, right=True) - 1] % length).view(rows, length).int()


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None, starts: Tensor | None = None) -> Tensor:
    """Tensors are rows x heads x length x head size. The result has the length before the heads."""
    rows, heads, length, size = query.shape
    shared = key.shape[1]
    scaled = query if scale == 1 else query * (scale or size**-0.5)
    by_group = scaled.reshape(rows * shared, heads // shared, length, size).transpose(1, 2).contiguous()
    firsts = None if starts is None else firsts_of(starts, rows, length)[:, None].repeat(1, shared, 1)
    with torch.autocast(query.device.type, enabled=False):
        out = TiledAttention.apply(by_group, key.flatten(0, 1), value.flatten(0, 1), firsts)
    return out.view(rows, shared, length, -1).transpose(1, 2).reshape(rows, length, heads, size)
