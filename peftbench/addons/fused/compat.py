"""What the fused kernels read off torch and transformers under private names."""

from typing import Any

import torch
from torch import Tensor


def has_hooks(module: Any) -> bool:
    """torch 2.10 to 2.14 have no public way to ask."""
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    # transformers leaves idle hooks behind once it has been asked for hidden states.
    homes = [getattr(hook, "__module__", "") for hook in module._forward_hooks.values()]
    return any(home != "transformers.utils.output_capturing" for home in homes)


def children_of(module: Any) -> dict[str, Any]:
    """This and the next are read in every pass, and torch's public iterators take many times as long."""
    return module._modules


def parameters_of(module: Any) -> dict[str, Any]:
    """Its own, with None for one that is declared and absent."""
    return module._parameters


def attention_name(config: Any) -> str:
    return config._attn_implementation


def set_attention_name(config: Any, name: str) -> None:
    """transformers' public setter takes a whole model, and only names that it has checked."""
    config._attn_implementation = name


def windowed_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, window: int, dropout: float, scale: float | None
) -> Tensor:
    """Causal. Tensors are rows x length x heads x head size. torch's public SDPA takes no window."""
    length = query.shape[1]
    return torch.ops.aten._flash_attention_forward(
        query, key, value, None, None, length, length, dropout, True, False,
        scale=scale, window_size_left=window - 1, window_size_right=0,
    )[0]  # fmt: skip
