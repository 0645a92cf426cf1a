"""The job that the check runs: as many of the run's layers as fit in float32, and no dropout."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import nn

from ..memory import free_bytes
from ..model.build import build_meta_model
from ..model.config import layer_count, with_layers, without_dropout
from ..model.structure import find_blocks
from ..model.weights import Plan
from ..options import altered
from ..parallel.world import World
from ..result import Report

USABLE_SHARE = 0.85  # Of the free memory.


def layers_that_fit(plan: Plan, free: int) -> int:
    """How many layers the float32 reference can have, by a generous estimate."""
    options = plan.options
    model = build_meta_model(plan.config, options)
    text = plan.config.get_text_config()

    def floats(module: nn.Module) -> int:  # The three outcomes each hold a gradient.
        return sum(weight.numel() * (4 if weight.requires_grad else 1) for weight in module.parameters())

    blocks = [floats(block) for block in find_blocks(model)]
    tokens = options.mbs * options.seq_length
    scores = getattr(text, "num_attention_heads", 0) * options.seq_length
    transient = tokens * (4 * max(text.vocab_size, scores) + 64 * text.hidden_size)
    fixed = floats(model) - sum(blocks) + transient
    per_layer = max(blocks) + tokens * text.hidden_size
    fitting = (USABLE_SHARE * free / torch.float32.itemsize - fixed) // per_layer
    return int(min(max(fitting, 1), text.num_hidden_layers))


def plan_for_check(plan: Plan, world: World, report: Report) -> Plan:
    layers = layers_that_fit(plan, free_bytes(world))
    if layers < layer_count(plan.config):
        report.warn(
            "check_fewer_layers",
            f"The float32 reference does not fit, so the check covers {layers} of {layer_count(plan.config)} layers. "
            "A smaller --mbs or --seq-length leaves room for more.",
        )
    options = altered(plan.options, lora_dropout=0.0, grad_acc_steps=min(2, plan.options.grad_acc_steps))
    return replace(plan, options=options, config=without_dropout(with_layers(plan.config, layers)))


def with_at_most(layers: int | None, plan: Plan) -> Plan:
    """The plan itself, unless it has more layers."""
    if layers is None or layer_count(plan.config) <= layers:
        return plan
    return replace(plan, config=with_layers(plan.config, layers))
