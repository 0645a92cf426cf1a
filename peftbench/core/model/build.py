"""Build."""

from __future__ import annotations

import argparse
import contextlib
import copy
import importlib
import importlib.util
import re
import sys
from typing import Any
from unittest.mock import patch

import peft
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..addon_loader import load_addon
from ..errors import InputError, explain_source_error, first_line
from ..options import Options
from .config import Config, model_home
from .structure import code_of, find_blocks, has_attention, idle_modules, idle_towers, is_adapter


def construct(config: Config, options: Options) -> Any:
    def build(attention: str) -> Any:
        how = {"dtype": getattr(torch, options.dtype), "trust_remote_code": options.trust_remote_code}
        auto = transformers.AutoModelForCausalLM
        return auto.from_config(copy.deepcopy(config), attn_implementation=attention, **how)

    try:
        return build(options.attn_implementation)
    except (ValueError, ImportError, KeyError) as error:
        with contextlib.suppress(ValueError, ImportError, KeyError):
            if not has_attention(model := build("eager")):
                return model
            remedy = "Use --attn-implementation eager."
            raise InputError(
                f"Cannot build {options.model} with --attn-implementation {options.attn_implementation}: "
                f"{first_line(error)}. {remedy}"
            ) from error
        raise InputError(f"Cannot build {options.model} as a causal LM: {explain_source_error(error)}") from error


def meta_model(config: Config, options: Options) -> Any:
    """The model with its adapters, on the meta device."""
    with torch.device("meta"):
        model = construct(config, options).to("meta")  # Some factories, such as torch.normal, ignore the context.
        for tower in idle_towers(model).values():
            tower.requires_grad_(False)
        if options.method != "full":
            model = add_lora(model, options)
    if options.fp8:
        try:
            load_addon("fp8", "--fp8").apply(find_blocks(model))
        except ValueError as error:
            raise InputError(f"--fp8 does not suit. {error}. Drop it.") from error
    return model.train(not options.forward_only)


def takes_no_adapter(model: Any, path: str) -> bool:
    """Whether an adapter on this linear layer would be bypassed, get no gradient, or break the model."""
    (above, _, leaf), layer = path.rpartition("."), model.get_submodule(path)
    parent = model.get_submodule(above)
    try:
        peft.tuners.tuners_utils._check_lora_target_modules_mamba(peft.LoraConfig(), model, leaf)
        if type(layer) not in (nn.Linear, Conv1D):  # Routers and grouped layers do more than multiply.
            x = layer.weight.new_empty(2, 3, layer.weight.shape[isinstance(layer, nn.Linear)])
            if layer(x).shape != (2, 3, layer.weight.numel() // x.shape[2]):
                return True
    except (ValueError, RuntimeError, AttributeError, TypeError):
        return True
    code = code_of(parent.__class__)
    reads_weight = re.search(rf"self\.{leaf}\.weight\b(?!\.(dtype|device|shape|size|is_))", code)
    bypassed = f"self.{leaf}(" not in code or hasattr(parent, "conv1d")  # A state-space kernel takes the weights.
    bypassed = bypassed or bool(re.search(rf"if self\.training\b.*:\n.*self\.{leaf}\.weight", code))
    return bool(reads_weight and bypassed) or "Indexer" in type(parent).__name__  # That only picks positions.


def import_bitsandbytes_offline() -> None:
    """peft imports it wherever it is installed, and on some CPUs 0.50 then asks the hub for an inference kernel."""
    if "bitsandbytes" not in sys.modules and all(map(importlib.util.find_spec, ("bitsandbytes", "kernels"))):
        with patch("kernels.get_kernel", return_value=argparse.Namespace(gemm_4bit_forward=None)), torch.device("cpu"):
            importlib.import_module("bitsandbytes")


def add_lora(model: Any, options: Options) -> Any:
    import_bitsandbytes_offline()
    targets: Any = options.lora_targets
    idle = idle_modules(model)
    modules = {path: module for path, module in model.named_modules() if module not in idle}
    linears = [path for path, module in modules.items() if isinstance(module, (nn.Linear, Conv1D))]
    spared = [re.escape(path) + r"(\..*)?" for path in idle_towers(model)]
    if [name.lower() for name in targets] == ["all-linear"]:
        targets = "all-linear"
        spared += [re.sub(r"\b\d+\b", r"\\d+", re.escape(path)) for path in linears if takes_no_adapter(model, path)]
    elif unmatched := [t for t in targets if not any(f".{path}".endswith(f".{t}") for path in modules)]:
        names = sorted({path.rpartition(".")[2] for path in linears})
        raise InputError(f"--lora-targets {','.join(unmatched)} matches nothing. This model has {names}.")
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=targets,
        exclude_modules="|".join(dict.fromkeys(spared)) or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        model = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
    except ValueError as error:
        whole = re.match(r"Target module (\w+)\(", str(error))
        cause = f"it has no adapter for a {whole[1]}" if whole else first_line(error)
        raise InputError(f"peft cannot adapt this model: {cause}. Name linear layers in --lora-targets.") from error
    model.peft_config["default"].base_model_name_or_path = model_home(options)
    for name, parameter in model.named_parameters():
        if is_adapter(name):
            parameter.data = parameter.data.to(getattr(torch, options.adapter_dtype))
    return model


def quantised(model: Any, options: Options) -> Any:
    """Under qlora, give the meta model 4-bit layers. `materialise` fills them, so no float copy of it ever exists."""
    if options.method == "qlora":
        load_addon("quantise", "--method qlora").convert(model)
    return model
