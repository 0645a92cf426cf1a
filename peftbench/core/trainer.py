"""From a plan to a model that can train: meta model, kernels, compilation, sharding, and only then weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from .addon_loader import addons_in_use, find_kernels, load_addon
from .compat.transformers import calls_shared_loss
from .compile import Compiler, checkpoint_and_compile
from .data.batches import IGNORED
from .derived import averages_after_backward, keeps_base, under_autocast
from .errors import InputError
from .loss import ChunkedLoss, StockLoss
from .model.build import apply_kernels, build_meta_model
from .model.lora import start_from_base_weights
from .model.packed_attention import needs_window, requiring_window
from .model.structure import base_name, base_of, find_blocks, weight_groups
from .model.weights import Plan, materialise
from .options import Options
from .parallel.sharding import replicate, shard
from .parallel.world import World


@dataclass(frozen=True)
class Trainer:
    model: Any
    root: Any  # Takes a batch's tensors and returns its mean loss.
    compiler: Compiler
    kernel_changes: list[str]
    offloader: Any = None
    span: Callable[[str], Any] = contextlib.nullcontext  # Marks a step or a phase for a profiler.
    update_rule: Any = None  # Clips, schedules and scales the loss, if the job does any of these.

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def reshard(self) -> None:
        for module in self.root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def build_trainer(plan: Plan, world: World, nonzero_adapters: bool = False) -> Trainer:
    """Build and use it inside `compiler_settings`, as `ready_trainer` does."""
    options = plan.options
    model = build_meta_model(plan.config, options)
    has_own_loss = not calls_shared_loss(base_of(model))
    trainer = assemble(model, apply_kernels(model, options), options, world)
    materialise(model, plan, world.device, nonzero_adapters)
    start_from_base_weights(trainer.root, options)
    if after_load := getattr(find_kernels(options.kernels), "after_load", None):
        after_load(model)
    if options.loss == "chunked":
        calibrate_chunked_loss(trainer, options, world.device)
    elif has_own_loss:
        model.eval()
        require_next_token_loss(trainer, world.device)
        model.train(not options.forward_only)
    if needs_window(model, options):
        require_window(trainer, options, world.device)
    if options.strategy == "ddp" and not (options.forward_only or averages_after_backward(options)):
        return replace(trainer, root=replicate(trainer.root, options, world))
    return trainer


def autocast_for(options: Options, device: torch.device) -> torch.autocast:
    """It keeps no cast weight, since a CUDA graph must redo the casts."""
    return torch.autocast(device.type, getattr(torch, options.dtype), cache_enabled=False)


def assemble(model: Any, changes: list[str], options: Options, world: World) -> Trainer:
    """All that is done to a model after its kernels, and before its weights have values."""
    compiler = Compiler(options)
    checkpoint_and_compile(model, compiler, options)
    offloader = None
    if options.activation_offload:
        offloader = load_addon("activation_offload", "--activation-offload").Offloader(find_blocks(model))
    root = ChunkedLoss(model, compiler) if options.loss == "chunked" else StockLoss(model)
    if under_autocast(options):
        vars(root)["forward"] = autocast_for(options, world.device)(root.forward)
    if mixes_dtypes_in_a_group(model, options):
        raise InputError(
            f"FSDP2 cannot train --modules-to-save in {options.dtype} in one group with adapters in "
            f"{options.adapter_dtype}. Drop --adapter-dtype, or use --strategy ddp."
        )
    if options.strategy == "fsdp2":
        shard(root, find_blocks(model), world, options)
    return Trainer(model, root, compiler, changes, offloader, update_rule=update_rule_for(options, world))


def update_rule_for(options: Options, world: World) -> Any:
    flag = addons_in_use(options).get("update")
    if flag is None or options.forward_only:
        return None
    return load_addon("update", flag).UpdateRule(options, world.device)


def mixes_dtypes_in_a_group(model: Any, options: Options) -> bool:
    """The gradients of one of FSDP2's groups share a buffer. Only --modules-to-save can differ from the adapters."""
    if options.strategy != "fsdp2" or not options.modules_to_save:
        return False
    groups = [list(model.parameters())] if keeps_base(options) else weight_groups(model)
    return any(len({weight.dtype for weight in group if weight.requires_grad}) > 1 for group in groups)


@torch.no_grad()
def calibrate_chunked_loss(trainer: Trainer, options: Options, device: torch.device) -> None:
    ids = torch.arange(min(8, options.seq_length), device=device)[None]
    trainer.root(ids, ids, None, probe=True)
    trainer.reshard()


@torch.no_grad()
def require_next_token_loss(trainer: Trainer, device: torch.device) -> None:
    """For a model with a loss of its own making: the first label of a row must count for nothing."""
    ids = torch.tensor([[3, 4]], device=device)
    with_first = trainer.root(ids, ids.clone(), None)
    without_first = trainer.root(ids, torch.tensor([[IGNORED, 4]], device=device), None)
    trainer.reshard()
    if not torch.allclose(with_first, without_first, rtol=1e-4):
        raise InputError("This model does not shift its labels, so its loss is not next-token loss. Choose another.")


@torch.no_grad()
def require_window(trainer: Trainer, options: Options, device: torch.device) -> None:
    ids = torch.tensor([[3, 4]], device=device)
    with requiring_window(trainer.model, options):
        trainer.root(ids, ids.clone(), None)
    trainer.reshard()


def require_gradients(trainer: Trainer) -> None:
    idle = [name for name, parameter in trainer.trainable().items() if parameter.grad is None]
    if idle:
        raise InputError(
            f"{len(idle)} trainable tensor(s) got no gradient, first {base_name(idle[0])}. The model does not call "
            "that layer, or --kernels cuts the graph. Choose --lora-targets among the layers that run."
        )
