"""The machine and the software that a result records."""

from __future__ import annotations

import contextlib
import datetime
import importlib.metadata
import platform
import re
from pathlib import Path

import torch

from .flags import Json
from .options import Options
from .parallel.world import World
from .provenance import script_hash
from .result import Report, empty_result

PACKAGES = [
    "torch", "transformers", "peft", "datasets", "lightning-thunder", "triton", "liger-kernel", "bitsandbytes",
    "cuda-bindings", "peftbench",
]  # fmt: skip


def versions() -> Json:
    found = {"python": platform.python_version(), "cuda": torch.version.cuda}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError, IndexError):
        return re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    return f"{platform.machine()} CPU"


def device_names(world: World) -> str:
    """Each kind of device among the ranks."""
    return " + ".join(sorted(set(world.gather(device_name(world.device)))))


def new_report(options: Options, quiet: bool = False) -> Report:
    environment = {
        "device_name": None,
        "world_size": options.devices,
        "cpu_threads": torch.get_num_threads(),
        "date": datetime.datetime.now(datetime.timezone.utc).date().isoformat(),
        "versions": versions(),
        "script_sha256": script_hash(),
    }
    return Report(empty_result(options, environment), quiet=quiet)
