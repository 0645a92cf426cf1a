"""Triton kernels for the three products of adapters' `a` matrices, where their input has dropout.

Adapters that share an input have a mask each, as in peft, and one pass over that input serves them all. Their `a`
matrices are stacked, and `low` and its gradient have a column for each row of the stack. All matrices are contiguous.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .low_rank import MAX_RANK, dot, flat, thin, tiling
from .masks import Dropout, kept, mask_arguments

MOST_IN_A_PASS = 3
TUNED_ROWS = 4096
Masks = Sequence[tuple[int, Dropout]]  # Each adapter's rank and dropout, in the order of the stack.


class Pass(NamedTuple):
    """Consecutive adapters of one rank and rate. One whose rank is over MAX_RANK counts as several."""

    start: int  # In the stack.
    rank: int
    seeds: tuple[Any, ...]
    threshold: int


def passes(masks: Masks) -> Iterator[Pass]:
    pieces = []
    for rank, dropout in masks:
        seed, threshold = mask_arguments(dropout)
        pieces += [(min(MAX_RANK, rank - done), threshold, seed) for done in range(0, rank, MAX_RANK)]
    start = 0
    for (rank, threshold), alike in itertools.groupby(pieces, lambda piece: piece[:2]):
        while seeds := tuple(seed for _, _, seed in itertools.islice(alike, MOST_IN_A_PASS)):
            yield Pass(start, rank, seeds, threshold)
            start += rank * len(seeds)


@triton.jit(do_not_specialize=["count", "threshold"])
def shrink_kernel(
    x: tl.tensor, a: tl.tensor, parts: tl.tensor, stride: tl.tensor, count: tl.tensor, seeds: tl.tuple,
    threshold: tl.tensor, RANK: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr, PAD: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    drawn = [tl.load(seed) for seed in seeds]
    totals = [tl.zeros((ROWS, PAD), tl.float32) for _ in seeds]
    for tile in tl.range(TILES, num_stages=STAGES):
        columns = (tl.program_id(1) * TILES + tile) * COLUMNS + tl.arange(0, COLUMNS)
        inside = (rows[:, None] < count) & (columns[None, :] < WIDTH)
        values = tl.load(x + rows[:, None] * WIDTH + columns[None, :], inside, 0.0)
        grown: tl.tuple = ()  # Triton has no lists.
        for index in tl.static_range(len(seeds)):
            masked = tl.where(kept(drawn[index], threshold, rows, columns), values, 0.0)
            a_tile = flat(a + index * RANK * WIDTH, columns, WIDTH, RANK, PAD)
            grown += (dot(masked, tl.trans(a_tile), totals[index]),)
        totals = grown
    ranks = tl.arange(0, PAD)[None, :]
    target = parts + (tl.program_id(1).to(tl.int64) * count + rows[:, None]) * stride + ranks
    for index in tl.static_range(len(seeds)):
        tl.store(target + index * RANK, totals[index], (rows[:, None] < count) & (ranks < RANK))


def strips_of(x: Tensor) -> tuple[int, int]:
    """Into how many strips `shrink` cuts the columns, and the tiles of each. With more rows, fewer are enough."""
    tuned = tiling("dropout_shrink", x, 0)  # The rank changes only the stages.
    tiles_across = triton.cdiv(x.shape[1], tuned["COLUMNS"])
    times_the_rows = triton.next_power_of_2(triton.cdiv(len(x), TUNED_ROWS))
    tiles = min(times_the_rows * tuned["TILES"], tiles_across)
    return triton.cdiv(tiles_across, tiles), tiles


def shrink(x: Tensor, stacked: Tensor, masks: Masks) -> Tensor:
    """`dropout(x) @ a.T` for each adapter. Strips of columns are summed apart, so that every SM has work."""
    count, width = x.shape
    strips, tiles = strips_of(x)
    parts = x.new_empty(strips, count, len(stacked), dtype=torch.float32)
    for start, rank, seeds, threshold in passes(masks):
        launch = tiling("dropout_shrink", x, rank) | {"TILES": tiles}
        shrink_kernel[triton.cdiv(count, launch["ROWS"]), strips](
            x, stacked[start:], parts[..., start:], len(stacked), count, seeds, threshold, rank, width, **launch
        )
    return parts.sum(0).to(x.dtype)


@triton.jit(do_not_specialize=["count", "threshold"])
def masked_terms_kernel(
    d_x: tl.tensor, a: tl.tensor, d_low: tl.tensor, stride: tl.tensor, count: tl.tensor, seeds: tl.tuple,
    threshold: tl.tensor, RANK: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr, PAD: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    drawn = [tl.load(seed) for seed in seeds]
    d_low_tiles: tl.tuple = ()
    for index in tl.static_range(len(seeds)):
        d_low_tiles += (thin(d_low + index * RANK, rows, count, stride, RANK, PAD),)
    for tile in tl.range(TILES, num_stages=STAGES):
        columns = (tl.program_id(1) * TILES + tile) * COLUMNS + tl.arange(0, COLUMNS)
        at = d_x + rows[:, None] * WIDTH + columns[None, :]
        inside = (rows[:, None] < count) & (columns[None, :] < WIDTH)
        total = tl.load(at, inside, 0.0).to(tl.float32)
        for index in tl.static_range(len(seeds)):
            term = dot(d_low_tiles[index], flat(a + index * RANK * WIDTH, columns, WIDTH, RANK, PAD))
            total = tl.where(kept(drawn[index], threshold, rows, columns), total + term, total)
        tl.store(at, total, inside)


def add_input_gradient(d_x: Tensor, stacked: Tensor, masks: Masks, d_low: Tensor) -> None:
    """Add `dropout(d_low @ a)` of each adapter to `d_x`."""
    count, width = d_x.shape
    for start, rank, seeds, threshold in passes(masks):
        launch = tiling("dropout_terms", d_x, rank)
        launch["TILES"] = min(launch["TILES"], triton.cdiv(width, launch["COLUMNS"]))
        grid = triton.cdiv(count, launch["ROWS"]), triton.cdiv(width, launch["COLUMNS"] * launch["TILES"])
        masked_terms_kernel[grid](
            d_x, stacked[start:], d_low[:, start:], len(stacked), count, seeds, threshold, rank, width, **launch
        )


@triton.jit(do_not_specialize=["count", "threshold"])
def shrink_backward_kernel(
    x: tl.tensor, d_a: tl.tensor, d_low: tl.tensor, stride: tl.tensor, count: tl.tensor, seeds: tl.tuple,
    threshold: tl.tensor, RANK: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr, PAD: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    drawn = [tl.load(seed) for seed in seeds]
    totals = [tl.zeros((COLUMNS, PAD), tl.float32) for _ in seeds]
    for tile in tl.range(TILES, num_stages=STAGES):
        rows = (tl.program_id(1).to(tl.int64) * TILES + tile) * ROWS + tl.arange(0, ROWS)
        inside = (rows[:, None] < count) & (columns[None, :] < WIDTH)
        values = tl.load(x + rows[:, None] * WIDTH + columns[None, :], inside, 0.0)
        grown: tl.tuple = ()
        for index in tl.static_range(len(seeds)):
            masked = tl.where(kept(drawn[index], threshold, rows, columns), values, 0.0)
            d_low_tile = thin(d_low + index * RANK, rows, count, stride, RANK, PAD)
            grown += (dot(tl.trans(masked), d_low_tile, totals[index]),)
        totals = grown
    ranks = tl.arange(0, PAD)[None, :]
    inside_a = (columns[:, None] < WIDTH) & (ranks < RANK)
    for index in tl.static_range(len(seeds)):
        tl.atomic_add(d_a + (index * RANK + ranks) * WIDTH + columns[:, None], totals[index], inside_a, sem="relaxed")


def shrink_backward(x: Tensor, masks: Masks, d_low: Tensor) -> Tensor:
    """The gradient of the stack: `d_low.T @ dropout(x)` for each adapter."""
    count, width = x.shape
    d_stacked = x.new_zeros(d_low.shape[1], width, dtype=torch.float32)
    for start, rank, seeds, threshold in passes(masks):
        launch = tiling("dropout_shrink_backward", x, rank)
        launch["TILES"] = min(launch["TILES"], triton.next_power_of_2(triton.cdiv(count, launch["ROWS"])))
        grid = triton.cdiv(width, launch["COLUMNS"]), triton.cdiv(count, launch["ROWS"] * launch["TILES"])
        shrink_backward_kernel[grid](
            x, d_stacked[start:], d_low[:, start:], len(d_stacked), count, seeds, threshold, rank, width, **launch
        )
    return d_stacked.to(x.dtype)
