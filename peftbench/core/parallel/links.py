"""Measures the links between the ranks, before the model is built."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..clock import mark, seconds_between
from ..compat.pytorch import collective_function
from ..derived import local_rank, ranks_here, shard_count
from ..flags import Json
from ..gpu_watch import nvidia_smi
from ..memory import forget_peaks
from ..options import UNSHARDED, Options, altered
from ..result import CollectiveRecord, LinkSection, Report
from .traffic import Collective, bytes_sent, count_traffic, describe_simulation
from .world import World

PROBE_SECONDS = 0.1  # A collective that would outlast this at the model's size is timed at a smaller one.
PCIE_PATHS = ("PIX", "PXB", "PHB", "NODE", "SYS")  # In the matrix of `nvidia-smi topo`.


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


def time_collective(wanted: Collective, group: Any, dtype: torch.dtype, world: World) -> CollectiveRecord:
    """Grow from 1 MiB to the wanted size, for as long as the link is quick enough."""
    function = collective_function(wanted.kind)
    size = min(wanted.size, 2**20)
    while True:
        part = torch.zeros(math.ceil(size / (wanted.ranks * dtype.itemsize)), dtype=dtype, device=world.device)
        whole = part.repeat(wanted.ranks)
        tensors = {"all_gather": (whole, part), "reduce_scatter": (part, whole), "all_reduce": (whole,)}[wanted.kind]
        seconds = max(world.gather(time_call(functools.partial(function, *tensors, group=group), world)))
        if size >= wanted.size or seconds > PROBE_SECONDS / 3:
            break
        size = min(wanted.size, size * min(64, PROBE_SECONDS / seconds))
    return {
        "ranks": wanted.ranks,
        "model_bytes": round(wanted.size),
        "probe_bytes": whole.nbytes,
        "seconds": seconds,
        "bus_bytes_per_second": Collective(wanted.kind, wanted.ranks, whole.nbytes).sent / seconds,
    }


def time_collectives(groups: list[list[Tensor]], options: Options, world: World) -> dict[str, CollectiveRecord]:
    """Each kind, at the size that carries most of its bytes."""
    strategy_with = {"all_gather": "fsdp2", "all_reduce": "ddp"}  # Where a step has none, it is timed as these use it.

    def of_kind(kind: str, job: Options) -> list[Collective]:
        return [collective for collective in count_traffic(groups, job) if collective.kind == kind]

    records = {}
    for kind in ("all_gather", "reduce_scatter", "all_reduce"):
        used = of_kind(kind, options)
        typical = used
        if not used and kind in strategy_with:
            typical = of_kind(kind, altered(options, **UNSHARDED, forward_only=False, strategy=strategy_with[kind]))
        if not typical:
            continue
        _, _, largest = max((one.sent * typical.count(one), one.size, index) for index, one in enumerate(typical))
        group = None
        if typical[largest].ranks != world.size:
            group = world.mesh(shard_count(options)).get_group("replica" if kind == "all_reduce" else "shard")
        dtype = getattr(torch, options.dtype if kind == "all_gather" else options.reduce_dtype)
        records[kind] = time_collective(typical[largest], group, dtype, world)
        records[kind]["bytes_per_step"] = bytes_sent(used)
    return records


def matmul_rate(options: Options, world: World) -> float:
    """FLOP/s of this rank's device, which shows a slow card among the others."""
    side, repeats = (4096, 32) if world.on_gpu else (256, 1)
    matrix = torch.randn(side, side, dtype=getattr(torch, options.dtype), device=world.device)
    product = torch.empty_like(matrix)

    def multiply() -> None:
        for _ in range(repeats):
            torch.mm(matrix, matrix, out=product)

    return 2 * side**3 * repeats / time_call(multiply, world)


def describe_wiring(count: int) -> Json:
    """How the first `count` GPUs of this node reach each other. What is not known is None."""
    pairs = list(itertools.permutations(range(count), 2))
    wiring: Json = {"interconnect": None, "peer_access": None}
    if not pairs:
        return wiring
    wiring["peer_access"] = all(torch.cuda.can_device_access_peer(*pair) for pair in pairs)
    listed = nvidia_smi("--query-gpu=uuid,index", "--format=csv,noheader")  # Its order is not CUDA's.
    index_of = {uuid: int(index) for uuid, index in re.findall(r"GPU-([\w-]+), (\d+)", listed)}
    rows = re.findall(r"^GPU(\d+)\s(.*)", nvidia_smi("topo", "-m"), re.MULTILINE)
    matrix = {int(index): row.split() for index, row in rows}
    names = {"NV": "NVLink"} | dict.fromkeys(PCIE_PATHS, "PCIe")
    with contextlib.suppress(LookupError):
        ours = [index_of[str(torch.cuda.get_device_properties(index).uuid)] for index in range(count)]
        paths = [re.sub(r"\d+", "", matrix[ours[one]][ours[other]]) for one, other in pairs]
        wiring["interconnect"] = " and ".join(sorted({names[path] for path in paths}))
    return wiring


def wiring_of_nodes(options: Options, world: World) -> list[Json]:
    wiring = None
    if local_rank() == 0:
        wiring = describe_wiring(ranks_here(options) if world.on_gpu else 0)
    return [node for node in world.gather(wiring) if node]


def probe_links(groups: list[list[Tensor]], options: Options, world: World) -> LinkSection:
    """Time the collectives, and price a step's traffic with them."""
    start = time.perf_counter()
    collectives = time_collectives(groups, options, world)
    rates = world.gather(matmul_rate(options, world))
    nodes = wiring_of_nodes(options, world)
    worst = min(nodes, key=lambda node: (node["peer_access"] is not False, node["interconnect"] == "NVLink"))
    return {
        "nodes": len(nodes),
        "interconnect": worst["interconnect"],
        "peer_access": worst["peer_access"],
        "collectives": collectives,
        "bytes_per_step": bytes_sent(count_traffic(groups, options)),
        "seconds_per_step": sum(one["bytes_per_step"] / one["bus_bytes_per_second"] for one in collectives.values()),
        "share_of_step": None,
        "ranks": [{"rank": rank, "matmul_flops_per_second": rate} for rank, rate in enumerate(rates)],
        "spread": None,
        "probe_seconds": time.perf_counter() - start,
    }


def study_links(groups: list[list[Tensor]], options: Options, world: World, report: Report) -> None:
    """Record what the ranks' links can do, or what a simulated rank leaves out. One rank has nothing to record."""
    if options.simulate_world_size:
        report.result["simulation"] = describe_simulation(groups, options, report)
    elif world.size > 1:
        report.enter("the link probe")
        report.result["link"] = probe_links(groups, options, world)
        forget_peaks(world.device)
