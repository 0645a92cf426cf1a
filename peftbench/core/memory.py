"""Memory."""

from __future__ import annotations

import contextlib
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from .options import Json
from .parallel.sharding import local
from .parallel.world import World, free_host_bytes, release_memory
from .trainer import Trainer


def tensor_bytes(tensors: Any) -> int:
    return sum(local(tensor).nbytes for tensor in tensors)


def host_peak_bytes() -> int:
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def take_peak(device: torch.device) -> int | None:
    """The GPU's peak allocation so far. Its peaks then start afresh."""
    if device.type != "cuda":
        return None
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def forget_peaks(device: torch.device, release: bool = True) -> None:
    if release:
        release_memory()
    take_peak(device)
    with contextlib.suppress(OSError):  # Only Linux can forget the host's peak.
        Path("/proc/self/clear_refs").write_text("5")


def spare_bytes(world: World) -> int:
    """By how much this rank's peak could grow."""
    if world.device.type != "cuda":
        return free_host_bytes()
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.max_memory_allocated()


def memory_figures(trainer: Trainer, optimizer: Any, on_gpu: bool, setup_peak: int | None, graph: Any = None) -> Json:
    def on_device(tensors: Any) -> int:
        return tensor_bytes(tensor for tensor in tensors if local(tensor).is_cuda or not on_gpu)

    sharded = isinstance(trainer.root, FSDPModule)
    gathered = [p for p in trainer.model.parameters() if sharded and not isinstance(p, DTensor)]  # Between steps.
    gathered_bytes = tensor_bytes(gathered)
    trainer.reshard()
    states = [] if optimizer is None else [value for state in optimizer.state.values() for value in state.values()]
    parts = {
        "weights_bytes": on_device([*trainer.model.parameters(), *trainer.model.buffers()]) + gathered_bytes,
        "gradients_bytes": 0 if optimizer is None else on_device(trainer.trainable().values()),
        "optimizer_bytes": on_device(states),
    }
    peak = torch.cuda.max_memory_allocated() if on_gpu else None
    if graph is not None:
        peak, setup_peak = max(peak or 0, graph.peak_bytes), max(setup_peak or 0, graph.peak_before_bytes)
    return {
        "peak_allocated_bytes": peak,
        "peak_reserved_bytes": torch.cuda.max_memory_reserved() if on_gpu else None,
        "setup_peak_bytes": setup_peak,
        "host_peak_bytes": host_peak_bytes(),
        "offloaded_bytes": trainer.offloader and trainer.offloader.most_bytes,
        "by_component": {**parts, "activations_bytes": None if peak is None else peak - sum(parts.values())},
    }


def worst_memory(ranks: list[Json]) -> Json:
    """Each peak from the rank where it is highest, and the split from the rank that allocated most."""
    worst = max(ranks, key=lambda rank: rank["peak_allocated_bytes"] or 0)
    return worst | {key: max(rank[key] for rank in ranks) for key, value in worst.items() if isinstance(value, int)}
