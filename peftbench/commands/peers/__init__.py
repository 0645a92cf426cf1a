"""The same LoRA job through transformers + peft, Liger, Unsloth, Axolotl and our recipes, on one device.

  peftbench peers --model meta-llama/Llama-3.1-8B --mbs 4 --seq-length 1024
  peftbench peers --only stock,unsloth,fast --python unsloth=.venv-unsloth/bin/python --output peers.json

It also takes those flags of benchmark-peft that describe the job: {flags}.
Exit status: 0 done, 2 bad options or input, 130 interrupted, 1 if a contender failed or did other work, or none ran.
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from loguru import logger

from peftbench.core.command_line import changed_options, parse_options
from peftbench.core.errors import InputError
from peftbench.core.flags import Json, Parser, UsageError, exiting_on_usage_errors, flag_name, name_list, number
from peftbench.core.options import Options, altered
from peftbench.core.output import json_text, print_beside, set_up_logs, write_json, write_whole
from peftbench.core.resolve import resolve_options
from peftbench.core.result import EXIT_STATUS
from peftbench.core.signals import stopping_on_sigterm

from .judging import FIRST_LOSS_TOLERANCE, judge, judge_all, overall_status
from .text import table
from .turns import FUSED_FLAGS, JOB_FLAGS, PEERS, RECIPES, job_values, run_worker, take_turns, turn_order, write_job


def interpreter(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if name not in PEERS:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PYTHON, with a name from {', '.join(PEERS)}")
    program = shutil.which(path)
    if program is None:
        raise argparse.ArgumentTypeError(f"{path!r} is not a program. Give NAME=PYTHON, with the path of a python")
    return name, os.path.abspath(program)


def build_parser() -> Parser:
    description = str(__doc__).format(flags=" ".join(map(flag_name, JOB_FLAGS)))
    parser = Parser("peftbench peers", description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    count = number(int, 1)
    add = parser.add_argument
    add("--only", type=name_list, metavar="NAMES", help=",".join([*PEERS, *RECIPES]))
    add("--rounds", type=count, default=2, metavar="N", help="turns for each (default: 2)")
    add("--python", type=interpreter, action="append", default=[], metavar="NAME=PYTHON", help="a peer's interpreter")
    add("--timeout", type=count, default=900, metavar="SECONDS", help="for one turn (default: 900)")
    for flag, text in FUSED_FLAGS.items():
        add(flag, dest="fused_flags", action="append_const", const=flag, default=[], help=text)
    add("--output", metavar="FILE", help="write the result as JSON; - is standard output")
    add("--verbose", action="store_true", help="show what the contenders print")
    return parser


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, Options]:
    """This command's own options, and the job. Bad flags end the program."""
    parser = build_parser()
    own, job_argv = parser.parse_known_args(argv)
    everyone = [*PEERS, *RECIPES]
    if unknown := [name for name in own.only or () if name not in everyone]:
        parser.error(f"--only has {', '.join(unknown)}. Choose from {', '.join(everyone)}.")
    if own.output is not None:  # A run's validation tells whether it can be written.
        job_argv.append(f"--output={own.output}")
    given = parse_options(["--max-steps=20", "--skip-iters=3", *job_argv])
    job = altered(resolve_options(given), method=given.method)  # A config's own quantisation does not count.
    with exiting_on_usage_errors():
        require_job_for_all(altered(job, attn_implementation=given.attn_implementation))
    if not job.gradient_checkpointing:
        if "unsloth-offload" in (own.only or ()):
            parser.error("unsloth-offload is a kind of checkpointing. Add --gradient-checkpointing.")
        everyone.remove("unsloth-offload")
    if own.only is None:
        own.only = everyone if job.device == "cuda" else ["stock", "inductor"]
    return own, job


def require_job_for_all(job: Options) -> None:
    if job.dtype == "float16":
        raise UsageError("the peers' loops scale no loss, which --dtype float16 needs. Use bfloat16 or float32.")
    if job.method == "full":
        raise UsageError("the peers are set up for adapters. Use --method lora or qlora.")
    for name in changed_options(job):
        if name not in (*JOB_FLAGS, "output"):
            raise UsageError(f"not every peer has {flag_name(name)}. Drop it.")
    if job.skip_iters < 2:
        raise UsageError("--skip-iters must be at least 2, since contenders compile in their first steps.")
    if job.load_weights and job.fixed_num_hidden_layers:
        raise UsageError("peers load a checkpoint whole. Drop --load-weights or --fixed-num-hidden-layers.")


def compare(own: argparse.Namespace, job: Options, folder: Path) -> Json:
    """What --output writes. The folder holds what the contenders share."""
    model = write_job(job, folder, getattr(own, "fused_flags", ()))  # Released callers may make their own `own`.
    if not job.load_weights:
        written = run_worker("checkpoint", folder, own)
        if written["status"] != "ok":
            raise InputError(f"Cannot make the random checkpoint in {folder}. {written['error']}")
    result: Json = {
        "peers_schema_version": 1,
        "status": "interrupted",  # Until the last turn is done.
        "config": job_values(job),
        "model": model,
        "matmul": run_worker("matmul", folder, own),
        "contenders": {},
    }
    turns: dict[str, list[Json]] = {}
    try:
        for name, turn in take_turns(own, folder):
            turns.setdefault(name, []).append(turn)
            result["contenders"] = judge_all(turns, job, model)
            save_progress(result, own.output)
    except KeyboardInterrupt:
        if not result["contenders"]:
            raise
        return result
    return result | {"status": overall_status(result["contenders"])}


def save_progress(result: Json, output: str | None) -> None:
    """In case this process is killed outright. A stream gets only the final result, since it cannot be rewritten."""
    if output is None or output == "-":
        return
    file = Path(output)
    if file.exists() and not file.is_file():
        return
    try:
        write_whole(file, json_text(result))
    except OSError as error:
        logger.warning(f"Cannot save the turns so far to {output} ({error.strerror}). The end of the run tries again.")


def main(argv: Sequence[str]) -> int:
    set_up_logs(verbose=False)
    with stopping_on_sigterm():
        try:
            own, job = parse(argv)
            with tempfile.TemporaryDirectory(prefix="peftbench-") as folder:
                result = compare(own, job, Path(folder))
        except InputError as error:
            logger.error(str(error))
            return 2
        except KeyboardInterrupt:
            return 130
        print_beside(table(result), own.output)
        return EXIT_STATUS[result["status"]] if write_json(result, own.output) else 1


# Released names.
__all__ = [
    "FIRST_LOSS_TOLERANCE", "JOB_FLAGS", "PEERS", "RECIPES", "compare", "interpreter", "judge", "main", "parse",
    "run_worker", "table", "turn_order", "write_job",
]  # fmt: skip
