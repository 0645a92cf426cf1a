"""Splits the steps of a torch trace by phase and by kind of work. Each split gives every moment to one part."""

import bisect
import itertools
import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

PREFIX = "peftbench "
PHASES = ("data", "forward", "backward", "optimizer")
WORK = ("attention", "matmul", "other")  # Where they overlap, as a nested op or on two streams, the first counts.
DEVICE_PARTS = ("matmul", "attention", "communication_exposed", "other", "idle")
LAUNCH_EVENTS = ("cuda_runtime", "cuda_driver")
GPU_EVENTS = ("kernel", "gpu_memcpy", "gpu_memset")
# A CUDA graph's kernels have no ops, so names must do. The first match counts.
KERNELS = {
    r"^nccl": "communication",
    r"^triton_(poi|red|per|for)_": "other",  # Inductor's names list the ops around them, matmuls too.
    r"flash|fmha|sdpa|attention|attn|compute_dot_do_o|convert_dq": "attention",
    r"nvjet|gemm|gemv|cutlass|xmma|cublas|^triton_tem_|matmul": "matmul",
    r"": "other",
}
CPU_OPS = {
    r"^aten::_scaled_dot_product_|^peftbench::varlen": "attention",
    r"^aten::(mm|bmm|addmm_?|baddbmm_?|mv|_scaled_mm|_grouped_mm)$|^(mkldnn|mkl|onednn)::.*linear": "matmul",
    r"^aten::|^## Call CompiledFxGraph": "other",
}


class Span(NamedTuple):
    """In the trace's microseconds."""

    start: float
    end: float
    name: str


Launch = tuple[float, float]  # When the host launched a piece of the GPU's work, and when that work ended.


def span_of(event: dict[str, Any], name: str) -> Span:
    return Span(event["ts"], event["ts"] + event["dur"], name)


def kind_of(name: str, patterns: dict[str, str]) -> str | None:
    for pattern, kind in patterns.items():
        if re.search(pattern, name, re.IGNORECASE):
            return kind
    return None


def finished(spans: list[Span], launches: list[Launch]) -> list[float]:
    """When each of some consecutive host spans is over, along with all the device work launched up to its end."""
    host_ends = [span.end for span in spans]
    done = list(host_ends)
    for launched, end in launches:
        index = bisect.bisect_left(host_ends, launched)
        if index < len(done):
            done[index] = max(done[index], end)
    return list(itertools.accumulate(done, max))


def parts_at(running: Counter[str]) -> list[str]:
    """The parts that a moment counts for, from how many spans of each kind are open."""
    communicating = running["communication"] > 0
    for kind in WORK:
        if running[kind] > 0:
            return [kind, "communication_hidden"] if communicating else [kind]
    return ["communication_exposed"] if communicating else ["idle"]


def by_kind(work: list[Span], start: float, end: float) -> dict[str, float]:
    """The microseconds of each part between `start` and `end`. Hidden communication overlaps the other parts."""
    edges = [(end, 0, "")]  # Each is a time, the change in the number of open spans, and their kind.
    for span in work:
        edges.append((span.start, 1, span.name))
        edges.append((span.end, -1, span.name))
    running: Counter[str] = Counter()
    spent: defaultdict[str, float] = defaultdict(float)
    before = start
    for time, change, kind in sorted(edges):
        now = min(max(time, start), end)
        for part in parts_at(running):
            spent[part] += now - before
        running[kind] += change
        before = now
    return spent


def by_phase(phases: list[Span], launches: list[Launch], start: float, end: float) -> dict[str, float]:
    """The microseconds of each phase between `start` and `end`. One lasts until the work that it launched is done."""
    ends = [*finished(phases, launches)[:-1], end]
    spent = dict.fromkeys(PHASES, 0.0)
    before = start
    for phase, done in zip(phases, ends, strict=True):
        spent[phase.name] += max(done - before, 0)
        before = max(before, done)
    return spent


def cpu_work(events: list[Any], thread: Any) -> list[Span]:
    """The ops of the thread that runs the steps, and the collectives of any thread."""
    work = [span_of(event, "communication") for event in events if event["name"].startswith("gloo:")]
    kinds = {name: kind_of(name, CPU_OPS) for name in {event["name"] for event in events}}
    for event in events:
        kind = kinds[event["name"]]
        if kind and event["tid"] == thread:
            work.append(span_of(event, kind))
    return work


def gpu_work(events: list[Any]) -> tuple[list[Span], list[Launch]]:
    """The GPU's work, and the launches of as much of it as the trace ties to one."""
    calls = [event for event in events if event.get("cat") in LAUNCH_EVENTS]
    launch_times = {call["args"].get("correlation"): call["ts"] for call in calls}
    gpu_events = [event for event in events if event.get("cat") in GPU_EVENTS]
    kinds = {name: str(kind_of(name, KERNELS)) for name in {event["name"] for event in gpu_events}}
    work = []
    launches = []
    for event in gpu_events:
        span = span_of(event, kinds[event["name"]])
        work.append(span)
        launched = launch_times.get(event["args"].get("correlation"))
        if launched is not None:
            launches.append((launched, span.end))
    return work, launches


def read_events(trace: Path) -> list[Any]:
    """Those that have a duration."""
    try:
        events = json.loads(trace.read_text(errors="replace"), strict=False)["traceEvents"]
    except json.JSONDecodeError as error:
        raise ValueError(f"{trace} is not whole ({error}). Check that the disk has room.") from error
    return [event for event in events if event.get("ph") == "X"]


def split(trace: Path, on_gpu: bool) -> dict[str, Any]:
    """Seconds a step, over all the trace's steps but the first. Raises ValueError if the trace cannot tell."""
    events = read_events(trace)
    ours = [event for event in events if event.get("cat") == "user_annotation" and event["name"].startswith(PREFIX)]
    marks = sorted(span_of(event, event["name"].removeprefix(PREFIX)) for event in ours)
    steps = [mark for mark in marks if mark.name.startswith("step")]
    phases = [mark for mark in marks if mark.name in PHASES]
    if len(steps) < 2:
        raise ValueError(f"{trace} has fewer than two steps. Run with no other profiler attached.")

    if on_gpu:
        work, launches = gpu_work(events)
        if not launches:
            raise ValueError(
                f"{trace} has no GPU kernels. Only one profiler can use CUPTI at a time: run --profile outside Nsight."
            )
    else:
        work = cpu_work(events, ours[0]["tid"])
        launches = []

    start, *_, end = finished(steps, launches)
    to_seconds_a_step = 1e-6 / (len(steps) - 1)
    kind_times = by_kind(work, start, end)
    phase_times = by_phase(phases, launches, start, end)
    phase_seconds = {f"{name}_seconds": time * to_seconds_a_step for name, time in phase_times.items()}
    replayed = not any(phase.name == "forward" for phase in phases)  # A CUDA graph's replay is one launch.
    return {
        "step_seconds": (end - start) * to_seconds_a_step,
        "phases": None if replayed else phase_seconds,
        "device": {f"{part}_seconds": kind_times[part] * to_seconds_a_step for part in DEVICE_PARTS},
        "communication_hidden_seconds": kind_times["communication_hidden"] * to_seconds_a_step,
    }
