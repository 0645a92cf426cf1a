"""Flops."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import peft
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..options import Json, Options
from .structure import (
    attention_windows,
    base_name,
    base_of,
    find_blocks,
    has_attention,
    idle_modules,
    idle_towers,
    is_original,
)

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
        spans = (length - max(0, length - (window or length)) ** 2 / length for window in self.windows)
        return self.matmuls + self.attention * sum(spans)


def count_flops(model: Any, forward_only: bool) -> Flops | str:
    """The FLOPs of a LoRA model, or the reason why they are not known."""
    text, matmuls, idle = model.config.get_text_config(), 0.0, idle_modules(model)
    for path, module in model.named_modules():
        if module in idle:
            continue
        if type(module).__name__ == "ParamWrapper":
            return "adapters on fused expert weights have no FLOP formula here"
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim < 2 or isinstance(module, nn.Embedding):
                continue
            active = 1.0
            if "experts" in path.split("."):
                experts = getattr(text, "num_local_experts", None) or getattr(text, "num_experts", None)
                if not (isinstance(experts, int) and isinstance(getattr(text, "num_experts_per_tok", None), int)):
                    return "the config does not say how many experts are active"
                active = 0 if name.endswith("bias") else text.num_experts_per_tok / experts
            elif not (isinstance(module, (nn.Linear, Conv1D)) or re.search("Router|Gate", type(module).__name__)):
                return f"{base_name(path)}.{name} is not a matmul weight with a known cost"
            matmuls += active * weight.numel() * (2 if forward_only else 6 if weight.requires_grad else 4)
    windows, blocks = attention_windows(model), find_blocks(model)
    if (
        windows is None
        or any(getattr(text, key, None) for key in OTHER_ATTENTION)
        or not len(windows) == len(blocks) == text.num_hidden_layers
        or not all(map(has_attention, blocks))
    ):
        return "not every layer has plain causal or sliding-window attention, run once"
    heads = text.num_attention_heads
    width = heads * (getattr(text, "head_dim", None) or text.hidden_size // heads)
    return Flops(matmuls, (2 if forward_only else 6) * width, windows)


def lora_reach(model: Any) -> Json:
    """How many layers of each name have an adapter, and the weights of those without that hold 1% of the model."""
    words, idle, towers = model.get_input_embeddings().weight, idle_modules(model), idle_towers(model)
    adapted, missed, total = Counter[str](), Counter[str](), sum(weight.numel() for weight in model.parameters())
    covered = set()
    for path, module in model.named_modules():
        if isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer):
            name = getattr(module, "parameter_name", "weight")
            covered.add(getattr(module.get_base_layer(), name, None))
            adapted[short_name(f"{base_name(path)}.{name}")] += 1
    for name, weight in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if weight.ndim > 1 and not (weight.requires_grad or weight in covered or weight is words or owner in idle):
            missed[short_name(base_name(name))] += weight.numel()
    large = {name: count for name, count in missed.most_common() if count >= total / 100}
    sizes = {path: sum(weight.numel() for weight in tower.parameters()) for path, tower in towers.items()}
    return {"adapted_layers": dict(adapted), "unadapted_parameters": large, "idle_parameters": sizes}


def short_name(name: str) -> str:
    """A weight's name inside its block."""
    return re.sub(r"\.\d+\b", "", re.sub(r"^.*?\.\d+\.", "", name.removesuffix(".weight")))


def describe_model(model: Any, flops: Flops | str, options: Options) -> Json:
    named = list(model.named_parameters())
    return {
        "architecture": type(base_of(model)).__name__,
        "layers": model.config.get_text_config().num_hidden_layers,
        "parameters_base": sum(parameter.numel() for name, parameter in named if is_original(name)),
        "parameters_trainable": sum(parameter.numel() for _, parameter in named if parameter.requires_grad),
        "parameters_fp8": sum(parameter.numel() for _, parameter in named if parameter.element_size() == 1),
        "flops_per_token": None if isinstance(flops, str) else round(flops.per_token(options.seq_length)),
        **lora_reach(model),
    }
