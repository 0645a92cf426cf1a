"""Triton kernels that work row by row: RMS norm, the rotary embedding and cross-entropy. They compute in float32."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import DryRun

INTERPRETED = triton.knobs.runtime.interpret  # TRITON_INTERPRET=1 runs the kernels on a CPU, slowly.


def can_launch_on(x: Tensor) -> bool:
    return x.is_cuda or INTERPRETED or DryRun.active


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


def row_tiling(x: Tensor) -> tuple[tuple[int], dict[str, int]]:
    block = triton.next_power_of_2(x.shape[1])
    rows = max(1, 2048 // block)
    warps = min(16, rows * block // 512)
    return (triton.cdiv(len(x), rows),), {"WIDTH": x.shape[1], "ROWS": rows, "BLOCK": block, "num_warps": warps}


@triton.jit(do_not_specialize=["count"])
def norm_kernel(
    x: tl.tensor, weight: tl.tensor, skip: tl.tensor, out: tl.tensor, d_out: tl.tensor, d_skip: tl.tensor,
    d_x: tl.tensor, count: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at = rows * WIDTH + columns
    inside = (rows < count) & (columns < WIDTH)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    if d_out is not None:
        d_unit = tl.load(d_out + at, inside, 0.0).to(tl.float32) * gain
    if d_skip is not None:
        skipped = tl.load(d_skip + at, inside, 0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
    unit = values * inverse
    if skip is not None:
        tl.store(out + at, unit * gain + tl.load(skip + at, inside, 0.0), inside)
    elif out is not None:
        tl.store(out + at, unit * gain, inside)
    if d_out is not None:
        gradient = (d_unit - unit * (tl.sum(d_unit * unit, 1)[:, None] / WIDTH)) * inverse
        if d_skip is not None:
            gradient += skipped
        tl.store(d_x + at, gradient, inside)


def norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype | None = None, skip: Tensor | None = None) -> Tensor:
    """The norm of `x`, plus `skip`."""
    out = torch.empty_like(x, dtype=dtype or torch.promote_types(x.dtype, weight.dtype))
    grid, tiling = row_tiling(x)
    norm_kernel[grid](x, weight, skip, out, None, None, None, len(x), eps, **tiling)
    return out


def norm_backward(
    x: Tensor, weight: Tensor, eps: float, d_out: Tensor, d_skip: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """The input's gradient, plus `d_skip` from the residual path. The norm's output is redone into `out`."""
    d_x = torch.empty_like(x)
    grid, tiling = row_tiling(x)
    norm_kernel[grid](x, weight, None, out, d_out, d_skip, d_x, len(x), eps, **tiling)
    return d_x


@triton.jit(do_not_specialize=["length"])
def rotate_kernel(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor, length: tl.tensor, row_stride: tl.tensor,
    token_stride: tl.tensor, head_stride: tl.tensor, angle_stride: tl.tensor,
    HEADS: tl.constexpr, HALF: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = token // length
    position = token % length
    heads = tl.arange(0, HEAD_BLOCK)[:, None].to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (heads < HEADS) & (columns < HALF)
    angle = row * angle_stride + position * 2 * HALF + columns
    source = x + row * row_stride + position * token_stride + heads * head_stride + columns
    first = tl.load(source, inside).to(tl.float32)
    second = tl.load(source + HALF, inside).to(tl.float32)
    cos_first = tl.load(cos + angle, columns < HALF)
    cos_second = tl.load(cos + angle + HALF, columns < HALF)
    sin_first = tl.load(sin + angle, columns < HALF)
    sin_second = tl.load(sin + angle + HALF, columns < HALF)
    target = out + (token * HEADS + heads) * SIZE + columns
    for start in tl.static_range(2 * HALF, SIZE, BLOCK):  # The rest of a head is not rotated.
        rest = (heads < HEADS) & (start + columns < SIZE)
        tl.store(target + start, tl.load(source + start, rest), rest)
    if BACKWARD:
        tl.store(target, first * cos_first + second * sin_second, inside)
        tl.store(target + HALF, second * cos_second - first * sin_first, inside)
    else:
        tl.store(target, first * cos_first - second * sin_first, inside)
        tl.store(target + HALF, second * cos_second + first * sin_second, inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, backward: bool = False) -> Tensor:
    """`x` is rows x length x heads x head size. `cos` and `sin` are contiguous, with one row or with all.

    They may be narrower than a head, and then rotate its first part.
    """
    rows, length, heads, size = x.shape
    x = x if x.stride(3) == 1 else x.contiguous()
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    half = cos.shape[2] // 2
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(half)
    angle_stride = cos.stride(0) if len(cos) > 1 else 0
    warps = min(8, max(1, blocks[0] * blocks[1] // 512))
    rotate_kernel[rows * length,](
        x, cos, sin, out, length, *x.stride()[:3], angle_stride, heads, half, *blocks, backward, size, num_warps=warps
    )
    return out


@triton.jit
def capped(logits: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    """`CAP * tanh(SCALE * logits / CAP)`, in float32."""
    logits = logits.to(tl.float32)
    if SCALE != 1:
        logits *= SCALE
    if CAP is not None:
        logits = 2 * CAP * tl.sigmoid(logits * (2 / CAP)) - CAP
    return logits


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor, targets: tl.tensor, losses: tl.tensor, ignored: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CAP: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    logits += row * WIDTH
    target = tl.load(targets + row)
    chosen = capped(tl.load(logits + target, (target >= 0) & (target < WIDTH), float("nan")), SCALE, CAP)
    top = -float("inf")
    total = 0.0
    for start in range(0, WIDTH, BLOCK):
        values = capped(tl.load(logits + start + columns, start + columns < WIDTH, -float("inf")), SCALE, CAP)
        if CAP is not None:
            values = tl.where(start + columns < WIDTH, values, -float("inf"))
        new_top = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
        top = new_top
    log_total = top + tl.log(total)
    tl.store(losses + row, tl.where(target == ignored, 0.0, log_total - chosen))
    tl.debug_barrier()  # Every thread has read `chosen` before any overwrites it.
    for done in range(0, WIDTH, BLOCK):  # Backwards, since the end of the row is still in the cache.
        at = (WIDTH - 1) // BLOCK * BLOCK - done + columns
        again = capped(tl.load(logits + at, at < WIDTH, 0.0), SCALE, CAP)
        gradient = tl.exp(again - log_total) - (at == target)
        if CAP is not None:
            gradient *= 1 - again * again * (1 / CAP / CAP)
        if SCALE != 1:
            gradient *= SCALE
        tl.store(logits + at, tl.where(target == ignored, 0.0, gradient), at < WIDTH)


def cross_entropy_(
    logits: Tensor, targets: Tensor, losses: Tensor, ignored: int, cap: float | None = None, scale: float = 1.0
) -> None:
    """Write each row's loss, and replace its logits by their gradient. A target outside the row has a NaN loss."""
    block = min(16384, triton.next_power_of_2(logits.shape[1]))
    warps = max(1, block // 1024)
    cross_entropy_kernel[len(logits),](
        logits, targets, losses, ignored, logits.shape[1], block, cap, scale, num_warps=warps
    )
