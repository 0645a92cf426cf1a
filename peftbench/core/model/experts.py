"""The routed experts of a mixture, and their routers."""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from .structure import idle_modules, is_adapter


def routed_experts(model: Any) -> dict[str, nn.Module]:
    """By path, the module that holds each layer's experts. A shared expert is an ordinary MLP, and is not one."""
    idle = idle_modules(model)
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        holds_stack = "Experts" in type(module).__name__ and any(weight.ndim == 3 for weight in module.parameters())
        is_inside_found = path.startswith(tuple(f"{outer}." for outer in found))
        if (path.endswith(".experts") or holds_stack) and module not in idle and not is_inside_found:
            found[path] = module
    return found


def expert_routers(model: Any) -> dict[str, nn.Module]:
    """By path. A router stands beside the experts that it chooses from."""
    found = {}
    for parent in dict.fromkeys(path.rpartition(".")[0] for path in routed_experts(model)):
        for name, child in model.get_submodule(parent).named_children():
            if name in ("gate", "router") or re.search("Router|Gating", type(child).__name__):
                found[f"{parent}.{name}"] = child
    return found


def expert_count(experts: nn.Module) -> int | None:
    """In one of `routed_experts`. None if its weights do not tell."""
    if isinstance(experts, (nn.ModuleList, nn.ModuleDict)):
        return len(experts)
    return next((len(weight) for weight in experts.parameters() if weight.ndim == 3), None)


def expert_counts(model: Any) -> set[int | None]:
    """Those that its layers have."""
    return {expert_count(experts) for experts in routed_experts(model).values()}


def active_experts(text: Any) -> int | None:
    """How many a token goes to, by the config."""
    active = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None)
    return active if isinstance(active, int) else None


def require_enough_experts(model: Any, name: str) -> None:
    """transformers builds such a mixture, and it fails only when it runs."""
    stacks = routed_experts(model).values()
    if any(not weight.numel() for experts in stacks for weight in experts.parameters()):
        raise InputError(f"Cannot measure {name}: the number or the size of its experts is 0. Correct the config.")
    text = model.config.get_text_config()
    active = 0 if vars(text).get("num_experts_per_tok") == 0 else active_experts(text)
    counts = [count for count in map(expert_count, stacks) if count]
    if counts and active is not None and not 1 <= active <= max(counts):
        raise InputError(
            f"Cannot measure {name}: it sends a token to {active} of {max(counts)} experts. Correct the config."
        )


def router_weights(model: Any) -> dict[str, Tensor]:
    """By name, the routers' matrices that have a row for each expert."""
    counts = expert_counts(model)
    found: dict[str, Tensor] = {}
    for path, router in expert_routers(model).items():
        for name, weight in router.named_parameters(prefix=path):
            if weight.ndim == 2 and len(weight) in counts and not is_adapter(name):
                found[name] = weight
    return found
