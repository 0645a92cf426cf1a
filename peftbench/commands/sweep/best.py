"""--best: the fastest configuration that fits a memory budget and passes the check."""

import argparse
import importlib.util
import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path

import torch
from loguru import logger

from peftbench.core.command_line import repeat_command
from peftbench.core.errors import InputError
from peftbench.core.flags import Json, as_flags
from peftbench.core.memory import free_host_bytes
from peftbench.core.options import KERNEL_ADDONS, Options
from peftbench.core.text import size_text

from .. import plan, stored
from ..compare import findings, rows, tables
from . import grid, trials
from .checks import Checker
from .estimates import Estimates
from .folder import Folder, Trial, replace_file, run_order
from .search import FINALISTS, Outcome, Point, Recipe, Search

SEARCHED = ("kernels", "jit_backend", "loss", "gradient_checkpointing", "mbs")
FULL_TOKENS, MOST_TOKENS = 4096, 2**17  # Of a micro-batch.
SCREEN_PASSES, FINAL_PASSES, WARMUP_STEPS = 8, 24, 3


def recipes_of(axes: grid.Axes, job: Options) -> list[Recipe]:
    """The fused kernels and Liger bring their own loss, and are tried in eager unless backends are given."""
    addons = {"fused": "triton", "liger": "liger_kernel"} if job.device == "cuda" else {}
    installed = [name for name, package in addons.items() if importlib.util.find_spec(package)]
    found = []
    for kernels in axes.get("kernels") or [*installed, "stock"]:
        own = kernels in KERNEL_ADDONS
        backends = axes.get("jit_backend") or (["eager"] if own else ["inductor", "thunder", "eager"])
        losses = ["stock"] if own else sorted(axes.get("loss") or ["chunked", "stock"])
        found += [Recipe(kernels, backend, loss) for backend in backends for loss in losses]
    return found


def sizes_of(axes: grid.Axes, job: Options, global_batch: int | None) -> list[int]:
    most = max(MOST_TOKENS // job.seq_length, 1)
    if not global_batch:
        return sorted(set(axes.get("mbs") or (2**power for power in range(most.bit_length()))))
    if job.grad_acc_steps > 1:
        raise InputError("--global-batch chooses --grad-acc-steps. Drop one.")
    sizes = [size for size in axes.get("mbs") or range(1, most + 1) if not global_batch % (size * job.devices)]
    if len(sizes) < len(axes.get("mbs") or [0]):
        raise InputError(f"--global-batch {global_batch} is no multiple of --mbs times --devices. Change one.")
    return sorted(set(sizes))


def memory_need(run: stored.Run) -> float:
    """What nvidia-smi would show, nearly; on a CPU, a rank's resident size."""
    if run.memory["peak_reserved_bytes"] is None:
        return run.memory["host_peak_bytes"] or 0
    peak = max(run.memory[key] or 0 for key in ("peak_reserved_bytes", "setup_peak_bytes"))
    return peak + plan.RUNTIME_BYTES * (1 if run.config["strategy"] == "auto" else 2)


def whole_memory(job: Options) -> float:
    if job.device == "cpu":
        return free_host_bytes() / job.devices
    return min(torch.cuda.get_device_properties(index).total_memory for index in range(job.devices))


@dataclass
class Hunt:
    own: argparse.Namespace
    folder: Folder
    fixed: Json
    job: Options
    budget: float
    checker: Checker
    started: int = 0  # Trials.
    capped: bool = False
    seen: dict[Path, stored.Run] = field(default_factory=dict)
    finals: dict[Point, list[stored.Run]] = field(default_factory=dict)

    def given(self, point: Point, passes: int | None = None) -> Json:
        """A trial times about `passes` micro-batches, unless the steps are given."""
        found = self.fixed | point.recipe._asdict()
        if point.recipe[:2] == ("fused", "eager") and self.job.device == "cuda" and "cuda_graphs" not in found:
            found = self.fixed | {"kernels": "fused", "fast": True}  # It adds a CUDA graph where it can.
        each = (self.own.global_batch or 0) // (point.mbs * self.job.devices) or self.job.grad_acc_steps
        found |= {"gradient_checkpointing": point.checkpointing or None, "mbs": point.mbs, "grad_acc_steps": each}
        if passes and "max_steps" not in found:
            warmup = found.setdefault("skip_iters", WARMUP_STEPS)
            found["max_steps"] = warmup + max(math.ceil(passes / each), 2)
        return found

    def run(self, given: Json, repeat: int, spare: int = 0) -> stored.Run | None:
        """From the folder if it is there. None if it would leave fewer than `spare` of --max-trials."""
        varying = ("fast", *SEARCHED, "check")
        known = self.folder.configurations.get(rows.key_of(grid.tidy(given)))
        found = self.folder.outcome(Trial(known, repeat)) if known else None
        if found and not (found.failed and self.own.retry_failed):
            return self.seen.setdefault(found.path, found)
        if self.own.max_trials and self.started + spare >= self.own.max_trials:
            self.capped = True
            return None
        trial = Trial(self.folder.add(given, self.checker.resolve(given), repeat, varying), repeat)
        self.folder.save()
        trials.run_all(self.folder, [trial], trials.Conditions(self.own.timeout, self.own.cold_caches))
        self.started += 1
        if not (found := self.folder.outcome(trial)):
            raise KeyboardInterrupt
        self.seen[found.path] = found
        return found

    def judge(self, run: stored.Run | None) -> Outcome:
        if run is None or run.rate is None:
            return Outcome(too_big=run is not None and run.status == "oom")
        after_check = run.config["check"] and run.config["device"] == "cpu"  # The host keeps what the check took.
        return Outcome(run.rate) if after_check or memory_need(run) <= self.budget else Outcome(too_big=True)

    def screen(self, point: Point) -> Outcome:
        return self.judge(self.run(self.given(point, SCREEN_PASSES), 1, spare=self.own.repeats))

    def final_passes(self, point: Point) -> int:
        """Fewer of a larger micro-batch, so that finalists are timed for about equally long."""
        tokens = max(point.mbs * self.job.seq_length, FULL_TOKENS)
        return max(FINAL_PASSES * FULL_TOKENS // tokens, SCREEN_PASSES)

    def final_round(self, search: Search) -> list[Point]:
        """New runs, since the screen's fastest is also its luckiest. A finalist that fails one makes way for others."""
        while finalists := search.finalists():
            if self.own.max_trials:
                paid_for = self.own.max_trials - self.started + sum(len(self.finals.get(one, ())) for one in finalists)
                finalists = finalists[: max(paid_for // self.own.repeats, 1)]
            for point, repeat in run_order(finalists, self.own.repeats):
                if len(runs := self.finals.setdefault(point, [])) >= repeat:
                    continue
                given = self.given(point, self.final_passes(point)) | ({"check": True} if repeat == 1 else {})
                screened = given == self.given(point, SCREEN_PASSES)
                if not (run := self.run(given, max(repeat - 1 + screened, 1))):
                    return [one for one in finalists if self.finals.get(one)]
                runs.append(run)
                if not self.judge(run).rate:
                    search.banned.add(point if self.judge(run).too_big else point.recipe)
                    break
            else:
                return finalists
        return []

    def speed(self, point: Point) -> float:
        return statistics.geometric_mean(run.rate or 0 for run in self.finals[point])


def prepare(own: argparse.Namespace, asked: grid.Grid, folder: Folder) -> tuple[Hunt, Search]:
    axes = {
        name: [grid.effective(name, one) for one in values] for name, values in (asked.flags | asked.overrides).items()
    }
    if asked.cases or (wide := [name for name, values in axes.items() if len(values) > 1 and name not in SEARCHED]):
        what = "[[case]]" if asked.cases else f"several values of --{wide[0].replace('_', '-')}"
        raise InputError(f"--best searches one job, so it cannot take {what}. Run it once for each.")
    fixed = {name: values[0] for name, values in (asked.flags | asked.overrides).items() if name not in SEARCHED}
    fixed = {
        name: value for name, value in fixed.items() if name != "check" and (value is not None or name == "cuda_graphs")
    }
    if fixed.get("fast"):
        raise InputError("--best tries the recipes of --fast among others. Drop --fast.")
    checker = Checker()
    job = checker.resolve(fixed | {"check": True, "jit_backend": "thunder" if "thunder_executors" in fixed else None})
    folder.require_device(job.device, folder.configurations.values())
    budget = own.memory_budget * 2**30 if own.memory_budget else whole_memory(job)
    hunt, estimates = Hunt(own, folder, fixed, job, budget, checker), Estimates(job)
    sizes, recipes, faults = sizes_of(axes, job, own.global_batch), [], []
    checkpointing = axes.get("gradient_checkpointing") or [False, True][: 2 - job.forward_only]
    for recipe in recipes_of(axes, job):
        try:
            for choice in checkpointing:
                checker.resolve(hunt.given(Point(recipe, choice, sizes[0]), SCREEN_PASSES))
            recipes.append(recipe)
        except InputError as error:
            faults.append(f"Not tried: {' '.join(as_flags(recipe._asdict()))}. {error}")
    if not recipes:
        raise InputError("\n".join(faults))
    for fault in faults:
        logger.info(fault)
    room = budget - plan.RUNTIME_BYTES * (job.device == "cuda")

    def measure(point: Point) -> Outcome:
        excluded = any(grid.excludes(one, hunt.given(point) | point.recipe._asdict()) for one in asked.exclusions)
        return Outcome() if excluded else hunt.screen(point)

    full_size = next((n for n in sizes if n * job.seq_length >= FULL_TOKENS), sizes[-1])
    return hunt, Search(
        recipes, checkpointing, sizes, full_size, measure,
        likely=lambda point: estimates.expected(point) * (1 + plan.HEADROOM) <= room,
        possible=lambda point: estimates.least(point) <= room,
    )  # fmt: skip


def outline(hunt: Hunt, search: Search) -> str:
    return "\n".join(
        [
            f"Within {size_text(hunt.budget)}, --best searches these recipes:",
            *(f"  {' '.join(as_flags(recipe._asdict()))}" for recipe in search.recipes),
            f"with --gradient-checkpointing {' and '.join('on' if one else 'off' for one in search.checkpointing)},",
            f"from --mbs {search.full_size}, among {', '.join(map(str, search.sizes))}.",
            f"Up to {FINALISTS} finalists then run {hunt.own.repeats} more time(s) each, the first with --check.",
        ]
    )


def why_none(hunt: Hunt, search: Search) -> tuple[int, str]:
    logs = f"`peftbench compare {hunt.folder.path}` gives each trial's error."
    if any(run.status == "check_failed" for runs in hunt.finals.values() for run in runs):
        return 4, f"No configuration both fits and passes the check. {logs}"
    if hunt.capped:
        return 1, "No configuration that fits was found within --max-trials. Run it again to go on."
    if not hunt.finals and any(found.too_big for found in search.outcomes.values()):
        return (
            3,
            f"Nothing fits in {size_text(hunt.budget)}. Lower --seq-length, or try --method qlora.",
        )
    return 1, f"No configuration ran to its end. {logs}"


def find(hunt: Hunt, search: Search) -> tuple[int, Json | None, str]:
    """The exit status, the finalists' comparison, and the ending."""
    finalists = sorted(hunt.final_round(search), key=hunt.speed, reverse=True)
    pruned = [{"given": grid.tidy(hunt.given(point)), "reason": reason} for point, reason in search.pruned.items()]
    record: Json = {"best_schema_version": 1, "memory_budget_bytes": round(hunt.budget), "complete": not hunt.capped}
    record |= {"command": None, "config": None, "memory_need_bytes": None, "finalists": None, "pruned": pruned}
    failed = [run for run in hunt.seen.values() if run.failed and run.status != "oom"]
    record["failed"] = [{"command": run.command, "status": run.status, "error": run.error} for run in failed]
    if not finalists:
        replace_file(hunt.folder.path / "best.json", record)
        status, ending = why_none(hunt, search)
        return status, None, ending
    table = rows.group([("", True, run) for point in finalists for run in hunt.finals[point]])
    comparison, run = findings.compare(table, [], findings.Settings()), hunt.finals[finalists[0]][-1]
    steps = {name: hunt.fixed.get(name, stored.default_options()[name]) for name in ("max_steps", "skip_iters")}
    winner, need = Options(**run.config | steps | {"check": False, "output": None}), round(memory_need(run))
    record |= {"command": repeat_command(winner), "config": vars(winner), "memory_need_bytes": need}
    replace_file(hunt.folder.path / "best.json", record | {"finalists": comparison})
    lines = [
        f"Row 1 is the fastest found. It passed --check, and needs {size_text(need)} of {size_text(hunt.budget)}.",
        f"{len(search.outcomes) - len(pruned)} configuration(s) were tried, and {len(pruned)} ruled out by memory.",
        *(tables.printable(f"Passed over {run.path.stem}, which failed: {run.error}") for run in failed),
        *["--max-trials cut the search short. Run it again to go on."] * hunt.capped,
    ]
    return 0, comparison, "\n".join([*lines, "", str(record["command"])])
