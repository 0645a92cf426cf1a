"""The backward pass of causal attention inside documents. Tensors are tokens x heads x head size.

One kernel gives the queries' gradients and another the keys' and values'. Both redo the scores, so that neither needs
atomics, and the results repeat to the bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .varlen_tiles import (
    LOG2_E,
    Schedule,
    Tiles,
    load_tile,
    only_between,
    scheduled_start,
    store_tile,
    tiles_of,
)
from .varlen_tilings import ENOUGH_KEYS, TILINGS


@triton.jit(do_not_specialize=["heads", "members"])
def attention_query_backward_kernel(
    query_tiles: Tiles, key_tiles: Tiles, value_tiles: Tiles, out_tiles: Tiles, d_out_tiles: Tiles,
    d_query_tiles: Tiles, log_sums: tl.tensor, d_means: tl.tensor, first_keys: tl.tensor, order: tl.tensor,
    scale: tl.tensor, heads: tl.tensor, members: tl.tensor, padded: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """For a tile of one head's queries. It also writes `d_means`, each query's mean gradient of its weights."""
    head = tl.program_id(0) % heads
    group = head // members
    start = scheduled_start(order, tl.program_id(0) // heads, QUERIES)
    queries = start + tl.arange(0, QUERIES)
    firsts = tl.load(first_keys + queries)
    earliest = tl.load(first_keys + start) // KEYS * KEYS
    first_for_all = tl.load(first_keys + start + QUERIES - 1)
    log_sum = tl.load(log_sums + head * padded + queries)
    query = load_tile(query_tiles, head, start)
    d_out = load_tile(d_out_tiles, head, start)
    d_mean = tl.sum(load_tile(out_tiles, head, start).to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(d_means + head * padded + queries, d_mean)
    d_query = tl.zeros([QUERIES, SIZE], tl.float32)
    for key_start in range(earliest, start + QUERIES, KEYS):
        key = load_tile(key_tiles, group, key_start)
        value = load_tile(value_tiles, group, key_start)
        scores = tl.dot(query, key.T)
        if EARLY:
            d_weights = tl.dot(d_out, value.T)
        if (key_start < first_for_all) | (key_start + KEYS > start):
            scores = only_between(scores, key_start, firsts, queries)
        weights = tl.exp2(scores * (scale * LOG2_E) - log_sum[:, None])
        if not EARLY:
            d_weights = tl.dot(d_out, value.T)
        d_scores = weights * (d_weights - d_mean[:, None])
        d_query = tl.dot(d_scores.to(key.dtype), key, d_query)
    store_tile(d_query_tiles, head, start, d_query * scale)


@triton.jit(do_not_specialize=["parts", "members", "summed"])
def attention_key_backward_kernel(
    query_tiles: Tiles, key_tiles: Tiles, value_tiles: Tiles, d_out_tiles: Tiles, d_key_tiles: Tiles,
    d_value_tiles: Tiles, log_sums: tl.tensor, d_means: tl.tensor, last_queries: tl.tensor, order: tl.tensor,
    scale: tl.tensor, parts: tl.tensor, members: tl.tensor, summed: tl.tensor, padded: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """For a tile of keys and values, the part of their gradients that comes from `summed` heads of queries.

    The compiler drops the work for a gradient whose tiles are None.
    """
    part = tl.program_id(0) % parts
    head = part * summed
    group = head // members
    start = scheduled_start(order, tl.program_id(0) // parts, KEYS)
    keys = start + tl.arange(0, KEYS)
    lasts = tl.load(last_queries + keys)
    last_for_all = tl.load(last_queries + start)
    earliest = start // QUERIES * QUERIES
    tiles = tl.load(last_queries + start + KEYS - 1) // QUERIES - start // QUERIES + 1
    key = load_tile(key_tiles, group, start)
    value = load_tile(value_tiles, group, start)
    d_key = tl.zeros([KEYS, SIZE], tl.float32)
    d_value = tl.zeros([KEYS, SIZE], tl.float32)
    tile = 0
    for _ in range(summed * tiles):  # One loop, so that loads run ahead from one head into the next.
        query_start = tl.multiple_of(earliest + tile * QUERIES, QUERIES)
        queries = query_start + tl.arange(0, QUERIES)
        query = load_tile(query_tiles, head, query_start)
        d_out = load_tile(d_out_tiles, head, query_start)
        log_sum = tl.load(log_sums + head * padded + queries)
        d_mean = tl.load(d_means + head * padded + queries)
        scores = tl.dot(key, query.T)
        if EARLY:
            d_weights = tl.dot(value, d_out.T)
        if (query_start < start + KEYS) | (query_start + QUERIES - 1 > last_for_all):
            scores = only_between(scores, query_start, keys, lasts)
        weights = tl.exp2(scores * (scale * LOG2_E) - log_sum[None, :])
        d_value = tl.dot(weights.to(d_out.dtype), d_out, d_value)
        if not EARLY:
            d_weights = tl.dot(value, d_out.T)
        d_scores = weights * (d_weights - d_mean[None, :])
        d_key = tl.dot(d_scores.to(query.dtype), query, d_key)
        ends_head = tile + 1 == tiles
        tile = tl.where(ends_head, 0, tile + 1)
        head += ends_head.to(tl.int32)
    if d_key_tiles is not None:
        store_tile(d_key_tiles, part, start, d_key * scale)
    if d_value_tiles is not None:
        store_tile(d_value_tiles, part, start, d_value)


def query_gradient(
    d_out: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_sums: Tensor, schedule: Schedule,
    scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """And the `d_means` that `key_gradients` needs."""
    _, heads, size = query.shape
    tiling = TILINGS[size].query_gradient
    padded = log_sums.shape[1]
    d_query = query.new_empty(query.shape)
    d_means = torch.empty_like(log_sums)
    attention_query_backward_kernel[padded // tiling.queries * heads,](
        tiles_of(query, tiling.queries), tiles_of(key, tiling.keys), tiles_of(value, tiling.keys),
        tiles_of(out, tiling.queries), tiles_of(d_out, tiling.queries), tiles_of(d_query, tiling.queries),
        log_sums, d_means, schedule.first_keys, schedule.query_order, scale, heads, heads // key.shape[1], padded,
        EARLY=tiling.early, **tiling.settings(size),
    )  # fmt: skip
    return d_query, d_means


def parts_of_a_group(members: int, keys: int) -> int:
    """One program sums over all the heads that share its keys, unless that leaves too few to keep the GPU busy."""
    divisors = (parts for parts in range(1, members + 1) if members % parts == 0)
    return next((parts for parts in divisors if parts * keys >= ENOUGH_KEYS), members)


def key_gradients(
    d_out: Tensor, query: Tensor, key: Tensor, value: Tensor, log_sums: Tensor, d_means: Tensor, schedule: Schedule,
    scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Of the keys and of the values."""
    tokens, groups, size = key.shape
    heads, padded = log_sums.shape
    members = heads // groups
    tiling = TILINGS[size].key_gradients
    parts = groups * parts_of_a_group(members, padded * groups)
    d_key = key.new_empty(tokens, parts, size)
    d_value = torch.empty_like(d_key)
    d_key_tiles = tiles_of(d_key, tiling.keys)
    d_value_tiles = tiles_of(d_value, tiling.keys)
    launches = [(d_key_tiles, None), (None, d_value_tiles)] if tiling.apart else [(d_key_tiles, d_value_tiles)]
    for outputs in launches:
        attention_key_backward_kernel[padded // tiling.keys * parts,](
            tiles_of(query, tiling.queries), tiles_of(key, tiling.keys), tiles_of(value, tiling.keys),
            tiles_of(d_out, tiling.queries), *outputs, log_sums, d_means, schedule.last_queries, schedule.key_order,
            scale, parts, members, heads // parts, padded, EARLY=tiling.early, **tiling.settings(size),
        )  # fmt: skip
    if parts == groups:
        return d_key, d_value
    return d_key.view(tokens, groups, -1, size).sum(2), d_value.view(tokens, groups, -1, size).sum(2)
