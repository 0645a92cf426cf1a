"""The hook of --routing-skew, which acts on random weights as they are drawn."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..addon_loader import addon_errors, load_addon
from ..derived import seed_for
from ..errors import InputError
from ..options import Options
from .experts import active_experts, router_weights
from .structure import base_of


def require_skew_in_reach(model: Any, options: Options) -> None:
    """For the meta model."""
    routers = router_weights(base_of(model))
    active = active_experts(model.config.get_text_config())
    if not routers or not active:
        raise InputError(f"--routing-skew finds no router with a row for each expert in {options.model}. Drop it.")
    addon = load_addon("routing_skew", "--routing-skew")
    with addon_errors(addon.SkewError):
        for weight in routers.values():
            addon.scales_for(options.routing_skew, len(weight), active)


def with_skewed_routers(
    weights: Iterator[tuple[str, Tensor]], plain: Any, options: Options
) -> Iterator[tuple[str, Tensor]]:
    """`weights` are the named weights of `plain`, a model without adapters."""
    seeds = {name: seed_for(options.seed, f"skew {name}") for name in router_weights(plain)}
    active = active_experts(plain.config.get_text_config())
    addon = load_addon("routing_skew", "--routing-skew")
    distinct = addon.with_distinct_tokens(weights, untied_embedding_name(plain))
    return addon.skewed(distinct, seeds, active, options.routing_skew)


def untied_embedding_name(plain: Any) -> str | None:
    """None if the head shares it, since a larger one would then enlarge the logits too."""
    if getattr(plain.config.get_text_config(), "tie_word_embeddings", False):
        return None
    embedding = plain.get_input_embeddings()
    return next(f"{path}.weight" for path, module in plain.named_modules() if module is embedding)
