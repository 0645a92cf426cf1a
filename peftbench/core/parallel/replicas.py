"""Ranks on different kinds of device, which draw different numbers from one seed."""

from __future__ import annotations

import hashlib

import torch

from ..environment import device_name
from ..result import Report
from .world import World

PROBE_DRAWS = 2**22  # A GPU deals the numbers out to its threads. Cards differ only once all of those are busy.


def draws_fingerprint(device: torch.device) -> str:
    generator = torch.Generator(device).manual_seed(0)
    draws = torch.empty(PROBE_DRAWS, device=device).normal_(generator=generator)
    return hashlib.sha256(draws.cpu().numpy().tobytes()).hexdigest()


def ranks_draw_alike(world: World, report: Report) -> bool:
    """Also warns of mixed devices. Those of one name can still differ, by their share of a card or by their torch."""
    if world.size == 1:
        return True
    names = world.gather(device_name(world.device))
    kinds = [f"{name} (first on rank {names.index(name)})" for name in dict.fromkeys(names)]
    if len(kinds) > 1:
        report.warn(
            "mixed_devices",
            f"The ranks run on {' and '.join(kinds)}. The slowest sets the pace, so the speed is no figure for any "
            "one of them. Use devices of one kind; on GPUs, CUDA_VISIBLE_DEVICES picks them.",
        )
    return len(kinds) == 1 and len(set(world.gather(draws_fingerprint(world.device)))) == 1
