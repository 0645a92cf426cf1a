"""Free memory, peaks, and whether the weights can fit at all."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import sys
from pathlib import Path
from typing import cast

import psutil
import torch
from torch import Tensor

from .derived import shard_count
from .errors import InputError
from .flags import Json
from .options import Options
from .parallel.shards import padded_bytes, tensor_bytes
from .parallel.world import World
from .result import MemorySection
from .text import size_text

GAP_SHARE = 0.05  # Of a peak: what the allocator is taken to need beside it, at least.
RANK_BYTES = 2**28  # A process has at least that much of its own, once it has imported the libraries.


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def free_host_bytes() -> int:
    """This rank's share of its node's free memory."""
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def free_bytes(world: World) -> int:
    """On the device of the rank that has least."""
    release_memory()
    world.synchronize()
    free = torch.cuda.mem_get_info(world.device)[0] if world.on_gpu else free_host_bytes()
    return min(world.gather(free))


def spare_bytes(world: World) -> int:
    """By how much this rank's peak could grow."""
    if not world.on_gpu:
        return free_host_bytes()
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.max_memory_allocated()


def gap_bytes(world: World) -> int:
    """What the allocator holds beyond this rank's peak. A CUDA graph's pool cannot give that back."""
    if not world.on_gpu:
        return 0
    peak = torch.cuda.max_memory_allocated()
    return max(torch.cuda.memory_reserved() - peak, round(GAP_SHARE * peak))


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


def worst_memory(ranks: list[MemorySection]) -> MemorySection:
    """Each peak from the rank where it is highest, and the split from the rank that allocated most."""
    sections = cast(list[Json], ranks)
    worst = max(sections, key=lambda section: section["peak_allocated_bytes"] or 0)
    peaks = [key for key, value in worst.items() if isinstance(value, int)]
    return cast(MemorySection, worst | {key: max(section[key] for section in sections) for key in peaks})


def offloaded_bytes(weights: list[Tensor], shards: int) -> int:
    """A rank's host memory under --cpu-offload."""
    total = 0
    for weight in weights:
        size = padded_bytes([weight], shards) // shards
        pinned = 2 ** (size - 1).bit_length()  # torch rounds each pinned tensor up to a power of two.
        total += pinned
        if weight.requires_grad:
            total += pinned + 2 * size  # Its gradient, and Adam's two moments.
    return total


def require_room_for_ranks(ranks: int) -> None:
    """Before they are started on this machine's CPUs."""
    free = free_host_bytes()
    if ranks > 1 and ranks * RANK_BYTES > free:
        raise InputError(
            f"--devices {ranks} starts as many processes, each of over {size_text(RANK_BYTES)}, and {size_text(free)} "
            "are free. Use fewer, or --simulate-world-size."
        )


def require_room(weights: list[Tensor], options: Options, world: World, kept_bytes: int = 0) -> None:
    whole = tensor_bytes(weights)
    offloaded = options.cpu_offload and world.on_gpu
    needed = 0 if offloaded else whole // shard_count(options) + kept_bytes
    if options.no_reshard_after_forward:
        needed += whole
    free = free_bytes(world)
    if needed > free:
        raise MemoryError(f"the weights take {size_text(needed)} a rank, and {size_text(free)} are free")
    if offloaded:
        needed = offloaded_bytes(weights, shard_count(options))
        free = min(world.gather(free_host_bytes()))
        if needed > free:
            raise MemoryError(f"--cpu-offload takes {size_text(needed)} a rank, and the host has {size_text(free)}")
