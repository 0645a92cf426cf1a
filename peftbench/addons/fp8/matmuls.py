"""Products of activations and frozen weights in e4m3, with a scale for each token and for each row of a weight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import DryRun
from . import kernels
from .kernels import FP8, LARGEST, SMALLEST


def on_gpu(x: Tensor) -> bool:
    return x.is_cuda or DryRun.active


def uses_triton(x: Tensor) -> bool:
    """Inductor makes its own kernels from the torch ops, and joins them to their neighbours."""
    return on_gpu(x) and not torch.compiler.is_compiling()


def quantise_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The scales are powers of two, so that `transposed` can bring the rows to one scale without rounding again."""
    scale = (weight.abs().amax(1).float().clamp(min=SMALLEST) / LARGEST).log2().ceil().exp2()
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
    joined = torch.cat(list(scales)) if len(scales) > 1 else scales[0]
    top = joined.amax()
    if uses_triton(joined):
        return kernels.transposed(weights, joined, top), top
    whole = torch.cat([weight.float() for weight in weights]) * (joined / top)[:, None]
    return whole.T.to(FP8).contiguous(), top


def product(
    x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if on_gpu(x):
        return torch._scaled_mm(x, weight.T, x_scale, scale[None], bias, out_dtype=dtype, use_fast_accum=True)
    out = x.float() @ weight.float().T * x_scale * scale
    return (out if bias is None else out + bias).to(dtype)


def linears(x: Tensor, layers: Sequence[tuple[Tensor, Tensor, Tensor | None]]) -> list[Tensor]:
    """`x` through each layer, given as its weight, scales and bias."""
    values, scale = quantise([x])
    return [product(values, scale, *layer, x.dtype) for layer in layers]


def input_gradient(d_outs: Sequence[Tensor], weights: Sequence[Tensor], scales: Sequence[Tensor]) -> Tensor:
    """The gradient of the input that up to three layers share, in one matmul."""
    matrix, top = transposed(weights, scales)
    return product(*quantise(d_outs), matrix, top.expand(len(matrix)).contiguous(), None, d_outs[0].dtype)
