"""Hands a result over: the summary, --output and --report-to."""

from __future__ import annotations

from pathlib import Path

from loguru import logger

from .addon_loader import load_addon
from .errors import first_line
from .options import Options
from .output import print_beside, stdout_to_stderr, strict, write_json
from .result import Result
from .summary import summary


def publish(result: Result, output: str | None) -> bool:
    """Print the summary and write the result. If the file cannot be written, print the result and return False."""
    if result["throughput"]["tokens_per_second_per_gpu"] is not None:
        print_beside(summary(result), output)
    return write_json(result, output)


def report_to_trackers(options: Options, result: Result) -> bool:
    """After the result is safe. Returns False if a tracker failed."""
    folder = Path(options.save_dir) if options.save_dir else None
    all_reported = True
    for name in options.report_to or ():
        try:
            with stdout_to_stderr():
                place = load_addon("trackers", "--report-to").report(name, strict(result), folder)
            logger.info(f"Reported to {place}")
        except Exception as error:  # Their clients raise many kinds.
            all_reported = False
            logger.error(f"Cannot report to {name}: {first_line(error)}. The result above and --output are whole.")
    return all_reported
