"""Turns an exception into a message, a result and an exit status, on one rank only."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from loguru import logger

from .advice import memory_remedies
from .errors import CompileError, InputError, RankFailure, causes, death_text, first_line
from .memory import host_peak_bytes
from .options import Options
from .parallel.world import World
from .publish import publish
from .result import EXIT_STATUS, Report, Result
from .text import size_text

HANDOVER = "PEFTBENCH_HANDOVER"  # Names the file in which a run tells `launch_ranks` how it ended.
KNOCK_ON_SECONDS = 3.0  # A lost connection or a SIGTERM may only follow from another rank's end, which reports first.
OUT_OF_MEMORY = (
    r"can't allocate memory|CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED"
    r"|Cuda failure.*out of memory|Failed to CUDA (c|m)alloc"  # NCCL's.
)
LOST_CONNECTION = r"gloo/transport|Connection (closed|reset)|remote process exited"


def stems_from(error: BaseException, kinds: tuple[type[BaseException], ...], pattern: str) -> bool:
    return any(isinstance(cause, kinds) or re.search(pattern, str(cause)) for cause in causes(error))


def is_out_of_memory(error: BaseException) -> bool:
    return stems_from(error, (torch.OutOfMemoryError, MemoryError), OUT_OF_MEMORY)


def memory_advice(error: BaseException, report: Report) -> str:
    options = report.options
    detail = first_line(error)
    if options.device == "cuda" and not isinstance(error, MemoryError):
        total = torch.cuda.get_device_properties().total_memory
        detail = f"this run held {size_text(torch.cuda.max_memory_allocated())} of {size_text(total)}"
    remedies = memory_remedies(options, report.result["model"], report.phase)
    return f"Out of memory in {report.phase} ({detail}). {remedies}"


def with_known_remedy(error: BaseException, options: Options) -> BaseException:
    """An InputError in place of a library's or an add-on's error that the user can cure."""
    if any("InvalidCxxCompiler" in f"{type(cause)} {cause}" for cause in causes(error)):
        return InputError("No C++ compiler was found. Install g++ or set CXX, or use --jit-backend eager.")
    if type(error).__name__ == "CaptureError" and not is_out_of_memory(error):
        *_, root_cause = causes(error)
        remedy = "Spell out --fast, without --cuda-graphs" if options.fast else "Drop --cuda-graphs"
        return InputError(f"{error}: {first_line(root_cause)}. {remedy}.")
    return error


def record_failure(error: BaseException, report: Report, world: World | None) -> int:
    """Put a failure into the result, and return its exit status."""
    error = with_known_remedy(error, report.options)
    if isinstance(error, KeyboardInterrupt):
        status, message = "interrupted", f"Interrupted in {report.phase}."
    elif is_out_of_memory(error):
        status, message = "oom", memory_advice(error, report)
    elif isinstance(error, (InputError, CompileError, RankFailure)):
        status, message = "error", str(error)
    else:
        status, message = "error", f"{type(error).__name__} in {report.phase}: {first_line(error)}."
    if world is not None and world.size > 1 and status != "interrupted":
        rank = error.rank if isinstance(error, RankFailure) else world.rank
        report.result["failed_rank"] = rank
        if rank is not None:
            message = f"Rank {rank}: {message}"
    report.end(status, message)
    report.result["memory"]["host_peak_bytes"] = host_peak_bytes()
    return 2 if status == "error" and isinstance(error, InputError) else EXIT_STATUS[status]


def log_failure(error: BaseException, status: int, report: Report) -> None:
    """With a traceback if nothing foresaw it, or with --verbose. The watchdog's findings have none to show."""
    unforeseen = status == 1 and not isinstance(error, CompileError)
    with_traceback = (unforeseen or report.options.verbose) and not isinstance(error, RankFailure)
    logger.opt(exception=error if with_traceback else None).error(report.result["error"])


@contextlib.contextmanager
def first_to_fail(world: World | None, witness: bool = False) -> Iterator[bool]:
    """True on one rank, which reports. The others wait for it, since torchrun kills every rank when one exits."""
    if world is None or world.store is None or world.size == 1:
        yield True
        return
    first = witness  # If the store is gone, it falls to the one witness.
    deadline = time.monotonic() + 20
    with contextlib.suppress(dist.DistError):
        first = world.store.add("failures", 1) == 1
        while not first and not world.store.check(["reported"]) and time.monotonic() < deadline:
            time.sleep(0.05)
    yield first
    if first:
        with contextlib.suppress(dist.DistError):
            world.store.set("reported", "yes")


def seconds_to_yield(error: BaseException, world: World | None) -> float:
    """How long this rank leaves the report to another, which may know the true cause."""
    if world is None or world.size == 1 or isinstance(error, RankFailure):
        return 0
    if isinstance(error, KeyboardInterrupt):  # If all ranks have the signal, the result belongs on rank 0's node.
        return KNOCK_ON_SECONDS if world.rank else KNOCK_ON_SECONDS / 6
    return KNOCK_ON_SECONDS if stems_from(error, (dist.DistError,), LOST_CONNECTION) else 0


def hand_over(status: int, unpublished: Result | None = None) -> None:
    """Tell `launch_ranks`, if it started this rank, how the run ended."""
    if file := os.environ.get(HANDOVER):
        Path(file).write_text(json.dumps({"status": status, "result": unpublished}))


def report_failure(error: BaseException, report: Report, world: World | None) -> int:
    """Log a failure and write its result, unless another rank or thread came first. Returns the exit status."""
    from_watchdog = isinstance(error, RankFailure)
    time.sleep(seconds_to_yield(error, world))
    report = replace(report, result=report.result.copy())  # Two threads may be here at once.
    status = record_failure(error, report, world)
    with first_to_fail(world, witness=from_watchdog) as first:
        if not first:
            return status
        if HANDOVER in os.environ and isinstance(error, RankFailure) and error.died:
            hand_over(status, report.result)  # Only the launcher knows of what it died.
        else:
            log_failure(error, status, report)
            publish(report.result, report.options.output)
            hand_over(status)
    return status


def report_death(result: Result, exit_codes: dict[int, int]) -> int:
    """The launcher's report of a rank that died."""
    rank = result["failed_rank"] or 0
    result["status"] = "error"
    result["error"] = f"Rank {rank}: {death_text(exit_codes.get(rank))}"
    logger.error(result["error"])
    publish(result, result["config"]["output"])
    return 1
