"""The ways to spread a job over GPUs."""

import argparse
from typing import Any

from peftbench.core.derived import job_size, shard_count
from peftbench.core.flags import Json
from peftbench.core.options import UNSHARDED, Options, altered
from peftbench.core.trainer import mixes_dtypes_in_a_group
from peftbench.core.validation import recipe_faults

MOST_GPUS = 1024


def layouts(job: Options, own: argparse.Namespace) -> list[Options]:
    """Each way to run the recipe on 1 to 1,024 GPUs."""
    hybrid_shards = job.shard_size or own.gpus_per_node
    jobs = [variant(job, 1, "auto")]
    for gpus in gpu_counts(own.gpus, own.gpus_per_node):
        jobs += [variant(job, gpus, "ddp"), variant(job, gpus, "fsdp2")]
        if hybrid_shards < gpus and gpus % hybrid_shards == 0:
            jobs.append(variant(job, gpus, "fsdp2", hybrid_shards))
    return jobs


def takes_the_recipe(layout: Options, model: Any) -> bool:
    """FSDP2 does not take every optimizer, nor every mix of dtypes."""
    return not any(recipe_faults(layout)) and not mixes_dtypes_in_a_group(model, layout)


def gpu_counts(asked: int, per_node: int) -> list[int]:
    """From two up: powers of two inside a node, powers of two of nodes, and the number asked for."""
    powers = [2**power for power in range(MOST_GPUS.bit_length())]
    counts = {asked, per_node}
    counts |= {gpus for gpus in powers if gpus < per_node}
    counts |= {nodes * per_node for nodes in powers if nodes * per_node <= MOST_GPUS}
    return sorted(counts - {1})


def variant(job: Options, gpus: int, strategy: str, shard_size: int | None = None) -> Options:
    """The job in another layout, without the flags that this one cannot take."""
    changes: Json = UNSHARDED | {"prefetch": Options.prefetch}
    if strategy == "fsdp2":
        changes = {"shard_size": shard_size, "compile_scope": "block"}
    return altered(job, **changes, devices=gpus, strategy=strategy, simulate_world_size=None)


def strategy_name(job: Options) -> str:
    if job.strategy == "auto":
        return "plain"
    if job.strategy == "fsdp2" and shard_count(job) < job_size(job):
        return "hybrid"
    return job.strategy


def family(job: Options) -> tuple[int | None, ...]:
    """Jobs of one family hold the same tensors, apart from the size of their shards."""
    accumulates = job.grad_acc_steps > 1 and not job.forward_only
    holds_partial_sums = job.method == "full" and strategy_name(job) == "hybrid"  # Those of adapters are small.
    return (
        job.strategy == "fsdp2",
        shard_count(job) > 1,
        job.no_reshard_after_forward,
        accumulates,
        holds_partial_sums,
        job.keep_attention,
        job.keep_attention_blocks,
    )
