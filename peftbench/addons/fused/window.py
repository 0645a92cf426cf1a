"""A sliding window as a number for flash attention, where transformers' `sdpa` would build a dense mask."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import DryRun
from . import varlen, wide_heads
from .compat import attention_name, set_attention_name, windowed_flash_attention
from .pointwise import can_launch_on

NAME = "peftbench_sdpa"
BEYOND_WIDE_HEADS = ("sliding_window", "softcap", "s_aux")


def install(config: Any) -> bool:
    """Only for a model whose blocks all hand their mask to attention as they get it."""
    if attention_name(config) != "sdpa" or not getattr(config, "sliding_window", None):
        return False
    set_attention_name(config, NAME)
    return True


def make_mask(**settings: Any) -> Tensor | int | None:
    """The window's size, if it is all that a causal mask would add.

    Generation needs a tensor. So without gradients it is the stock mask, which has that size as its `only_window`.
    """
    stock = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
    size = settings.get("local_size")
    if not (size and settings["allow_is_causal_skip"]) or settings["q_length"] != settings["kv_length"]:
        return stock(**settings)
    mask = stock(**settings | {"local_size": None})  # That argument only keeps it from returning None.
    if mask is not None or size >= settings["kv_length"]:
        return mask
    if torch.is_grad_enabled():
        return size
    mask = stock(**settings)
    mask.only_window = size
    return mask


def dense_mask(query: Tensor, key: Tensor, size: int) -> Tensor:
    """A causal window of that size, for attention that cannot take it as a number."""
    return query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool).tril_().triu_(1 - size)


def suits_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if DryRun.active:
        return DryRun.flash_attention and query.dtype != torch.float32
    inputs = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, True, True)
    return query.is_cuda and not query.shape[3] % 8 and torch.backends.cuda.can_use_flash_attention(inputs)


def needs_wide_heads(module: Any, query: Tensor, key: Tensor, value: Tensor, settings: dict[str, Any]) -> bool:
    """For a call with no mask."""
    is_wide = query.shape[3] == value.shape[3] > wide_heads.WIDEST_FOR_FLASH
    if not is_wide or not can_launch_on(query):
        return False
    is_causal = module.is_causal and settings.get("is_causal") is not False and query.shape[2] == key.shape[2]
    is_plain = not settings.get("dropout") and all(settings.get(name) is None for name in BEYOND_WIDE_HEADS)
    return is_causal and is_plain and query.dtype == key.dtype == value.dtype


def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **settings: Any) -> Any:
    if mask is None and needs_wide_heads(module, query, key, value, settings):
        return wide_heads.attention(query, key, value, settings.get("scaling")), None
    if isinstance(mask, int):
        size = mask
        if varlen.suits(query, key, value) and not settings.get("dropout"):
            return varlen.attention(query, key, value, None, settings.get("scaling"), size), None
        if suits_flash(query, key, value):
            query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
            dropout = settings.get("dropout", 0.0)
            return windowed_flash_attention(query, key, value, size, dropout, settings.get("scaling")), None
        mask = dense_mask(query, key, size)
    return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, mask, **settings)


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
