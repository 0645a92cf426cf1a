"""What leads into the gated delta rule: a short causal convolution of each channel, SiLU, and unit length for a head.

`x` is rows x length x channels, and holds the queries, the keys and the values side by side.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .delta_scan import padded, read, write

LENGTH_EPSILON = 1e-6  # Added to a head's squared length.
TILING = (16, 4)  # Tokens of a tile, and warps. Chosen on an H100.


class Part(NamedTuple):
    """The channels of the queries, the keys or the values."""

    start: int
    heads: int
    size: int
    norm: float | None  # The length that each head is given.


@triton.jit
def convolved(
    x: tl.tensor, weight: tl.tensor, documents: tl.tensor, tokens: tl.tensor, real: tl.tensor, channels: tl.tensor,
    used: tl.tensor, length: tl.tensor, WIDTH: tl.constexpr, TAPS: tl.constexpr, DIRECTION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Inside each document. With a direction of 1 it reads later tokens, which is the backward pass."""
    document = tl.load(documents + tokens, real, 0)
    total = tl.zeros((tokens.shape[0], channels.shape[0]), tl.float32)
    for distance in tl.static_range(TAPS):
        place = tokens % length + DIRECTION * distance
        others = tokens + DIRECTION * distance
        in_row = real & (place >= 0) & (place < length)
        values = tl.load(
            x + others[:, None].to(tl.int64) * WIDTH + channels[None, :], in_row[:, None] & used[None, :], 0.0
        )
        reaches = tl.load(documents + others, in_row, 0) == document
        taps = tl.load(weight + (TAPS - 1 - distance) * WIDTH + channels, used, 0.0).to(tl.float32)
        total += tl.where(reaches[:, None], values.to(tl.float32), 0.0) * taps[None, :]
    return total


@triton.jit(do_not_specialize=["count", "length"])
def convolution_kernel(
    x: tl.tensor, weight: tl.tensor, documents: tl.tensor, out: tl.tensor, d_out: tl.tensor, count: tl.tensor,
    length: tl.tensor, START: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, NORM: tl.constexpr,
    COPIES: tl.constexpr, EPSILON: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the heads or, given `d_out` with COPIES of each, the gradient of the convolution's output."""
    head = tl.program_id(0) % HEADS
    tokens = tl.program_id(0) // HEADS * ROWS + tl.arange(0, ROWS)
    real = tokens < count
    columns = tl.arange(0, BLOCK)
    channels = START + head * SIZE + columns
    summed = convolved(x, weight, documents, tokens, real, channels, columns < SIZE, length, WIDTH, TAPS, -1)
    tokens = tokens.to(tl.int64)
    sigmoid = tl.sigmoid(summed)
    values = summed * sigmoid
    if NORM is not None:
        inverse = tl.rsqrt(tl.sum(values * values, 1)[:, None] + EPSILON)
        values *= inverse
    if d_out is None:
        write(out, values if NORM is None else values * NORM, tokens, real, head, columns, HEADS, SIZE)
    else:
        gradient = tl.zeros((ROWS, BLOCK), tl.float32)
        for copy in tl.static_range(COPIES):
            gradient += read(d_out, tokens, real, head * COPIES + copy, columns, HEADS * COPIES, SIZE)
        if NORM is not None:
            gradient = (gradient - values * tl.sum(gradient * values, 1)[:, None]) * (inverse * NORM)
        gradient *= sigmoid * (1 + summed * (1 - sigmoid))
        tl.store(out + tokens[:, None] * WIDTH + channels[None, :], gradient, real[:, None] & (columns[None, :] < SIZE))


@triton.jit(do_not_specialize=["count", "length"])
def convolution_backward_kernel(
    d_summed: tl.tensor, weight: tl.tensor, documents: tl.tensor, d_x: tl.tensor, count: tl.tensor, length: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    channels = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.program_id(0) // tl.cdiv(WIDTH, BLOCK) * ROWS + tl.arange(0, ROWS)
    real = tokens < count
    gradient = convolved(d_summed, weight, documents, tokens, real, channels, channels < WIDTH, length, WIDTH, TAPS, 1)
    write(d_x, gradient, tokens.to(tl.int64), real, 0, channels, 1, WIDTH)


def launch_for(x: Tensor, weight: Tensor) -> tuple[int, dict[str, Any]]:
    """The number of tiles of tokens, and the arguments that both kernels take."""
    rows, warps = TILING
    count = len(x) * x.shape[1]
    sizes = {"count": count, "length": x.shape[1], "WIDTH": x.shape[2], "TAPS": len(weight), "ROWS": rows}
    return triton.cdiv(count, rows), sizes | {"num_warps": warps}


def run_part(x: Tensor, weight: Tensor, documents: Tensor, part: Part, out: Tensor, d_out: Tensor | None) -> None:
    tiles, launch = launch_for(x, weight)
    copies = 0 if d_out is None else d_out.shape[2] // part.heads
    constants = {"START": part.start, "HEADS": part.heads, "SIZE": part.size, "NORM": part.norm, "COPIES": copies}
    convolution_kernel[tiles * part.heads,](
        x, weight, documents, out, d_out, **launch, **constants, EPSILON=LENGTH_EPSILON, BLOCK=padded(part.size)
    )


def make_heads(x: Tensor, weight: Tensor, documents: Tensor, parts: list[Part]) -> list[Tensor]:
    """`weight` is taps x channels. Each result is rows x length x heads x head size."""
    outs = [x.new_empty(*x.shape[:2], part.heads, part.size) for part in parts]
    for part, out in zip(parts, outs, strict=True):
        run_part(x, weight, documents, part, out, None)
    return outs


def input_gradient(x: Tensor, weight: Tensor, documents: Tensor, parts: list[Part], d_heads: list[Tensor]) -> Tensor:
    """A part's gradient may have several consecutive heads for each of its own."""
    d_summed = torch.empty_like(x)
    for part, d_out in zip(parts, d_heads, strict=True):
        run_part(x, weight, documents, part, d_summed, d_out)
    d_x = torch.empty_like(x)
    tiles, launch = launch_for(x, weight)
    block = 128
    convolution_backward_kernel[tiles * triton.cdiv(x.shape[2], block),](
        d_summed, weight, documents, d_x, **launch, BLOCK=block
    )
    return d_x
