"""A user's own result, which stands in for the estimate of that run and corrects those of its card."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from peftbench.core.errors import InputError
from peftbench.core.flags import Affects, flag_name
from peftbench.core.hardware import GPUS, kind_of
from peftbench.core.options import FLAGS, Options, altered
from peftbench.core.result import Report

from ...stored_run import Run, read_run
from .hours import SPREADS, around
from .recipes import FORMS, TRIED, Fixed, differences
from .search import Search, Way
from .workload import Workload


@dataclass(frozen=True)
class Measured:
    kind: str
    way: Way


def read_measured(path: str, own: argparse.Namespace, job: Options) -> Run:
    """Raises InputError for a result that is not of this job on one of these GPUs."""
    run = read_run(Path(path))
    if reason := why_unusable(run, job):
        raise InputError(f"--measured {path} {reason}. Measure the command that the plan prints, with --output.")
    kind = kind_of_run(run, own)
    if kind not in own.kinds:
        remedy = f"Add {kind} to --gpu" if kind else "Name the nearest card, and give --peak-tflops and --gpu-memory"
        device = run.machine.get("device_name")
        raise InputError(f"--measured {path} ran on {device}, which is not among the GPUs to plan for. {remedy}.")
    return run


def kind_of_run(run: Run, own: argparse.Namespace) -> str | None:
    """A card that is not in the table is taken to be the one that the user describes."""
    return kind_of(run.machine.get("device_name", "")) or (own.gpu if own.peak_tflops else None)


def options_of(run: Run) -> Options:
    return Options(**{name: value for name, value in run.config.items() if name in FLAGS})


def why_unusable(run: Run, job: Options) -> str | None:
    if not run.rate:
        return f"has no speed, since its status is {run.status}"
    ran = options_of(run)
    if ran.device != "cuda" or ran.simulate_world_size:
        return "is not of a real run on GPUs"
    if run.trainer:
        return "was measured inside a trainer, whose recipe a plan cannot trace"
    for name in differences(ran, job):
        changes_only_the_form = name == "method" and "full" not in (ran.method, job.method)
        if Affects.WORK in FLAGS[name].affects and not changes_only_the_form:
            return f"has {flag_name(name)} {getattr(ran, name)}, and this job has {getattr(job, name)}"
    if Path(ran.dataset or "").name != Path(job.dataset or "").name:  # It may have run on another machine.
        return f"has --dataset {ran.dataset}, and this job has {job.dataset}"
    return None


def as_a_way(run: Run, own: argparse.Namespace, job: Options, workload: Workload, report: Report) -> Measured:
    """Its first rows may have more or less padding than the rest, so its time goes by slots."""
    kind = kind_of_run(run, own)
    assert run.rate and kind
    device = run.machine["device_name"]
    if kind_of(device) and device != GPUS[kind].device_name:
        report.warn("measured_on_a_variant", f"{run.path} ran on {device}, which is taken for the {kind}.")
    stored = options_of(run)
    ran = altered(job, fast=False, **{name: getattr(stored, name) for name in differences(stored, job)})
    half_interval = (run.interval[1] - run.interval[0]) / 2 / run.rate if run.interval else SPREADS["calibrated"]
    spread = min(max(half_interval, SPREADS["measured"]), SPREADS["rough"])
    slot_seconds = run.tokens_per_step / run.rate / run.slots_per_step
    rows = ran.grad_acc_steps * ran.mbs
    slots = rows * workload.slots_a_row(altered(ran, devices=1))  # The wait for other ranks is in its time.
    tokens = ran.devices * rows * workload.tokens_a_row(ran)
    peak = round(run.memory["peak_allocated_bytes"] or 0)
    return Measured(kind, Way(ran, peak, "measured", tokens, around(slots * slot_seconds, spread)))


def is_a_way_to_run(ran: Options, form: Options, fixed: Fixed) -> bool:
    """Whether it differs from the job in that form only in what a plan may choose."""
    may_differ = (set(TRIED) - set(fixed) - set(FORMS)) | {"devices"}
    return may_differ.issuperset(differences(ran, form))


def correction_from(way: Way, search: Search) -> float | None:
    """The measured time of a step over the estimate's. None where the link or the host may have set the pace."""
    job = way.job
    if job.devices > 1 or search.basis(job) == "rough":
        return None
    work = search.work(job)
    if work is None or work.host_seconds > work.gpu_seconds():
        return None
    assert way.step_seconds
    measured_seconds = 2 / (1 / way.step_seconds.low + 1 / way.step_seconds.high)
    return measured_seconds / work.gpu_seconds()
