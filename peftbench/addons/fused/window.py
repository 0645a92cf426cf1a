"""A sliding window as a number for flash attention, where transformers' `sdpa` would build a dense mask."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import DryRun
from .compat import attention_name, set_attention_name, windowed_flash_attention

NAME = "peftbench_sdpa"


def install(config: Any) -> bool:
    """Only for a model whose blocks all hand their mask to attention as they get it."""
    if attention_name(config) != "sdpa" or not getattr(config, "sliding_window", None):
        return False
    set_attention_name(config, NAME)
    return True


def make_mask(**settings: Any) -> Tensor | int | None:
    """The window's size, if it is all that a causal mask would add. Generation needs a tensor."""
    stock = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
    size = settings.get("local_size")
    if not (size and torch.is_grad_enabled() and settings["allow_is_causal_skip"]):
        return stock(**settings)
    if settings["q_length"] != settings["kv_length"]:
        return stock(**settings)
    mask = stock(**settings | {"local_size": None})  # That argument only keeps it from returning None.
    return size if mask is None and size < settings["kv_length"] else mask


def suits_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if DryRun.active:
        return DryRun.flash_attention and query.dtype != torch.float32
    inputs = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, True, True)
    return query.is_cuda and not query.shape[3] % 8 and torch.backends.cuda.can_use_flash_attention(inputs)


def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **settings: Any) -> Any:
    if isinstance(mask, int):
        size = mask
        if suits_flash(query, key, value):
            query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
            dropout = settings.get("dropout", 0.0)
            return windowed_flash_attention(query, key, value, size, dropout, settings.get("scaling")), None
        length = query.shape[2]
        mask = query.new_ones(1, 1, length, length, dtype=torch.bool).tril_().triu_(1 - size)
    return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, mask, **settings)


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
