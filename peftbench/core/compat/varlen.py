"""Causal attention inside each document of a packed row, as one operator that every backend can trace.

It calls flash attention's aten operators, since torch 2.10 has no public function with windows and grouped heads.
Tensors are tokens x heads x head size. `starts` holds where each document begins, and a `window` of 0 means none.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..flags import Json
from .pytorch import custom_op_once

VARLEN_FORWARD = "peftbench::varlen"
VARLEN_BACKWARD = "peftbench::varlen_backward"


def by_document(starts: Tensor, window: int, *tensors: Tensor) -> Iterator[tuple[list[Tensor], Json]]:
    """For a CPU, which has no varlen kernel: each document's part of the tensors as a batch of one, and its mask."""
    for start, end in itertools.pairwise(starts.unique_consecutive().tolist()):
        length = end - start
        mask = None
        if 0 < window < length:
            mask = tensors[0].new_full((length, length), -math.inf).tril(-window)
        yield [tensor[None, start:end].transpose(1, 2) for tensor in tensors], {"attn_mask": mask}


def flash_window(window: int) -> Json:
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


@custom_op_once(VARLEN_FORWARD)
def varlen(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, scale: float, window: int
) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp."""
    if q.is_cuda:
        out, sums, *_ = torch.ops.aten._flash_attention_forward(
            q, k, v, starts, starts, longest, longest, dropout_p=0.0, is_causal=True, return_debug_mask=False,
            scale=scale, **flash_window(window),
        )  # fmt: skip
        return out.contiguous(), sums.contiguous()
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    documents = by_document(starts, window, q, k, v)
    parts = [attend(*tensors, dropout_p=0.0, is_causal=True, scale=scale, **mask) for tensors, mask in documents]
    out, sums = (torch.cat(column, 2)[0] for column in zip(*parts, strict=True))
    return out.transpose(0, 1).contiguous(), sums.contiguous()


@custom_op_once(VARLEN_BACKWARD)
def varlen_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, sums: Tensor, starts: Tensor, longest: int,
    scale: float, window: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    inputs = (d_out.contiguous(), q, k, v, out)
    if q.is_cuda:
        no_dropout_state = q.new_empty(2, dtype=torch.uint64)
        gradients = torch.ops.aten._flash_attention_backward(
            *inputs, sums, starts, starts, longest, longest, 0.0, True, no_dropout_state, no_dropout_state[0],
            scale=scale, **flash_window(window),
        )  # fmt: skip
    else:
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        documents = by_document(starts, window, *inputs, sums.T)
        parts = [backward(*tensors, dropout_p=0.0, is_causal=True, scale=scale, **mask) for tensors, mask in documents]
        gradients = [torch.cat(column, 2)[0].transpose(0, 1) for column in zip(*parts, strict=True)]
    return tuple(gradient.contiguous() for gradient in gradients)


@varlen.register_fake
def varlen_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _size = q.shape
    return q.new_empty(q.shape), q.new_empty(heads, tokens, dtype=torch.float32)


@varlen_backward.register_fake
def varlen_backward_shapes(_d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (q, k, v))


def keep_for_varlen(ctx: Any, inputs: Any, output: Any) -> None:
    q, k, v, starts, *ctx.numbers = inputs
    ctx.save_for_backward(q, k, v, *output, starts)


def varlen_gradients(ctx: Any, d_out: Tensor, _d_sums: Tensor) -> tuple[Tensor | None, ...]:
    d_q, d_k, d_v = varlen_backward(d_out, *ctx.saved_tensors, *ctx.numbers)
    return d_q, d_k, d_v, None, None, None, None


varlen.register_autograd(varlen_gradients, setup_context=keep_for_varlen)


def attend_by_document(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, scale: float, window: int
) -> Tensor:
    """Through `torch.ops`, which is where Thunder knows the operator."""
    return torch.ops.peftbench.varlen(q, k, v, starts, longest, scale, window)[0]
