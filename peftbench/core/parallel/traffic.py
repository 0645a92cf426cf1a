"""The collectives of a step, counted from the weights' shapes. A test holds this to what FSDP2 and DDP send."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..derived import averages_after_backward, job_size, keeps_base, shard_count
from ..options import Options
from ..result import Report, SimulationSection
from ..text import size_text
from .averaging import SLICE_BYTES
from .sharding import DDP_BUCKET_BYTES
from .shards import kept_whole, padded_bytes


@dataclass(frozen=True)
class Collective:
    kind: str  # all_gather, reduce_scatter or all_reduce.
    ranks: int
    size: float  # The bytes of the whole, unsharded buffer.
    count: int = 1  # In a step.

    @property
    def sent(self) -> float:
        """The bytes that each rank sends, and receives, around a ring."""
        laps = 2 if self.kind == "all_reduce" else 1
        return self.count * self.size * (self.ranks - 1) / self.ranks * laps


def gathers_per_step(options: Options, is_block: bool) -> int:
    """A block is gathered for each forward and each backward pass. The rest stay until a backward pass ends."""
    backward_passes = 0 if options.forward_only else 1
    if options.no_reshard_after_forward:
        return backward_passes
    return options.grad_acc_steps * (backward_passes + (1 if is_block else 0))


def count_traffic(groups: list[list[Tensor]], o: Options) -> list[Collective]:
    """The collectives of a step after the first. `groups` are those of `weight_groups`."""
    shards = shard_count(o)
    replicas = job_size(o) // shards
    gradient_width = getattr(torch, o.reduce_dtype).itemsize
    bucket_bytes = SLICE_BYTES if averages_after_backward(o) else DDP_BUCKET_BYTES
    kept = kept_whole(groups, o)
    groups = [[weight for weight in group if weight not in kept] for group in groups]
    if o.strategy != "fsdp2" or keeps_base(o):  # Only the trainable weights move, as one group.
        groups = [[weight for group in groups for weight in group if weight.requires_grad]]
    traffic = []
    for index, group in enumerate(groups):
        trainable = [weight for weight in group if weight.requires_grad]
        gradients = 0 if o.forward_only else padded_bytes(trainable, shards, gradient_width)
        buckets = max(1, math.ceil(gradients / bucket_bytes)) if o.strategy == "ddp" else 1
        traffic += [
            Collective("all_gather", shards, padded_bytes(group, shards), gathers_per_step(o, is_block=index > 0)),
            Collective("reduce_scatter", shards, gradients, o.grad_acc_steps if o.method == "full" else 1),
            Collective("all_reduce", replicas, gradients / shards / buckets, buckets),
        ]
    return [collective for collective in traffic if collective.sent]


def bytes_sent(traffic: list[Collective]) -> int:
    return round(sum(collective.sent for collective in traffic))


def describe_simulation(groups: list[list[Tensor]], options: Options, report: Report) -> SimulationSection:
    ranks = job_size(options)
    sent = bytes_sent(count_traffic(groups, options))
    report.warn(
        "simulated",
        f"This is one simulated rank of {ranks}. Communication ({size_text(sent)} a step) and NCCL's own memory are "
        "left out; a local copy stands in. The loss means nothing. `peftbench plan` estimates what a link allows.",
    )
    return {"world_size": ranks, "bytes_per_step": sent, "communication_included": False, "loss_meaningful": False}
