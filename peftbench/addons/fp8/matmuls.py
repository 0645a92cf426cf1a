"""Products of activations and frozen weights in e4m3, with a scale for each token and for each row of a weight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import DryRun
from ..compat import scaled_matmul
from . import kernels
from .kernels import FP8, LARGEST, SMALLEST


def on_gpu(x: Tensor) -> bool:
    return x.is_cuda or DryRun.active


def uses_triton(x: Tensor) -> bool:
    """Inductor makes its own kernels from the torch ops, and joins them to their neighbours."""
    return on_gpu(x) and not torch.compiler.is_compiling()


def quantise_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The scales are powers of two, so that `transposed` can bring the rows to one scale without rounding again."""
    absmax = weight.abs().amax(1).float().clamp(min=SMALLEST)
    scale = (absmax / LARGEST).log2().ceil().exp2()
    return (weight / scale[:, None]).to(FP8), scale


def quantise(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Some matrices side by side in FP8, and a column of scales."""
    if uses_triton(parts[0]):
        return kernels.quantise([part.contiguous() for part in parts])
    whole = torch.cat(list(parts), 1).float()
    scale = whole.abs().amax(1, keepdim=True).clamp(min=SMALLEST) / LARGEST
    return (whole / scale).to(FP8), scale


def transposed(weights: Sequence[Tensor], scales: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The weights' transposes side by side, and their one scale.

    FP8 tensor cores read both matrices along the summed dimension. Keeping the transposes would double the memory.
    """
    row_scales = torch.cat(list(scales)) if len(scales) > 1 else scales[0]
    top = row_scales.amax()
    if uses_triton(row_scales):
        return kernels.transposed(weights, row_scales, top), top
    whole = torch.cat([weight.float() for weight in weights]) * (row_scales / top)[:, None]
    return whole.T.to(FP8).contiguous(), top


def product(
    x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if on_gpu(x):
        return scaled_matmul(x, weight.T, x_scale, scale[None], bias, dtype)
    out = x.float() @ weight.float().T * x_scale * scale
    if bias is not None:
        out = out + bias
    return out.to(dtype)


def linears(x: Tensor, layers: Sequence[tuple[Tensor, Tensor, Tensor | None]]) -> list[Tensor]:
    """`x` through each layer, given as its weight, scales and bias."""
    values, x_scale = quantise([x])
    return [product(values, x_scale, weight, scale, bias, x.dtype) for weight, scale, bias in layers]


def input_gradient(d_outs: Sequence[Tensor], weights: Sequence[Tensor], scales: Sequence[Tensor]) -> Tensor:
    """The gradient of the input that some layers share, in one matmul for each three."""
    if len(weights) > 3:
        rest = input_gradient(d_outs[3:], weights[3:], scales[3:])
        return rest.add_(input_gradient(d_outs[:3], weights[:3], scales[:3]))
    matrix, top = transposed(weights, scales)
    values, d_out_scale = quantise(d_outs)
    row_scales = top.expand(len(matrix)).contiguous()
    return product(values, d_out_scale, matrix, row_scales, None, d_outs[0].dtype)
