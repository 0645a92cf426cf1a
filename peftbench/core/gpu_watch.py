"""Gpu watch."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator

import torch

from .parallel.links import nvidia_smi
from .parallel.world import World
from .result import Report

# nvidia-smi's bits for a clock held down by a fault. The power cap is absent: it is normal under full load.
THROTTLE_BITS = {0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "the power brake"}


@contextlib.contextmanager
def watch_gpu(world: World, foreign_bytes: int, report: Report) -> Iterator[None]:
    """Sample this rank's GPU through nvidia-smi while the block runs, and warn if it was shared or throttled."""
    if world.device.type != "cuda":
        yield
        return
    uuid, name = torch.cuda.get_device_properties(world.device).uuid, f"the GPU of rank {world.rank}"
    card = [f"--id=GPU-{uuid}", "--format=csv,noheader,nounits"]
    processes = re.findall(r"^\d+$", nvidia_smi(*card, "--query-compute-apps=pid"), re.MULTILINE)
    query = shlex.join(["nvidia-smi", *card, "--query-gpu=clocks_throttle_reasons.active", "--loop-ms=500"])
    script = f"trap '' INT; {query} & read line; kill $!; wait"  # It ends with its input, even if this rank is killed.
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(script, shell=True, stdin=subprocess.PIPE, stdout=log, stderr=log):
            deadline = time.monotonic() + 2  # Keep its start-up out of the steps.
            while not os.fstat(log.fileno()).st_size and time.monotonic() < deadline:
                time.sleep(0.02)
            yield
        log.seek(0)
        samples = [int(text, 16) for text in re.findall(r"^0x[0-9a-fA-F]+$", log.read(), re.MULTILINE)]
    found = {}
    if len(processes) > 1 or foreign_bytes > 2 * 2**30:  # A container may hide the processes, but not their memory.
        found["gpu_shared"] = f"Another process uses {name}, which slows it. Pick a free one with CUDA_VISIBLE_DEVICES."
    if reasons := sorted({text for bit, text in THROTTLE_BITS.items() if any(bit & sample for sample in samples)}):
        found["gpu_throttled"] = f"Throttling ({', '.join(reasons)}) slowed {name}. Check its cooling and power supply."
    if not samples:
        found["gpu_unwatched"] = "nvidia-smi gave no reading, so throttling would go unseen. Check that it runs."
    for code, message in itertools.chain(*world.gather(list(found.items()))):
        report.warn(code, message)
