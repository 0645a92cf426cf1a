"""Causal attention inside documents or a sliding window, on Triton kernels for Hopper's matrix units."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import DryRun
from . import varlen_backward, varlen_forward
from .pointwise import INTERPRETED, is_hopper
from .varlen_tiles import Schedule, aligned, schedule_of
from .varlen_tilings import TILINGS

# An operator, so that a checkpoint can keep its output.
forward_operator = torch.library.custom_op("peftbench::varlen_attention", varlen_forward.forward, mutates_args=())


def is_kernel_left_open() -> bool:
    """Not so inside `sdpa_kernel`, which is how --sdpa-backend asks for one of torch's."""
    return torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.math_sdp_enabled()


def suits(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Tensors are rows x heads x length x head size. A dry run traces flash attention, which keeps the same tensors."""
    is_alike = query.dtype == key.dtype == value.dtype and query.shape[2:] == key.shape[2:] == value.shape[2:]
    if DryRun.active or not is_alike or query.shape[3] not in TILINGS or not is_kernel_left_open():
        return False
    if query.is_cuda:
        return query.dtype in (torch.bfloat16, torch.float16) and is_hopper(query.device)
    return INTERPRETED and query.dtype == torch.float32


class VarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, schedule: Schedule, scale: float
    ) -> Tensor:
        inputs = aligned(query), aligned(key), aligned(value)
        out, log_sums = forward_operator(*inputs, sinks, schedule.first_keys, schedule.query_order, scale)
        ctx.scale = scale
        ctx.save_for_backward(query, key, value, out, log_sums, *schedule)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        query, key, value, out, log_sums, *scheduled = ctx.saved_tensors
        schedule = Schedule(*scheduled)
        inputs = aligned(d_out), aligned(query), aligned(key), aligned(value)
        d_query, d_means = varlen_backward.query_gradient(*inputs, out, log_sums, schedule, ctx.scale)
        d_key, d_value = varlen_backward.key_gradients(*inputs, log_sums, d_means, schedule, ctx.scale)
        return d_query, d_key, d_value, None, None, None


def attention(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor | None, scale: float | None, window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Tensors are rows x heads x length x head size. The result has the length before the heads.

    `starts` holds where each document begins, through all the rows, and then the number of tokens. Without it, each
    row is a document. `sinks` get no gradient.
    """
    rows, heads, length, size = query.shape
    if starts is None:
        starts = torch.arange(0, (rows + 1) * length, length, dtype=torch.int32, device=query.device)
    by_token = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value)]
    with torch.cuda.device_of(query):  # Triton launches on the current device.
        schedule = schedule_of(starts, rows * length, window)
        out = VarlenAttention.apply(*by_token, sinks, schedule, float(scale or size**-0.5))
    return out.view(rows, length, heads, size)
