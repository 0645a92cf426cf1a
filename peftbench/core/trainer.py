"""From a plan to a model that can train: meta model, kernels, compilation, sharding, and only then weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from .addon_loader import find_kernels, load_addon
from .compat.transformers import calls_shared_loss
from .compile import Compiler, checkpoint_and_compile
from .data.batches import IGNORED
from .errors import InputError
from .loss import ChunkedLoss, StockLoss
from .model.build import apply_kernels, build_meta_model
from .model.packed_attention import needs_window, requiring_window
from .model.structure import base_name, base_of, find_blocks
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
    if options.strategy == "ddp" and not options.forward_only:
        return replace(trainer, root=replicate(trainer.root, options, world))
    return trainer


def assemble(model: Any, changes: list[str], options: Options, world: World) -> Trainer:
    """All that is done to a model after its kernels, and before its weights have values."""
    compiler = Compiler(options)
    checkpoint_and_compile(model, compiler, options)
    offloader = None
    if options.activation_offload:
        offloader = load_addon("activation_offload", "--activation-offload").Offloader(find_blocks(model))
    root = ChunkedLoss(model, compiler) if options.loss == "chunked" else StockLoss(model)
    if options.strategy == "fsdp2":
        shard(root, find_blocks(model), world, options)
    return Trainer(model, root, compiler, changes, offloader)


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
