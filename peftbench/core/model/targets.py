"""From --lora-targets to the modules and parameters that peft is asked to adapt."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ..compat.peft import fused_name, takes_no_adapter
from ..errors import InputError
from .experts import expert_routers, routed_experts
from .structure import idle_modules, idle_towers, in_block


@dataclass
class Targets:
    """In the terms of peft's config."""

    modules: str | list[str]
    parameters: list[str] = field(default_factory=list)
    spared: list[str] = field(default_factory=list)  # Patterns of the modules to leave out.
    promised: list[str] = field(default_factory=list)  # Paths of layers that must come out with an adapter.


def paths_named(name: str, paths: list[str]) -> list[str]:
    """peft takes a name for the end of a path."""
    return [path for path in paths if f".{path}".endswith(f".{name}")]


def layers_to_spare(model: Any, linears: list[str]) -> list[str]:
    """Patterns for the layers that all-linear must leave out, in whichever block they are."""
    unfit = [re.escape(path) for path in linears if takes_no_adapter(model, path)]
    return [re.sub(r"\b\d+\b", r"\\d+", path) for path in unfit]


class Adaptable:
    """The paths in a model that a target can name. Idle towers have none."""

    def __init__(self, model: Any) -> None:
        idle = idle_modules(model)
        modules = {path: module for path, module in model.named_modules() if module not in idle}
        self.model = model
        self.modules = list(modules)
        self.linears = [path for path, module in modules.items() if isinstance(module, (nn.Linear, Conv1D))]
        self.experts = tuple(f"{path}." for path in routed_experts(model))  # Prefixes.
        self.weights = []
        self.stacks = []  # The fused experts' weights.
        for path, module in modules.items():
            for name, weight in module.named_parameters(prefix=path, recurse=False):
                if weight.ndim in (2, 3):
                    self.weights.append(name)
                if weight.ndim == 3 and name.startswith(self.experts):
                    self.stacks.append(name)

    def dense_linears(self) -> list[str]:
        routed = (*self.experts, *(f"{path}." for path in expert_routers(self.model)))
        head = self.model.get_output_embeddings()
        dense = [path for path in self.linears if not f"{path}.".startswith(routed)]
        inner = [path for path in dense if self.model.get_submodule(path) is not head]
        return [path for path in inner if not takes_no_adapter(self.model, path)]

    def expert_linears(self) -> list[str]:
        """Those of a model that keeps each expert as a module."""
        return [path for path in self.linears if path.startswith(self.experts)]

    def fused_weights(self, name: str) -> list[str]:
        """Those that peft adapts for the name that a layer had before transformers fused the experts."""
        fused = fused_name(self.model, name)
        return paths_named(fused, self.weights) if fused else []

    def require_matches(self, names: list[str]) -> None:
        paths = self.modules + self.weights
        unmatched = [name for name in names if not paths_named(name, paths) and not self.fused_weights(name)]
        if not unmatched:
            return
        known = sorted({path.rpartition(".")[2] for path in self.linears})
        hint = " For its experts, give the target `experts`." if self.stacks else ""
        raise InputError(f"--lora-targets {','.join(unmatched)} matches nothing. This model has {known}.{hint}")


def find_targets(model: Any, names: list[str]) -> Targets:
    """Raises InputError for a name that would adapt nothing."""
    adaptable = Adaptable(model)
    spared = [re.escape(path) + r"(\..*)?" for path in idle_towers(model)]
    if [name.lower() for name in names] == ["all-linear"]:
        return Targets("all-linear", spared=spared + layers_to_spare(model, adaptable.linears))
    groups = {name.lower() for name in names} & {"dense-linear", "experts"}
    names = [name for name in names if name.lower() not in groups]
    adaptable.require_matches(names)
    modules = []
    parameters: list[str] = []
    promised = adaptable.dense_linears() if "dense-linear" in groups else []
    if "experts" in groups:
        if not adaptable.stacks and not adaptable.expert_linears():
            raise InputError(
                "--lora-targets experts matches nothing: this model has no routed experts that peft can adapt. Drop it."
            )
        parameters += map(in_block, adaptable.stacks)
        promised += adaptable.expert_linears()
    for name in names:
        layers = paths_named(name, adaptable.modules)
        fused = adaptable.fused_weights(name)
        if "experts" in groups and set(fused) & set(adaptable.stacks):
            promised += layers  # By the name alone, peft would also take the experts, and double their rank.
        elif layers or fused:
            modules.append(name)
        else:
            parameters.append(name)
    modules += map(in_block, promised)
    return Targets(sorted(set(modules)), sorted(set(parameters)), spared, promised)
