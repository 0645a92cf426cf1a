"""Model FLOPs of a token, for MFU."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .structure import attention_windows, base_name, find_blocks, has_attention, idle_modules

# Config keys of layers whose cost the formula does not describe. Their attention is latent, local, chunked, sparse,
# differential, across to images, or uneven in its heads; or they run more than once, or on several streams.
OTHER_ATTENTION = (
    "kv_lora_rank", "window_size", "attention_chunk_size", "attention_window", "index_topk", "num_random_blocks",
    "lambda_std_dev", "cross_attention_layers", "num_attention_heads_per_layer", "n_recurrent_loops",
    "altup_num_inputs",
)  # fmt: skip


@dataclass(frozen=True)
class Flops:
    """Model FLOPs of a token. Recomputation is not counted."""

    matmuls: float
    attention: int  # For one layer and one position of context.
    windows: list[int | None]  # For each layer.

    def per_token(self, length: int) -> float:
        beyond_windows = (max(0, length - (window or length)) for window in self.windows)
        spans = (length - beyond**2 / length for beyond in beyond_windows)
        return self.matmuls + self.attention * sum(spans)


def flops_per_weight(weight: Tensor, forward_only: bool) -> int:
    """Two for each product that the weight takes part in: the output, the input's gradient and its own gradient."""
    if forward_only:
        return 2
    return 6 if weight.requires_grad else 4


def active_expert_share(text: Any) -> float | None:
    experts = getattr(text, "num_local_experts", None) or getattr(text, "num_experts", None)
    active = getattr(text, "num_experts_per_tok", None)
    return active / experts if isinstance(experts, int) and isinstance(active, int) else None


def matmul_flops(model: Any, forward_only: bool) -> float | str:
    """Those of the products with weights, or the reason why they are not known."""
    idle = idle_modules(model)
    total = 0.0
    for path, module in model.named_modules():
        if module in idle or isinstance(module, nn.Embedding):
            continue
        kind = type(module).__name__
        if kind == "ParamWrapper":
            return "adapters on fused expert weights have no FLOP formula here"
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim < 2:
                continue
            share = 1.0
            if "experts" in path.split("."):
                active = active_expert_share(model.config.get_text_config())
                if active is None:
                    return "the config does not say how many experts are active"
                share = 0 if name.endswith("bias") else active
            elif not (isinstance(module, (nn.Linear, Conv1D)) or re.search("Router|Gate", kind)):
                return f"{base_name(path)}.{name} is not a matmul weight with a known cost"
            total += share * weight.numel() * flops_per_weight(weight, forward_only)
    return total


def count_flops(model: Any, forward_only: bool) -> Flops | str:
    """The FLOPs of a float model, or the reason why they are not known."""
    matmuls = matmul_flops(model, forward_only)
    if isinstance(matmuls, str):
        return matmuls
    text = model.config.get_text_config()
    windows = attention_windows(model)
    blocks = find_blocks(model)
    if (
        windows is None
        or any(getattr(text, key, None) for key in OTHER_ATTENTION)
        or not len(windows) == len(blocks) == text.num_hidden_layers
        or not all(map(has_attention, blocks))
    ):
        return "not every layer has plain causal or sliding-window attention, run once"
    heads = text.num_attention_heads
    head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
    return Flops(matmuls, (2 if forward_only else 6) * heads * head_size, windows)
