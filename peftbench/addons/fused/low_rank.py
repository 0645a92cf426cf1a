"""Triton kernels that do an adapter's thin products inside a pass that is made anyway.

An adapter adds `scale * low @ b.T` to a layer's output, where `low = x @ a.T` has only `rank` columns. That term is
cheaper to redo in registers than to write and read back. A rank of 0 stands for no adapter.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activation import SWIGLU, Activation, activate
from .masks import Dropout, kept, mask_arguments

MAX_RANK = 64  # Of the kernels' terms. Beyond it the backward kernel's sums no longer fit in registers.
# Rows and columns of a tile, tiles that one program walks, warps and pipeline stages. Chosen on an H100.
TILINGS = {
    "expand": (32, 128, 1, 4, 1),
    "swiglu": (64, 64, 8, 4, 3),
    "swiglu_backward": (64, 64, 8, 4, 3),
    "dropout_shrink": (32, 64, 16, 2, 4),
    "dropout_terms": (16, 128, 8, 4, 3),
    "dropout_shrink_backward": (32, 64, 8, 4, 3),
}


class Term(NamedTuple):
    """`scale * low @ b.T`. `low` may be some columns of a wider matrix; `b` is contiguous."""

    low: Tensor
    b: Tensor
    scale: float


def term_arguments(term: Term | None) -> tuple[Any, ...]:
    """As the kernels take it: `low`, its stride, `b`, the scale and the rank."""
    if term is None:
        return None, 0, None, 0.0, 0
    return term.low, term.low.stride(0), term.b, term.scale, term.b.shape[1]


def tiling(name: str, like: Tensor, *ranks: int) -> dict[str, int]:
    rows, columns, tiles, warps, stages = TILINGS[name]
    padded = max(16, triton.next_power_of_2(max(ranks)))
    is_float32 = like.element_size() == 4
    if padded > 16 or is_float32:  # Larger tiles would fill shared memory.
        stages = 1
    if is_float32:
        rows = min(rows, 32)
        columns = min(columns, 32)
    return {"ROWS": rows, "COLUMNS": columns, "TILES": tiles, "PAD": padded, "STAGES": stages, "num_warps": warps}


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def thin(
    matrix: tl.tensor, rows: tl.tensor, count: tl.tensor, stride: tl.tensor, RANK: tl.constexpr, PAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Some rows of a matrix with RANK columns, padded with zeros."""
    ranks = tl.arange(0, PAD)[None, :]
    return tl.load(matrix + rows[:, None] * stride + ranks, (rows[:, None] < count) & (ranks < RANK), 0.0)


@triton.jit
def flat(
    matrix: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, RANK: tl.constexpr, PAD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Some columns of a matrix with RANK rows, padded with zeros."""
    ranks = tl.arange(0, PAD)[:, None]
    return tl.load(matrix + ranks * WIDTH + columns[None, :], (columns[None, :] < WIDTH) & (ranks < RANK), 0.0)


@triton.jit
def add_thin(
    matrix: tl.tensor, values: tl.tensor, rows: tl.tensor, count: tl.tensor, stride: tl.tensor, RANK: tl.constexpr,
) -> None:  # fmt: skip
    ranks = tl.arange(0, values.shape[1])[None, :]
    inside = (rows[:, None] < count) & (ranks < RANK)
    tl.atomic_add(matrix + rows[:, None] * stride + ranks, values, inside, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def expand_kernel(
    out: tl.tensor, skip: tl.tensor, bias: tl.tensor, count: tl.tensor,
    low: tl.tensor, stride: tl.tensor, b: tl.tensor, scale: tl.tensor, RANK: tl.constexpr,
    WIDTH: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr,
    PAD: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    at = rows[:, None] * WIDTH + columns[None, :]
    inside = (rows[:, None] < count) & (columns[None, :] < WIDTH)
    values = tl.zeros((ROWS, COLUMNS), tl.float32)
    if ADD:
        values += tl.load(out + at, inside, 0.0).to(tl.float32)
    if skip is not None:
        values += tl.load(skip + at, inside, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, columns < WIDTH, 0.0)[None, :]
    if RANK:
        b_tile = thin(b, columns, WIDTH, RANK, RANK, PAD)
        values += scale * dot(thin(low, rows, count, stride, RANK, PAD), tl.trans(b_tile))
    tl.store(out + at, values, inside)


def expand(out: Tensor, term: Term | None, bias: Tensor | None, skip: Tensor | None, add: bool = False) -> Tensor:
    """Fill `out` with the sum of the term, the bias and `skip`, or `add` that to what it holds."""
    if term is not None and term.b.shape[1] > MAX_RANK:  # A matmul of that depth is cuBLAS's work.
        out.addmm_(term.low, term.b.T, beta=int(add), alpha=term.scale)
        return out if bias is None and skip is None else expand(out, None, bias, skip, add=True)
    arguments = term_arguments(term)
    launch = tiling("expand", out, arguments[-1])
    grid = triton.cdiv(out.shape[1], launch["COLUMNS"]), triton.cdiv(len(out), launch["ROWS"])
    expand_kernel[grid](out, skip, bias, len(out), *arguments, out.shape[1], add, **launch)
    return out


@triton.jit(do_not_specialize=["count", "threshold"], do_not_specialize_on_alignment=["seed"])
def swiglu_kernel(
    gate: tl.tensor, up: tl.tensor, stride: tl.tensor, out: tl.tensor, count: tl.tensor,
    gate_low: tl.tensor, gate_stride: tl.tensor, gate_b: tl.tensor, gate_scale: tl.tensor, GATE_RANK: tl.constexpr,
    up_low: tl.tensor, up_stride: tl.tensor, up_b: tl.tensor, up_scale: tl.tensor, UP_RANK: tl.constexpr,
    down_a: tl.tensor, down_parts: tl.tensor, DOWN_RANK: tl.constexpr, seed: tl.tensor, threshold: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr, PAD: tl.constexpr,
    STAGES: tl.constexpr, SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if GATE_RANK:
        gate_low_tile = thin(gate_low, rows, count, gate_stride, GATE_RANK, PAD)
    if UP_RANK:
        up_low_tile = thin(up_low, rows, count, up_stride, UP_RANK, PAD)
    if seed is not None:
        down_seed = tl.load(seed)
    down_low = tl.zeros((ROWS, PAD), tl.float32)
    for tile in tl.range(TILES, num_stages=STAGES):
        columns = (tl.program_id(0) * TILES + tile) * COLUMNS + tl.arange(0, COLUMNS)
        at = rows[:, None] * stride + columns[None, :]
        inside = (rows[:, None] < count) & (columns[None, :] < WIDTH)
        g = tl.load(gate + at, inside, 0.0).to(tl.float32)
        u = tl.load(up + at, inside, 0.0).to(tl.float32)
        if GATE_RANK:
            g += gate_scale * dot(gate_low_tile, tl.trans(thin(gate_b, columns, WIDTH, GATE_RANK, GATE_RANK, PAD)))
        if UP_RANK:
            u += up_scale * dot(up_low_tile, tl.trans(thin(up_b, columns, WIDTH, UP_RANK, UP_RANK, PAD)))
        hidden = activate(g, u, SLOPE, CUBIC, LIMIT, SHIFT)[0].to(out.dtype.element_ty)
        tl.store(out + rows[:, None] * WIDTH + columns[None, :], hidden, inside)
        if seed is not None:
            hidden = tl.where(kept(down_seed, threshold, rows, columns), hidden, 0.0)
        if DOWN_RANK:
            down_low = dot(hidden, tl.trans(flat(down_a, columns, WIDTH, DOWN_RANK, PAD)), down_low)
    if DOWN_RANK:
        ranks = tl.arange(0, PAD)[None, :]
        target = down_parts + (tl.program_id(0) * count + rows[:, None]) * DOWN_RANK + ranks
        tl.store(target, down_low, (rows[:, None] < count) & (ranks < DOWN_RANK))


def swiglu(
    gate: Tensor,
    up: Tensor,
    gate_term: Term | None = None,
    up_term: Term | None = None,
    down_a: Tensor | None = None,
    dropout: Dropout | None = None,
    activation: Activation = SWIGLU,
) -> tuple[Tensor, Tensor | None]:
    """`hidden = activation(gate + gate_term, up + up_term)`, and `dropout(hidden) @ down_a.T`."""
    count, width = gate.shape
    rank = 0 if down_a is None else len(down_a)
    gate_arguments = term_arguments(gate_term)
    up_arguments = term_arguments(up_term)
    launch = tiling("swiglu", gate, gate_arguments[-1], up_arguments[-1], rank)
    launch["TILES"] = min(launch["TILES"], triton.next_power_of_2(triton.cdiv(count, 256)))  # Keep every SM busy.
    grid = triton.cdiv(width, launch["COLUMNS"] * launch["TILES"]), triton.cdiv(count, launch["ROWS"])
    hidden = gate.new_empty(count, width)
    parts = gate.new_empty(grid[0], count, rank, dtype=torch.float32) if rank else None
    swiglu_kernel[grid](
        gate,
        up,
        gate.stride(0),
        hidden,
        count,
        *gate_arguments,
        *up_arguments,
        down_a,
        parts,
        rank,
        *mask_arguments(dropout),
        width,
        **launch | activation.constants(),
    )
    return hidden, None if parts is None else parts.sum(0).to(gate.dtype)


@triton.jit(do_not_specialize=["count", "threshold"], do_not_specialize_on_alignment=["seed"])
def swiglu_backward_kernel(
    gate: tl.tensor, up: tl.tensor, d_gate: tl.tensor, d_up: tl.tensor, stride: tl.tensor, d_hidden: tl.tensor,
    count: tl.tensor,
    gate_low: tl.tensor, gate_stride: tl.tensor, gate_b: tl.tensor, gate_scale: tl.tensor, GATE_RANK: tl.constexpr,
    up_low: tl.tensor, up_stride: tl.tensor, up_b: tl.tensor, up_scale: tl.tensor, UP_RANK: tl.constexpr,
    down_a: tl.tensor, d_down_low: tl.tensor, DOWN_RANK: tl.constexpr, seed: tl.tensor, threshold: tl.tensor,
    d_gate_low: tl.tensor, d_gate_b: tl.tensor, d_up_low: tl.tensor, d_up_b: tl.tensor, d_down_a: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILES: tl.constexpr, PAD: tl.constexpr,
    STAGES: tl.constexpr, SLOPE: tl.constexpr, CUBIC: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    if GATE_RANK:
        gate_b_tile = thin(gate_b, columns, WIDTH, GATE_RANK, GATE_RANK, PAD)
    if UP_RANK:
        up_b_tile = thin(up_b, columns, WIDTH, UP_RANK, UP_RANK, PAD)
    if DOWN_RANK:
        down_a_tile = flat(down_a, columns, WIDTH, DOWN_RANK, PAD)
    if seed is not None:
        down_seed = tl.load(seed)
    gate_sum = tl.zeros((COLUMNS, PAD), tl.float32)
    up_sum = tl.zeros((COLUMNS, PAD), tl.float32)
    down_sum = tl.zeros((COLUMNS, PAD), tl.float32)
    for tile in tl.range(TILES, num_stages=STAGES):
        rows = (tl.program_id(1).to(tl.int64) * TILES + tile) * ROWS + tl.arange(0, ROWS)
        at = rows[:, None] * stride + columns[None, :]
        inside = (rows[:, None] < count) & (columns[None, :] < WIDTH)
        g = tl.load(gate + at, inside, 0.0).to(tl.float32)
        u = tl.load(up + at, inside, 0.0).to(tl.float32)
        d_h = tl.load(d_hidden + rows[:, None] * WIDTH + columns[None, :], inside, 0.0).to(tl.float32)
        if GATE_RANK:
            gate_low_tile = thin(gate_low, rows, count, gate_stride, GATE_RANK, PAD)
            g += gate_scale * dot(gate_low_tile, tl.trans(gate_b_tile))
        if UP_RANK:
            up_low_tile = thin(up_low, rows, count, up_stride, UP_RANK, PAD)
            u += up_scale * dot(up_low_tile, tl.trans(up_b_tile))
        if DOWN_RANK:
            d_down_low_tile = thin(d_down_low, rows, count, DOWN_RANK, DOWN_RANK, PAD)
            if seed is None:
                d_h += dot(d_down_low_tile, down_a_tile)
            else:
                mask = kept(down_seed, threshold, rows, columns)
                d_h += tl.where(mask, dot(d_down_low_tile, down_a_tile), 0.0)
        hidden, by_gate, by_up = activate(g, u, SLOPE, CUBIC, LIMIT, SHIFT)
        d_g = (d_h * by_gate).to(d_gate.dtype.element_ty)
        d_u = (d_h * by_up).to(d_up.dtype.element_ty)
        tl.store(d_gate + at, d_g, inside)
        tl.store(d_up + at, d_u, inside)
        if GATE_RANK:
            gate_sum = dot(tl.trans(d_g), gate_low_tile, gate_sum)
            add_thin(d_gate_low, gate_scale * dot(d_g, gate_b_tile), rows, count, gate_stride, GATE_RANK)
        if UP_RANK:
            up_sum = dot(tl.trans(d_u), up_low_tile, up_sum)
            add_thin(d_up_low, up_scale * dot(d_u, up_b_tile), rows, count, up_stride, UP_RANK)
        if DOWN_RANK:
            if seed is not None:
                hidden = tl.where(mask, hidden, 0.0)
            down_sum = dot(tl.trans(hidden.to(d_g.dtype)), d_down_low_tile, down_sum)
    if GATE_RANK:
        add_thin(d_gate_b, gate_scale * gate_sum, columns, WIDTH, GATE_RANK, GATE_RANK)
    if UP_RANK:
        add_thin(d_up_b, up_scale * up_sum, columns, WIDTH, UP_RANK, UP_RANK)
    if DOWN_RANK:
        ranks = tl.arange(0, PAD)[None, :]
        inside_a = (columns[:, None] < WIDTH) & (ranks < DOWN_RANK)
        tl.atomic_add(d_down_a + ranks * WIDTH + columns[:, None], down_sum, inside_a, sem="relaxed")


class Sums(NamedTuple):
    """Float32 matrices that `swiglu_backward` adds gradients to, each laid out like the one that it belongs to."""

    gate_low: Tensor | None = None
    gate_b: Tensor | None = None
    up_low: Tensor | None = None
    up_b: Tensor | None = None
    down_a: Tensor | None = None


def swiglu_backward(
    gate: Tensor,
    up: Tensor,
    d_gate: Tensor,
    d_up: Tensor,
    d_hidden: Tensor,
    gate_term: Term | None = None,
    up_term: Term | None = None,
    down_a: Tensor | None = None,
    d_down_low: Tensor | None = None,
    sums: Sums | None = None,
    dropout: Dropout | None = None,
    activation: Activation = SWIGLU,
) -> None:
    """Fill `d_gate` and `d_up`, which have the strides of `gate`, from the gradients of both results of `swiglu`."""
    count, width = gate.shape
    rank = 0 if down_a is None else len(down_a)
    gate_arguments = term_arguments(gate_term)
    up_arguments = term_arguments(up_term)
    launch = tiling("swiglu_backward", gate, gate_arguments[-1], up_arguments[-1], rank)
    launch["TILES"] = min(launch["TILES"], triton.next_power_of_2(triton.cdiv(count, launch["ROWS"])))
    grid = triton.cdiv(width, launch["COLUMNS"]), triton.cdiv(count, launch["ROWS"] * launch["TILES"])
    swiglu_backward_kernel[grid](
        gate, up, d_gate, d_up, gate.stride(0), d_hidden, count, *gate_arguments, *up_arguments,
        down_a, d_down_low, rank, *mask_arguments(dropout), *(sums or Sums()), width, **launch | activation.constants(),
    )  # fmt: skip
