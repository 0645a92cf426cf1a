"""Saving."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from loguru import logger

from .addon_loader import addon_errors, load_addon
from .data.batches import Data
from .data.documents import load_data
from .errors import InputError, first_line
from .memory import forget_peaks
from .model.structure import find_blocks
from .model.weights import Plan, stored_weights
from .options import Json, Options, altered, repeat_command
from .output import stdout_to_stderr, strict
from .parallel.sharding import keeps_base
from .parallel.world import World
from .result import Report
from .trainer import Trainer


def resumed_data(plan: Plan, world: World, report: Report) -> Data:
    """The data from where --resume left off, if it is given. Refuses what cannot be resumed or saved."""
    o, stored = plan.options, plan.checkpoint or {}
    checkpoints = load_addon("checkpoint", "--save-dir" if o.save_dir else "--resume")
    few = (whole for _, whole in stored_weights({name: stored[name] for name in checkpoints.one_of_each(stored)}))
    report.job = checkpoints.identify_job(o, report.result, plan.config.get_text_config().to_dict(), few)
    with addon_errors(checkpoints.CheckpointError):
        saved = o.resume and checkpoints.find_start(o, report.job, report.warn)
        step, row = (saved.step, saved.position["rows"]) if saved else (0, 0)
        if len(set(world.gather(step))) > 1:
            raise InputError(f"The nodes find different steps in --resume {o.resume}. Use a folder that all share.")
        if o.save_dir:
            checkpoints.require_writable(Path(o.save_dir), step)
    data = load_data(plan.config, o, report, step, row)
    if saved:
        report.result.update(resumed_from=str(saved.path), command=repeat_command(altered(o, resume=str(saved.path))))
        checkpoints.compare_position(saved, checkpoints.position(o, row, data.tokens(0)), report.warn)
    if o.save_dir and not (o.dataset and (o.load_weights or o.method == "full")):
        what, flag = ("weights", "--load-weights") if o.dataset else ("tokens", "--dataset")
        report.warn("saving_random", f"The {what} are random, so what is saved serves only --resume. Add {flag}.")
    return data


def restore(trainer: Trainer, optimizer: Any, world: World, report: Report) -> None:
    report.enter("resuming")
    checkpoints = load_addon("checkpoint", "--resume")
    trainer.reshard()
    with addon_errors(checkpoints.CheckpointError):
        saved = checkpoints.newest(Path(report.result["resumed_from"]))
        if not checkpoints.load(saved, trainer.model, optimizer, world.device, world.hosts):
            logger.info("The ranks or devices are not those that saved, so any dropout draws other masks.")


def save(trainer: Trainer, optimizer: Any, data: Data, step: int, world: World, report: Report) -> InputError | None:
    """Write a checkpoint, and leave neither its memory nor a gather of the base to the steps that follow."""
    report.enter("saving")
    o, timing, start = data.options, report.result["timing"], time.perf_counter()
    checkpoints = load_addon("checkpoint", "--save-dir")
    position = checkpoints.position(o, data.rows(step).start, data.tokens(0))
    trainer.reshard()
    try:
        state = (trainer.model, optimizer, report.job, position)
        path = checkpoints.save(Path(str(o.save_dir)), step, *state, world.device, world.hosts)
    except checkpoints.CheckpointError as error:  # Every rank has it.
        return InputError(str(error))
    report.result["saved"].append(str(path))
    for module in (*find_blocks(trainer.model), trainer.model) if keeps_base(o) else ():
        module.unshard()  # type: ignore[operator]
    forget_peaks(world.device, release=False)
    timing["save_seconds"] = timing.get("save_seconds", 0) + time.perf_counter() - start
    return None


def report_to_trackers(options: Options, result: Json) -> bool:
    """After the result is safe. Returns False if a tracker failed."""
    failed, folder = False, Path(options.save_dir) if options.save_dir else None
    for name in options.report_to or ():
        try:
            with stdout_to_stderr():
                logger.info(f"Reported to {load_addon('trackers', '--report-to').report(name, strict(result), folder)}")
        except Exception as error:  # Their clients raise many kinds.
            failed = True
            logger.error(f"Cannot report to {name}: {first_line(error)}. The result above and --output are whole.")
    return not failed
