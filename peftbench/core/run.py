"""Run."""

from __future__ import annotations

import contextlib
import shlex
import sys
import threading
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist
from loguru import logger

from .advice import warn_about_executors, warn_about_steps
from .check import run_check
from .compile import compiler_settings
from .environment import device_name, new_report
from .failures import report_failure
from .figures import judge_links, throughput_figures
from .gpu_watch import watch_gpu
from .measure import measure
from .memory import forget_peaks
from .model.build import meta_model, quantised
from .options import Options, job_size, parse_options, recipe_flags, under_launcher
from .output import publish, set_up_logs, stdout_to_stderr
from .parallel.launch import launch_ranks
from .parallel.links import probe_links, weight_groups
from .parallel.watchdog import Watchdog
from .parallel.world import World, join_world, release_memory
from .prepare import describe_simulation, prepare, require_one_job
from .profile import profile_run
from .resolve import choose_fast, resolve_options
from .result import EXIT_STATUS, Report
from .saving import report_to_trackers
from .signals import stopping_on_sigterm
from .summary import check_text
from .trainer import build_trainer
from .warmup import compile_ahead, warm_lengths


def run(options: Options, world: World, report: Report, started: float) -> None:
    """One run, from resolved options to a filled-in report."""
    result, foreign_bytes = report.result, 0
    result["environment"]["device_name"] = " + ".join(sorted(set(world.gather(device_name(world.device)))))
    if world.device.type == "cuda" and world.size == 1:  # With more ranks, NCCL's buffers would count as foreign.
        free, total = torch.cuda.mem_get_info()
        foreign_bytes = total - free - torch.cuda.memory_reserved()
    plan, data, flops = prepare(options, world, report)
    require_one_job(options, result["model"], world)
    groups = weight_groups(quantised(meta_model(plan.config, options), options)) if job_size(options) > 1 else []
    if options.simulate_world_size:
        result["simulation"] = describe_simulation(groups, options, report)
    elif world.size > 1:
        report.enter("the link probe")
        result["link"] = probe_links(groups, options, world)
        forget_peaks(world.device)
    if options.check:
        logger.info("Checking against stock eager in float32")
        check = result["check"] = run_check(plan, data, world, report)
        if not check["passed"]:
            found = f"{check_text(check)}, worst in {check['worst_tensor']}"
            advice = "Put --kernels, --loss and --jit-backend back to their defaults one at a time to find the cause."
            advice += " Then drop --fp8, whose rounding can send a router's tokens to other experts." * options.fp8
            result.update(status="check_failed", error=f"The check failed: {found}. {advice}")
            return
        forget_peaks(world.device)
    with compiler_settings(options):
        logger.info(
            f"Building {options.model}"
            + f" and compiling with {options.jit_backend}" * (options.jit_backend != "eager")
        )
        report.enter("building the model")
        trainer = build_trainer(plan, world)
        result["model"]["kernel_changes"] = trainer.kernel_changes
        report.enter("compilation and the first pass")
        result["compile"]["seconds"] = max(world.gather(compile_ahead(trainer, data, world)))
        if options.device == "cuda" and not data.widths:
            result["timing"]["length_warmup_seconds"] = warm_lengths(trainer, data, world)
        release_memory()
        with watch_gpu(world, foreign_bytes, report):
            result["timing"]["setup_seconds"] = time.perf_counter() - started
            failed_save = measure(trainer, data, world, report)
        result["compile"].update(trainer.compiler.describe())
        warn_about_executors(report, options)
        if timed := [step for step in result["steps"] if not step["warmup"]]:
            result["throughput"] = throughput_figures(timed, flops, data, result["environment"]["device_name"])
            warn_about_steps(report, options)
            if result["link"]:
                judge_links(groups, options, report)
            if options.profile and result["status"] == "ok" and not failed_save:
                profile_run(trainer, data, world, report)
    if failed_save:
        raise failed_save


def run_and_publish(options: Options, argv: Sequence[str], started: float) -> int:
    report, world, watchdog = new_report(options), None, None
    with contextlib.ExitStack() as stack:
        try:
            with stdout_to_stderr():
                options = resolve_options(options)
            if options.devices > 1 and not under_launcher():
                return launch_ranks(options.devices, argv)
            report = new_report(options)
            with stdout_to_stderr():
                if options.fast:
                    report = new_report(options := choose_fast(options, argv))
                    logger.info(f"--fast expands to: {shlex.join(recipe_flags(options))}")
                world = join_world(options)
            if world.size > 1:
                watchdog = stack.enter_context(Watchdog(world, report))
            with stdout_to_stderr():
                run(options, world, report, started)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            if watchdog is not None:
                watchdog.leaving.set()
            elif dist.is_initialized() and world is not None and world.store is not None:
                dist.destroy_process_group()
            return report_failure(error, report, world)
    status = EXIT_STATUS[report.result["status"]]
    if world.rank == 0:
        if report.result["error"]:
            logger.error(report.result["error"])
        status = status if publish(report.result, options.output) else 1
    if world.store is not None:
        world.synchronize()  # No rank may exit before the result is written.
        dist.destroy_process_group()
    return status if world.rank or report_to_trackers(options, report.result) else status or 1


def main(argv: Sequence[str] | None = None, started: float | None = None) -> int:
    """Run the benchmark with these flags, and return the exit status."""
    started = started or time.perf_counter()
    argv = sys.argv[1:] if argv is None else argv
    options = parse_options(argv)
    set_up_logs(options.verbose)
    alone = options.devices == 1 and threading.current_thread() is threading.main_thread()
    with stopping_on_sigterm() if alone else contextlib.nullcontext():  # Several ranks have the watchdog.
        return run_and_publish(options, argv, started)
