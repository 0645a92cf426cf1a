"""Which job a plan recommends, and why."""

import math

from peftbench.core.advice import could_take
from peftbench.core.command_line import repeat_command
from peftbench.core.derived import job_size, shard_count
from peftbench.core.flags import Json
from peftbench.core.options import Options, altered
from peftbench.core.text import those_that_apply

from .planner import Planner
from .strategies import strategy_name

WORTH_A_CHANGE = 1.05  # How many times as fast another layout must be, for a job that fits to be changed.
EASES_THE_LINK = 1.25  # How many times as fast its collectives must be, for a strategy to be named as a remedy.


def recommend(planner: Planner, job: Options, jobs: list[Options]) -> tuple[Options | None, str]:
    """The job to run and the reason. `jobs` are its other layouts. The tokens of a rank's step stay as they are."""
    gpus = planner.own.gpus
    asked = planner.row(job)
    choices = [job]
    if not planner.own.keeps_strategy:
        choices += [other for other in jobs if other.devices == gpus]
    best = fastest(planner, choices)
    if asked["fits"] and (best is None or token_seconds(asked) <= WORTH_A_CHANGE * token_seconds(planner.row(best))):
        return job, "It should fit as it is."
    if best is None and job.no_reshard_after_forward:
        best = fastest(planner, [altered(job, no_reshard_after_forward=False)])
    if best is None:
        best = on_fewest_gpus(planner, [other for other in jobs if other.devices >= gpus])
    if best is None:
        return None, f"It fits on no number of these GPUs. {memory_advice(job)}"
    outcome = "be faster" if asked["fits"] else "fit"
    reason = f"It should {outcome} {changes_text(job, best)}."
    if job_size(best) != gpus:
        reason = f"{memory_advice(job)} {reason}"
    return best, reason


def on_fewest_gpus(planner: Planner, jobs: list[Options]) -> Options | None:
    for gpus in sorted({job.devices for job in jobs}):
        best = fastest(planner, [job for job in jobs if job.devices == gpus])
        if best is not None:
            return best
    return None


def fastest(planner: Planner, choices: list[Options]) -> Options | None:
    """The fastest that fits, with a rank's rows cut into the largest equal micro-batches that do."""
    cuts = [cut_to_fit(planner, choice) for choice in choices]
    fitting = [job for job in cuts if job is not None]
    return min(fitting, key=lambda job: token_seconds(planner.row(job)), default=None)


def cut_to_fit(planner: Planner, job: Options) -> Options | None:
    rows = job.mbs * job.grad_acc_steps
    largest = min(rows, planner.row(job)["largest_mbs"])
    for mbs in range(largest, 0, -1):
        if rows % mbs == 0:
            cut = altered(job, mbs=mbs, grad_acc_steps=rows // mbs)
            if planner.row(cut)["fits"]:  # It may not, since accumulating holds gradients beside activations.
                return cut
    return None


def token_seconds(row: Json) -> float:
    """Where the speed of compute is unknown, the link decides."""
    return 1 / (row["tokens_per_second_per_gpu_low"] or row["link_tokens_per_second_per_gpu"] or math.inf)


def memory_advice(job: Options) -> str:
    savers = {
        "dropping --no-reshard-after-forward": job.no_reshard_after_forward,
        "a smaller --keep-gathered": job.keep_gathered not in (None, 0, "auto"),
        "a smaller --keep-attention-blocks": (job.keep_attention_blocks or 0) > 1,
        "--no-keep-attention": job.keep_attention,
        "--gradient-checkpointing": not (job.gradient_checkpointing or job.forward_only),
        "--loss chunked": job.loss == "stock" and job.kernels == "stock",
        "--activation-offload": could_take(job, activation_offload=True),
        "--cpu-offload": job.strategy != "ddp" and could_take(job, cpu_offload=True, strategy="fsdp2"),
        "a shorter --seq-length": True,
    }
    return f"To save memory, try {', '.join(those_that_apply(savers))}."


def changes_text(job: Options, best: Options) -> str:
    has_other_gpus = job_size(best) != job_size(job)
    strategy = strategy_name(best)
    changes = []
    if has_other_gpus:
        changes.append(f"on {job_size(best)} GPUs")
    if has_other_gpus or strategy != strategy_name(job):
        changes.append(f"with {strategy}")
    if strategy == "hybrid" and best.shard_size != job.shard_size:
        changes.append(f"with shards of {shard_count(best)}")
    if best.strategy == "fsdp2" and job.no_reshard_after_forward and not best.no_reshard_after_forward:
        changes.append("with resharding")
    if best.mbs != job.mbs:
        changes.append(f"in micro-batches of {best.mbs}")
    return ", ".join(changes)


def launch_command(job: Options, gpus_per_node: int) -> str:
    return repeat_command(job, min(job.devices, gpus_per_node))


def share_that_link_allows(row: Json) -> float | None:
    """Of the speed of compute. None unless the link is the limit."""
    link_rate = row["link_tokens_per_second_per_gpu"]
    compute_rate = row["compute_tokens_per_second_per_gpu"]
    return link_rate / compute_rate if link_rate and compute_rate and link_rate < compute_rate else None


def warn_about_advice(best: Json) -> list[Json]:
    """One warning if the link limits the job that is recommended in place of the one given. Otherwise none."""
    share = share_that_link_allows(best)
    if share is None:
        return []
    message = f"The recommended way is bound by the link, which allows {share:.1%} of what compute does."
    return [{"code": "advice_link_bound", "message": f"{message} With --tokens, a plan looks for a better one."}]


def warn_about_link(asked: Json, rows: list[Json], job: Options) -> list[Json]:
    """One warning if the link limits the job, whose row is `asked`. Otherwise none."""
    share = share_that_link_allows(asked)
    if share is None:
        return []
    alternatives = [row for row in rows if row["gpus"] == asked["gpus"] and row["fits"]]
    wanted_seconds = asked["link_seconds_per_step"] / EASES_THE_LINK
    remedies = [row["strategy"] for row in alternatives if row["link_seconds_per_step"] < wanted_seconds]
    if asked["largest_mbs"] > job.mbs:
        remedies.append("a larger --mbs")
    if job.strategy == "ddp":
        remedies.append("more --grad-acc-steps")
    message = f"The link is the limit: it allows {share:.1%} of what compute does."
    if remedies:
        message += f" These should help and fit: {', '.join(remedies)}."
    if job.strategy == "fsdp2" and not job.keep_gathered and could_take(job, keep_gathered="auto"):
        message += " With --keep-gathered auto, spare memory saves gathers."
    elif "ddp" in remedies and not job.no_reshard_after_forward and could_take(job, no_reshard_after_forward=True):
        message += " To stay with FSDP2, plan again with --no-reshard-after-forward."
    return [{"code": "link_bound", "message": message}]
