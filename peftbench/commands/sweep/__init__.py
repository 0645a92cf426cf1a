"""Run a grid of configurations, each in a fresh process, here or on Slurm. Run again, it does only what is missing.

  peftbench sweep --model tiny --jit-backend eager inductor --mbs 1 2 4 --repeats 3 --out runs
  peftbench sweep grid.toml --out runs --slurm --partition gpu --max-jobs 4
  peftbench sweep --model meta-llama/Llama-3.1-8B --seq-length 4096 --best --memory-budget 40 --out best

It takes every flag of benchmark-peft, with one value or several. A switch takes `on off`; `default` leaves a flag out.
Exit status: 0 done, even if some trials failed; 2 bad options; 130 interrupted. If no trial gave a speed: 3 out of
memory, 4 check failed, 1 anything else.
"""

import argparse
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from loguru import logger

from peftbench.core.command_line import parse_options
from peftbench.core.environment import new_report
from peftbench.core.errors import InputError
from peftbench.core.flags import Json, as_flags
from peftbench.core.options import Options
from peftbench.core.output import set_up_logs
from peftbench.core.provenance import own_kernels_hash
from peftbench.core.result import EXIT_STATUS
from peftbench.core.signals import stopping_on_sigterm

from .. import compare, stored
from ..compare import findings, rows
from ..compare.labels import differing
from . import best, grid, slurm, trials
from .checks import Checker
from .folder import Folder, Trial, run_order
from .settings import parse

MANY = 20  # Trials.


def confirm(count: int) -> None:
    if not sys.stdin.isatty():
        raise InputError(f"That is {count} trials. Add --yes to run them, --dry-run to list them, or --max-trials.")
    print(f"Run {count} trials? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError("Nothing was run. --dry-run lists the trials.")


def plan_trials(
    folder: Folder, asked: grid.Grid, points: list[Json], jobs: list[Options], repeats: int | None
) -> list[Trial]:
    """In the order that they run in. With no points, those that the folder is to hold."""
    varying = differing(points)
    wanted = [folder.add(point, job, repeats or 1, varying) for point, job in zip(points, jobs, strict=True)]
    if not points:
        kept = asked.without_excluded([one.given for one in folder.configurations.values()])
        wanted = [folder.configurations[rows.key_of(given)] for given in kept]
    for one in wanted:
        one.repeats = max(one.repeats, repeats or 1)
    order = run_order(wanted, (points and repeats) or max(one.repeats for one in wanted))
    return [Trial(one, repeat) for one, repeat in order if repeat <= one.repeats]


def warn_about_changes(folder: Folder, runs: Iterable[stored.Run]) -> None:
    done = [run for run in runs if run.status == "ok"]
    environment, changed = new_report(parse_options([])).result["environment"], set[str]()
    for kernels in {run.config["kernels"] for run in done}:
        now = stored.software_of(environment | own_kernels_hash(kernels))
        alike = [run.software for run in done if run.config["kernels"] == kernels]
        changed |= {name for then in alike for name in now if then.get(name, now[name]) != now[name]}
    if names := ", ".join(sorted(changed)):
        logger.warning(f"{names} changed since results in {folder.path} were made. They are not redone.")


def missing(folder: Folder, planned: list[Trial], own: argparse.Namespace) -> list[Trial]:
    queued = slurm.in_queue(folder)  # First, or a job could end between the two looks.
    found = zip(planned, folder.runs(planned), strict=True)
    wanted = (trial for trial, run in found if run.status == "not_run" or (run.failed and own.retry_failed))
    return [trial for trial in wanted if trial.name not in queued][: own.max_trials]


def list_trials(todo: list[Trial], planned: list[Trial], own: argparse.Namespace) -> None:
    for trial in todo:
        print(f"python benchmark_peft.py {shlex.join(as_flags(trial.configuration.given))}  # repeat {trial.repeat}")
    for options, some in slurm.arrays_of(todo, own) if own.slurm else ():
        print(f"# {len(some)} trial(s): sbatch {shlex.join(options)}")
    print(f"# {len(todo)} of {len(planned)} trial(s) would run.")


def status_of(runs: list[stored.Run]) -> int:
    ended = {run.status for run in runs} - set(stored.UNFINISHED)
    return 0 if "ok" in ended else EXIT_STATUS.get(ended.pop(), 1) if len(ended) == 1 else 1


def sweep(own: argparse.Namespace, asked: grid.Grid) -> int:
    folder = Folder(Path(own.out))
    goes_on = asked == grid.Grid(exclusions=asked.exclusions)
    if goes_on and not folder.configurations:
        raise InputError(f"{own.out} holds no sweep to go on with. Correct --out, or give a grid, such as --mbs 1 2.")
    points = [] if goes_on else asked.points()
    checker = Checker(elsewhere=own.slurm)
    jobs = checker.resolve_all(points)
    todo = missing(folder, planned := plan_trials(folder, asked, points, jobs, own.repeats), own)
    if not points:  # They may have been checked on another machine.
        left_to_run = list({trial.configuration.name: trial.configuration for trial in todo}.values())
        for one, job in zip(left_to_run, checker.resolve_all([one.given for one in left_to_run]), strict=True):
            folder.require_device(job.device, [one])
    warn_about_changes(folder, folder.runs(planned))
    if own.slurm:
        slurm.arrays_of(todo, own)  # It refuses ranks that do not fill nodes.
    if own.dry_run:
        list_trials(todo, planned, own)
        return 0
    if len(todo) > MANY and not own.yes:
        confirm(len(todo))
    interrupted = False
    with folder.held():
        todo = missing(folder, planned := plan_trials(folder, asked, points, jobs, own.repeats), own)
        folder.save()
        stored.require_output(own.output)
        logger.info(f"{len(todo)} of {len(planned)} trial(s) to run, into {folder.path}")
        try:
            if own.slurm:
                slurm.submit(folder, todo, own)
            else:
                trials.run_all(folder, todo, trials.Conditions(own.timeout, own.cold_caches))
        except KeyboardInterrupt:
            interrupted = True
    if own.wait and not interrupted:
        slurm.wait(folder)
    elif own.slurm and (queued := slurm.in_queue(folder)):
        table = f"`peftbench compare {shlex.quote(own.out)}`"
        logger.info(f"{len(queued)} trial(s) are in the queue. {table} shows what is done; --wait waits for them.")
        return 130 * interrupted
    runs = folder.runs(planned)
    comparison = findings.compare(rows.group([("", True, run) for run in runs]), [], findings.Settings())
    written = compare.show(comparison, own.output, compare.format_for(own.output))
    if left := sum(run.status == "not_run" for run in runs):
        logs = f" Slurm's logs in {folder.path / 'slurm'} may say why." * own.slurm
        logger.info(f"{left} trial(s) have not run.{logs} The same command goes on with them.")
    return 130 if interrupted else status_of(runs) or int(not written)


def find_best(own: argparse.Namespace, asked: grid.Grid) -> int:
    hunt, space = best.prepare(own, asked, Folder(Path(own.out)))
    print(best.outline(hunt, space), file=sys.stdout if own.dry_run else sys.stderr, flush=True)
    if own.dry_run:
        return 0
    with hunt.folder.held():
        hunt.folder.save()
        stored.require_output(own.output)
        status, comparison, ending = best.find(hunt, space)
    warn_about_changes(hunt.folder, hunt.seen.values())
    if not comparison:
        logger.error(ending)
        return status
    written = compare.show(comparison, own.output, compare.format_for(own.output))
    print(f"\n{ending}", file=sys.stderr if own.output == "-" else sys.stdout)
    return int(not written)


def main(argv: Sequence[str]) -> int:
    set_up_logs(verbose=False)
    with stopping_on_sigterm():
        try:
            own, asked = parse(argv)
            return (find_best if own.best else sweep)(own, asked)
        except InputError as error:
            logger.error(str(error))
            return 2
        except KeyboardInterrupt:
            logger.info("Interrupted. The same command goes on from here.")
            return 130
