"""Triton kernels for the products of experts, where each expert has a group of rows.

A row is a token on its way through one expert. The kernels find the groups' sizes on the device, so the host reads
nothing back, and a launch has as many programs as the most uneven routing needs.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .low_rank import dot

# Rows, columns and depth of a tile, warps and pipeline stages. The first three were chosen on an H100.
TILINGS = {
    "wide": (128, 256, 64, 8, 4),
    "thin": (64, 64, 128, 4, 3),
    "outer": (32, 128, 64, 4, 4),
    "wide in less memory": (128, 128, 32, 4, 4),
    "float32": (64, 64, 32, 4, 2),
}
THIN_COLUMNS = 64
WIDE_SHARED_MEMORY_BYTES = 224 * 1024


class Routes(NamedTuple):
    """The rows, sorted by expert."""

    choices: Tensor  # For each row, `token * top_k + rank of the choice`.
    edges: Tensor  # Where each expert's rows begin, and then where the last one's end.
    top_k: int


def sort_by_expert(chosen: Tensor, experts: int) -> Routes:
    """`chosen` is tokens x top_k."""
    narrow = torch.int16 if experts < 2**15 else torch.int32  # A radix sort makes a pass for each byte.
    in_order, choices = chosen.flatten().to(narrow).sort(stable=True)
    edges = torch.searchsorted(in_order, torch.arange(experts + 1, dtype=narrow, device=chosen.device), out_int32=True)
    return Routes(choices, edges, chosen.shape[1])


def tiling(name: str, like: Tensor) -> tuple[int, ...]:
    if like.dtype == torch.float32:
        return TILINGS["float32"]
    if name == "wide" and shared_memory_bytes(like.device) < WIDE_SHARED_MEMORY_BYTES:
        return TILINGS["wide in less memory"]
    return TILINGS[name]


def shared_memory_bytes(device: torch.device) -> int:
    """Triton's interpreter has no limit."""
    if device.type != "cuda":
        return WIDE_SHARED_MEMORY_BYTES
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


def at_most(size: int, needed: int) -> int:
    """A tile's side. A dot needs a power of two from 16 up."""
    return min(size, max(16, triton.next_power_of_2(needed)))


@triton.jit
def accumulate(
    total: tl.tensor, x: tl.tensor, rows: tl.tensor, matrix: tl.tensor, columns: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`total + x[rows] @ matrix[:, columns]`."""
    steps = tl.arange(0, DEPTH)
    left = x + rows[:, None] * INPUTS + steps[None, :]
    right = matrix + steps[:, None] * INPUT_STRIDE + columns[None, :] * OUTPUT_STRIDE
    has_column = columns[None, :] < OUTPUTS
    for start in range(0, INPUTS, DEPTH):
        if INPUTS % DEPTH == 0:
            total = dot(tl.load(left), tl.load(right, has_column, 0.0), total)
        else:
            has_step = steps < INPUTS - start
            left_tile = tl.load(left, has_step[None, :], 0.0)
            total = dot(left_tile, tl.load(right, has_step[:, None] & has_column, 0.0), total)
        left += DEPTH
        right += DEPTH * INPUT_STRIDE
    return total


@triton.jit
def matmul_kernel(
    x: tl.tensor, out: tl.tensor, bias: tl.tensor, scale: tl.tensor, choices: tl.tensor, edges: tl.tensor,
    stack: tl.tensor, INPUTS: tl.constexpr, INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr,
    low: tl.tensor, factor: tl.tensor, RANK: tl.constexpr, RANK_STRIDE: tl.constexpr, FACTOR_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, GATHER: tl.constexpr, SCATTER: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, RANK_DEPTH: tl.constexpr, PAD: tl.constexpr,
) -> None:  # fmt: skip
    # Programs go expert by expert. Those that share some columns of its matrix are neighbours, and share the cache.
    experts = tl.arange(0, PAD)
    begins = tl.load(edges + experts, experts < EXPERTS, 0)
    ends = tl.load(edges + experts + 1, experts < EXPERTS, 0)
    programs = tl.cdiv(ends - begins, ROWS) * tl.cdiv(OUTPUTS, COLUMNS)
    is_done = tl.cumsum(programs) <= tl.program_id(0)
    expert = tl.sum(is_done.to(tl.int32))
    if expert >= EXPERTS:
        return
    place = tl.program_id(0) - tl.sum(tl.where(is_done, programs, 0))
    begin = tl.load(edges + expert)
    end = tl.load(edges + expert + 1)
    row_tiles = tl.cdiv(end - begin, ROWS)
    wanted_rows = begin + place % row_tiles * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(wanted_rows, end - 1).to(tl.int64)  # Spare ones repeat the last, so that loads need no mask.
    columns = place // row_tiles * COLUMNS + tl.arange(0, COLUMNS)
    expert = expert.to(tl.int64)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if low is not None:
        factor += expert * RANK * OUTPUTS
        total = accumulate(total, low, rows, factor, columns, RANK, OUTPUTS, RANK_STRIDE, FACTOR_STRIDE, RANK_DEPTH)
    sources = tl.load(choices + rows) // TOP_K if GATHER else rows
    stack += expert * INPUTS * OUTPUTS
    total = accumulate(total, x, sources, stack, columns, INPUTS, OUTPUTS, INPUT_STRIDE, OUTPUT_STRIDE, DEPTH)
    if scale is not None:
        total *= scale
    if bias is not None:
        total += tl.load(bias + expert * OUTPUTS + columns, columns < OUTPUTS, 0.0)[None, :]
    targets = tl.load(choices + rows) if SCATTER else rows
    inside = (wanted_rows[:, None] < end) & (columns[None, :] < OUTPUTS)
    tl.store(out + targets[:, None] * OUTPUTS + columns[None, :], total, inside)


def matmul(
    x: Tensor, stack: Tensor, routes: Routes, *, gather: bool = False, scatter: bool = False,
    scale: float | None = None, bias: Tensor | None = None, low: Tensor | None = None, factor: Any = None,
) -> Tensor:  # fmt: skip
    """`scale * (x @ stack[expert] + low @ factor[expert]) + bias[expert]` for each row.

    With `gather`, `x` has a row for each token. With `scatter`, the result has one, the sum of its experts' rows.
    `stack` and `factor` are contiguous, or transposes of contiguous stacks.
    """
    experts, inputs, outputs = stack.shape
    count = len(routes.choices)
    rows, columns, depth, warps, stages = tiling("thin" if outputs <= THIN_COLUMNS else "wide", x)
    columns = at_most(columns, outputs)
    rank, *factor_strides = (0, 0, 0) if low is None else (low.shape[1], *factor.stride()[1:])
    out = x.new_empty(count, outputs)
    most_row_tiles = count // rows + min(experts, count)
    matmul_kernel[most_row_tiles * triton.cdiv(outputs, columns),](
        x, out, bias, scale, routes.choices, routes.edges, stack, inputs, *stack.stride()[1:],
        low, factor, rank, *factor_strides, outputs, experts, routes.top_k, gather, scatter,
        rows, columns, at_most(depth, inputs), at_most(32, rank), triton.next_power_of_2(experts),
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    if not scatter:
        return out
    return out.view(-1, routes.top_k, outputs).sum(1, dtype=out.dtype)  # Autocast would make it float32.


@triton.jit
def outer_kernel(
    low: tl.tensor, x: tl.tensor, out: tl.tensor, choices: tl.tensor, edges: tl.tensor,
    RANK: tl.constexpr, WIDTH: tl.constexpr, RANK_STRIDE: tl.constexpr, WIDTH_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr, GATHER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2).to(tl.int64)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    ranks = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    end = tl.load(edges + expert + 1)
    total = tl.zeros((COLUMNS, RANKS), tl.float32)
    for start in range(tl.load(edges + expert), end, ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)
        has_row = rows < end
        sources = tl.load(choices + rows, has_row, 0) // TOP_K if GATHER else rows
        x_tile = tl.load(x + sources[:, None] * WIDTH + columns[None, :], has_row[:, None] & (columns < WIDTH), 0.0)
        low_tile = tl.load(low + rows[:, None] * RANK + ranks[None, :], has_row[:, None] & (ranks < RANK), 0.0)
        total = dot(tl.trans(x_tile), low_tile, total)
    at = expert * RANK * WIDTH + columns[:, None] * WIDTH_STRIDE + ranks[None, :] * RANK_STRIDE
    tl.store(out + at, total, (columns[:, None] < WIDTH) & (ranks[None, :] < RANK))


def outer(low: Tensor, x: Tensor, routes: Routes, like: Tensor, gather: bool = False) -> Tensor:
    """`low.T @ x` over the rows of each expert, which is zero for one with none. It has the strides of `like`."""
    experts, rank, width = like.shape
    rows, columns, ranks, warps, stages = tiling("outer", x)
    ranks = at_most(ranks, rank)
    out = torch.empty_like(like)
    outer_kernel[triton.cdiv(width, columns), triton.cdiv(rank, ranks), experts](
        low, x, out, routes.choices, routes.edges, rank, width, *out.stride()[1:], routes.top_k, gather,
        rows, columns, ranks, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out
