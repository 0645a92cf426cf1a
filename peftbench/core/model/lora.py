"""LoRA adapters: where they go, and their first values."""

from __future__ import annotations

import math
import re
from typing import Any

import peft
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..compat.peft import import_bitsandbytes_offline, takes_no_adapter
from ..derived import seed_for
from ..errors import InputError, first_line
from ..options import Options
from .config import model_home
from .structure import idle_modules, idle_towers, is_adapter


def layers_to_spare(model: Any, linears: list[str]) -> list[str]:
    """Patterns for the layers that all-linear must leave out, in whichever block they are."""
    unfit = [re.escape(path) for path in linears if takes_no_adapter(model, path)]
    return [re.sub(r"\b\d+\b", r"\\d+", path) for path in unfit]


def lora_config(model: Any, options: Options) -> Any:
    idle = idle_modules(model)
    modules = {path: module for path, module in model.named_modules() if module not in idle}
    linears = [path for path, module in modules.items() if isinstance(module, (nn.Linear, Conv1D))]
    spared = [re.escape(path) + r"(\..*)?" for path in idle_towers(model)]
    targets: str | list[str] = options.lora_targets
    if [name.lower() for name in targets] == ["all-linear"]:
        targets = "all-linear"
        spared += layers_to_spare(model, linears)
    else:
        unmatched = [name for name in targets if not any(f".{path}".endswith(f".{name}") for path in modules)]
        if unmatched:
            names = sorted({path.rpartition(".")[2] for path in linears})
            raise InputError(f"--lora-targets {','.join(unmatched)} matches nothing. This model has {names}.")
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,  # type: ignore[arg-type]
        lora_dropout=options.lora_dropout,
        target_modules=targets,
        exclude_modules="|".join(dict.fromkeys(spared)) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )


def add_lora(model: Any, options: Options) -> Any:
    import_bitsandbytes_offline()
    config = lora_config(model, options)
    try:
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    except ValueError as error:
        unknown_module = re.match(r"Target module (\w+)\(", str(error))
        cause = f"it has no adapter for a {unknown_module[1]}" if unknown_module else first_line(error)
        raise InputError(f"peft cannot adapt this model: {cause}. Name linear layers in --lora-targets.") from error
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
