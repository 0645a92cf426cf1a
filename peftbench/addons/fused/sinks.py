"""Attention with sinks on flash attention, where transformers' `eager` would hold every pair of tokens.

A sink is one more key of each head, with a fixed score and a value of zero. It only adds to the softmax's denominator,
so flash attention's output and log-sum-exp can be corrected afterwards. Given those, its backward pass is right as is.
Where the kernels of `varlen` suit, they take its place, and count the sinks themselves.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from transformers import AttentionInterface, AttentionMaskInterface

from . import varlen, window
from .compat import flash_backward, flash_forward

NAME = "peftbench_sinks"


class SinkAttention(torch.autograd.Function):
    """Causal. Tensors are tokens x heads x head size, and `starts` holds where each document begins."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, starts: Tensor, *sizes: Any
    ) -> Tensor:
        out, log_sums = flash_forward(query, key, value, starts, *sizes)
        with_sinks = torch.logaddexp(log_sums, sinks.float()[:, None])
        shares = (log_sums - with_sinks).exp().T[:, :, None]
        out = torch.mul(out, shares, out=torch.empty_like(out))  # Not in place, since a checkpoint may keep it.
        ctx.sizes = sizes
        ctx.save_for_backward(query, key, value, out, with_sinks, starts)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
        return *flash_backward(d_out.contiguous(), *ctx.saved_tensors, *ctx.sizes), None, None, None, None, None


def as_additive(mask: Any, query: Tensor, key: Tensor, starts: Tensor | None) -> Tensor | None:
    """From what `window.make_mask` returns, the mask that eager attention takes."""
    rows, _, length, _ = query.shape
    if mask is None and length == 1:
        return None
    if not isinstance(mask, Tensor):
        mask = window.dense_mask(query, key, mask or key.shape[2])
    if mask.dtype != torch.bool:
        return mask
    if starts is not None:
        tokens = torch.arange(rows * length, dtype=starts.dtype, device=starts.device)
        documents = torch.bucketize(tokens, starts, right=True).view(rows, 1, length, 1)
        mask = mask & (documents == documents.mT)
    return query.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(query.dtype).min)


def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **settings: Any) -> Any:
    """Packed rows need `cu_seq_lens_q`, which then stands for their mask, as it does for flash attention."""
    rows, _, length, head_size = query.shape
    sinks = settings["s_aux"]
    starts = settings.get("cu_seq_lens_q")
    needs_mask = isinstance(mask, Tensor) and starts is None and not hasattr(mask, "only_window")
    is_unusual = key.shape[2] != length or settings.get("dropout") or (sinks.requires_grad and torch.is_grad_enabled())
    if not (needs_mask or is_unusual) and varlen.suits(query, key, value):
        size = settings.get("sliding_window")
        return varlen.attention(query, key, value, starts, settings["scaling"], size, sinks), None
    if needs_mask or is_unusual or not window.suits_flash(query, key, value):
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(module, query, key, value, as_additive(mask, query, key, starts), **settings)
    if starts is None:
        starts = torch.arange(0, (rows + 1) * length, length, dtype=torch.int32, device=query.device)
    by_token = [heads.transpose(1, 2).flatten(0, 1) for heads in (query, key, value)]
    out = SinkAttention.apply(*by_token, sinks, starts, length, settings["scaling"], settings.get("sliding_window"))
    return out.view(rows, length, -1, head_size), None


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, window.make_mask)
