"""A run, stage by stage. Start reading here; steps.py has the timed region."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Sequence

from loguru import logger

from .advice import warn_about_executors
from .check.verdict import passes_check
from .command_line import parse_options
from .derived import under_launcher
from .environment import device_names, new_report
from .expert_load import record_expert_load
from .failures import hand_over, report_failure
from .fast import agree_on_attention, announce_fast, choose_fast
from .figures import record_figures
from .file_flags import naming_the_file
from .gpu_watch import foreign_gpu_bytes, watch_gpu
from .keep_gathered import keep_what_fits
from .measure import take_steps
from .memory import release_memory
from .options import Options
from .output import end_stdout_at_exit, real_stdout, set_up_logs, stdout_to_stderr
from .parallel.launch import launch_ranks
from .parallel.links import study_links
from .parallel.watchdog import Watchdog
from .parallel.world import World, join_world, leave_world
from .prepare import Job, prepare_job, ready_trainer, require_one_job, require_same_flags
from .profile import profile_run
from .publish import publish, report_to_trackers, would_replace_figures
from .resolve import resolve_options
from .result import EXIT_STATUS, Report, Result, timed_steps
from .row_probes import probe_rows
from .saving import holding_save_dir
from .signals import STOP, stopping_on_sigterm
from .warmup import warm_lengths


def run(options: Options, world: World, report: Report, started: float) -> None:
    """One run, from resolved options to a filled-in report."""
    agree_on_attention(options, world, report)
    require_same_flags(options, world)  # Which collectives follow depends on them.
    result = report.result
    result["environment"]["device_name"] = device_names(world)
    foreign_bytes = foreign_gpu_bytes(world)

    with holding_save_dir(options, world, report):
        # Read and test every input, while the model is still on the meta device.
        job = prepare_job(options, world, report)
        require_one_job(options, result["model"], world)
        if job.data.first_step == options.max_steps:  # A requeued job that was done.
            return
        if options.keep_gathered == "auto":
            keep_what_fits(job, world, report)
        study_links(job.weight_groups, options, world, report)
        if options.check and not passes_check(job.plan, job.data, world, report):
            return
        build_and_measure(job, world, report, started, foreign_bytes)


def build_and_measure(job: Job, world: World, report: Report, started: float, foreign_bytes: int) -> None:
    options = job.plan.options
    result = report.result

    # Apply the kernels, shard, give the weights their values, and compile.
    compiling = "" if options.jit_backend == "eager" else f" and compiling with {options.jit_backend}"
    logger.info(f"Building {options.model}{compiling}")
    with ready_trainer(job, world, report) as trainer:
        if world.on_gpu and not job.data.widths:
            result["timing"]["length_warmup_seconds"] = warm_lengths(trainer, job.data, world)
        probe_rows(trainer, job.data, world, report)
        record_expert_load(trainer, job.data, world, report)
        release_memory()

        # The warm-up steps and the timed steps. From here on there is work to keep, so a signal has to wait.
        with STOP.held():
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
    with stdout_to_stderr(), STOP.held(), contextlib.ExitStack() as until_published:
        with contextlib.ExitStack() as until_run_ends:
            try:
                with STOP.at_once(), naming_the_file(options.config):
                    options = resolve_options(options)
                    if options.devices > 1 and not under_launcher():
                        with real_stdout(), STOP.held():
                            return launch_ranks(options.devices, argv)
                    report = new_report(options)
                    if options.fast:
                        given = options
                        options = choose_fast(given, argv)
                        report = new_report(options)
                        announce_fast(given, options, report)
                    world = join_world(options)
                    if world.size > 1:
                        until_published.enter_context(stopping_on_sigterm(is_rank=True))
                        watchdog = until_run_ends.enter_context(Watchdog(world, report))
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
        if would_replace_figures(result, options.output):
            logger.info(f"{options.output} has the figures of the run that saved that step, and stays as it is.")
        elif not publish(result, options.output):
            status = 1
        hand_over(status)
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
    is_rank = under_launcher() and options.devices > 1  # While it waits to join the others, no handler could run.
    with contextlib.nullcontext() if is_rank else stopping_on_sigterm():
        try:
            return run_and_publish(options, argv, started)
        except KeyboardInterrupt:  # A second Ctrl-C, while the result was handed over.
            return EXIT_STATUS["interrupted"]
        finally:
            if options.output == "-":
                end_stdout_at_exit()
