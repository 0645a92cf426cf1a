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
ROW_BLOCK = 4096


@triton.jit
def widen(
    top: tl.tensor, part: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    for start in tl.static_range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        top = tl.maximum(top, tl.abs(tl.load(part + row * WIDTH + at, at < WIDTH, 0.0).to(tl.float32)))
    return top


@triton.jit
def write(
    out: tl.tensor, part: tl.tensor, row: tl.tensor, factor: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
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
    row = tl.program_id(0).to(tl.int64)
    top = widen(tl.full((BLOCK,), SMALLEST, tl.float32), first, row, FIRST, BLOCK)
    top = widen(widen(top, second, row, SECOND, BLOCK), third, row, THIRD, BLOCK)
    scale = tl.max(top) / LARGEST
    tl.store(scales + row, scale)
    out += row * (FIRST + SECOND + THIRD)
    write(out, first, row, 1 / scale, FIRST, BLOCK)
    write(out + FIRST, second, row, 1 / scale, SECOND, BLOCK)
    write(out + FIRST + SECOND, third, row, 1 / scale, THIRD, BLOCK)


def quantise(parts: Sequence[Tensor], dtype: torch.dtype = FP8) -> tuple[Tensor, Tensor]:
    first, absent = parts[0], 3 - len(parts)
    widths = [part.shape[1] for part in parts] + [0] * absent
    out, scales = (
        first.new_empty(len(first), sum(widths), dtype=dtype),
        first.new_empty(len(first), 1, dtype=torch.float32),
    )
    block = min(ROW_BLOCK, triton.next_power_of_2(max(widths)))
    with torch.cuda.device_of(first):
        quantise_kernel[len(first),](
            out, scales, *parts, *[first] * absent, *widths, LARGEST, SMALLEST, block, num_warps=max(1, block // 512)
        )
    return out, scales


@triton.jit
def transpose_kernel(
    out: tl.tensor, weight: tl.tensor, scales: tl.tensor, top: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < HEIGHT) & (columns < WIDTH)
    factor = tl.load(scales + rows, rows < HEIGHT) / tl.load(top)
    values = tl.load(weight + rows * WIDTH + columns, inside).to(tl.float32) * factor
    tl.store(out + columns * STRIDE + rows, values.to(out.dtype.element_ty), inside)


def transposed(weights: Sequence[Tensor], scales: Tensor, top: Tensor) -> Tensor:
    (rows, columns, warps), heights, width = TILE, [len(weight) for weight in weights], weights[0].shape[1]
    out = weights[0].new_empty(width, sum(heights))
    with torch.cuda.device_of(out):
        for part, weight, scale in zip(out.split(heights, 1), weights, scales.split(heights), strict=True):
            grid = triton.cdiv(width, columns), triton.cdiv(len(weight), rows)
            transpose_kernel[grid](
                part, weight, scale, top, *weight.shape, sum(heights), rows, columns, num_warps=warps
            )
    return out
