"""Profile."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from loguru import logger
from tqdm import tqdm

from .addon_loader import load_addon
from .data.batches import Data, prefetching
from .errors import InputError
from .options import Json, why_no_graph
from .output import writable_folder
from .parallel.world import World, release_memory
from .result import Report
from .steps import graphed_update, new_optimizer, train_step
from .trainer import Trainer

PROFILED_STEPS = 3  # The trace has one more before them, in which the profiler starts and the host gets ahead.


def trace_steps(trainer: Trainer, data: Data, world: World, numbers: Sequence[int]) -> dict[str, Path]:
    """Run some of the timed steps again, and write this rank's files."""
    o, on_gpu = data.options, world.device.type == "cuda"
    endings = {"trace": "json", "operators": "txt"} | ({"memory": "pickle"} if on_gpu else {})
    folder = writable_folder(o.profile, "--profile")
    files = {kind: folder / f"rank-{world.rank}.{kind}.{ending}" for kind, ending in endings.items()}
    files["trace"].unlink(missing_ok=True)  # torch only logs a failure to write it.
    trainer = replace(trainer, span=lambda name: torch.profiler.record_function(f"peftbench {name}"))
    optimizer, turns = new_optimizer(trainer, o), itertools.cycle(numbers)
    graph = graphed_update(trainer, optimizer, o) if o.cuda_graphs else None
    kinds = [torch.profiler.ProfilerActivity.CPU] + [torch.profiler.ProfilerActivity.CUDA] * on_gpu
    with prefetching(data, world) as fetch:

        def run_more(count: int) -> None:
            for number in itertools.islice(turns, count):
                train_step(trainer, optimizer, data, world, tqdm(disable=True), number, graph, fetch)
            world.synchronize()

        if on_gpu:  # Recording each allocation's stack is slow, so it has steps of its own.
            torch.cuda.memory._record_memory_history(stacks="python")
        run_more(2)
        if on_gpu:
            torch.cuda.memory._dump_snapshot(str(files["memory"]))
            torch.cuda.memory._record_memory_history(None)
        with torch.profiler.profile(activities=kinds, record_shapes=True, acc_events=True) as profiler:
            run_more(1 + PROFILED_STEPS)
    profiler.export_chrome_trace(str(files["trace"]))
    order = f"self_{'device' if on_gpu else 'cpu'}_time_total"
    files["operators"].write_text(profiler.key_averages().table(order, row_limit=-1, max_name_column_width=100))
    if not files["trace"].exists():
        raise InputError(f"torch could not write {files['trace']}. Check that the disk has room.")
    return files


def profile_run(trainer: Trainer, data: Data, world: World, report: Report) -> None:
    """After the figures are made, so that neither the profiler nor a failure here can touch them."""
    report.enter("profiling")
    release_memory()
    o, start = data.options, time.perf_counter()
    timed = [step for step in report.result["steps"] if not step["warmup"]]
    files = trace_steps(trainer, data, world, [step["step"] for step in timed])
    mine: Json = {"rank": world.rank, "files": {kind: str(path) for kind, path in files.items()}}
    traces, problem = None, None
    try:
        traces = load_addon("trace_summary", "Splitting the profile")
        mine |= traces.split(files["trace"], world.device.type == "cuda")
    except (InputError, ValueError) as error:
        problem = str(error)
    profile = report.result["profile"] = {"folder": o.profile, "steps": PROFILED_STEPS, "ranks": world.gather(mine)}
    for message in (problems := list(filter(None, world.gather(problem)))):
        report.warn("profile_not_split", message)
    if traces and not problems:
        unprofiled = statistics.mean(timed[n % len(timed)]["seconds"] for n in range(3, 3 + PROFILED_STEPS))
        waited = report.result["timing"]["data_wait_seconds"] / len(timed)
        profile |= traces.summarise(profile["ranks"], unprofiled, o, not why_no_graph(o), waited)
    if world.rank == 0 and (older := files["trace"].with_name(f"rank-{world.size}.trace.json")).exists():
        logger.warning(f"{older} and the files of higher ranks are from another run.")
    report.result["timing"]["profile_seconds"] = time.perf_counter() - start
