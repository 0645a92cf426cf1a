"""A run, stage by stage. Start reading here; steps.py has the timed region."""

from __future__ import annotations

import contextlib
import shlex
import sys
import threading
import time
from collections.abc import Sequence

from loguru import logger

from .advice import warn_about_executors
from .check.verdict import passes_check
from .command_line import parse_options, recipe_flags
from .derived import under_launcher
from .environment import device_names, new_report
from .expert_load import record_expert_load
from .failures import report_failure
from .figures import record_figures
from .gpu_watch import foreign_gpu_bytes, watch_gpu
from .measure import take_steps
from .memory import release_memory
from .options import Options
from .output import set_up_logs, stdout_to_stderr
from .parallel.launch import launch_ranks
from .parallel.links import study_links
from .parallel.watchdog import Watchdog
from .parallel.world import World, join_world, leave_world
from .prepare import prepare_job, ready_trainer, require_one_job
from .profile import profile_run
from .publish import publish, report_to_trackers
from .resolve import choose_fast, resolve_options
from .result import EXIT_STATUS, Report, Result, timed_steps
from .row_probes import probe_rows
from .signals import stopping_on_sigterm
from .warmup import warm_lengths


def run(options: Options, world: World, report: Report, started: float) -> None:
    """One run, from resolved options to a filled-in report."""
    result = report.result
    result["environment"]["device_name"] = device_names(world)
    foreign_bytes = foreign_gpu_bytes(world)

    # Read and test every input, while the model is still on the meta device.
    job = prepare_job(options, world, report)
    require_one_job(options, result["model"], world)
    study_links(job.weight_groups, options, world, report)
    if options.check and not passes_check(job.plan, job.data, world, report):
        return

    # Apply the kernels, shard, give the weights their values, and compile.
    compiling = "" if options.jit_backend == "eager" else f" and compiling with {options.jit_backend}"
    logger.info(f"Building {options.model}{compiling}")
    with ready_trainer(job, world, report) as trainer:
        if world.on_gpu and not job.data.widths:
            result["timing"]["length_warmup_seconds"] = warm_lengths(trainer, job.data, world)
        probe_rows(trainer, job.data, world, report)
        record_expert_load(trainer, job.data, world, report)
        release_memory()

        # The warm-up steps and the timed steps.
        with watch_gpu(world, foreign_bytes, report):
            result["timing"]["setup_seconds"] = time.perf_counter() - started
            measurement = take_steps(trainer, job.data, world, report)

        result["compile"].update(trainer.compiler.describe())
        warn_about_executors(report, options)
        record_figures(measurement, job, world, report)
        if options.profile and measurement.ran_to_the_end and timed_steps(measurement.steps):
            profile_run(trainer, job.data, world, report)
    if measurement.failed_save:
        raise measurement.failed_save


def run_and_publish(options: Options, argv: Sequence[str], started: float) -> int:
    """Join or start the ranks, run, and write a result however that ends. Returns the exit status."""
    report = new_report(options)
    world = None
    watchdog = None
    with contextlib.ExitStack() as stack:
        try:
            with stdout_to_stderr():
                options = resolve_options(options)
            if options.devices > 1 and not under_launcher():
                return launch_ranks(options.devices, argv)
            report = new_report(options)
            with stdout_to_stderr():
                if options.fast:
                    options = choose_fast(options, argv)
                    report = new_report(options)
                    logger.info(f"--fast expands to: {shlex.join(recipe_flags(options))}")
                world = join_world(options)
            if world.size > 1:
                watchdog = stack.enter_context(Watchdog(world, report))
            with stdout_to_stderr():
                run(options, world, report, started)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            if watchdog is None:
                leave_world(world)
            else:
                watchdog.leaving.set()
            return report_failure(error, report, world)
    return finish(options, report.result, world)


def finish(options: Options, result: Result, world: World) -> int:
    """Rank 0 publishes the result of a run that raised nothing."""
    status = EXIT_STATUS[result["status"]]
    if world.rank == 0:
        if result["error"]:
            logger.error(result["error"])
        if not publish(result, options.output):
            status = 1
    if world.store is not None:
        world.synchronize()  # No rank may exit before the result is written.
    leave_world(world)
    if world.rank == 0 and not report_to_trackers(options, result):
        return status or 1
    return status


def main(argv: Sequence[str] | None = None, started: float | None = None) -> int:
    """Run the benchmark with these flags, and return the exit status."""
    started = started or time.perf_counter()
    argv = sys.argv[1:] if argv is None else argv
    options = parse_options(argv)
    set_up_logs(options.verbose)
    alone = options.devices == 1 and threading.current_thread() is threading.main_thread()
    with stopping_on_sigterm() if alone else contextlib.nullcontext():  # Several ranks have the watchdog.
        return run_and_publish(options, argv, started)
