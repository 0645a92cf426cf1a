"""Packed attention."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from ..errors import InputError
from ..model.structure import attention_windows, base_of, code_of, find_blocks, has_attention
from ..options import Json, Options

VARLEN = "peftbench_varlen"

DENSE_REMEDY = "Use --attn-implementation flex_attention or eager, or drop --packing."


def by_document(starts: Tensor, window: int, *tensors: Tensor) -> Iterator[tuple[list[Tensor], Json]]:
    """For a CPU, which has no varlen kernel: each document's part of the tensors as a batch of one, and its mask."""
    for start, end in itertools.pairwise(starts.unique_consecutive().tolist()):
        mask = tensors[0].new_full([end - start] * 2, -math.inf).tril(-window) if 0 < window < end - start else None
        yield [x[None, start:end].transpose(1, 2) for x in tensors], {"attn_mask": mask}


def flash_window(window: int) -> Json:
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


@torch.library.custom_op("peftbench::varlen", mutates_args=())
def varlen(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, scale: float, window: int
) -> tuple[Tensor, Tensor]:
    """Causal attention inside each document, and its log-sum-exp. Tensors are tokens x heads x head size."""
    if q.is_cuda:
        how = (starts, starts, longest, longest, 0.0, True, False)
        out, sums, *_ = torch.ops.aten._flash_attention_forward(q, k, v, *how, scale=scale, **flash_window(window))
        return out.contiguous(), sums.contiguous()
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    parts = [attend(*xs, 0.0, True, scale=scale, **mask) for xs, mask in by_document(starts, window, q, k, v)]
    out, sums = (torch.cat(column, 2)[0] for column in zip(*parts, strict=True))
    return out.transpose(0, 1).contiguous(), sums.contiguous()


@torch.library.custom_op("peftbench::varlen_backward", mutates_args=())
def varlen_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, sums: Tensor, starts: Tensor, longest: int,
    scale: float, window: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    tensors = (d_out.contiguous(), q, k, v, out)
    if q.is_cuda:
        idle = q.new_empty(2, dtype=torch.uint64)  # For dropout's state.
        how = (sums, starts, starts, longest, longest, 0.0, True, idle, idle[0])
        found = torch.ops.aten._flash_attention_backward(*tensors, *how, scale=scale, **flash_window(window))
    else:
        back = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        documents = by_document(starts, window, *tensors, sums.T)
        parts = [back(*xs, 0.0, True, scale=scale, **mask) for xs, mask in documents]
        found = [torch.cat(column, 2)[0].transpose(0, 1) for column in zip(*parts, strict=True)]
    return tuple(gradient.contiguous() for gradient in found)


def keep_for_varlen(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.numbers = inputs[4:]


varlen.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)))

varlen_backward.register_fake(lambda _, q, k, v, *__: tuple(x.new_empty(x.shape) for x in (q, k, v)))

varlen.register_autograd(
    lambda ctx, d_out, _: (*varlen_backward(d_out, *ctx.saved_tensors, *ctx.numbers), *[None] * 4),
    setup_context=keep_for_varlen,
)


def varlen_attention(_module: Any, q: Tensor, k: Tensor, v: Tensor, *_mask: Any, **how: Any) -> tuple[Tensor, None]:
    """An attention function for transformers. The documents' starts count through all the rows."""
    for name, feature in {"softcap": "a soft cap", "s_aux": "sinks", "position_bias": "a position bias"}.items():
        if how.get(name) is not None:
            raise InputError(
                f"This model's attention has {feature}, and the kernel of --packing has not. {DENSE_REMEDY}"
            )
    if how.get("dropout"):
        raise InputError("The kernel of --packing has no attention dropout. Use --attn-implementation eager.")
    (rows, heads, length, size), width, starts = q.shape, v.shape[3], how.get("cu_seq_lens_q")
    if starts is None:
        starts = torch.arange(rows + 1, dtype=torch.int32, device=q.device) * length
    flat = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, F.pad(v, (0, size - width)) if width < size else v)]
    numbers = (length, how.get("scaling") or size**-0.5, how.get("sliding_window") or 0)
    out = torch.ops.peftbench.varlen(*flat, starts, *numbers)[0]
    return out.view(rows, length, heads, size)[..., :width], None


def use_varlen_attention(model: Any, options: Options) -> None:
    base = base_of(model)
    if not has_attention(base):
        raise InputError(f"{type(base).__name__} is recurrent, so it cannot keep documents apart. Drop --packing.")
    if options.device == "cuda" and options.dtype == "float32":
        raise InputError(f"On a GPU, the kernel of --packing needs --dtype bfloat16. {DENSE_REMEDY}")
    if not (base._supports_flash_attn and base._can_set_attn_implementation()):  # Then it may need its mask.
        raise InputError(f"{type(base).__name__} cannot use the kernel of --packing. {DENSE_REMEDY}")
    window = min(filter(None, attention_windows(base) or ()), default=math.inf)
    kinds: set[Any] = {type(part) for block in find_blocks(base) for part in block.modules()}
    if window < options.seq_length and not any("sliding_window" in code_of(kind) for kind in kinds):
        raise InputError(f"{type(base).__name__} gives its sliding window only as a mask. {DENSE_REMEDY}")
    transformers.AttentionInterface.register(VARLEN, varlen_attention)
    base.config.get_text_config()._attn_implementation = VARLEN
