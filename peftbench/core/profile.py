"""--profile: a few more steps under torch's profiler, after the figures are made."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from loguru import logger

from .addon_loader import load_addon
from .compat.pytorch import recording_allocations
from .data.batches import Data, prefetching
from .derived import why_no_graph
from .errors import InputError
from .flags import Json
from .memory import release_memory
from .options import Options
from .output import writable_folder
from .parallel.world import World
from .result import Report, StepRecord, timed_steps
from .signals import STOP
from .steps import Loop
from .trainer import Trainer

PROFILED_STEPS = 3  # The trace has one more before them, in which the profiler starts and the host gets ahead.
UNTRACED_STEPS = 2  # Before the trace. Recording each allocation's stack is slow, so it has these to itself.


@contextlib.contextmanager
def writing_profile(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "The figures are whole. Make room, or choose another folder."
        raise InputError(f"Cannot write to --profile {folder}: {error.strerror}. {remedy}") from error


def export_trace(profiler: torch.profiler.profile, file: Path) -> None:
    """Raises OSError. torch only leaves no file or the start of one, so a write after its own must tell."""
    draft = file.with_name(f"{file.name}.tmp")  # Where torch writes first.
    profiler.export_chrome_trace(str(file))
    try:
        with (file if file.exists() else draft).open("ab") as written:
            size = written.tell()
            written.write(bytes(2**16))
            written.flush()
            written.truncate(size)
        if not file.exists():
            raise OSError(errno.EIO, f"torch wrote no {file.name}")
    except OSError:
        for unfinished in filter(Path.is_file, (draft, file)):
            os.truncate(unfinished, 0)  # --output may need the room, and torch still has the file open.
            unfinished.unlink()
        raise


def trace_steps(trainer: Trainer, data: Data, world: World, numbers: Sequence[int]) -> dict[str, Path]:
    """Run some of the timed steps again, and write this rank's files."""
    folder = writable_folder(data.options.profile, "--profile")
    files = {
        "trace": folder / f"rank-{world.rank}.trace.json",
        "operators": folder / f"rank-{world.rank}.operators.txt",
    }
    activities = [torch.profiler.ProfilerActivity.CPU]
    if world.on_gpu:
        files["memory"] = folder / f"rank-{world.rank}.memory.pickle"
        activities.append(torch.profiler.ProfilerActivity.CUDA)
    marked = replace(trainer, span=lambda name: torch.profiler.record_function(f"peftbench {name}"))
    loop = Loop.start(marked, data, world)
    step_numbers = itertools.cycle(numbers)

    def run_more(count: int) -> None:
        for step_number in itertools.islice(step_numbers, count):
            loop.step(step_number, fetch)
        world.synchronize()

    with writing_profile(folder), prefetching(data, world) as fetch:
        files["trace"].unlink(missing_ok=True)
        with recording_allocations(files["memory"]) if world.on_gpu else contextlib.nullcontext():
            run_more(UNTRACED_STEPS)
        with torch.profiler.profile(activities=activities, record_shapes=True, acc_events=True) as profiler:
            run_more(1 + PROFILED_STEPS)
        export_trace(profiler, files["trace"])
        order = "self_device_time_total" if world.on_gpu else "self_cpu_time_total"
        files["operators"].write_text(profiler.key_averages().table(order, row_limit=-1, max_name_column_width=100))
    return files


def split_trace(trace: Path, world: World) -> tuple[Json, str | None]:
    """This rank's step by phase and by kind of work; or nothing, and why."""
    try:
        return load_addon("trace_summary", "Splitting the profile").split(trace, world.on_gpu), None
    except (InputError, ValueError) as error:
        return {}, str(error)


def summarise_splits(ranks: list[Json], timed: list[StepRecord], data_wait_seconds: float, options: Options) -> Json:
    """Their mean, beside the time that the same steps took without the profiler."""
    profiled = itertools.islice(itertools.cycle(timed), UNTRACED_STEPS + 1, UNTRACED_STEPS + 1 + PROFILED_STEPS)
    unprofiled_seconds = statistics.mean(step["seconds"] for step in profiled)
    traces = load_addon("trace_summary", "Splitting the profile")
    can_record = why_no_graph(options) is None
    return traces.summarise(ranks, unprofiled_seconds, options, can_record, data_wait_seconds / len(timed))


def profile_run(trainer: Trainer, data: Data, world: World, report: Report) -> None:
    """It comes last, so that neither the profiler nor a failure here can touch the figures."""
    report.enter("profiling")
    release_memory()
    options = data.options
    timing = report.result["timing"]
    start = time.perf_counter()
    timed = timed_steps(report.result["steps"])
    with STOP.at_once():
        files = trace_steps(trainer, data, world, [step["step"] for step in timed])
    split, problem = split_trace(files["trace"], world)
    ranks = world.gather({"rank": world.rank, "files": {kind: str(path) for kind, path in files.items()}, **split})
    profile = {"folder": options.profile, "steps": PROFILED_STEPS, "ranks": ranks}
    report.result["profile"] = profile
    problems = [message for message in world.gather(problem) if message]
    for message in problems:
        report.warn("profile_not_split", message)
    if not problems:
        profile |= summarise_splits(ranks, timed, timing["data_wait_seconds"], options)
    leftover = files["trace"].with_name(f"rank-{world.size}.trace.json")
    if world.rank == 0 and leftover.exists():
        logger.warning(f"{leftover} and the files of higher ranks are from another run.")
    timing["profile_seconds"] = time.perf_counter() - start
