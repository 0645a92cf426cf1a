"""Environment."""

from __future__ import annotations

import contextlib
import platform
import re
from pathlib import Path

import torch

from .options import Json, Options, repeat_command
from .provenance import script_hash, versions
from .result import Report


def new_report(options: Options) -> Report:
    def unknown(keys: str) -> Json:
        return dict.fromkeys(keys.split())

    environment = {"device_name": None, "world_size": options.devices, "cpu_threads": torch.get_num_threads()}
    environment |= {"versions": versions(), "script_sha256": script_hash()}
    return Report(
        {
            "schema_version": 1,
            "status": "ok",
            "error": None,
            "failed_rank": None,
            "command": repeat_command(options),
            "config": vars(options),
            "environment": environment,
            "model": unknown("parameters_base parameters_trainable flops_per_token"),
            "data": None,
            "steps": [],
            "throughput": unknown("tokens_per_second_per_gpu ci95_low ci95_high tokens_per_second_total mfu"),
            "memory": unknown("peak_allocated_bytes peak_reserved_bytes host_peak_bytes") | {"by_component": {}},
            "compile": unknown("seconds graphs recompiles_while_timed") | {"executors": [], "fallbacks": []},
            "timing": unknown("setup_seconds timed_wall_seconds"),
            "check": None,
            "link": None,
            "simulation": None,
            "profile": None,
            "resumed_from": None,
            "saved": [],
            "warnings": [],
        }
    )


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError, IndexError):
        return re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    return f"{platform.machine()} CPU"
