"""Triton kernels that lay FP8 matrices out for a matmul. `matmuls` has the same steps in torch ops."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
SMALLEST = 2.0**-100  # Stands for the largest entry of a row of zeros.
TILE = (128, 128, 8)  # Rows, columns and warps of a transposition.
ROW_BLOCK = 4096  # The most entries of a row that are read at once.


@triton.jit
def widen(
    top: tl.tensor, part: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`top`, raised to the magnitudes in one row of `part`."""
    for start in tl.static_range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        top = tl.maximum(top, tl.abs(tl.load(part + row * WIDTH + at, at < WIDTH, 0.0).to(tl.float32)))
    return top


@triton.jit
def write(
    out: tl.tensor, part: tl.tensor, row: tl.tensor, factor: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Store one row of `part`, times `factor`, at `out`."""
    for start in tl.static_range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(part + row * WIDTH + at, at < WIDTH, 0.0).to(tl.float32)
        tl.store(out + at, (values * factor).to(out.dtype.element_ty), at < WIDTH)


@triton.jit
def quantise_kernel(
    out: tl.tensor, scales: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor,
    FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
    LARGEST: tl.constexpr, SMALLEST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One row of three matrices side by side, and its scale. FIRST, SECOND and THIRD are their widths."""
    row = tl.program_id(0).to(tl.int64)
    top = tl.full((BLOCK,), SMALLEST, tl.float32)
    top = widen(top, first, row, FIRST, BLOCK)
    top = widen(top, second, row, SECOND, BLOCK)
    top = widen(top, third, row, THIRD, BLOCK)
    scale = tl.max(top) / LARGEST
    tl.store(scales + row, scale)
    out += row * (FIRST + SECOND + THIRD)
    write(out, first, row, 1 / scale, FIRST, BLOCK)
    write(out + FIRST, second, row, 1 / scale, SECOND, BLOCK)
    write(out + FIRST + SECOND, third, row, 1 / scale, THIRD, BLOCK)


def quantise(parts: Sequence[Tensor], dtype: torch.dtype = FP8) -> tuple[Tensor, Tensor]:
    """Up to three matrices side by side, and a column of scales."""
    first = parts[0]
    height = len(first)
    # The kernel always takes three. It reads nothing of one whose width is 0.
    absent = 3 - len(parts)
    matrices = [*parts] + [first] * absent
    widths = [part.shape[1] for part in parts] + [0] * absent
    out = first.new_empty(height, sum(widths), dtype=dtype)
    scales = first.new_empty(height, 1, dtype=torch.float32)
    block = min(ROW_BLOCK, triton.next_power_of_2(max(widths)))
    warps = max(1, block // 512)
    with torch.cuda.device_of(first):
        quantise_kernel[(height,)](out, scales, *matrices, *widths, LARGEST, SMALLEST, block, num_warps=warps)
    return out, scales


@triton.jit
def transpose_kernel(
    out: tl.tensor, weight: tl.tensor, scales: tl.tensor, top: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of the transpose, with each row's scale exchanged for `top`. STRIDE is that of the rows of `out`."""
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < HEIGHT) & (columns < WIDTH)
    factor = tl.load(scales + rows, rows < HEIGHT) / tl.load(top)
    values = tl.load(weight + rows * WIDTH + columns, inside).to(tl.float32) * factor
    tl.store(out + columns * STRIDE + rows, values.to(out.dtype.element_ty), inside)


def transposed(weights: Sequence[Tensor], scales: Tensor, top: Tensor) -> Tensor:
    """The weights' transposes side by side, all at the scale `top`. `scales` has one for each of their rows."""
    tile_rows, tile_columns, warps = TILE
    heights = [len(weight) for weight in weights]
    width = weights[0].shape[1]
    out_width = sum(heights)
    out = weights[0].new_empty(width, out_width)
    with torch.cuda.device_of(out):
        for part, weight, scale in zip(out.split(heights, 1), weights, scales.split(heights), strict=True):
            grid = (triton.cdiv(width, tile_columns), triton.cdiv(len(weight), tile_rows))
            transpose_kernel[grid](
                part, weight, scale, top, *weight.shape, out_width, tile_rows, tile_columns, num_warps=warps
            )
    return out
