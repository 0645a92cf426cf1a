"""Measure."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from tqdm import tqdm

from .clock import seconds_between
from .data.batches import Data, prefetching
from .errors import InputError
from .memory import host_peak_bytes, memory_figures, spare_bytes, take_peak, worst_memory
from .model.weights import seed_for
from .parallel.world import World
from .result import Report
from .saving import restore, save
from .steps import graphed_update, merge_ranks, new_optimizer, run_steps, train_step
from .trainer import Trainer


def measure(trainer: Trainer, data: Data, world: World, report: Report) -> InputError | None:
    """Run and record the warm-up steps and the timed steps. Saves come between stretches; a failed one is returned."""
    o, result, on_gpu = data.options, report.result, world.device.type == "cuda"
    trainer = replace(trainer, span=torch.cuda.nvtx.range) if o.nvtx else trainer
    optimizer = new_optimizer(trainer, o)
    graph = graphed_update(trainer, optimizer, o) if o.cuda_graphs else None
    if world.size > 1:
        trainer.model.register_forward_hook(lambda *_: setattr(report, "passes", report.passes + 1))
    torch.manual_seed(seed_for(o.seed, f"dropout {world.rank}" + f" from {data.first_step}" * bool(o.resume)))
    if o.resume:
        restore(trainer, optimizer, world, report)
    warm = min(data.first_step + o.skip_iters, o.max_steps)
    saves = {*range(0, o.max_steps, o.save_every or o.max_steps), o.max_steps} if o.save_dir else set()
    edges = sorted(edge for edge in {data.first_step, warm, o.max_steps, *saves} if edge >= data.first_step)
    own: Any = Counter()
    early_peaks, memories, failure = Counter[str](), [], None
    bar = tqdm(initial=data.first_step, total=o.max_steps, unit="step", disable=world.rank > 0 or None)
    with bar, prefetching(data, world) as fetch, contextlib.ExitStack() as capture:
        step_once = functools.partial(train_step, trainer, optimizer, data, world, bar, graph=graph, fetch=fetch)
        for begin, end in itertools.pairwise(edges):
            report.enter("the warm-up steps" if begin < warm else "the timed steps")
            if begin == warm:
                compilations, setup_peak = trainer.compiler.compilations(), take_peak(world.device)
                capture.enter_context(torch.cuda.profiler.profile() if o.nvtx else contextlib.nullcontext())
            steps, start, wall, stopped = run_steps(step_once, range(begin, end), world, bool(o.save_dir))
            result["steps"] += merge_ranks(steps, start, begin, world, o, data.first_step)
            if begin >= warm and steps:
                own.update(seconds=seconds_between(start, steps[-1].end), tokens=sum(sum(s.lengths) for s in steps))
                own.update(wall=wall, waited=sum(step.data_seconds for step in steps))
                memories.append(memory_figures(trainer, optimizer, on_gpu, setup_peak, graph))
                spare = spare_bytes(world)
            elif end in saves:  # The save forgets them.
                early_peaks |= Counter(setup_peak_bytes=take_peak(world.device) or 0, host_peak_bytes=host_peak_bytes())
            if steps and (end in saves or (saves and stopped)):
                failure = save(trainer, optimizer, data, begin + len(steps), world, report)
            if stopped:
                result.update(status="interrupted", error=f"Interrupted after {len(result['steps'])} steps.")
            if stopped or failure:
                break
    if memories:
        result["compile"]["recompiles_while_timed"] = max(world.gather(trainer.compiler.compilations() - compilations))
        result["timing"].update(timed_wall_seconds=own["wall"], data_wait_seconds=max(world.gather(own["waited"])))
        result["memory"] = worst_memory(world.gather(worst_memory([*memories, memories[0] | early_peaks])))
        mine = {"seconds": own["seconds"], "tokens": own["tokens"], "spare_bytes": spare}
        for rank, figures in zip(result["link"]["ranks"], world.gather(mine), strict=True) if result["link"] else ():
            rank.update(figures)
    return failure
