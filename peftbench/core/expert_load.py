"""How unevenly the routers of a mixture spread their tokens, from one pass before the steps."""

from __future__ import annotations

import contextlib
import functools
import statistics
from typing import Any

import numpy as np
from torch import Tensor, nn

from .data.batches import Batch, Data
from .hook_pass import pass_for_hooks
from .model.experts import active_experts, expert_count, expert_counts, expert_routers, routed_experts
from .parallel.world import World
from .result import ExpertLoadSection, Report
from .trainer import Trainer

COLLAPSED_SHARE = 0.75  # Of the tokens, at one expert.


def routing_choices(trainer: Trainer, batch: Batch, chunked: bool) -> dict[str, Tensor]:
    """The experts that each token goes to, by the path of the module that holds them and their router.

    A kernel may call only the router, and some routers return only logits. So both modules are watched.
    """
    choices: dict[str, Tensor] = {}

    def watch(parent: str, _module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        for value in (*inputs, *(output if isinstance(output, tuple) else ())):
            if isinstance(value, Tensor) and value.ndim == 2 and not value.is_floating_point():
                choices[parent] = value

    with contextlib.ExitStack() as stack:
        for path, module in (expert_routers(trainer.model) | routed_experts(trainer.model)).items():
            hook = functools.partial(watch, path.rpartition(".")[0])
            stack.enter_context(module.register_forward_hook(hook))
        pass_for_hooks(trainer, batch, chunked)
    return choices


def measure_expert_load(trainer: Trainer, data: Data, world: World) -> ExpertLoadSection | None:
    """On the first micro-batch, and for each layer on its worst rank. None if no module shows a choice of experts."""
    counts = {path.rpartition(".")[0]: expert_count(module) for path, module in routed_experts(trainer.model).items()}
    if not counts:
        return None
    loads = []
    batch = next(data.step(data.first_step, world))
    for parent, chosen in routing_choices(trainer, batch, data.options.loss == "chunked").items():
        if experts := counts[parent]:
            tokens = chosen.flatten().bincount(minlength=experts)[:experts].float()
            loads.append(float(tokens.max() / tokens.mean()))
    by_layer = np.max(world.gather(loads), axis=0).tolist()
    if not by_layer:
        return None
    return {"median": statistics.median(by_layer), "worst": max(by_layer), "by_layer": by_layer}


def record_expert_load(trainer: Trainer, data: Data, world: World, report: Report) -> None:
    load = measure_expert_load(trainer, data, world)
    report.result["expert_load"] = load
    active = active_experts(trainer.model.config.get_text_config())
    if load is None or not active or data.options.load_weights:
        return
    experts = max(count or 0 for count in expert_counts(trainer.model))
    share = load["median"] * active / experts
    if share > COLLAPSED_SHARE and experts >= 4 * active:  # With fewer, chance alone comes close.
        report.warn(
            "routing_collapsed",
            f"Random weights send {share:.0%} of the tokens to one expert in the median layer, so few experts work and "
            "the speed may be flattered. Give --routing-skew, such as 1 for an even load, or --load-weights.",
        )
