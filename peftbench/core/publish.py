"""Hands a result over: the summary, --output and --report-to."""

from __future__ import annotations

import contextlib
import json
import statistics
from pathlib import Path

from loguru import logger

from .addon_loader import load_addon
from .errors import first_line
from .options import Options
from .output import print_beside, print_somewhere, real_stdout, stdout_to_stderr, strict, write_json, write_whole
from .redact import redacted
from .result import Result, timed_steps
from .summary import summary


def thunder_lines(result: Result) -> list[str]:
    """The three lines that scripts read from Thunder's benchmark_peft.py. As there, a GB is 2**30 bytes."""
    milliseconds = 1000 * statistics.fmean(step["seconds"] for step in timed_steps(result["steps"]))
    memory = result["memory"]
    if memory["peak_allocated_bytes"] is None:
        peak = f"{(memory['host_peak_bytes'] or 0) / 2**30:.2f} GB (resident in host memory: this run has no GPU)"
    else:
        peak = f"{memory['peak_allocated_bytes'] / 2**30:.2f} GB"
    return [
        f"Average iteration time (after {result['config']['skip_iters']} warmup): {milliseconds:.2f} ms",
        f"Throughput (after warmup): {result['throughput']['tokens_per_second_total']:.2f} tokens/second",
        f"Maximum allocated memory: {peak}",
    ]


def set_figures_aside(result: Result, output: str | None) -> None:
    """A requeued job may end with no figures, and its --output may be all that holds those of an earlier start."""
    lacks_figures = result["throughput"]["tokens_per_second_per_gpu"] is None
    if not (lacks_figures and result["config"].get("resume") and output and Path(output).is_file()):
        return
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # It is no such result.
        earlier = Path(output).read_text(encoding="utf-8")
        if json.loads(earlier)["throughput"]["tokens_per_second_per_gpu"]:
            write_whole(Path(f"{output}.previous"), earlier)
            logger.warning(f"This run has no figures. The earlier ones are now in {output}.previous.")


def publish(result: Result, output: str | None) -> bool:
    """Write the result, and only then print the summary. False if the figures did not get where they were to go."""
    with real_stdout():
        set_figures_aside(result, output)
        delivered = write_json(result, output)
        if result["throughput"]["tokens_per_second_per_gpu"] is None:
            return delivered
        for line in thunder_lines(result):
            logger.opt(raw=True).info(f"{line}\n")
        if output is None:
            return print_somewhere(redacted(summary(result)) + "\n")
        print_beside(summary(result), output)
    return delivered


def would_replace_figures(result: Result, output: str | None) -> bool:
    """Whether this run found its job done, and --output is the result of the run that did the last of it."""
    found_job_done = result["status"] == "ok" and result["resumed_from"] and not result["steps"]
    if not found_job_done or output is None or not Path(output).is_file():
        return False
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # It is no such result.
        return result["resumed_from"] in json.loads(Path(output).read_bytes())["saved"]
    return False


def report_to_trackers(options: Options, result: Result) -> bool:
    """After the result is safe. Returns False if a tracker failed."""
    folder = Path(options.save_dir) if options.save_dir else None
    all_reported = True
    for name in options.report_to or ():
        try:
            with stdout_to_stderr():
                place = load_addon("trackers", "--report-to").report(name, redacted(strict(result)), folder)
            logger.info(f"Reported to {place}")
        except Exception as error:  # Their clients raise many kinds.
            all_reported = False
            logger.error(f"Cannot report to {name}: {first_line(error)}. The result above and --output are whole.")
    return all_reported
