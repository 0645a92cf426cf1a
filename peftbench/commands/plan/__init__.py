"""Estimate which GPUs a job needs, for how long and at what cost, with no GPU and no weights.

  peftbench plan --model Qwen/Qwen3-8B --seq-length 4096 --tokens 2e8 --gpu h100,l40s --price h100=2.5,l40s=0.9
  peftbench plan --model meta-llama/Llama-2-70b-hf --seq-length 4096 --gradient-checkpointing --gpu h100 --gpus 8
  peftbench plan --model lmsys/vicuna-13b-v1.5 --gpu rtx3090 --gpus 2 --link-speed 0.4 --output plan.json

It also takes every flag of benchmark-peft. Exit status: 0 done, fit or not; 2 bad options, or a model that cannot be
traced; 130 interrupted.
"""

import argparse
import gc
from collections.abc import Sequence

from loguru import logger

from peftbench.core.derived import job_size
from peftbench.core.errors import InputError
from peftbench.core.flags import Json, Parser, RaisingParser, exiting_on_usage_errors
from peftbench.core.options import Options
from peftbench.core.output import print_beside, set_up_logs, stdout_to_stderr, write_json

from .advice import fastest, launch_command, recommend, token_seconds, warn_about_advice, warn_about_link
from .arguments import add_arguments, settle
from .choose import choose
from .estimate import new_estimate, traceable
from .planner import HEADROOM, LARGEST_BATCH, RUNTIME_BYTES, Planner, make_planner, warn_about_limits
from .strategies import family, layouts, strategy_name, takes_the_recipe, variant
from .text import describe

LARGEST_TRACE = 2**17  # Tokens. A chunked loss takes long to trace beyond it, and is by then a straight line.


def build_parser() -> Parser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = RaisingParser("peftbench plan", description=__doc__, formatter_class=formatter, allow_abbrev=False)
    add_arguments(parser)
    return parser


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, Options]:
    """`read_arguments` for a command line, where bad flags end the program."""
    with exiting_on_usage_errors():
        return read_arguments(argv)


def read_arguments(argv: Sequence[str]) -> tuple[argparse.Namespace, Options]:
    """This command's own options, and the job. Raises InputError."""
    own, job_argv = build_parser().parse_known_args(argv)
    return own, settle(own, job_argv)


def make_plan(own: argparse.Namespace, job: Options) -> Json:
    """What --output writes. Raises InputError for a model that cannot be read or traced."""
    result: Json = {"plan_schema_version": 1, "estimate": True, "config": vars(job), "warnings": []}
    planner = make_planner(own, job, result)
    job = planner.extras.taken_from(job)  # Each row and each choice gets its own.
    result |= {"workload": None, "choices": [], "recommended": None, "kept_as_given": {}, "choice_warnings": []}
    if getattr(own, "chooses", False):  # Released callers may make their own `own`.
        result |= choose(planner, job)
        logger.info("Tracing the job as given.")
    jobs = [layout for layout in layouts(job, own) if takes_the_recipe(layout, planner.model)]
    take_traces(planner, job, jobs)
    best, reason = recommend(planner, job, jobs)
    asked = planner.row(job)
    scaling = [planner.row(layout) for layout in jobs]
    result["warnings"] += warn_about_link(asked, scaling, planner.as_run(job))
    if best is not None and best != job and not result["choices"]:
        result["warnings"] += warn_about_advice(planner.row(best))
    return result | {
        "traced_layers": planner.estimate(planner.as_run(job)).depths,
        "job": asked,
        "scaling": scaling,
        "advice": reason,
        "command": None if best is None else launch_command(planner.as_run(best), own.gpus_per_node),
    }


def take_traces(planner: Planner, job: Options, jobs: list[Options]) -> None:
    """Only the first of each family is traced, so begin with the job, and go on with the layouts nearest to it."""
    planner.estimate(job)
    centre = max(planner.own.gpus, 8)
    first_of_family = {family(job): job}
    for layout in sorted(jobs, key=lambda layout: abs(job_size(layout) - centre)):
        planner.estimate(layout)
        planner.estimate(planner.as_run(layout))
        first_of_family.setdefault(family(layout), layout)
    tiles_its_mlp = job.kernels == "fused" and (
        job.gradient_checkpointing or job.activation_offload or job.lora_dropout
    )
    to_refine = first_of_family.values() if tiles_its_mlp else [job]  # Tiles bend the peak's line.
    for layout in to_refine:
        trace_largest_batch(planner, planner.lean(layout))


def trace_largest_batch(planner: Planner, job: Options) -> None:
    """The place of the peak can move with the batch."""
    for _ in range(2):
        rows = min(planner.memory(job)["largest_mbs"], LARGEST_TRACE // job.seq_length)
        planner.estimate(job).add(max(rows, 1))


def main(argv: Sequence[str]) -> int:
    set_up_logs(verbose=False)
    gc.freeze()  # Or each full collection would go through all that the libraries hold.
    try:
        own, job = parse(argv)
        with stdout_to_stderr():
            result = make_plan(own, job)
    except InputError as error:
        logger.opt(exception="--verbose" in argv).error(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        gc.unfreeze()
    print_beside(describe(result), job.output)
    return 0 if write_json(result, job.output) else 1


# Released names.
__all__ = [
    "HEADROOM", "LARGEST_BATCH", "LARGEST_TRACE", "RUNTIME_BYTES", "Planner", "family", "fastest", "layouts", "main",
    "make_plan", "make_planner", "new_estimate", "parse", "recommend", "strategy_name", "token_seconds", "traceable",
    "variant", "warn_about_limits", "warn_about_link",
]  # fmt: skip
