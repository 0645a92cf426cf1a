"""Failures."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from loguru import logger

from .errors import CompileError, InputError, causes, first_line
from .memory import host_peak_bytes
from .options import Json, Options, job_size, shard_count
from .output import publish
from .parallel.world import World
from .result import EXIT_STATUS, Report
from .summary import size_text

HANDOVER = "PEFTBENCH_HANDOVER"  # Names the file in which a failed run tells `launch_ranks` how it ended.


ECHO_SECONDS = 3.0  # A lost connection or a SIGTERM may only echo another rank's end, which is to be reported first.

TICK_SECONDS = 0.5

REPORT_SECONDS = 30  # No report of a failure takes longer.

WATCHED_PHASES = ("the link probe", "the warm-up steps", "the timed steps")  # In others, all may be busy for long.


class RankFailure(RuntimeError):
    """What the watchdog found. The rank is None if no single one is to blame."""

    def __init__(self, rank: int | None, message: str, died: bool = False) -> None:
        super().__init__(message)
        self.rank, self.died = rank, died


def is_out_of_memory(error: BaseException) -> bool:
    words = r"can't allocate memory|CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED"
    words += r"|Cuda failure.*out of memory|Failed to CUDA (c|m)alloc"  # NCCL's.
    return any(isinstance(e, (torch.OutOfMemoryError, MemoryError)) or re.search(words, str(e)) for e in causes(error))


def memory_advice(error: BaseException, report: Report) -> str:
    o, model = Options(**report.result["config"]), report.result["model"]
    text = f"Out of memory in {report.phase}"
    if o.device == "cuda" and not isinstance(error, MemoryError):
        total = torch.cuda.get_device_properties().total_memory
        text += f" (this run held {size_text(torch.cuda.max_memory_allocated())} of {size_text(total)})."
    else:
        text += f" ({first_line(error)})."
    building = report.phase in ("set-up", "building the model")
    fused_loss = any(text.startswith("head and loss: fused") for text in model.get("kernel_changes", []))
    whole_logits = not (building or o.loss == "chunked" or fused_loss or (o.kernels == "liger" and not o.forward_only))
    if whole_logits:
        logits = size_text(4 * o.mbs * o.seq_length * model["vocabulary"])
        text += f" One float32 copy of the logits takes {logits} at {o.mbs} x {o.seq_length} tokens."
    remedies = {
        "dropping --check": report.phase == "the check's reference",
        "--attn-implementation sdpa": not building and o.attn_implementation == "eager",
        "--loss chunked": whole_logits,
        "--gradient-checkpointing": not (building or o.gradient_checkpointing or o.forward_only),
        "--activation-offload": not (building or o.activation_offload or o.forward_only) and o.device == "cuda",
        "a smaller --mbs with more --grad-acc-steps": not building and o.mbs > 1,
        "a shorter --seq-length": not building,
        "--dtype bfloat16": o.dtype == "float32",
        "--method lora": o.method == "full" and not building,
        "--method qlora": o.method == "lora",
        "dropping --no-reshard-after-forward": o.no_reshard_after_forward,
        "a larger --shard-size": o.strategy == "fsdp2" and shard_count(o) < job_size(o),
        "a larger --simulate-world-size" if o.simulate_world_size else "--strategy fsdp2 on more GPUs": True,
        "--cpu-offload": o.strategy == "fsdp2" and o.device == "cuda" and not o.cpu_offload,
        "--fixed-num-hidden-layers": building,
    }
    return f"{text} Try {', then '.join(remedy for remedy, helps in remedies.items() if helps)}."


def record_failure(error: BaseException, report: Report, world: World | None) -> int:
    """Put a failure into the result, and return its exit status."""
    if "InvalidCxxCompiler" in "".join(f"{type(cause)} {cause}" for cause in causes(error)):
        error = InputError("No C++ compiler was found. Install g++ or set CXX, or use --jit-backend eager.")
    if type(error).__name__ == "CaptureError" and not is_out_of_memory(error):
        remedy = "Spell out --fast, without --cuda-graphs" if report.result["config"]["fast"] else "Drop --cuda-graphs"
        error = InputError(f"{error}: {first_line(list(causes(error))[-1])}. {remedy}.")
    if isinstance(error, KeyboardInterrupt):
        status, message = "interrupted", f"Interrupted in {report.phase}."
    elif is_out_of_memory(error):
        status, message = "oom", memory_advice(error, report)
    elif isinstance(error, (InputError, CompileError, RankFailure)):
        status, message = "error", str(error)
    else:
        status, message = "error", f"{type(error).__name__} in {report.phase}: {first_line(error)}."
    if world is not None and world.size > 1 and status != "interrupted":
        rank = report.result["failed_rank"] = error.rank if isinstance(error, RankFailure) else world.rank
        message = message if rank is None else f"Rank {rank}: {message}"
    report.result.update(status=status, error=message)
    report.result["memory"]["host_peak_bytes"] = host_peak_bytes()
    return 2 if status == "error" and isinstance(error, InputError) else EXIT_STATUS[status]


@contextlib.contextmanager
def first_to_fail(world: World | None, witness: bool = False) -> Iterator[bool]:
    """True on one rank, which reports. The others wait for it, since torchrun kills every rank when one exits."""
    if world is None or world.store is None or world.size == 1:
        yield True
        return
    first, deadline = witness, time.monotonic() + 20  # If the store is gone, it falls to the one witness.
    with contextlib.suppress(dist.DistError):
        first = world.store.add("failures", 1) == 1
        while not first and not world.store.check(["reported"]) and time.monotonic() < deadline:
            time.sleep(0.05)
    yield first
    with contextlib.suppress(dist.DistError):
        if first:
            world.store.set("reported", "yes")


def report_failure(error: BaseException, report: Report, world: World | None) -> int:
    """Log a failure and write its result, unless another rank or thread came first. Returns the exit status."""
    words = r"gloo/transport|Connection (closed|reset)|remote process exited"
    echo = any(isinstance(e, dist.DistError) or re.search(words, str(e)) for e in causes(error))
    found = isinstance(error, RankFailure)
    if echo and not found and world is not None and world.size > 1:
        time.sleep(ECHO_SECONDS)
    report = replace(report, result=dict(report.result))  # Two threads may be here at once.
    status, config = record_failure(error, report, world), report.result["config"]
    with first_to_fail(world, witness=found) as first:
        handover = os.environ.get(HANDOVER) if first else None
        unpublished = handover and getattr(error, "died", False)  # Only the launcher knows of what it died.
        if first and not unpublished:
            unforeseen = status == 1 and not isinstance(error, (CompileError, RankFailure))
            shown = error if unforeseen or (config["verbose"] and not found) else None
            logger.opt(exception=shown).error(report.result["error"])
            publish(report.result, config["output"])
        if handover:
            Path(handover).write_text(json.dumps({"status": status, "result": report.result if unpublished else None}))
    return status


def death_text(code: int | None) -> str:
    if code is None:
        return "Killed or crashed, which the launcher's log may explain. SIGKILL often means no host memory is left."
    if code >= 0:
        return f"Exited with status {code} before the run was over. Look above for its output."
    advice = "That often means no host memory is left; see dmesg" if -code == signal.SIGKILL else "Look above for why"
    return f"Killed by {next((s.name for s in signal.Signals if s == -code), f'signal {-code}')}. {advice}."


def report_death(result: Json, exit_codes: dict[int, int]) -> int:
    """The launcher's report of a rank that died."""
    rank = result["failed_rank"]
    result.update(status="error", error=f"Rank {rank}: {death_text(exit_codes.get(rank))}")
    logger.error(result["error"])
    publish(result, result["config"]["output"])
    return 1
