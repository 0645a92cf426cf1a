"""The forward pass of causal attention inside documents. Tensors are tokens x heads x head size."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .varlen_tiles import LOG2_E, Tiles, load_tile, only_between, scheduled_start, store_tile, tiles_of
from .varlen_tilings import TILINGS

BELOW_ANY_SCORE = tl.constexpr(-1e30)  # Finite, since a query may see nothing in its first tiles.


@triton.jit(do_not_specialize=["heads", "members"])
def attention_forward_kernel(
    query_tiles: Tiles, key_tiles: Tiles, value_tiles: Tiles, out_tiles: Tiles, log_sums: tl.tensor, sinks: tl.tensor,
    first_keys: tl.tensor, order: tl.tensor, scale: tl.tensor, heads: tl.tensor, members: tl.tensor, padded: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """For a tile of one head's queries. Each `members` heads share their keys and values."""
    head = tl.program_id(0) % heads
    group = head // members
    start = scheduled_start(order, tl.program_id(0) // heads, QUERIES)
    queries = start + tl.arange(0, QUERIES)
    firsts = tl.load(first_keys + queries)
    earliest = tl.load(first_keys + start) // KEYS * KEYS
    first_for_all = tl.load(first_keys + start + QUERIES - 1)
    query = load_tile(query_tiles, head, start)
    scale *= LOG2_E
    top = tl.full([QUERIES], BELOW_ANY_SCORE, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    if sinks is not None:  # A sink is one more key, with a fixed score and a value of zero.
        top = tl.maximum(top, tl.load(sinks + head).to(tl.float32) * LOG2_E)
        total += 1
    out = tl.zeros([QUERIES, SIZE], tl.float32)
    for key_start in range(earliest, start + QUERIES, KEYS):
        scores = tl.dot(query, load_tile(key_tiles, group, key_start).T)
        if (key_start < first_for_all) | (key_start + KEYS > start):
            scores = only_between(scores, key_start, firsts, queries)
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_top[:, None])
        decay = tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        value = load_tile(value_tiles, group, key_start)
        out = tl.dot(weights.to(value.dtype), value, out * decay[:, None])
        top = new_top
    store_tile(out_tiles, head, start, out * (1 / total)[:, None])
    tl.store(log_sums + head * padded + queries, top + tl.log2(total))


def forward(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, first_keys: Tensor, order: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the logarithms to base 2 of the softmax's denominators, as heads x scheduled tokens."""
    _, heads, size = query.shape
    tiling = TILINGS[size].forward
    padded = len(first_keys)
    out = query.new_empty(query.shape)
    log_sums = query.new_empty(heads, padded, dtype=torch.float32)
    attention_forward_kernel[padded // tiling.queries * heads,](
        tiles_of(query, tiling.queries), tiles_of(key, tiling.keys), tiles_of(value, tiling.keys),
        tiles_of(out, tiling.queries), log_sums, sinks, first_keys, order, scale, heads, heads // key.shape[1],
        padded, **tiling.settings(size),
    )  # fmt: skip
    return out, log_sums
