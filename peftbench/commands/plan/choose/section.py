"""Choices as a plan's JSON holds them, with the one to take and the warnings about them."""

import math
import shlex

from peftbench.core.command_line import changed_options
from peftbench.core.flags import Json, as_flags
from peftbench.core.options import FAST_CHOICES, Options, altered
from peftbench.core.spare_memory import gains_by_keeping_attention

from ..advice import launch_command
from ..strategies import strategy_name
from .chooser import Choice, Chooser, form_of
from .hours import uncalibrated_parts
from .recipes import TRIED


def choices_section(choices: list[Choice], chooser: Chooser) -> Json:
    rows = [choice_row(choice, chooser) for choice in choices]
    best = recommended(rows, chooser.own.most_gpus)
    warn(choices, rows, best, chooser)
    given = {name: getattr(chooser.job, name) for name in TRIED if name in chooser.own.fixed and name != "devices"}
    return {"choices": rows, "recommended": best, "kept_as_given": given}


def choice_row(choice: Choice, chooser: Chooser) -> Json:
    own = chooser.own
    way = choice.way
    job = way.job
    price = own.prices.get(choice.kind)
    steps = (own.epochs or 1) * chooser.workload.tokens / way.tokens_per_step
    hours = way.step_seconds.times(steps / 3600, chooser.workload.error) if way.step_seconds else None
    cost = hours.times(job.devices * price) if hours and price is not None else None
    return {
        "gpu": choice.kind,
        "gpus": job.devices,
        "roles": choice.roles,
        "changes_numbers": choice.changes_numbers,
        "strategy": strategy_name(job),
        "flags": short_flags(choice, chooser),
        "command": launch_command(altered(job, price=price, epochs=own.epochs), own.gpus_per_node),
        "peak_bytes": way.peak_bytes,
        "rows_per_step": job.devices * job.grad_acc_steps * job.mbs,
        "tokens_per_step": round(way.tokens_per_step),
        "basis": way.basis,
        "link_bound": way.link_share > 1,
        "may_wait_for_host": way.may_wait_for_host,
        "price": price,
        "hours_low": hours and hours.low,
        "hours_high": hours and hours.high,
        "cost_low": cost and cost.low,
        "cost_high": cost and cost.high,
    }


def fast_could_add_attention(job: Options) -> bool:
    """The peak and the hours of a way are those without."""
    return job.fast and job.kernels == "fused" and gains_by_keeping_attention(job) and not job.keep_attention


def short_flags(choice: Choice, chooser: Chooser) -> list[str]:
    """Those that the plan chose, each with its value. --fast stands for its recipe, as it does in a run."""
    job: Options = choice.way.job
    fixed = () if choice.way.basis == "measured" else chooser.own.fixed
    unsaid = {*fixed, "devices"}
    if job.dtype != "float16":
        unsaid.add("dtype")
    if job.strategy == "fsdp2" and job.devices > 1:
        unsaid.add("strategy")
    if job.fast:
        unsaid.update(FAST_CHOICES)
    changed = changed_options(job)
    flags = [shlex.join(as_flags({name: changed[name]})) for name in TRIED if name in changed.keys() - unsaid]
    if "keep_attention" not in unsaid and fast_could_add_attention(job):
        flags.append("--no-keep-attention")
    return ["--fast", *flags] if job.fast else flags


def recommended(rows: list[Json], most_gpus: int) -> int | None:
    """The index of the cheapest that keeps the numbers. With no prices, it is on the first kind that has a way."""
    keeping = [index for index, row in enumerate(rows) if not row["changes_numbers"]]
    keeping = [index for index in keeping if rows[index]["gpus"] <= most_gpus] or keeping
    cheapest = [index for index in keeping if "cheapest" in rows[index]["roles"]]
    priced = [index for index in cheapest if rows[index]["cost_low"] is not None]
    if priced:
        return min(priced, key=lambda index: math.sqrt(rows[index]["cost_low"] * rows[index]["cost_high"]))
    return next(iter(cheapest or keeping), None)


def warn(choices: list[Choice], rows: list[Json], best: int | None, chooser: Chooser) -> None:
    report = chooser.report
    if best is not None and rows[best]["link_bound"]:
        report.warn(
            "choice_link_bound",
            f"The recommended way is bound by the link, which takes {choices[best].way.link_share:.1f} times as long "
            "as the kernels. Its speed is assumed: measure it, and give --link-speed.",
        )
    for choice in choices:
        job = choice.way.job
        if job.devices > chooser.own.most_gpus and not choice.changes_numbers:
            nodes = math.ceil(job.devices / chooser.own.gpus_per_node)
            needs = f"it takes {job.devices}" + (f", on {nodes} nodes" if nodes > 1 else "")
            report.warn(
                "more_gpus", f"As it is, the job does not fit on {chooser.own.most_gpus} x {choice.kind}: {needs}."
            )
        if choice.way.step_seconds is None:
            reason = chooser.models[form_of(job)].blueprint.flops
            report.warn("hours_unknown", f"The hours are unknown: {reason}. Measure a run, and give --measured.")
        elif choice.way.basis == "rough":
            parts = uncalibrated_parts(job, chooser.models[form_of(job)].has_linear_attention)
            report.warn("hours_rough", f"The speed is not calibrated for {' or '.join(parts)}, so it is only rough.")
        if job.activation_offload or job.cpu_offload:
            report.warn("host_memory_not_counted", "A way that offloads also needs host memory, which is not counted.")
    if chooser.own.mfu or chooser.own.one_gpu_rate:
        message = "--mfu and --one-gpu-rate act only on the job as given. For the choices, give --measured."
        report.warn("rate_not_used", message)
