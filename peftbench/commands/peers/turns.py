"""The contenders, the job that they share, and their turns at it, each in a process of its own."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loguru import logger

from peftbench.core.data.batches import Data
from peftbench.core.data.load import load_data
from peftbench.core.environment import new_report
from peftbench.core.errors import InputError
from peftbench.core.flags import Json, as_flags
from peftbench.core.model.config import model_home
from peftbench.core.model.describe import draw_blueprint
from peftbench.core.model.experts import routed_experts
from peftbench.core.model.quantisation import forget_quantisation, scheme_of
from peftbench.core.model.structure import is_adapter
from peftbench.core.options import FAST_RECIPE, FLAGS, Options
from peftbench.core.parallel.world import World
from peftbench.core.provenance import script_path

PEERS = ("stock", "liger", "liger-compiled", "unsloth", "unsloth-offload", "axolotl")
RECIPES = {"inductor": as_flags(FAST_RECIPE), "fused": ["--kernels", "fused"], "fast": ["--fast"]}
FUSED_FLAGS = {
    "--no-hopper-matmuls": "fused and fast leave their frozen matmuls to cuBLAS",
    "--no-keep-attention": "fast spends no spare memory on attention's output",
}
JOB_FLAGS = tuple(name for name, declared in FLAGS.items() if declared.in_peers)
WORKER = Path(__file__).parent.with_name("peer_worker.py")
NO_TELEMETRY = {"UNSLOTH_DISABLE_STATISTICS": "1", "AXOLOTL_DO_NOT_TRACK": "1"}


def job_values(job: Options) -> Json:
    return {name: getattr(job, name) for name in JOB_FLAGS}


def recipes_with(fused_flags: Sequence[str]) -> dict[str, list[str]]:
    return RECIPES | {name: [*RECIPES[name], *fused_flags] for name in ("fused", "fast")}


def write_job(job: Options, folder: Path, fused_flags: Sequence[str] = ()) -> Json:
    """Leave the job and its tokens in the folder. Returns the description of the model."""
    report = new_report(job)
    blueprint = draw_blueprint(job, report)
    if job.load_weights and scheme_of(blueprint.config):
        raise InputError(f"{job.model} is quantised, and each trainer would keep it its own way. Drop --load-weights.")
    forget_quantisation(blueprint.config)

    if job.method == "qlora" and routed_experts(blueprint.model):
        raise InputError("The peers leave fused experts in floats, so they would do other work. Drop --method qlora.")
    batches = write_batches(load_data(blueprint.config, job, report), folder)

    home = model_home(job)
    if not job.load_weights:  # A worker will write random weights beside the config.
        home = str(folder / "model")
        blueprint.config.save_pretrained(home)
    if Path(home).is_dir():
        home = os.path.abspath(home)

    values = job_values(job) | {"model": home, "load_weights": True}
    ours = values | {"routing_skew": None}  # The checkpoint has it.
    for_worker = {
        "flags": as_flags({name: value for name, value in ours.items() if value is not None and value is not False}),
        **targets_for_peers(blueprint.model, job),
        "attention": job.attn_implementation,
        **batches,
        "recipes": recipes_with(fused_flags),
        "script_folder": str(script_path().parent),
    }
    (folder / "job.json").write_text(json.dumps(values | for_worker))
    return dict(blueprint.section)


def write_batches(data: Data, folder: Path) -> Json:
    """Those of our own run. Returns their files, and the tokens of the timed steps without padding."""
    job = data.options
    host = World(0, 1, torch.device("cpu"))
    batches = [next(data.step(step, host)) for step in range(job.max_steps)]
    planes = {"tokens": [batch.input_ids for batch in batches]}
    if job.packing:
        planes["labels"] = [batch.labels for batch in batches]
        planes["positions"] = [batch.packing["position_ids"] for batch in batches]
    for name, steps in planes.items():
        np.save(folder / f"{name}.npy", np.stack(steps))
    timed_tokens = sum(sum(batch.lengths) for batch in batches[job.skip_iters :])
    return {name: str(folder / f"{name}.npy") for name in planes} | {"timed_tokens": timed_tokens}


def targets_for_peers(model: Any, job: Options) -> Json:
    """In peft's terms, which has no targets `experts` and `dense-linear`."""
    config = model.peft_config["default"]
    if {name.lower() for name in job.lora_targets} & {"experts", "dense-linear"}:
        return {"targets": sorted(config.target_modules or ()), "parameters": sorted(config.target_parameters or ())}
    return {"targets": adapted_names(model) if job.lora_targets == ["all-linear"] else job.lora_targets}


def adapted_names(model: Any) -> list[str]:
    """Of the layers that have adapters, such as q_proj."""
    paths = [name.split(".lora_")[0] for name, _ in model.named_parameters() if is_adapter(name)]
    return sorted({path.rpartition(".")[2] for path in paths})


def worker_environment(folder: Path) -> dict[str, str]:
    """A later turn reuses what an earlier one compiled and tuned. The user's own settings for that come first."""
    caches = {"UNSLOTH_COMPILE_LOCATION": str(folder / "unsloth"), "TRITON_CACHE_AUTOTUNING": "1"}
    return caches | dict(os.environ) | NO_TELEMETRY


def run_worker(name: str, folder: Path, own: argparse.Namespace) -> Json:
    """A contender's turn, or one of the worker's chores. A failure is in the answer's status."""
    logger.info(f"Running {name}")
    answer = folder / "turn.json"
    answer.unlink(missing_ok=True)
    pythons = dict(own.python)
    python = pythons.get(name) or pythons.get(name.removesuffix("-offload"), sys.executable)
    command = [python, str(WORKER), str(folder), name]
    environment = worker_environment(folder)
    log = 2 if own.verbose else subprocess.DEVNULL  # 2 is standard error.
    try:
        status = subprocess.run(command, env=environment, stdout=log, stderr=log, timeout=own.timeout).returncode
    except subprocess.TimeoutExpired:
        return {"status": "failed", "error": f"No result within {own.timeout} s. Raise --timeout.", "timed_out": True}
    if not answer.exists():
        return {"status": "failed", "error": f"Its process ended with status {status}. --verbose shows its output."}
    return json.loads(answer.read_text())


def turn_order(names: list[str], rounds: int) -> list[str]:
    """Forwards, then backwards, so that a card that warms up favours no one."""
    order: list[str] = []
    for round_number in range(rounds):
        order += reversed(names) if round_number % 2 else names
    return order


def take_turns(own: argparse.Namespace, folder: Path) -> Iterator[tuple[str, Json]]:
    """Each turn as it ends, with its contender's name. A contender has no more after one that is not `ok`."""
    names = [name for name in (*PEERS, *RECIPES) if name in own.only]
    out = set()
    for name in turn_order(names, own.rounds):
        if name in out:
            continue
        turn = run_worker(name, folder, own)
        if turn["status"] != "ok":
            out.add(name)
        yield name, turn
