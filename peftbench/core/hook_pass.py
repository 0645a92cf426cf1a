"""A forward pass for the sake of hooks on the model, outside the steps."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from .data.batches import Batch
from .trainer import Trainer


@torch.no_grad()
def pass_for_hooks(trainer: Trainer, batch: Batch, chunked: bool) -> None:
    """In eager, and without the logits."""
    compiler = trainer.compiler
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, compiler, "active", compiler.active)
        compiler.active = False  # A hook would make it compile again.
        labels: Tensor | None = batch.labels
        if not chunked:  # A kernel's own loss may hold all the logits where there are no gradients.
            head = trainer.model.get_output_embeddings()
            stack.enter_context(head.register_forward_pre_hook(lambda _head, inputs: inputs[0][..., :1, :]))
            labels = None
        trainer.root(batch.input_ids, labels, None, **batch.packing)
    trainer.reshard()
