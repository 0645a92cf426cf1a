"""Steps."""

from __future__ import annotations

import contextlib
import functools
import math
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .addon_loader import load_addon
from .clock import mark, seconds_between
from .data.batches import Batch, Data
from .options import Json, Options, shard_count
from .parallel.sharding import local
from .parallel.world import World
from .signals import on_ctrl_c
from .trainer import Trainer, forward_backward, require_gradients


@dataclass(frozen=True)
class Step:
    """One rank's part of a step. On a GPU the values are not ready until the next sync."""

    slots: int
    lengths: list[int]
    loss: Tensor | float
    grad_norm: Tensor | float
    end: Any
    targets: int = 0
    data_seconds: float = 0.0


def update(trainer: Trainer, optimizer: Any, options: Options, batches: list[Batch], first: bool) -> Any:
    """The work of one step. Returns its loss and its gradient norm."""
    losses = [forward_backward(trainer, b, n == options.grad_acc_steps, options) for n, b in enumerate(batches, 1)]
    grad_norm: Tensor | float = 0.0
    if optimizer is not None:
        if first:
            require_gradients(trainer)
        with trainer.span("optimizer"), torch.no_grad():
            gradients = [local(parameter.grad) for parameter in optimizer.param_groups[0]["params"]]
            grad_norm = torch.stack(torch._foreach_norm(gradients, 2, dtype=torch.float32)).norm()
            optimizer.step()
            optimizer.zero_grad()
    return sum(losses[1:], losses[0]), grad_norm


def graphed_update(trainer: Trainer, optimizer: Any, options: Options) -> Any:
    def on_tensors(inputs: list[Any]) -> Any:
        batches = [Batch(ids, labels, mask, [], *rest) for ids, labels, mask, *rest in inputs]
        return update(trainer, optimizer, options, batches, True)

    return load_addon("cuda_graph", "--cuda-graphs").Graphed(on_tensors)


def train_step(
    trainer: Trainer, optimizer: Any, data: Data, world: World, bar: Any, step: int, graph: Any = None,
    fetch: Callable[[int], list[Batch]] | None = None,
) -> Step:  # fmt: skip
    with trainer.span(f"step {step}"):
        asked = time.perf_counter()
        with trainer.span("data"):
            batches = fetch(step) if fetch else list(data.step(step, world))
        waited = time.perf_counter() - asked
        if graph is None:
            loss, grad_norm = update(trainer, optimizer, data.options, batches, step == data.first_step)
        else:
            share = functools.partial(torch.full, (), device=world.device)
            inputs = [(b.input_ids, b.labels, b.mask, share(float(b.share)), b.packing) for b in batches]
            loss, grad_norm = graph(inputs)
    bar.update()
    slots, lengths = sum(b.input_ids.numel() for b in batches), [length for b in batches for length in b.lengths]
    return Step(slots, lengths, loss, grad_norm, mark(world.device), sum(b.targets for b in batches), waited)


def new_optimizer(trainer: Trainer, options: Options) -> Any:
    if options.forward_only:
        return None
    return torch.optim.AdamW(trainer.trainable().values(), options.lr, fused=True, capturable=options.cuda_graphs)


def run_steps(
    step_once: Callable[[int], Step], numbers: range, world: World, whole_steps: bool = False
) -> tuple[list[Step], Any, float, bool]:
    """The timed region. Returns this rank's steps, their starting mark, the wall-clock seconds, and if Ctrl-C came."""
    steps, stopped = [], False
    world.synchronize()
    wall, start = time.perf_counter(), mark(world.device)
    try:
        with interrupt_together(world, whole_steps) as poll:
            for number in numbers:
                steps.append(step_once(number))
                poll()
    except KeyboardInterrupt:
        stopped = True
    world.synchronize()
    return steps, start, time.perf_counter() - wall, stopped


@contextlib.contextmanager
def interrupt_together(world: World, whole_steps: bool = False) -> Iterator[Callable[[], None]]:
    """A rank that stopped mid-step would hang the others, so Ctrl-C is held until `poll` raises it on all of them."""
    pressed: list[bool] = []
    votes = []

    def poll() -> None:
        if world.size == 1:
            return signal.default_int_handler(signal.SIGINT, None) if pressed else None
        vote = torch.tensor([len(pressed)])
        votes.append((vote, dist.all_reduce(vote, group=world.hosts, async_op=True)))
        if len(votes) > 1:
            vote, work = votes.pop(0)  # The vote of the step before, which has long arrived.
            work.wait()
            if vote:
                raise KeyboardInterrupt

    if world.size == 1 and not whole_steps:
        yield lambda: None
        return
    with on_ctrl_c(lambda *_: pressed.append(True)):
        yield poll
        poll()
        poll()


def merge_ranks(
    steps: list[Step], start: Any, first: int, world: World, options: Options, resumed_at: int = 0
) -> list[Json]:
    """The result's steps, from every rank's. A step ends when its slowest rank does."""
    mine = [
        replace(s, loss=float(s.loss), grad_norm=float(s.grad_norm), end=seconds_between(start, s.end)) for s in steps
    ]
    merged, previous_end = [], 0.0
    for number, parts in enumerate(zip(*world.gather(mine), strict=True), first):
        end, lengths = max(part.end for part in parts), [length for part in parts for length in part.lengths]
        norms = [part.grad_norm for part in parts[: shard_count(options)]]  # Those of one replica.
        merged.append({
            "step": number,
            "warmup": number < resumed_at + options.skip_iters,
            "seconds": end - previous_end,
            "slots": sum(part.slots for part in parts),
            "tokens": sum(lengths),
            "targets": sum(part.targets for part in parts),
            "loss": sum(part.loss for part in parts),
            "grad_norm": None if options.forward_only else math.hypot(*norms),
        })  # fmt: skip
        previous_end = end
    return merged
