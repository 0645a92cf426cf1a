"""--best: the fastest configuration that fits a memory budget and passes the check.

This sets the search up and gives its result. search.py chooses what to try, and tuning.py runs the trials.
"""

import argparse
import dataclasses
import importlib.util
import math

import torch
from loguru import logger

from peftbench.core.command_line import repeat_command
from peftbench.core.errors import InputError
from peftbench.core.flags import Json, as_flags, flag_name
from peftbench.core.memory import free_host_bytes
from peftbench.core.options import KERNEL_ADDONS, Options, default_options
from peftbench.core.text import size_text

from .. import plan, stored
from ..compare import findings, rows, tables
from ..compare.settings import Settings
from . import grid, tuning
from .checks import Checker
from .estimates import Estimates
from .folder import Folder, replace_file
from .search import FINALISTS, Outcome, Point, Recipe, Search
from .tuning import FULL_TOKENS, SCREEN_PASSES, SEARCHED, Tuner, memory_need

MOST_TOKENS = 2**17  # Of a micro-batch.
KERNEL_PACKAGES = {"fused": "triton", "liger": "liger_kernel"}


def axes_to_search(asked: grid.Grid) -> grid.Axes:
    """With a flag's default in place of None. Only what is searched may have several values."""
    refusal = "--best searches one job, so it cannot take {}. Run it once for each."
    if asked.cases:
        raise InputError(refusal.format("[[case]]"))
    axes = {}
    for name, values in (asked.flags | asked.overrides).items():
        if len(values) > 1 and name not in SEARCHED:
            raise InputError(refusal.format(f"several values of {flag_name(name)}"))
        axes[name] = [grid.effective(name, value) for value in values]
    return axes


def fixed_options(asked: grid.Grid) -> Json:
    """Those that every trial gets. `--cuda-graphs off` stays, as None, to keep --fast from adding a graph."""
    fixed = {}
    for name, values in (asked.flags | asked.overrides).items():
        is_given = values[0] is not None or name == "cuda_graphs"
        if is_given and name not in (*SEARCHED, "check"):
            fixed[name] = values[0]
    if fixed.get("fast"):
        raise InputError("--best tries the recipes of --fast among others. Drop --fast.")
    return fixed


def with_config_file(own: argparse.Namespace, asked: grid.Grid) -> grid.Grid:
    """The file gives the job and the rows of a step, but not what is searched, nor the trials' steps."""
    axes = asked.flags | asked.overrides
    given = {name: values[0] for name, values in axes.items() if name not in SEARCHED}
    if given.get("config") is None:
        return asked
    point = grid.with_file_flags({"max_steps": None} | given)
    if "mbs" in point and "grad_acc_steps" not in given:
        rows = point["mbs"] * point.pop("grad_acc_steps") * (point.get("devices") or 1)
        own.global_batch = own.global_batch or rows
    point["config"].translation.overridden += [name for name in SEARCHED if point.get(name)]
    of_file = {name: [value] for name, value in point.items() if name not in (*SEARCHED, "compile_scope")}
    return dataclasses.replace(asked, flags=axes | of_file, overrides={})


def recipes_of(axes: grid.Axes, job: Options) -> list[Recipe]:
    """The fused kernels and Liger bring their own loss, and are tried in eager unless backends are given."""
    installed = []
    if job.device == "cuda":
        installed = [name for name, package in KERNEL_PACKAGES.items() if importlib.util.find_spec(package)]
    recipes = []
    for kernels in axes.get("kernels") or [*installed, "stock"]:
        if kernels in KERNEL_ADDONS:
            backends = axes.get("jit_backend") or ["eager"]
            losses = ["stock"]
        else:
            backends = axes.get("jit_backend") or ["inductor", "thunder", "eager"]
            losses = sorted(axes.get("loss") or ["chunked", "stock"])  # The leaner one first.
        recipes += [Recipe(kernels, backend, loss) for backend in backends for loss in losses]
    return recipes


def sizes_of(axes: grid.Axes, job: Options, global_batch: int | None) -> list[int]:
    """The values of --mbs: those given, or else the powers of two, or all that divide --global-batch."""
    given = axes.get("mbs") or []
    largest = max(MOST_TOKENS // job.seq_length, 1)
    if not global_batch:
        return sorted(set(given)) or [2**power for power in range(largest.bit_length())]
    if job.grad_acc_steps > 1:
        raise InputError("--global-batch chooses --grad-acc-steps. Drop one.")
    sizes = [size for size in given or range(1, largest + 1) if global_batch % (size * job.devices) == 0]
    if not sizes or len(sizes) < len(given):
        raise InputError(f"--global-batch {global_batch} is no multiple of --mbs times --devices. Change one.")
    return sorted(set(sizes))


def checkpointing_of(axes: grid.Axes, job: Options) -> list[bool]:
    if given := axes.get("gradient_checkpointing"):
        return given
    return [False] if job.forward_only else [False, True]


def shares_of(tuner: Tuner, checkpointing: list[bool]) -> list[float]:
    """Eighths of the blocks, unless checkpointing is given."""
    if len(set(checkpointing)) < 2 or "checkpoint_blocks" in tuner.fixed:
        return []
    counts = {math.ceil(eighths * tuner.layers / 8) for eighths in range(1, 8)} - {tuner.layers}
    return [count / tuner.layers for count in sorted(counts)]


def whole_memory(job: Options) -> float:
    if job.device == "cpu":
        return free_host_bytes() / job.devices
    return min(torch.cuda.get_device_properties(index).total_memory for index in range(job.devices))


def recipe_text(recipe: Recipe) -> str:
    return " ".join(as_flags(recipe._asdict()))


def usable_recipes(tuner: Tuner, recipes: list[Recipe], checkpointing: list[bool], mbs: int) -> list[Recipe]:
    """Those that a run would not refuse. The others are logged, or raised if none is left."""
    usable = []
    faults = []
    for recipe in recipes:
        try:
            for choice in checkpointing:
                tuner.checker.resolve(tuner.given(Point(recipe, choice, mbs), SCREEN_PASSES))
            usable.append(recipe)
        except InputError as error:
            faults.append(f"Not tried: {recipe_text(recipe)}. {error}")
    if not usable:
        raise InputError("\n".join(faults))
    for fault in faults:
        logger.info(fault)
    return usable


def new_tuner(own: argparse.Namespace, fixed: Json, folder: Folder) -> Tuner:
    checker = Checker()
    backend = "thunder" if "thunder_executors" in fixed else None  # No other backend takes executors.
    job = checker.resolve(fixed | {"check": True, "jit_backend": backend})
    folder.require_device(job.device, folder.configurations.values())
    budget = own.memory_budget * 2**30 if own.memory_budget else whole_memory(job)
    return Tuner(own, folder, fixed, job, budget, checker)


def prepare(own: argparse.Namespace, asked: grid.Grid, folder: Folder) -> tuple[Tuner, Search]:
    axes = axes_to_search(asked)
    asked = with_config_file(own, asked)
    tuner = new_tuner(own, fixed_options(asked), folder)
    job = tuner.job
    sizes = sizes_of(axes, job, own.global_batch)
    full_size = next((size for size in sizes if size * job.seq_length >= FULL_TOKENS), sizes[-1])
    checkpointing = checkpointing_of(axes, job)
    recipes = usable_recipes(tuner, recipes_of(axes, job), checkpointing, sizes[0])
    estimates = Estimates(job)
    room = tuner.budget - plan.RUNTIME_BYTES if job.device == "cuda" else tuner.budget

    def measure(point: Point) -> Outcome:
        if asked.is_excluded(tuner.given(point) | point.recipe._asdict()):
            return Outcome()
        return tuner.screen(point)

    def likely(point: Point) -> bool:
        return estimates.expected(point) * (1 + plan.HEADROOM) <= room

    def possible(point: Point) -> bool:
        return estimates.least(point) <= room

    shares = shares_of(tuner, checkpointing)
    return tuner, Search(recipes, checkpointing, sizes, full_size, measure, likely, possible, shares=shares)


def outline(hunt: Tuner, search: Search) -> str:
    checkpointing = " and ".join("on" if choice else "off" for choice in search.checkpointing)
    lines = [
        f"Within {size_text(hunt.budget)}, --best searches these recipes:",
        *(f"  {recipe_text(recipe)}" for recipe in search.recipes),
        f"with --gradient-checkpointing {checkpointing}{', also of only some blocks' if search.shares else ''},",
        f"from --mbs {search.full_size}, among {', '.join(map(str, search.sizes))}.",
        f"Up to {FINALISTS} finalists then run {hunt.own.repeats} more time(s) each, the first with --check.",
    ]
    return "\n".join(lines)


def why_none(hunt: Tuner, search: Search) -> tuple[int, str]:
    """The exit status and the message of a search that has no winner."""
    logs = f"`peftbench compare {hunt.folder.path}` gives each trial's error."
    if any(run.status == "check_failed" for runs in hunt.finals.values() for run in runs):
        return 4, f"No configuration both fits and passes the check. {logs}"
    if hunt.capped:
        return 1, "No configuration that fits was found within --max-trials. Run it again to go on."
    if not hunt.finals and any(outcome.too_big for outcome in search.outcomes.values()):
        return 3, f"Nothing fits in {size_text(hunt.budget)}. Lower --seq-length, or try --method qlora."
    return 1, f"No configuration ran to its end. {logs}"


def failed_runs(tuner: Tuner) -> list[stored.Run]:
    """To run out of memory is no failure here, since the search looks for that limit."""
    return [run for run in tuner.seen.values() if run.failed and run.status != "oom"]


def new_record(tuner: Tuner, search: Search) -> Json:
    """best.json, as it is if there is no winner."""
    pruned = [{"given": grid.tidy(tuner.given(point)), "reason": reason} for point, reason in search.pruned.items()]
    failed = [{"command": run.command, "status": run.status, "error": run.error} for run in failed_runs(tuner)]
    return {
        "best_schema_version": 1,
        "memory_budget_bytes": round(tuner.budget),
        "complete": not tuner.capped,
        "command": None,
        "config": None,
        "memory_need_bytes": None,
        "finalists": None,
        "pruned": pruned,
        "failed": failed,
    }


def winner_record(tuner: Tuner, finalists: list[Point]) -> Json:
    """The rest of best.json. The winner's command has the user's steps, not those of its short trials."""
    runs = [run for point in finalists for run in tuner.finals[point]]
    last_run = tuner.finals[finalists[0]][-1]
    steps = {name: tuner.fixed.get(name, default_options()[name]) for name in ("max_steps", "skip_iters")}
    winner = Options(**last_run.config | steps | {"check": False, "output": None})
    return {
        "command": repeat_command(winner),
        "config": vars(winner),
        "memory_need_bytes": round(memory_need(last_run)),
        "finalists": findings.compare(rows.rows_of(runs), [], Settings()),
    }


def winner_text(tuner: Tuner, search: Search, record: Json) -> str:
    need = size_text(record["memory_need_bytes"])
    pruned = len(search.pruned)
    lines = [
        f"Row 1 is the fastest found. It passed --check, and needs {need} of {size_text(tuner.budget)}.",
        f"{len(search.outcomes) - pruned} configuration(s) were tried, and {pruned} ruled out by memory.",
    ]
    for run in failed_runs(tuner):
        lines.append(tables.printable(f"Passed over {run.path.stem}, which failed: {run.error}"))
    if tuner.capped:
        lines.append("--max-trials cut the search short. Run it again to go on.")
    return "\n".join([*lines, "", record["command"]])


def find(hunt: Tuner, search: Search) -> tuple[int, Json | None, str]:
    """Search, and write best.json. Returns the exit status, the finalists' comparison, and the ending."""
    finalists = sorted(hunt.final_round(search), key=hunt.speed, reverse=True)
    record = new_record(hunt, search)
    if finalists:
        record |= winner_record(hunt, finalists)
    replace_file(hunt.folder.path / "best.json", record)
    if not finalists:
        status, ending = why_none(hunt, search)
        return status, None, ending
    return 0, record["finalists"], winner_text(hunt, search, record)


# Released names. So is the parameter `hunt` above.
Hunt = Tuner
FINAL_PASSES = tuning.FINAL_PASSES
WARMUP_STEPS = tuning.WARMUP_STEPS
