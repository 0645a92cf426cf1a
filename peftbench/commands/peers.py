"""The same LoRA job through transformers + peft, Liger, Unsloth and our recipes, side by side on one device.

  peftbench peers --model meta-llama/Llama-3.1-8B --mbs 4 --seq-length 1024
  peftbench peers --only stock,unsloth,fast --python unsloth=.venv-unsloth/bin/python --output peers.json

It also takes those flags of benchmark-peft that describe the job: {flags}.
Exit status: 0 done, 2 bad options or input, 130 interrupted, 1 if a contender failed or did other work, or none ran.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger

from peftbench.core.command_line import changed_options, parse_options
from peftbench.core.data.load import load_data
from peftbench.core.environment import new_report
from peftbench.core.errors import InputError
from peftbench.core.flags import Json, Parser, as_flags, name_list, number
from peftbench.core.model.config import model_home
from peftbench.core.model.describe import draw_blueprint
from peftbench.core.model.structure import is_adapter
from peftbench.core.options import FAST_RECIPE, Options
from peftbench.core.output import set_up_logs, write_json
from peftbench.core.provenance import script_path
from peftbench.core.resolve import resolve_options
from peftbench.core.result import EXIT_STATUS
from peftbench.core.text import size_text

PEERS = ("stock", "liger", "liger-compiled", "unsloth")
RECIPES = {"inductor": as_flags(FAST_RECIPE), "fused": ["--kernels", "fused"], "fast": ["--fast"]}
JOB_FLAGS = (
    "model", "load_weights", "fixed_num_hidden_layers", "device", "dtype", "lora_rank", "lora_alpha", "lora_dropout",
    "lora_targets", "lr", "seed", "mbs", "seq_length", "gradient_checkpointing", "max_steps",
    "skip_iters",
)  # fmt: skip
FIRST_LOSS_TOLERANCE = 2e-3  # Adapters start at zero, so only rounding separates the first losses.


def interpreter(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if name not in PEERS:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PYTHON, with a name from {', '.join(PEERS)}")
    if not (found := shutil.which(path)):
        raise argparse.ArgumentTypeError(f"{path!r} is not a program. Give NAME=PYTHON, with the path of a python")
    return name, os.path.abspath(found)


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, Options]:
    text = str(__doc__).format(flags=" ".join(as_flags(dict.fromkeys(JOB_FLAGS, True))))
    parser = Parser("peftbench peers", description=text, formatter_class=argparse.RawDescriptionHelpFormatter)
    everyone, count = [*PEERS, *RECIPES], number(int, 1)
    parser.add_argument("--only", type=name_list, metavar="NAMES", help=",".join(everyone))
    parser.add_argument("--rounds", type=count, default=2, metavar="N", help="turns for each (default: 2)")
    parser.add_argument(
        "--python", type=interpreter, action="append", default=[], metavar="NAME=PYTHON", help="a peer's interpreter"
    )
    parser.add_argument("--timeout", type=count, default=900, metavar="SECONDS", help="for one turn (default: 900)")
    parser.add_argument("--output", metavar="FILE", help="write the result as JSON; - is standard output")
    parser.add_argument("--verbose", action="store_true", help="show what the contenders print")
    own, rest = parser.parse_known_args(argv)
    if unknown := [name for name in own.only or () if name not in everyone]:
        parser.error(f"--only has {', '.join(unknown)}. Choose from {', '.join(everyone)}.")
    output = [] if own.output is None else [f"--output={own.output}"]
    job = resolve_options(parse_options(["--max-steps=20", "--skip-iters=3", *rest, *output]))
    if others := [name for name in changed_options(job) if name not in (*JOB_FLAGS, "output")]:
        parser.error(f"not every peer has --{others[0].replace('_', '-')}. Drop it.")
    if job.skip_iters < 2:
        parser.error("--skip-iters must be at least 2, since contenders compile in their first steps.")
    if job.load_weights and job.fixed_num_hidden_layers:
        parser.error("peers load a checkpoint whole. Drop --load-weights or --fixed-num-hidden-layers.")
    own.only = own.only or (everyone if job.device == "cuda" else ["stock", "inductor"])
    return own, job


def write_job(job: Options, folder: Path) -> Json:
    """Leave the job and its tokens in the folder. Returns the description of the model."""
    report = new_report(job)
    blueprint = draw_blueprint(job, report)
    config, model = blueprint.config, blueprint.model
    data, home = load_data(config, job, report), model_home(job)
    tokens = np.stack([data.tokens(row) for row in range(job.max_steps * job.mbs)])
    np.save(folder / "tokens.npy", tokens.reshape(job.max_steps, job.mbs, -1))
    if not job.load_weights:
        config.save_pretrained(home := str(folder / "model"))
    shared = {name: vars(job)[name] for name in JOB_FLAGS}
    shared |= {"model": os.path.abspath(home) if Path(home).is_dir() else home, "load_weights": True}
    adapted = {name.split(".lora_")[0].rpartition(".")[2] for name, _ in model.named_parameters() if is_adapter(name)}
    more = {
        "flags": as_flags({name: value for name, value in shared.items() if value is not None and value is not False}),
        "targets": sorted(adapted) if job.lora_targets == ["all-linear"] else job.lora_targets,
        "tokens": str(folder / "tokens.npy"),
        "recipes": RECIPES,
        "script_folder": str(script_path().parent),
    }
    (folder / "job.json").write_text(json.dumps(shared | more))
    return dict(blueprint.section)


def run_worker(name: str, folder: Path, own: argparse.Namespace) -> Json:
    logger.info(f"Running {name}")
    answer, python = folder / "turn.json", dict(own.python).get(name, sys.executable)
    answer.unlink(missing_ok=True)
    command = [python, str(Path(__file__).with_name("peer_worker.py")), str(folder), name]
    quiet = {"UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_COMPILE_LOCATION": str(folder / "unsloth")}
    log = 2 if own.verbose else subprocess.DEVNULL
    try:
        status = subprocess.run(command, env=os.environ | quiet, stdout=log, stderr=log, timeout=own.timeout).returncode
    except subprocess.TimeoutExpired:
        return {"status": "failed", "error": f"No result within {own.timeout} s. Raise --timeout."}
    if not answer.exists():
        return {"status": "failed", "error": f"Its process ended with status {status}. --verbose shows its output."}
    return json.loads(answer.read_text())


def turn_order(names: list[str], rounds: int) -> list[str]:
    """Forwards, then backwards, so that a card that warms up favours no one."""
    return [name for done in range(rounds) for name in names[:: -1 if done % 2 else 1]]


def judge(turns: list[Json], first_loss: float | None, job: Options, model: Json) -> Json:
    """One contender's figures. One that failed, or that did other work, gets none."""
    entry: Json = {"status": "ok", "error": None, "tokens_per_second": None, "peak_allocated_bytes": None}
    entry["turns"] = turns
    for turn in turns:
        if turn["status"] != "ok":
            return entry | {"status": turn["status"], "error": turn["error"]}
        count, loss = turn["parameters_trainable"], turn["losses"][0]
        differences = {
            f"It trains {count:,} parameters, not {model['parameters_trainable']:,}.": (
                count != model["parameters_trainable"]
            ),
            f"{turn['adapters_unmoved']} of its adapters are still zero.": turn["adapters_unmoved"] and job.lr,
            "Its loss is not finite.": not all(map(math.isfinite, turn["losses"])),
            f"Its first loss is {loss:.4f}, and the first contender's is {first_loss}.": (
                first_loss is not None and abs(loss / first_loss - 1) > FIRST_LOSS_TOLERANCE
            ),
        }
        if difference := next((text for text, found in differences.items() if found), None):
            return entry | {"status": "other_work", "error": difference}
    tokens = (job.max_steps - job.skip_iters) * job.mbs * job.seq_length
    for turn in turns:
        turn["tokens_per_second"] = tokens / turn["seconds"]
    entry["tokens_per_second"] = tokens * len(turns) / sum(turn["seconds"] for turn in turns)
    entry["peak_allocated_bytes"] = max(turn["peak_allocated_bytes"] or 0 for turn in turns) or None
    return entry


def table(result: Json) -> str:
    entries, flops, ceiling = result["contenders"], result["model"]["flops_per_token"], result["matmul"]
    config = result["config"]
    rates = {name: entry["tokens_per_second"] for name, entry in entries.items() if entry["status"] == "ok"}
    best_peer = max((rate for name, rate in rates.items() if name in PEERS), default=None)
    heads = ["", "tokens/s", "turns", "over stock", "over the fastest peer", "of the matmul rate", "peak allocated"]
    rows, notes = [heads, ["---"] * len(heads)], []
    for name, entry in entries.items():
        if name not in rates:
            rows.append([name, entry["status"].replace("_", " "), *[""] * 5])
            notes.append(f"{name}: {entry['error']}")
            continue
        rate, peak = rates[name], entry["peak_allocated_bytes"]
        turns = ", ".join(f"{turn['tokens_per_second']:,.0f}" for turn in entry["turns"])
        ratios = [f"{rate / other:.3f}" if other else "" for other in (rates.get("stock"), best_peer)]
        share = f"{rate * flops / ceiling['flops_per_second']:.1%}" if flops and ceiling["status"] == "ok" else ""
        rows.append([name, f"{rate:,.0f}", turns, *ratios, share, size_text(peak) if peak else ""])
        notes += [f"{name}: {' '.join(turn['recipe'])}" for turn in entry["turns"][:1] if name == "fast"]
        mean = max(turn["seconds"] for turn in entry["turns"]) / (config["max_steps"] - config["skip_iters"])
        if (longest := max(turn["longest_call_seconds"] for turn in entry["turns"])) > 3 * mean:
            notes.append(f"{name}: one step took {longest / mean:.0f} times the mean. Raise --skip-iters, and repeat.")
    notes += ["Interrupted: some turns are missing."] * (result["status"] == "interrupted")
    if ceiling["status"] == "ok":
        notes.append(f"matmul rate: {ceiling['flops_per_second'] / 1e12:.4g} TFLOP/s on {ceiling['device_name']}")
    else:
        notes.append(f"matmul rate: {ceiling['error']}")
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *notes])


def compare(own: argparse.Namespace, job: Options, folder: Path) -> Json:
    model, turns, stopped = write_job(job, folder), dict[str, list[Any]](), False
    if not job.load_weights and (written := run_worker("checkpoint", folder, own))["status"] != "ok":
        raise InputError(f"Cannot make the random checkpoint in {folder}. {written['error']}")
    ceiling = run_worker("matmul", folder, own)
    try:
        for name in turn_order([name for name in (*PEERS, *RECIPES) if name in own.only], own.rounds):
            if all(turn["status"] == "ok" for turn in turns.get(name, [])):
                turns[name] = [*turns.get(name, []), run_worker(name, folder, own)]
    except KeyboardInterrupt:
        if not turns:
            raise
        stopped = True
    first_loss = next((found[0]["losses"][0] for found in turns.values() if found[0]["status"] == "ok"), None)
    entries = {name: judge(found, first_loss, job, model) for name, found in turns.items()}
    failed = {entry["status"] for entry in entries.values()} - {"absent"} != {"ok"}
    return {
        "peers_schema_version": 1,
        "status": "interrupted" if stopped else "error" if failed else "ok",
        "config": {name: vars(job)[name] for name in JOB_FLAGS},
        "model": model,
        "matmul": ceiling,
        "contenders": entries,
    }


def main(argv: Sequence[str]) -> int:
    set_up_logs(verbose=False)
    try:
        own, job = parse(argv)
        with tempfile.TemporaryDirectory(prefix="peftbench-") as folder:
            result = compare(own, job, Path(folder))
    except InputError as error:
        logger.error(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    print(table(result), file=sys.stderr if own.output == "-" else sys.stdout, flush=True)
    return EXIT_STATUS[result["status"]] if write_json(result, own.output) else 1
