"""Links."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..clock import mark, seconds_between
from ..model.structure import find_blocks
from ..options import UNSHARDED, Json, Options, altered, job_size, local_rank, ranks_here, shard_count
from .sharding import DDP_BUCKET_BYTES, keeps_base
from .world import World

PROBE_SECONDS = 0.1  # A collective that would outlast this at the model's size is timed at a smaller one.

LINK_BOUND_SHARE = 0.5


@dataclass(frozen=True)
class Collective:
    kind: str  # all_gather, reduce_scatter or all_reduce.
    ranks: int
    size: float  # The bytes of the whole, unsharded buffer.
    count: int = 1  # In a step.

    @property
    def sent(self) -> float:
        """The bytes that each rank sends, and receives, around a ring."""
        return self.count * self.size * (self.ranks - 1) / self.ranks * (2 if self.kind == "all_reduce" else 1)


def weight_groups(model: Any) -> list[list[Tensor]]:
    """The weights outside the blocks, then those of each block."""
    blocks = [list(block.parameters()) for block in find_blocks(model)]
    in_blocks = set(itertools.chain(*blocks))
    return [[parameter for parameter in model.parameters() if parameter not in in_blocks], *blocks]


def padded_bytes(weights: list[Tensor], shards: int, width: int | None = None) -> int:
    """Their whole size, with rows added until the shards are equal. `width` is that of an element, if not their own."""
    return sum((len(w) + -len(w) % shards) * math.prod(w.shape[1:]) * (width or w.element_size()) for w in weights)


def count_traffic(groups: list[list[Tensor]], o: Options) -> list[Collective]:
    """The collectives of a step after the first."""
    shards, passes, train = shard_count(o), o.grad_acc_steps, not o.forward_only
    replicas, width, found = job_size(o) // shards, getattr(torch, o.reduce_dtype).itemsize, []
    if o.strategy != "fsdp2" or keeps_base(o):
        groups = [[weight for group in groups for weight in group if weight.requires_grad]]
    for index, group in enumerate(groups):
        weights = padded_bytes(group, shards)
        gradients = padded_bytes([weight for weight in group if weight.requires_grad], shards, width) * train
        # A block is gathered for each forward and each backward pass. The rest stay until a backward pass ends.
        gathers = train if o.no_reshard_after_forward else passes * (train + (index > 0))
        buckets = max(1, math.ceil(gradients / DDP_BUCKET_BYTES)) if o.strategy == "ddp" else 1
        found += [
            Collective("all_gather", shards, weights, int(gathers)),
            Collective("reduce_scatter", shards, gradients, passes if o.method == "full" else 1),
            Collective("all_reduce", replicas, gradients / shards / buckets, buckets),
        ]
    return [collective for collective in found if collective.sent]


def bytes_sent(traffic: list[Collective]) -> int:
    return round(sum(collective.sent for collective in traffic))


def time_call(function: Callable[[], Any], world: World) -> float:
    """The median of three calls after a first one, which all ranks start together."""
    function()
    world.synchronize()
    marks = [mark(world.device)]
    for _ in range(3):
        function()
        marks.append(mark(world.device))
    world.synchronize()
    return statistics.median(itertools.starmap(seconds_between, itertools.pairwise(marks)))


def time_collective(wanted: Collective, group: Any, dtype: torch.dtype, world: World) -> Json:
    """Grow from 1 MiB to the wanted size, for as long as the link is quick enough."""
    kind, unit, size = wanted.kind, wanted.ranks * dtype.itemsize, min(wanted.size, 2**20)
    older_name = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}.get(kind, kind)
    function = getattr(dist, f"{kind}_single", None) or getattr(dist, older_name)  # torch 2.13 renamed two.
    while True:
        part = torch.zeros(math.ceil(size / unit), dtype=dtype, device=world.device)
        whole = part.repeat(wanted.ranks)
        tensors = {"all_gather": (whole, part), "reduce_scatter": (part, whole), "all_reduce": (whole,)}[kind]
        seconds = max(world.gather(time_call(functools.partial(function, *tensors, group=group), world)))
        if size >= wanted.size or seconds > PROBE_SECONDS / 3:
            break
        size = min(wanted.size, size * min(64, PROBE_SECONDS / seconds))
    rate = Collective(kind, wanted.ranks, whole.nbytes).sent / seconds
    sizes = {"model_bytes": round(wanted.size), "probe_bytes": whole.nbytes}
    return {"ranks": wanted.ranks, **sizes, "seconds": seconds, "bus_bytes_per_second": rate}


def nvidia_smi(*arguments: str) -> str:
    """Its output, or nothing if it does not run."""
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def describe_wiring(count: int) -> Json:
    """How the first `count` GPUs of this node reach each other. What is not known is None."""
    pairs = list(itertools.permutations(range(count), 2))
    found: Json = {"interconnect": None, "peer_access": None}
    if pairs:
        found["peer_access"] = all(torch.cuda.can_device_access_peer(*pair) for pair in pairs)
        listed = nvidia_smi("--query-gpu=uuid,index", "--format=csv,noheader")  # Its order is not CUDA's.
        numbers = {uuid: int(index) for uuid, index in re.findall(r"GPU-([\w-]+), (\d+)", listed)}
        matrix = {int(n): row.split() for n, row in re.findall(r"^GPU(\d+)\s(.*)", nvidia_smi("topo", "-m"), re.M)}
        with contextlib.suppress(LookupError):
            ours = [numbers[str(torch.cuda.get_device_properties(index).uuid)] for index in range(count)]
            paths = [re.sub(r"\d+", "", matrix[ours[one]][ours[other]]) for one, other in pairs]
            names = {"NV": "NVLink"} | dict.fromkeys(["PIX", "PXB", "PHB", "NODE", "SYS"], "PCIe")
            found["interconnect"] = " and ".join(sorted({names[path] for path in paths}))
    return found


def probe_links(groups: list[list[Tensor]], options: Options, world: World) -> Json:
    """Time each kind of collective at the size that carries most of its bytes, and price a step's traffic with it."""
    start, on_gpu, traffic = time.perf_counter(), world.device.type == "cuda", count_traffic(groups, options)
    plain = altered(options, **UNSHARDED, forward_only=False)
    spare = {"all_gather": "fsdp2", "all_reduce": "ddp"}  # Where a step has none, it is timed as these would use it.
    collectives = {}
    for kind in ("all_gather", "reduce_scatter", "all_reduce"):
        used = like = [one for one in traffic if one.kind == kind]
        if not used and kind in spare:
            like = [one for one in count_traffic(groups, altered(plain, strategy=spare[kind])) if one.kind == kind]
        if like:
            main = max(set(like), key=lambda one: (one.sent * like.count(one), one.size))
            axis = "replica" if kind == "all_reduce" else "shard"
            group = None if main.ranks == world.size else world.mesh(shard_count(options)).get_group(axis)
            dtype = getattr(torch, options.dtype if kind == "all_gather" else options.reduce_dtype)
            collectives[kind] = time_collective(main, group, dtype, world) | {"bytes_per_step": bytes_sent(used)}
    side, repeats = (4096, 32) if on_gpu else (256, 1)
    matrix = torch.randn(side, side, dtype=getattr(torch, options.dtype), device=world.device)
    multiply = functools.partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix))
    rates = world.gather(2 * side**3 * repeats / time_call(lambda: [multiply() for _ in range(repeats)], world))
    leads_node = local_rank() == 0
    nodes = [n for n in world.gather(leads_node and describe_wiring(ranks_here(options) * on_gpu)) if n]
    return {
        "nodes": len(nodes),
        **min(nodes, key=lambda node: (node["peer_access"] is not False, node["interconnect"] == "NVLink")),
        "collectives": collectives,
        "bytes_per_step": bytes_sent(traffic),
        "seconds_per_step": sum(one["bytes_per_step"] / one["bus_bytes_per_second"] for one in collectives.values()),
        "share_of_step": None,
        "ranks": [{"rank": rank, "matmul_flops_per_second": rate} for rank, rate in enumerate(rates)],
        "spread": None,
        "probe_seconds": time.perf_counter() - start,
    }
