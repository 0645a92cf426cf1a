"""A sliding window as a number for flash attention, where transformers' `sdpa` would build a dense mask."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import DryRun

NAME = "peftbench_sdpa"


def install(config: Any) -> bool:
    """Only for a model whose blocks all hand their mask to attention as they get it."""
    if windowed := config._attn_implementation == "sdpa" and bool(getattr(config, "sliding_window", None)):
        config._attn_implementation = NAME
    return windowed


def make_mask(**how: Any) -> Tensor | int | None:
    """The window's size, if it is all that a causal mask would add. Generation needs a tensor."""
    stock, size = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"], how.get("local_size")
    if not (size and torch.is_grad_enabled() and how["allow_is_causal_skip"] and how["q_length"] == how["kv_length"]):
        return stock(**how)
    mask = stock(**how | {"local_size": None})  # That argument only keeps it from returning None.
    return size if mask is None and size < how["kv_length"] else mask


def suits_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if DryRun.active:
        return DryRun.flash_attention and query.dtype != torch.float32
    inputs = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, True, True)
    return query.is_cuda and not query.shape[3] % 8 and torch.backends.cuda.can_use_flash_attention(inputs)


def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **how: Any) -> Any:
    if isinstance(size := mask, int):
        length = query.shape[2]
        if suits_flash(query, key, value):
            heads = (x.transpose(1, 2) for x in (query, key, value))
            return torch.ops.aten._flash_attention_forward(
                *heads, None, None, length, length, how.get("dropout", 0.0), True, False,
                scale=how.get("scaling"), window_size_left=size - 1, window_size_right=0,
            )[0], None  # fmt: skip
        mask = query.new_ones(1, 1, length, length, dtype=torch.bool).tril_().triu_(1 - size)
    return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, mask, **how)


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
