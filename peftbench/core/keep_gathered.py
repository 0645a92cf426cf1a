"""--keep-gathered auto: how many blocks the spare memory holds, from a step with none."""

from __future__ import annotations

from dataclasses import replace

from loguru import logger

from .command_line import repeat_command
from .data.batches import Batch, Data
from .derived import shard_count
from .environment import new_report
from .memory import forget_peaks, free_bytes, gap_bytes, release_memory, spare_bytes
from .model.quantisation import keeps_own_codes
from .options import altered
from .parallel.shards import most_blocks_kept, tensor_bytes
from .parallel.world import World
from .prepare import Job, ready_trainer
from .result import Report
from .steps import new_optimizer, update
from .text import size_text

USED_SHARE = 0.8  # Of the spare memory. The rest is for a CUDA graph's own pool and for rows unlike the trial's,
RESERVE_BYTES = 2 * 2**30  # as this is for NCCL and for saving.
DRAWN_GROUPS = 8  # Random weights are drawn a group at a time, whole and in floats, also where 4 bits are kept.


def needs_real_weights(job: Job, world: World) -> bool:
    """Reading a checkpoint takes long, so the trial draws its weights wherever that is sure to work."""
    options = job.plan.options
    if not options.load_weights:
        return False
    sizes = [tensor_bytes(group) for group in job.weight_groups]
    has_room_to_draw = sum(sizes) / shard_count(options) + DRAWN_GROUPS * max(sizes) <= free_bytes(world)
    return keeps_own_codes(job.plan.config, options) or options.trust_remote_code or not has_room_to_draw


def largest_batch(data: Data, world: World) -> Batch:
    """As wide as any of the run's. Where a model gets a mask, padding makes that dense, so it has some too."""
    widest = data.options.seq_length if data.packs else max(data.widths or data.lengths)
    pads = min(data.lengths) < widest and (data.widths or data.options.mbs > 1)
    filled = widest - 1 if data.masked and pads and not data.packs else widest
    return replace(data, widths=[widest]).warmup_batch(filled, world.device)


def spare_after_a_step(job: Job, world: World) -> int:
    """On the rank that has least."""
    loads = needs_real_weights(job, world)
    passes = min(2, job.plan.options.grad_acc_steps)  # Each micro-batch after the second holds what the second does.
    options = altered(job.plan.options, keep_gathered=None, load_weights=loads, cuda_graphs=False)
    options.grad_acc_steps = passes
    sharded = replace(job, plan=replace(job.plan, options=options, checkpoint=job.plan.checkpoint if loads else None))
    with ready_trainer(sharded, world, new_report(options, quiet=True)) as trainer:
        optimizer = new_optimizer(trainer, options)
        batches = [largest_batch(job.data, world)] * passes
        release_memory()  # What the allocator holds from here on is the steps' own.
        for _ in range(2):  # The second has the optimizer's state beside its activations.
            update(trainer, optimizer, options, batches, first=True)
        return max(0, min(world.gather(spare_bytes(world) - gap_bytes(world))))


def keep_what_fits(job: Job, world: World, report: Report) -> None:
    """Put the number into the job's options, and into the command that repeats the run."""
    report.enter("the step that --keep-gathered auto measures")
    options = job.plan.options
    spare = spare_after_a_step(job, world)
    forget_peaks(world.device)
    room = USED_SHARE * spare - RESERVE_BYTES
    options.keep_gathered = most_blocks_kept(job.weight_groups, options, room)
    report.result["command"] = repeat_command(altered(options, resume=report.result["resumed_from"]))
    blocks = len(job.weight_groups) - 1
    logger.info(f"With {size_text(spare)} to spare, {options.keep_gathered} of {blocks} blocks stay gathered.")
