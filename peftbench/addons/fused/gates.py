"""The gates on attention's output: `x * sigmoid(gate)`, and after linear attention `norm(x) * silu(gate)`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from .pointwise import row_tiling


@triton.jit(do_not_specialize=["count"])
def gate_kernel(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, out: tl.tensor, d_out: tl.tensor, d_x: tl.tensor,
    d_gate: tl.tensor, count: tl.tensor, gate_stride: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    at = rows * WIDTH + columns
    inside = (rows < count) & (columns < WIDTH)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    logits = tl.load(gate + rows * gate_stride + columns, inside, 0.0).to(tl.float32)
    factor = tl.sigmoid(logits)
    slope = factor * (1 - factor)
    if weight is not None:
        gain = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
        values *= inverse
        slope = gain * (factor + logits * slope)
        factor *= gain * logits
    if d_out is None:
        tl.store(out + at, values * factor, inside)
    else:
        gradient = tl.load(d_out + at, inside, 0.0).to(tl.float32)
        tl.store(d_gate + at, gradient * values * slope, inside)
        gradient *= factor
        if weight is not None:
            gradient = (gradient - values * (tl.sum(gradient * values, 1)[:, None] / WIDTH)) * inverse
        tl.store(d_x + at, gradient, inside)


class OutputGate(torch.autograd.Function):
    """For matrices with a row for each token and head. With a norm's `weight` it is linear attention's gate."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        x = x.contiguous()
        out = torch.empty_like(x)
        grid, tiling = row_tiling(x)
        gate_kernel[grid](x, gate, weight, out, None, None, None, len(x), gate.stride(0), eps, **tiling)
        ctx.eps = eps
        ctx.save_for_backward(x, gate, weight)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        x, gate, weight = ctx.saved_tensors
        d_x = torch.empty_like(x)
        d_gate = torch.empty_like(x, dtype=gate.dtype)
        grid, tiling = row_tiling(x)
        gate_kernel[grid](
            x, gate, weight, None, d_out.contiguous(), d_x, d_gate, len(x), gate.stride(0), ctx.eps, **tiling
        )
        return d_x, d_gate, None, None
