"""Structure."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from typing import Any

import peft
import transformers
from torch import nn

from ..errors import InputError
from ..result import Report


def has_attention(module: nn.Module) -> bool:
    return any(re.search("Attention|MLA$", type(part).__name__) for part in module.modules())


def idle_towers(model: Any) -> dict[str, nn.Module]:
    """The parts of a multimodal model that text does not train: those beside its decoder, and models inside it."""
    base, found = base_of(model), {}
    text = base.config.get_text_config()
    others = [part for key in base.config.sub_configs if (part := getattr(base.config, key, None)) and part is not text]
    if text is base.config and not others:
        return {}
    decoder = base if text is base.config else base.get_decoder()
    used = {decoder, base.get_input_embeddings(), base.get_output_embeddings()}

    def is_other(module: nn.Module) -> bool:
        return isinstance(module, transformers.PreTrainedModel) and any(module.config is part for part in others)

    def search(module: nn.Module, path: str, inside: bool) -> None:
        for name, child in module.named_children():
            if not used.isdisjoint(child.modules()):
                search(child, f"{path}{name}.", inside or child is decoder)
            elif list(child.parameters()) and (not inside or any(map(is_other, child.modules()))):
                found[path + name] = child

    search(base, "", base is decoder)
    return found


def idle_modules(model: Any) -> set[nn.Module]:
    return {module for tower in idle_towers(model).values() for module in tower.modules()}


@functools.cache
def code_of(kind: type) -> str:
    """The source of a module's methods, less torch's and those that initialise."""
    found = ""
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        if "init" not in name and not function.__module__.startswith("torch."):
            with contextlib.suppress(OSError):
                found += inspect.getsource(function)
    return found


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def is_original(name: str) -> bool:
    """Whether the model had this tensor before LoRA and --fp8."""
    return not is_adapter(name) and not name.endswith(".weight_scale")


def base_name(name: str) -> str:
    """A tensor's name in the model without peft."""
    return name.removeprefix("base_model.model.").replace(".base_layer", "")


def base_of(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def find_blocks(model: Any) -> list[nn.Module]:
    """The repeated layers: the unit of checkpointing, compilation, sharding and initialisation."""
    base = base_of(model)
    layers, whole = base.config.get_text_config().num_hidden_layers, base._no_split_modules or ()
    idle = idle_modules(model)

    def search(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, nn.ModuleList) and (
            len(module) == layers or any(type(m).__name__ in whole for m in module)
        ):
            return list(module)
        return [block for child in module.children() if child not in idle for block in search(child)]

    if not (blocks := search(base)):
        raise InputError(
            f"{type(base).__name__} has no list of repeated layers to shard or compile. Try another model."
        )
    return blocks


def attention_windows(model: Any) -> list[int | None] | None:
    """Each layer's sliding window, if the config gives every layer plain or sliding attention."""
    text = model.config.get_text_config()
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    windows = {"full_attention": None, "sliding_attention": getattr(text, "sliding_window", None)}
    return None if set(kinds) - set(windows) else [windows[kind] for kind in kinds]


def check_length(model: Any, length: int, report: Report) -> None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(limit, int) or not 0 < limit < length:
        return
    words = model.get_input_embeddings().weight
    modules = set(model.modules()) - idle_modules(model)
    tables = [m.weight for m in modules if isinstance(m, nn.Embedding) and m.weight is not words]
    tables += [buffer for buffer in model.buffers() if buffer.ndim > 1]
    if any(limit <= len(table) <= limit + 2 for table in tables):  # Some tables begin with two spare rows.
        raise InputError(
            f"--seq-length {length} is beyond this model's table of {limit} positions. Use {limit} or less."
        )
    report.warn(
        "beyond_trained_length",
        f"--seq-length {length} is beyond the {limit} positions that this model was made for. Speed and memory hold; "
        f"for a loss that means something, use {limit} or less.",
    )
