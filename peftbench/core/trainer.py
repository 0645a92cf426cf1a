"""Trainer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from .addon_loader import load_addon
from .compile import Compiler, checkpoint_and_compile
from .data.batches import Batch
from .errors import InputError
from .loss import IGNORED, ChunkedLoss, StockLoss
from .model.build import meta_model
from .model.kernels import apply_kernels, find_kernels
from .model.structure import base_name, base_of, code_of, find_blocks
from .model.weights import Plan, materialise
from .options import Options, job_size, shard_count
from .parallel.sharding import keeps_base, replicate, shard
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


def assemble(model: Any, changes: list[str], options: Options, world: World) -> Trainer:
    """All that is done to a model after its kernels, and before its weights have values."""
    compiler, offloader = Compiler(options), None
    checkpoint_and_compile(model, compiler, options)
    if options.activation_offload:
        offloader = load_addon("activation_offload", "--activation-offload").Offloader(find_blocks(model))
    root: Any = ChunkedLoss(model, compiler) if options.loss == "chunked" else StockLoss(model)
    if options.strategy == "fsdp2":
        shard(root, find_blocks(model), world, options)
    return Trainer(model, root, compiler, changes, offloader)


@torch.no_grad()
def require_next_token_loss(trainer: Trainer, device: torch.device) -> None:
    """For a model with a loss of its own making: the first label of a row must count for nothing."""
    ids = torch.arange(3, 5, device=device)[None]
    losses = [trainer.root(ids, torch.tensor([[first, 4]], device=device), None) for first in (3, IGNORED)]
    trainer.reshard()
    if not torch.allclose(losses[0], losses[1], rtol=1e-4):
        raise InputError("This model does not shift its labels, so its loss is not next-token loss. Choose another.")


def build_trainer(plan: Plan, world: World, nonzero_adapters: bool = False) -> Trainer:
    """From a config to a model that is ready to train. Build and use it inside `compiler_settings`."""
    options, model = plan.options, meta_model(plan.config, plan.options)
    trainer = assemble(model, apply_kernels(model, options), options, world)
    materialise(model, plan, world.device, nonzero_adapters)
    if after_load := getattr(find_kernels(options.kernels), "after_load", None):
        after_load(model)
    if options.loss == "chunked":
        ids = torch.arange(min(8, options.seq_length), device=world.device)[None]
        with torch.no_grad():
            trainer.root(ids, ids, None, probe=True)
        trainer.reshard()
    elif "self.loss_function" not in code_of(base_of(model).__class__):
        model.eval()
        require_next_token_loss(trainer, world.device)
        model.train(not options.forward_only)
    if options.strategy == "ddp" and not options.forward_only:
        return replace(trainer, root=replicate(trainer.root, options, world))
    return trainer


def forward_backward(trainer: Trainer, batch: Batch, last: bool, options: Options) -> Tensor:
    """Accumulate one micro-batch's gradients. Returns its part of the step's loss."""
    root = trainer.root
    if isinstance(root, FSDPModule):  # Holding back a full fine-tune's gradients would leave them unsharded.
        root.set_requires_gradient_sync(last or options.method == "full")
        if shard_count(options) < job_size(options):
            root.set_requires_all_reduce(last)
        if options.no_reshard_after_forward:
            root.set_reshard_after_backward(last, recurse=not keeps_base(options))
    hold_back = root.no_sync() if isinstance(root, DistributedDataParallel) and not last else contextlib.nullcontext()
    with hold_back, torch.set_grad_enabled(not options.forward_only):
        with trainer.span("forward"):
            loss = root(batch.input_ids, batch.labels, batch.mask, **batch.packing).float() * batch.share
        if not options.forward_only:
            with trainer.span("backward"):
                (loss * options.devices).backward()  # DDP and FSDP2 divide by the number of ranks.
    return loss.detach()


def require_gradients(trainer: Trainer) -> None:
    if idle := [name for name, parameter in trainer.trainable().items() if parameter.grad is None]:
        raise InputError(
            f"{len(idle)} trainable tensor(s) got no gradient, first {base_name(idle[0])}. The model does not call "
            "that layer, or --kernels cuts the graph. Choose --lora-targets among the layers that run."
        )
