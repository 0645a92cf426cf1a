"""Estimate whether a job fits and how it scales, with no GPU and no weights.

  peftbench plan --model meta-llama/Llama-2-70b-hf --seq-length 4096 --gradient-checkpointing --gpu h100 --gpus 8
  peftbench plan --model lmsys/vicuna-13b-v1.5 --gpu rtx3090 --gpus 2 --link-speed 0.4 --output plan.json

It also takes every flag of benchmark-peft. Exit status: 0 done, fit or not; 2 bad options, or a model that cannot be
traced; 130 interrupted.
"""

import argparse
import bisect
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from loguru import logger

from peftbench.core import command_line
from peftbench.core.command_line import read_options, repeat_command
from peftbench.core.derived import job_size, shard_count
from peftbench.core.environment import new_report
from peftbench.core.errors import InputError
from peftbench.core.flags import Json, Parser, RaisingParser, as_flags, exiting_on_usage_errors, number
from peftbench.core.hardware import datasheet_rate
from peftbench.core.model.config import Config
from peftbench.core.model.describe import draw_blueprint
from peftbench.core.model.flops import Flops
from peftbench.core.options import FSDP2_OPTIONS, UNSHARDED, Options, altered
from peftbench.core.output import set_up_logs, stdout_to_stderr, write_json
from peftbench.core.parallel.traffic import bytes_sent, count_traffic
from peftbench.core.resolve import choose_fast, resolve_options
from peftbench.core.result import Report

from . import plan_text
from .plan_memory import Estimate
from .plan_speed import GPUS, HOP_SECONDS, Links

HEADROOM = 0.05  # Of the peak, for the allocator's gaps and the estimate's error.
RUNTIME_BYTES = 0.75 * 2**30  # Assumed for CUDA's context, and as much again for NCCL.
LARGEST_BATCH = 1024
LARGEST_TRACE = 2**17  # Tokens. A chunked loss takes long to trace beyond it, and is by then a straight line.


def build_parser() -> Parser:
    formatter, count, positive = (
        argparse.RawDescriptionHelpFormatter,
        number(int, 1, 2**16),
        number(float, 1e-6, 10**9),
    )
    parser = RaisingParser("peftbench plan", description=__doc__, formatter_class=formatter, allow_abbrev=False)
    add = parser.add_argument
    add(
        "--gpu", type=str.lower, choices=GPUS, default="h100", metavar="NAME", help=f"{', '.join(GPUS)} (default: h100)"
    )
    add("--gpus", type=count, metavar="N", help="how many, on all nodes together (default: --devices)")
    add("--gpu-memory", type=positive, metavar="GIB", help="in place of the GPU's own")
    add("--gpus-per-node", type=count, default=8, metavar="N", help="(default: 8)")
    add(
        "--link-speed",
        type=positive,
        metavar="GB/S",
        help="bus bandwidth in a node, as a run reports it (default: by --gpu)",
    )
    add("--network-speed", type=positive, default=50, metavar="GB/S", help="of each node, to the others (default: 50)")
    compute = parser.add_mutually_exclusive_group().add_argument
    compute("--mfu", type=number(float, 1e-6, 1), metavar="SHARE", help="(default: 0.4 in stock eager, else 0.5)")
    compute("--one-gpu-rate", type=positive, metavar="TOKENS/S", help="a measured speed, in place of --mfu")
    return parser


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, Options]:
    with exiting_on_usage_errors():
        return read_arguments(argv)


def read_arguments(argv: Sequence[str]) -> tuple[argparse.Namespace, Options]:
    """This command's own options, and the job."""
    parser = build_parser()
    own, rest = parser.parse_known_args(argv)
    given = command_line.build_parser(RaisingParser).parse_args(rest)
    own.keeps_strategy = given.strategy != "auto" or any(vars(given)[name] for name in FSDP2_OPTIONS)
    if len(counts := {own.gpus, given.devices, given.simulate_world_size} - {None}) > 1:
        parser.error("--gpus, --devices and --simulate-world-size disagree. Give one.")
    own.gpus = counts.pop() if counts else 1
    if own.gpus > own.gpus_per_node and own.gpus % own.gpus_per_node:
        parser.error(f"{own.gpus} GPUs do not fill nodes of {own.gpus_per_node}. Change --gpus or --gpus-per-node.")
    if given.mbs * given.grad_acc_steps * given.seq_length > 2**31:
        parser.error("a rank's step has over 2 billion tokens. Check --mbs, --grad-acc-steps and --seq-length.")
    if given.device == "cpu":
        parser.error("a plan is for GPUs. Drop --device cpu.")
    if given.fp8 and not GPUS[own.gpu].has_fp8:
        parser.error(f"the {own.gpu} has no FP8. Drop --fp8, or choose another --gpu.")
    rest += [] if given.simulate_world_size else [f"--devices={own.gpus}"]
    job = resolve_options(read_options(rest), any_gpu=True)
    return own, choose_fast(job, rest, any_gpu=True) if job.fast else job


def traceable(job: Options) -> tuple[Options, list[str]]:
    """The nearest recipe that runs on fake tensors, and the flags that it lacks."""
    stand_ins: Json = {"jit_backend": "eager", "cuda_graphs": False, "activation_offload": False}
    if job.kernels == "liger":
        stand_ins["kernels"] = "stock"
    if job.attn_implementation not in ("sdpa", "eager"):
        stand_ins["attn_implementation"] = "sdpa"
    lacking = [
        " ".join(as_flags({name: vars(job)[name]})) for name, value in stand_ins.items() if vars(job)[name] != value
    ]
    return altered(job, **stand_ins), lacking


def new_estimate(model: Any, config: Config, job: Options) -> Estimate:
    ranks = job_size(job) if job.strategy == "fsdp2" and job_size(job) > 1 else None
    estimate = Estimate(model, config, altered(traceable(job)[0], devices=1, simulate_world_size=ranks))
    estimate.add(job.mbs, job.mbs + max(2, 4096 // job.seq_length))
    return estimate


def variant(job: Options, gpus: int, strategy: str, shard_size: int | None = None) -> Options:
    changes: Json = {"cuda_graphs": job.cuda_graphs and strategy == "auto"}
    if strategy == "fsdp2":
        changes |= {"shard_size": shard_size, "compile_scope": "block"}
    else:
        changes |= UNSHARDED | {"prefetch": Options.prefetch}
    return altered(job, **changes, devices=gpus, strategy=strategy, simulate_world_size=None)


def layouts(job: Options, own: argparse.Namespace) -> list[Options]:
    """Each way to run the recipe on 1 to 1,024 GPUs."""
    node, found = own.gpus_per_node, [variant(job, 1, "auto")]
    counts = {2**power for power in range(1, 11) if 2**power < node} | {node, own.gpus}
    counts |= {node * 2**power for power in range(11) if node * 2**power <= 1024}
    for gpus in sorted(counts - {1}):
        found += [variant(job, gpus, "ddp"), variant(job, gpus, "fsdp2")]
        if (shards := job.shard_size or node) < gpus and not gpus % shards:
            found.append(variant(job, gpus, "fsdp2", shards))
    return found


@dataclass(frozen=True)
class Planner:
    own: argparse.Namespace
    links: Links
    memory_bytes: int
    compute_rate: float | None
    model: Any
    config: Config
    estimates: dict[Any, Estimate] = field(default_factory=dict)

    def estimate(self, job: Options) -> Estimate:
        """The first job of each family is traced."""
        if family(job) not in self.estimates:
            self.estimates[family(job)] = new_estimate(self.model, self.config, job)
        return self.estimates[family(job)]

    def fits(self, peak: int, job: Options) -> bool:
        return peak * (1 + HEADROOM) + RUNTIME_BYTES * (1 if job.strategy == "auto" else 2) <= self.memory_bytes

    def row(self, job: Options) -> Json:
        estimate, gpus, shards = self.estimate(job), job_size(job), shard_count(job)
        peak = estimate.peak_of(job)
        sizes = range(1, max(LARGEST_BATCH, job.mbs) + 1)
        largest = bisect.bisect(sizes, False, key=lambda rows: not self.fits(sum(peak(rows).values()), job))
        parts, traffic = peak(job.mbs), count_traffic(estimate.groups, job)
        tokens, seconds = job.mbs * job.seq_length * job.grad_acc_steps, self.links.seconds(traffic, job)
        link_rate, low, high = tokens / seconds if seconds else None, None, None
        if self.compute_rate:
            low, high = tokens / (tokens / self.compute_rate + seconds), min(self.compute_rate, link_rate or math.inf)
        return {
            "gpus": gpus,
            "strategy": strategy_name(job),
            "shard_size": shards,
            "peak_bytes": sum(parts.values()),
            "by_component": parts,
            "fits": self.fits(sum(parts.values()), job),
            "largest_mbs": largest,
            "larger_may_fit": largest == len(sizes),
            "bytes_per_step": bytes_sent(traffic),
            "link_seconds_per_step": seconds,
            "link_tokens_per_second_per_gpu": link_rate,
            "compute_tokens_per_second_per_gpu": self.compute_rate,
            "tokens_per_second_per_gpu_low": low,
            "tokens_per_second_per_gpu_high": high,
        }


def strategy_name(job: Options) -> str:
    hybrid = job.strategy == "fsdp2" and shard_count(job) < job_size(job)
    return "hybrid" if hybrid else "plain" if job.strategy == "auto" else job.strategy


def family(job: Options) -> tuple[bool, ...]:
    """Jobs of one family hold the same tensors, apart from the size of their shards."""
    accumulates = job.grad_acc_steps > 1 and not job.forward_only
    holds_partial_sums = job.method == "full" and strategy_name(job) == "hybrid"  # Those of adapters are small.
    return (
        job.strategy == "fsdp2",
        shard_count(job) > 1,
        job.no_reshard_after_forward,
        accumulates,
        holds_partial_sums,
    )


def warn_about_limits(job: Options, assumes_mfu: bool, report: Report) -> None:
    if assumes_mfu and job.mbs * job.seq_length < 1024 and not job.cuda_graphs:
        message = "Under about 1,000 tokens a micro-batch, a GPU may wait for launches and miss the assumed MFU."
        report.warn("small_batch", f"{message} Raise --mbs or --seq-length, or give --one-gpu-rate.")
    if assumes_mfu and job.fp8:
        report.warn("fp8_not_timed", "The speed of compute is that of bfloat16. For FP8's, give --one-gpu-rate.")
    if job.var_seq_length or job.dataset:
        message = "Every row is taken to be full, so memory is the worst case."
        report.warn("full_rows", f"{message} With shorter rows, the link allows fewer tokens.")
    if job.method == "qlora":
        message = "The speeds leave out the decoding of NF4, and the memory leaves out one decoded weight."
        report.warn("nf4_not_timed", f"{message} Give --one-gpu-rate.")
    if job.cpu_offload:
        message = "The speeds leave out --cpu-offload's copies and host optimizer, and the fit leaves out host memory."
        report.warn("offload_not_timed", f"{message} Measure it with --simulate-world-size.")


def make_planner(own: argparse.Namespace, job: Options, result: Json) -> Planner:
    gpu, (recipe, result["not_traced"]) = GPUS[own.gpu], traceable(job)
    report = new_report(job, quiet=True)
    blueprint = draw_blueprint(recipe, report)
    flops, forward = blueprint.flops, blueprint.forward_flops
    result["model"] = blueprint.section
    mfu = (
        None if own.one_gpu_rate else own.mfu or (0.4 if (job.jit_backend, job.kernels) == ("eager", "stock") else 0.5)
    )
    rate = own.one_gpu_rate
    if mfu and isinstance(flops, Flops) and isinstance(forward, Flops):
        work = flops.per_token(job.seq_length) + forward.per_token(job.seq_length) * job.gradient_checkpointing
        rate = mfu * (datasheet_rate(gpu.device_name, job.dtype) or 0) / work
    elif mfu:
        report.warn("compute_unknown", f"The speed of compute is unknown: {flops}. Give --one-gpu-rate.")
    warn_about_limits(job, mfu is not None, report)
    links = Links(own.gpus_per_node, (own.link_speed or gpu.link_speed) * 1e9, own.network_speed * 1e9)
    memory = round((own.gpu_memory or gpu.memory_gib) * 2**30)
    result["assumptions"] = {"gpu": own.gpu, "memory_bytes": memory, "mfu": mfu, **asdict(links)}
    result["assumptions"] |= {"hop_seconds": HOP_SECONDS, "headroom": HEADROOM, "runtime_bytes": round(RUNTIME_BYTES)}
    result["warnings"] += report.result["warnings"]
    return Planner(own, links, memory, rate, blueprint.model, blueprint.config)


def token_seconds(row: Json) -> float:
    """Where the speed of compute is unknown, the link decides."""
    return 1 / (row["tokens_per_second_per_gpu_low"] or row["link_tokens_per_second_per_gpu"] or math.inf)


def fastest(planner: Planner, choices: list[Options]) -> Options | None:
    """The fastest that fits, with a rank's rows cut into the largest equal micro-batches that do."""
    found = []
    for choice in choices:
        rows = choice.mbs * choice.grad_acc_steps
        for mbs in range(min(rows, planner.row(choice)["largest_mbs"]), 0, -1):
            cut = altered(choice, mbs=mbs, grad_acc_steps=rows // mbs)
            if not rows % mbs and planner.row(cut)["fits"]:  # Accumulating holds gradients beside activations.
                found.append(cut)
                break
    return min(found, key=lambda one: token_seconds(planner.row(one)), default=None)


def recommend(planner: Planner, job: Options, jobs: list[Options]) -> tuple[Options | None, str]:
    """The job to run and the reason. The tokens of a rank's step stay as they are."""
    gpus, asked = planner.own.gpus, planner.row(job)
    best = fastest(planner, [job] + [one for one in jobs if one.devices == gpus and not planner.own.keeps_strategy])
    if asked["fits"] and (best is None or token_seconds(asked) <= 1.05 * token_seconds(planner.row(best))):
        return job, "It should fit as it is."
    if best is None and job.no_reshard_after_forward:
        best = fastest(planner, [altered(job, no_reshard_after_forward=False)])
    for count in sorted({one.devices for one in jobs if one.devices >= gpus}):
        best = best or fastest(planner, [one for one in jobs if one.devices == count])
    savers = {
        "dropping --no-reshard-after-forward": job.no_reshard_after_forward,
        "--gradient-checkpointing": not (job.gradient_checkpointing or job.forward_only),
        "--loss chunked": job.loss == "stock" and job.kernels == "stock",
        "--cpu-offload": not job.cpu_offload,
        "a shorter --seq-length": True,
    }
    advice = f"To save memory, try {', '.join(flag for flag, helps in savers.items() if helps)}."
    if best is None:
        return None, f"It fits on no number of these GPUs. {advice}"
    changes = {
        f"on {job_size(best)} GPUs": job_size(best) != gpus,
        f"with {strategy_name(best)}": strategy_name(best) != strategy_name(job) or job_size(best) != gpus,
        f"with shards of {shard_count(best)}": strategy_name(best) == "hybrid" and best.shard_size != job.shard_size,
        "with resharding": best.strategy == "fsdp2" and job.no_reshard_after_forward > best.no_reshard_after_forward,
        f"in micro-batches of {best.mbs}": best.mbs != job.mbs,
    }
    how = ", ".join(change for change, made in changes.items() if made)
    reason = f"It should {'be faster' if asked['fits'] else 'fit'} {how}."
    return best, reason if job_size(best) == gpus else f"{advice} {reason}"


def warn_about_link(asked: Json, rows: list[Json], job: Options) -> list[Json]:
    link, compute = (asked[f"{kind}_tokens_per_second_per_gpu"] for kind in ("link", "compute"))
    if not (link and compute and link < compute):
        return []
    others = [row for row in rows if row["gpus"] == asked["gpus"] and row["fits"]]
    remedies = [
        row["strategy"] for row in others if row["link_seconds_per_step"] < asked["link_seconds_per_step"] / 1.25
    ]
    remedies += ["a larger --mbs"] * (asked["largest_mbs"] > job.mbs)
    remedies += ["more --grad-acc-steps"] * (job.strategy == "ddp")
    message = f"The link is the limit: it allows {link / compute:.1%} of what compute does."
    message += f" These should help and fit: {', '.join(remedies)}." if remedies else ""
    if "ddp" in remedies and not job.no_reshard_after_forward:
        message += " To stay with FSDP2, plan again with --no-reshard-after-forward."
    return [{"code": "link_bound", "message": message}]


def make_plan(own: argparse.Namespace, job: Options) -> Json:
    result: Json = {"plan_schema_version": 1, "estimate": True, "config": vars(job), "warnings": []}
    jobs, planner = layouts(job, own), make_planner(own, job, result)
    result["traced_layers"] = planner.estimate(job).depths
    for one in sorted(jobs, key=lambda one: abs(job_size(one) - max(own.gpus, 8))):  # The nearest are traced.
        planner.estimate(one)
    for _ in range(2):  # The job's largest batch is traced too, since the place of the peak can move with the batch.
        planner.estimate(job).add(min(planner.row(job)["largest_mbs"], LARGEST_TRACE // job.seq_length) or 1)
    best, reason = recommend(planner, job, jobs)
    asked, rows = planner.row(job), [planner.row(one) for one in jobs]
    result["warnings"] += warn_about_link(asked, rows, job)
    command = best and repeat_command(best, min(best.devices, own.gpus_per_node))
    if best and command and best.devices > own.gpus_per_node:
        command = command.replace(
            " benchmark_peft.py", " --rdzv-backend=c10d --rdzv-endpoint=$HEAD_NODE benchmark_peft.py", 1
        )
    return result | {"job": asked, "scaling": rows, "advice": reason, "command": command}


def main(argv: Sequence[str]) -> int:
    set_up_logs(verbose=False)
    verbose = "--verbose" in argv
    try:
        own, job = parse(argv)
        with stdout_to_stderr():
            result = make_plan(own, job)
    except InputError as error:
        logger.opt(exception=verbose).error(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    print(plan_text.describe(result), file=sys.stderr if job.output == "-" else sys.stdout, flush=True)
    return 0 if write_json(result, job.output) else 1
