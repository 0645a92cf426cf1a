"""Warmup."""

from __future__ import annotations

import itertools
import time
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from loguru import logger
from torch import Tensor, nn

from .data.batches import Data
from .errors import CompileError, InputError, first_line
from .model.structure import base_of, find_blocks
from .options import KERNEL_ADDONS, Json, rows_per_step
from .parallel.world import World
from .trainer import Trainer, forward_backward, require_gradients


def require_separate_documents(trainer: Trainer, data: Data, world: World) -> None:
    """The second document of a row must start as it would alone, and send no gradient at all to the first."""
    model, text, seen = trainer.model, trainer.model.config.get_text_config(), list[Tensor]()
    size = max(2, min(4, data.options.seq_length // 2))
    first, second = (np.arange(start, start + size) % data.vocabulary for start in (3, 11))
    probe = replace(data, widths=[2 * size])
    packed, alone = (probe.collate([row], size, world.device) for row in ([~first, second], [second]))

    def keep(_block: nn.Module, inputs: Any, named: Json) -> None:
        seen.append(inputs[0] if inputs else named["hidden_states"])
        seen[-1].requires_grad_().retain_grad()

    hook = find_blocks(model)[0].register_forward_pre_hook(keep, with_kwargs=True, prepend=True)
    routers = patch.object(text, "output_router_logits", False, create=True)  # Their loss joins all tokens.
    with hook, routers, torch.enable_grad():
        model.eval()
        try:
            trainer.root(packed.input_ids, packed.labels, packed.mask, **packed.packing).backward()
        except ValueError as error:
            raise InputError(f"This model cannot run packed rows: {first_line(error)}. Drop --packing.") from error
        with torch.no_grad():
            trainer.root(alone.input_ids, alone.labels, alone.mask)
    trainer.reshard()  # The gradients are on the shards.
    model.train(not data.options.forward_only).zero_grad()
    beside, apart = seen[0][0], seen[-1][0]
    if seen[0].grad is None or seen[0].grad[0, :size].any():
        raise InputError(
            f"{type(base_of(model)).__name__} lets a document see the one before it, as recurrent and convolution "
            "layers do, and attention that ignores position ids. Use --var-seq-length instead of --packing."
        )
    if not torch.allclose(beside[size:], apart[:size], rtol=0.01, atol=1e-5):
        raise InputError("This model's positions do not start anew with each document. Drop --packing.")


def compile_ahead(trainer: Trainer, data: Data, world: World) -> float:
    """Compile for every width that the run will meet. Returns the seconds by which first passes outlast repeats."""
    options, compiler, seconds = data.options, trainer.compiler, 0.0
    if options.packing:
        require_separate_documents(trainer, data, world)
    if options.jit_backend == "eager" and options.kernels not in KERNEL_ADDONS and not options.fp8:  # These use Triton.
        return seconds
    compiler.active, progress = True, []

    def note_progress(*_: Any) -> None:
        progress.append(len(compiler.thunder_entries()) if compiler.settings else compiler.dynamo_graphs)

    for width, sign in itertools.product(reversed(data.widths), (1, -1)):
        batch = data.rehearsal(width, world.device)
        world.synchronize()
        start = time.perf_counter()
        try:
            with trainer.model.register_forward_hook(note_progress):  # Before a chunked loss adds graphs of its own.
                forward_backward(trainer, batch, True, options)
        except torch._dynamo.exc.FailOnRecompileLimitHit as error:
            raise CompileError(
                f"dynamo reached its recompile limit after {compiler.dynamo_graphs} graphs, so some blocks would run "
                "in eager. TORCH_LOGS=recompiles shows how they differ. Try --compile-scope model."
            ) from error
        world.synchronize()
        seconds += sign * (time.perf_counter() - start)
        if options.jit_backend != "eager" and not progress[0]:
            raise CompileError(
                f"--jit-backend {options.jit_backend} compiled nothing, so this run would be eager under another name. "
                "Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE; TORCH_LOGS=graph_breaks shows other causes."
            )
        if not options.forward_only:
            require_gradients(trainer)
        trainer.model.zero_grad()
    return max(seconds, 0.0)


def warm_lengths(trainer: Trainer, data: Data, world: World) -> float:
    """One pass at each unpadded length that the timed steps will meet. Returns the seconds taken.

    cuDNN builds an attention plan for every new length, which can take longer than the step.
    """
    o, start = data.options, time.perf_counter()
    rows = data.rows(data.first_step, o.max_steps - data.first_step)[o.skip_iters * rows_per_step(o) :]
    firsts = rows[world.rank * o.mbs :: world.size * o.mbs]
    widths = sorted({max(map(data.length, range(first, first + o.mbs))) for first in firsts}, reverse=True)
    passes = max(world.gather(len(widths)))  # A pass may communicate, so every rank makes as many.
    logger.info(f"Warming up {passes} length(s)")
    for width in itertools.islice(itertools.cycle(widths), passes):
        forward_backward(trainer, data.rehearsal(width, world.device), True, o)
        if not o.forward_only:
            require_gradients(trainer)
        trainer.model.zero_grad()
    world.synchronize()
    return time.perf_counter() - start
