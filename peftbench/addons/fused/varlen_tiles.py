"""How the kernels of attention inside documents share out their work, and how they read and write a tile of a head."""

from typing import NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

SPAN = tl.constexpr(128)  # Tokens that are scheduled together. Every tile's length divides it.
FEWEST_SPANS = 128  # So one build of the schedule's kernel serves up to 16,384 tokens.
ALIGNMENT_BYTES = 16  # Of the addresses and strides that the tensor memory accelerator takes.
LOG2_E = tl.constexpr(1.4426950408889634)
Tiles: TypeAlias = tl.tensor_descriptor  # What a kernel gets from `tiles_of`.


class Schedule(NamedTuple):
    """For the tokens up to the end of the last span. Those that only fill it see themselves alone."""

    first_keys: Tensor  # That each query sees.
    last_queries: Tensor  # That see each key.
    query_order: Tensor  # The spans, from the one whose queries see most keys.
    key_order: Tensor  # The spans, from the one whose keys most queries see.


@triton.jit
def reach_of(
    tokens: tl.tensor, starts: tl.tensor, count: tl.tensor, halvings: tl.tensor, window: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each token's first key and last query, by a binary search for its document."""
    low = tl.zeros_like(tokens)
    high = low + count - 1
    is_real = tokens < tl.load(starts + count - 1)
    for _ in range(halvings):
        middle = (low + high) // 2
        has_begun = tl.load(starts + middle) <= tokens
        low = tl.where(has_begun, middle, low)
        high = tl.where(has_begun, high, middle)
    first = tl.maximum(tl.load(starts + low), tokens - window + 1)
    last = tl.minimum(tl.load(starts + high), tokens + window) - 1
    return tl.where(is_real, first, tokens), tl.where(is_real, last, tokens)


@triton.jit
def rank_of(work: tl.tensor, spans: tl.tensor, span: tl.tensor) -> tl.tensor:
    """How many spans come before this one. Those past the last have no work, so they never do."""
    own = tl.sum(tl.where(spans == span, work, 0))
    return tl.sum(((work > own) | ((work == own) & (spans < span))).to(tl.int32))


@triton.jit(do_not_specialize=["count", "halvings", "window"])
def attention_schedule_kernel(
    starts: tl.tensor, first_keys: tl.tensor, last_queries: tl.tensor, query_order: tl.tensor, key_order: tl.tensor,
    count: tl.tensor, halvings: tl.tensor, window: tl.tensor, SPANS: tl.constexpr,
) -> None:  # fmt: skip
    span = tl.program_id(0)
    tokens = span * SPAN + tl.arange(0, SPAN)
    first, last = reach_of(tokens, starts, count, halvings, window)
    tl.store(first_keys + tokens, first)
    tl.store(last_queries + tokens, last)
    spans = tl.arange(0, SPANS)
    begins = spans * SPAN
    ends = begins + SPAN - 1
    earliest, _ = reach_of(begins, starts, count, halvings, window)
    _, latest = reach_of(ends, starts, count, halvings, window)
    tl.store(query_order + rank_of(begins - earliest, spans, span), span)
    tl.store(key_order + rank_of(latest - ends, spans, span), span)


def schedule_of(starts: Tensor, tokens: int, window: int | None) -> Schedule:
    """`starts` rises from 0 to `tokens`, and may repeat a number. It is read on the device."""
    spans = triton.cdiv(tokens, SPAN.value)
    padded = spans * SPAN.value
    schedule = Schedule(*[starts.new_empty(size, dtype=torch.int32) for size in (padded, padded, spans, spans)])
    count = len(starts)
    most_spans = max(FEWEST_SPANS, triton.next_power_of_2(spans))
    attention_schedule_kernel[spans,](
        starts.int().contiguous(), *schedule, count, count.bit_length(), min(window or tokens, tokens), most_spans
    )
    return schedule


@triton.jit
def scheduled_start(order: tl.tensor, turn: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    """The first token of the tile whose turn it is. The longest programs start first, so that all end together."""
    tiles: tl.constexpr = SPAN // LENGTH
    return tl.multiple_of(tl.load(order + turn // tiles) * SPAN + turn % tiles * LENGTH, LENGTH)


@triton.jit
def only_between(scores: tl.tensor, start: tl.tensor, firsts: tl.tensor, lasts: tl.tensor) -> tl.tensor:
    """Each row keeps the tokens from its first to its last. The columns are the tokens from `start` on."""
    places = (start - firsts)[:, None] + tl.arange(0, scores.shape[1])[None, :]
    is_seen = places.to(tl.uint32) <= (lasts - firsts).to(tl.uint32)[:, None]  # A negative place wraps round.
    return tl.where(is_seen, scores, -float("inf"))


def aligned(heads: Tensor) -> Tensor:
    """The tensor itself if `tiles_of` can read it, as it can a slice of joined projections. Otherwise a copy."""
    *strides, last_stride = heads.stride()
    offsets = [heads.data_ptr(), *(stride * heads.itemsize for stride in strides)]
    if last_stride == 1 and all(strides) and not any(offset % ALIGNMENT_BYTES for offset in offsets):
        return heads
    return heads.clone(memory_format=torch.contiguous_format)


def tiles_of(heads: Tensor, length: int) -> TensorDescriptor:
    """Of tokens x heads x head size. Past the last token and a head's end, it reads zeros and writes nothing."""
    tokens, count, size = heads.shape
    strides = [heads.stride(1), heads.stride(0), 1]
    return TensorDescriptor(heads, [count, tokens, size], strides, [1, length, triton.next_power_of_2(size)])


@triton.jit
def load_tile(tiles: Tiles, head: tl.tensor, start: tl.tensor) -> tl.tensor:
    tile = tiles.load([head, start, 0])
    return tile.reshape(tile.shape[1], tile.shape[2])


@triton.jit
def store_tile(tiles: Tiles, head: tl.tensor, start: tl.tensor, tile: tl.tensor) -> None:
    tiles.store([head, start, 0], tile.to(tiles.dtype).reshape(1, tile.shape[0], tile.shape[1]))
