"""Time each graph of one training step, and each of Thunder's parts of it, under eager, inductor and Thunder.

  peftbench graphs --model deepseek-ai/DeepSeek-R1-Distill-Qwen-7B --seq-length 4096
  peftbench graphs --model tiny --group-by executor --output graphs.json --repro repros

It also takes the flags of benchmark-peft for one device. Gains are counted from --jit-backend, by default thunder.
Exit status: 0 done, even if an executor failed on a part; 2 bad options or input; 3 out of memory; 130 interrupted.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace

from loguru import logger

from peftbench.core.command_line import build_parser, parse_options
from peftbench.core.compile import thunder_settings
from peftbench.core.derived import uses_varlen
from peftbench.core.environment import new_report
from peftbench.core.failures import log_failure, record_failure
from peftbench.core.flags import Parser, number
from peftbench.core.options import Options, altered
from peftbench.core.output import set_up_logs, stdout_to_stderr, writable_folder
from peftbench.core.prepare import ready_to_train
from peftbench.core.resolve import resolve_options
from peftbench.core.result import Report
from peftbench.core.steps import Loop

from .capture import Recorder
from .study import Study, measure, require_extra, study_step
from .text import GROUPS

__all__ = ["Study", "main", "measure"]

ONE_RUN_ONLY = ("check", "profile", "nvtx", "save_dir", "resume", "report_to", "cuda_graphs", "fast", "fp8")


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, Options]:
    parser = Parser(
        "peftbench graphs",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--group-by", type=str.lower, choices=GROUPS, default="part", help="of the table of details (default: part)")
    add("--seconds", type=number(float, 0), default=1, metavar="X", help="for an executor on a part (default: 1)")
    add("--repro", metavar="DIR", help="write a stand-alone script for each part")
    add("--output", metavar="FILE", help="write JSON that pytest-benchmark opens; - is standard output")
    own, rest = parser.parse_known_args(argv)
    given = build_parser().parse_args(rest)
    if unfit := [name for name in ONE_RUN_ONLY if vars(given)[name]]:
        parser.error(f"--{unfit[0].replace('_', '-')} is not for timing graphs. Drop it.")
    if given.kernels.lower() == "fused":
        parser.error("--kernels fused has no graphs. benchmark-peft --profile shows where its time goes.")
    output = [] if own.output is None else [f"--output={own.output}"]
    job = parse_options(["--max-steps=12", *rest, "--jit-backend=thunder", *output])
    own.baseline = (
        build_parser().parse_args(["--jit-backend=thunder", *rest]).jit_backend.replace("torchjit", "inductor")
    )
    refusals = {
        "thunder+jit does not go through dynamo, so it has no graphs. Use thunder.": own.baseline == "thunder+jit",
        "graphs are timed on one device; DDP and FSDP2 act outside them. Drop the flags for ranks.": job.strategy
        != "auto",
        "--skip-iters must be at least 1, since a backend compiles in its first step.": not job.skip_iters,
        "--repro cannot be empty. Is a shell variable unset?": own.repro == "",
        "--packing, --method qlora and --kernels liger bring operators that a stand-alone script lacks. Drop them, or "
        "--repro.": own.repro and (uses_varlen(job) or job.method == "qlora" or job.kernels == "liger"),
        "a stand-alone script does not set up Transformer Engine. Drop it from --thunder-executors, or drop --repro.": (
            own.repro and "transformer_engine" in map(str.lower, job.thunder_executors or ())
        ),
    }
    for message in (message for message, applies in refusals.items() if applies):
        parser.error(message)
    return own, job


def study_job(own: argparse.Namespace, job: Options, report: Report) -> Study:
    recorder = Recorder(thunder_settings(job))
    # With B at zero, A would have no gradient.
    with ready_to_train(job, report=report, nonzero_adapters=True, backend=recorder) as (trainer, data, world):
        loop = Loop.start(trainer, data, world)
        report.enter("timing the graphs")
        counts = (job.skip_iters, job.max_steps - job.skip_iters)
        study = study_step(lambda: loop.step(0), recorder, own.baseline, own.seconds, counts)
    return replace(study, result=study.result | {"config": vars(altered(job, jit_backend=own.baseline))})


def main(argv: Sequence[str]) -> int:
    own, job = parse(argv)
    set_up_logs(job.verbose)
    report = new_report(job)
    try:
        with stdout_to_stderr():
            require_extra()
            report = new_report(job := resolve_options(job))
            folder = own.repro and writable_folder(own.repro, "--repro")
            study = study_job(own, job, report)
        print(study.tables(own.group_by), file=sys.stderr if own.output == "-" else sys.stdout, flush=True)
        written = own.output is None or study.save(own.output)
        if folder:
            report.enter("writing the scripts")
            logger.info(f"Wrote {len(study.write_repros(folder))} script(s) to {folder}")
    except (Exception, KeyboardInterrupt) as error:
        status = record_failure(error, report, None)
        log_failure(error, status, report)
        return status
    return 0 if written else 1
