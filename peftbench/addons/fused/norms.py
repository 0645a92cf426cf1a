"""RMS norms with a frozen gain, as autograd functions."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import pointwise
from .layout import LLAMA, Style, epsilon_of


class Norm(torch.autograd.Function):
    """Over the last dimension of any shape. Without a `dtype`, the result has the wider of the two that it is given."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, dtype: torch.dtype | None = None) -> Tensor:
        rows = x.contiguous().view(-1, x.shape[-1])
        ctx.eps = eps
        ctx.save_for_backward(rows, gain)
        return pointwise.norm(rows, gain, eps, dtype).view(x.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        rows, gain = ctx.saved_tensors
        return pointwise.norm_backward(rows, gain, ctx.eps, d_out.contiguous()).view(d_out.shape), None, None, None


class SkipAndNorm(torch.autograd.Function):
    """A matrix again, and then its norm. The residual's gradient comes back through the first."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        ctx.eps = eps
        ctx.save_for_backward(x, gain)
        return x.view_as(x), pointwise.norm(x, gain, eps, x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_skip: Tensor, d_out: Tensor) -> tuple[Any, ...]:
        x, gain = ctx.saved_tensors
        return pointwise.norm_backward(x, gain, ctx.eps, d_out.contiguous(), d_skip.contiguous()), None, None


class AddNorm(torch.autograd.Function):
    """`skip + norm(x)`, for matrices."""

    @staticmethod
    def forward(ctx: Any, skip: Tensor, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, gain)
        return pointwise.norm(x, gain, eps, x.dtype, skip)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        x, gain = ctx.saved_tensors
        return d_out, pointwise.norm_backward(x, gain, ctx.eps, d_out.contiguous()), None, None


def norm_arguments(module: Any, style: Style = LLAMA) -> tuple[Tensor, float]:
    """Its gain and its epsilon. In bfloat16, adding the offset would round the weight."""
    gain = module.weight.float() + style.gain_offset if style.gain_offset else module.weight
    return gain, epsilon_of(module)


def norm(module: Any, x: Tensor, style: Style = LLAMA) -> Tensor:
    if not hasattr(module, "weight"):
        return Norm.apply(x, x.new_ones(x.shape[-1]), epsilon_of(module))
    dtype = torch.promote_types(x.dtype, module.weight.dtype) if style.norms_widen else x.dtype
    return Norm.apply(x, *norm_arguments(module, style), dtype)
