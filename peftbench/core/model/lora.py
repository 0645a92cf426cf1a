"""LoRA adapters: where they go, and their first values."""

from __future__ import annotations

import math
import re
from typing import Any

import peft
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..compat.peft import import_bitsandbytes_offline, without_pattern_warnings
from ..derived import seed_for
from ..errors import InputError, first_line
from ..options import Options
from .config import model_home
from .structure import is_adapter
from .targets import Targets, find_targets


def lora_config(model: Any, targets: Targets, options: Options) -> Any:
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,  # type: ignore[arg-type]
        lora_dropout=options.lora_dropout,
        target_modules=targets.modules,
        target_parameters=targets.parameters or None,
        exclude_modules="|".join(dict.fromkeys(targets.spared)) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )


def why_peft_refused(error: ValueError) -> str:
    """With the remedy."""
    cause = first_line(error).rstrip(".")
    if unknown_module := re.match(r"Target module (\w+)\(", cause):
        return f"it has no adapter for a {unknown_module[1]}. Name linear layers in --lora-targets."
    if "lora_dropout" in cause:
        return "its adapters on fused experts have no dropout. Drop --lora-dropout, or use --lora-targets dense-linear."
    if "are fused" in cause:
        return f"{cause}. Name both in --lora-targets, or use the target `experts`."
    return f"{cause}. Name linear layers in --lora-targets."


def require_adapted(base: Any, paths: list[str]) -> None:
    """peft 0.21 takes a dense layer that is named like an expert's projection for the fused experts."""
    for path in paths:
        if not isinstance(base.get_submodule(path), peft.tuners.lora.LoraLayer):
            raise InputError(
                f"peft {peft.__version__} takes {path} for the fused experts, and puts no adapter on it. "
                "Install peft 0.22, or name other layers in --lora-targets."
            )


def add_lora(model: Any, options: Options) -> Any:
    import_bitsandbytes_offline()
    targets = find_targets(model, options.lora_targets)
    try:
        with without_pattern_warnings():
            model = peft.get_peft_model(model, lora_config(model, targets, options), autocast_adapter_dtype=False)
    except ValueError as error:
        raise InputError(f"peft cannot adapt this model: {why_peft_refused(error)}") from error
    require_adapted(model.get_base_model(), targets.promised)
    model.peft_config["default"].base_model_name_or_path = model_home(options)
    for name, parameter in model.named_parameters():
        if is_adapter(name):
            parameter.data = parameter.data.to(getattr(torch, options.adapter_dtype))
    return model


def adapter_weight(name: str, like: Tensor, seed: int, nonzero: bool, device: torch.device | None = None) -> Tensor:
    """peft's initial values. `nonzero` also fills the half that starts at zero and hides the other's gradient."""
    whole = torch.zeros(like.shape, device=device or like.device)
    generator = torch.Generator(whole.device).manual_seed(seed_for(seed, name))
    if ".lora_A" in name:
        return nn.init.kaiming_uniform_(whole, a=math.sqrt(5), generator=generator)
    if ".lora_embedding_B" in name:
        return whole.normal_(generator=generator)
    return whole.normal_(std=0.02, generator=generator) if nonzero else whole
