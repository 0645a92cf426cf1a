"""Moments on the device's clock, which can be taken without waiting for it."""

from __future__ import annotations

import time
from typing import Any

import torch


def mark(device: torch.device) -> Any:
    """The moment at which the work queued so far is done. On a GPU this does not wait for it."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def seconds_between(start: Any, end: Any) -> float:
    """Between two marks. On a GPU, call it after a sync."""
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1000
