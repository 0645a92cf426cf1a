"""Attention for --packing: transformers' blocks call the varlen operator, and need no mask."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from ..compat.transformers import set_attention_function, takes_attention_functions
from ..compat.varlen import attend_by_document
from ..derived import uses_varlen
from ..errors import InputError
from ..options import Options
from ..result import Report
from .structure import attention_windows, base_of, delta_rule_layers, has_attention, idle_modules

VARLEN = "peftbench_varlen"
DENSE_REMEDY = "Use --attn-implementation flex_attention or eager, or drop --packing."
WIDEST_HEAD = 256
BEYOND_VARLEN = {"softcap": "a soft cap", "s_aux": "sinks", "position_bias": "a position bias"}


def masked_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float, window: int) -> Tensor:
    """For heads that are too wide for flash attention. It costs what a row of one document does."""
    rows, heads, length, _ = q.shape
    tokens = torch.arange(rows * length, device=q.device).view(rows, 1, length, 1)
    documents = (tokens >= starts).sum(3, keepdim=True)
    distance = tokens - tokens.transpose(2, 3)
    mask = (documents == documents.transpose(2, 3)) & (distance >= 0) & (distance < (window or length))
    k, v = [tensor.repeat_interleave(heads // tensor.shape[1], 1) for tensor in (k, v)]
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2)


def varlen_attention(
    _module: Any, q: Tensor, k: Tensor, v: Tensor, *_mask: Any, **settings: Any
) -> tuple[Tensor, None]:
    """An attention function for transformers. The documents' starts count through all the rows.

    A fused block gives a kernel of its own as `varlen_kernel`, where one suits.
    """
    for name, feature in BEYOND_VARLEN.items():
        if settings.get(name) is not None:
            raise InputError(
                f"This model's attention has {feature}, and the kernel of --packing has not. {DENSE_REMEDY}"
            )
    if settings.get("dropout"):
        raise InputError("The kernel of --packing has no attention dropout. Use --attn-implementation eager.")
    if torch.is_autocast_enabled(q.device.type):  # It casts the inputs of torch's own attention, and not of this one.
        q, k, v = [tensor.to(torch.get_autocast_dtype(q.device.type)) for tensor in (q, k, v)]
    rows, heads, length, head_size = q.shape
    starts = settings.get("cu_seq_lens_q")
    if starts is None:
        starts = torch.arange(rows + 1, dtype=torch.int32, device=q.device) * length
    scale = settings.get("scaling") or head_size**-0.5
    window = settings.get("sliding_window") or 0
    if kernel := settings.get("varlen_kernel"):
        return kernel(q, k, v, starts, scale, window), None
    if head_size > WIDEST_HEAD:
        return masked_attention(q, k, v, starts, scale, window), None
    value_size = v.shape[3]
    if value_size < head_size:
        v = F.pad(v, (0, head_size - value_size))
    q, k, v = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v)]
    out = attend_by_document(q, k, v, starts, length, scale, window)
    return out.view(rows, length, heads, head_size)[..., :value_size], None


def use_varlen_attention(model: Any, options: Options) -> None:
    base = base_of(model)
    if not has_attention(base) and not delta_rule_layers(base):
        raise InputError(f"{type(base).__name__} is recurrent, so it cannot keep documents apart. Drop --packing.")
    if options.device == "cuda" and options.dtype == "float32":
        raise InputError(f"On a GPU, the kernel of --packing needs --dtype bfloat16. {DENSE_REMEDY}")
    if not takes_attention_functions(base):
        raise InputError(f"{type(base).__name__} cannot use the kernel of --packing. {DENSE_REMEDY}")
    set_attention_function(base, VARLEN, varlen_attention)


def warn_about_wide_heads(model: Any, options: Options, report: Report) -> None:
    if not uses_varlen(options) or options.kernels == "fused":
        return
    sizes = [getattr(module, "head_dim", None) for module in set(model.modules()) - idle_modules(model)]
    widest = max((size for size in sizes if isinstance(size, int)), default=0)
    if widest > WIDEST_HEAD:
        report.warn(
            "packed_with_mask",
            f"Heads of {widest} are too wide for the kernel of --packing, so those layers compute every pair of a "
            "row's tokens under a mask. --fast has a quicker way for Gemma 4.",
        )


def needs_window(model: Any, options: Options) -> bool:
    """Whether the varlen kernel would compute something else if it were not told of a sliding window."""
    if not uses_varlen(options):
        return False
    return any(window and window < options.seq_length for window in attention_windows(model) or ())


@contextlib.contextmanager
def requiring_window(model: Any, options: Options) -> Iterator[None]:
    """Goes around a forward pass, in which a model whose window matters at this length must pass it to attention."""
    if not needs_window(model, options):
        yield
        return
    passed = []

    def watched(*args: Any, **settings: Any) -> tuple[Tensor, None]:
        passed.append(settings.get("sliding_window"))
        return varlen_attention(*args, **settings)

    transformers.AttentionInterface.register(VARLEN, watched)
    try:
        yield
    finally:
        transformers.AttentionInterface.register(VARLEN, varlen_attention)
    if passed and not any(passed):
        raise InputError(f"{type(base_of(model)).__name__} gives its sliding window only as a mask. {DENSE_REMEDY}")
