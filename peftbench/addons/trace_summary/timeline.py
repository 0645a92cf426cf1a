"""Splits the steps of a torch trace by phase and by kind of work. Each split gives every moment to one part."""

import bisect
import json
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

PREFIX = "peftbench "
PHASES = ("data", "forward", "backward", "optimizer")
WORK = ("attention", "matmul", "other")  # Where they overlap, as a nested op or on two streams, the first counts.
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


def span_of(event: dict[str, Any], name: str) -> Span:
    return Span(event["ts"], event["ts"] + event["dur"], name)


def kind_of(name: str, patterns: dict[str, str]) -> str | None:
    return next((kind for pattern, kind in patterns.items() if re.search(pattern, name, re.IGNORECASE)), None)


def finished(spans: list[Span], launches: list[tuple[float, float]]) -> list[float]:
    """When each of some consecutive host spans is over, along with all the device work launched up to its end."""
    ends = [span.end for span in spans]
    done = list(ends)
    for launched, end in launches:
        if (index := bisect.bisect_left(ends, launched)) < len(done):
            done[index] = max(done[index], end)
    for index in range(1, len(done)):
        done[index] = max(done[index], done[index - 1])
    return done


def by_kind(work: list[Span], start: float, end: float) -> dict[str, float]:
    edges = [edge for span in work for edge in ((span.start, 1, span.name), (span.end, -1, span.name))]
    running, spent, before = Counter[str](), defaultdict[str, float](float), start
    for at, change, name in sorted([*edges, (end, 0, "")]):
        now = min(max(at, start), end)
        busy, talking = next((kind for kind in WORK if running[kind] > 0), None), running["communication"] > 0
        spent[busy or ("communication_exposed" if talking else "idle")] += now - before
        spent["communication_hidden"] += (now - before) * bool(busy and talking)
        running[name] += change
        before = now
    return spent


def cpu_work(events: list[Any], thread: Any) -> list[Span]:
    work = [span_of(event, "communication") for event in events if event["name"].startswith("gloo:")]
    kinds = {name: kind_of(name, CPU_OPS) for name in {event["name"] for event in events}}
    return work + [
        span_of(event, kind) for event in events if event["tid"] == thread and (kind := kinds[event["name"]])
    ]


def gpu_work(events: list[Any]) -> tuple[list[Span], list[tuple[float, float]]]:
    """The GPU's work; and for each piece, when it was launched and when it ended."""
    calls = {e["args"].get("correlation"): e["ts"] for e in events if e.get("cat") in ("cuda_runtime", "cuda_driver")}
    pieces = [event for event in events if event.get("cat") in GPU_EVENTS]
    kinds = {name: str(kind_of(name, KERNELS)) for name in {event["name"] for event in pieces}}
    work = [span_of(event, kinds[event["name"]]) for event in pieces]
    launched = [calls.get(event["args"].get("correlation")) for event in pieces]
    return work, [(at, span.end) for at, span in zip(launched, work, strict=True) if at is not None]


def split(trace: Path, on_gpu: bool) -> dict[str, Any]:
    """Seconds a step, over all the trace's steps but the first. Raises ValueError if the trace cannot tell."""
    try:
        events = json.loads(trace.read_text(errors="replace"), strict=False)["traceEvents"]
    except json.JSONDecodeError as error:
        raise ValueError(f"{trace} is not whole ({error}). Check that the disk has room.") from error
    events = [event for event in events if event.get("ph") == "X"]
    ours = [event for event in events if event.get("cat") == "user_annotation" and event["name"].startswith(PREFIX)]
    marks = sorted(span_of(event, event["name"].removeprefix(PREFIX)) for event in ours)
    steps = [mark for mark in marks if mark.name.startswith("step")]
    if len(steps) < 2:
        raise ValueError(f"{trace} has fewer than two steps. Run with no other profiler attached.")
    work, launches = gpu_work(events) if on_gpu else (cpu_work(events, ours[0]["tid"]), [])
    if on_gpu and not launches:
        raise ValueError(
            f"{trace} has no GPU kernels. Only one profiler can use CUPTI at a time: run --profile outside Nsight."
        )
    start, *_, end = finished(steps, launches)
    scale, spent = 1e-6 / (len(steps) - 1), by_kind(work, start, end)
    phases = [mark for mark in marks if mark.name in PHASES]
    taken, before = dict.fromkeys(PHASES, 0.0), start
    for phase, done in zip(phases, [*finished(phases, launches)[:-1], end], strict=True):
        taken[phase.name] += max(done - before, 0)
        before = max(before, done)
    replayed = not any(phase.name == "forward" for phase in phases)
    kinds = ("matmul", "attention", "communication_exposed", "other", "idle")
    return {
        "step_seconds": (end - start) * scale,
        "phases": None if replayed else {f"{name}_seconds": value * scale for name, value in taken.items()},
        "device": {f"{kind}_seconds": spent[kind] * scale for kind in kinds},
        "communication_hidden_seconds": spent["communication_hidden"] * scale,
    }
