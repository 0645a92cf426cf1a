"""The trials of --best: their flags and lengths, whether they fit, and the finalists' repeats."""

import argparse
import functools
import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from peftbench.core.derived import could_keep_gathered
from peftbench.core.flags import Json
from peftbench.core.model.config import load_config
from peftbench.core.options import LONG_ROW_IN_A_GRAPH, Options

from .. import plan, stored
from ..compare.rows import key_of
from . import grid, trials, trust
from .checks import Checker
from .folder import Folder, Trial, run_order
from .search import Outcome, Point, Search

SEARCHED = ("kernels", "jit_backend", "loss", "gradient_checkpointing", "mbs")
FULL_TOKENS = 4096  # A micro-batch of this many should keep a GPU busy.
SCREEN_PASSES = 8  # The micro-batches that a first trial times.
FINAL_PASSES = 24  # Those that a finalist's trial times.
WARMUP_STEPS = 3


def memory_need(run: stored.Run) -> float:
    """What nvidia-smi would show, nearly; on a CPU, a rank's resident size."""
    if run.memory["peak_reserved_bytes"] is None:
        return run.memory["host_peak_bytes"] or 0
    peak = max(run.memory[key] or 0 for key in ("peak_reserved_bytes", "setup_peak_bytes"))
    runtimes = 1 if run.config["strategy"] == "auto" else 2  # CUDA's, and with a process group also NCCL's.
    return peak + runtimes * plan.RUNTIME_BYTES


@dataclass
class Tuner:
    """Runs the trials that a `Search` asks for, and keeps their results."""

    own: argparse.Namespace
    folder: Folder
    fixed: Json  # The given options that are not searched.
    job: Options
    budget: float
    checker: Checker
    started: int = 0  # Trials.
    capped: bool = False  # Whether --max-trials has refused one.
    seen: dict[Path, stored.Run] = field(default_factory=dict)
    finals: dict[Point, list[stored.Run]] = field(default_factory=dict)

    @functools.cached_property
    def layers(self) -> int:
        return load_config(self.job)[0].get_text_config().num_hidden_layers

    def recipe_options(self, point: Point) -> Json:
        is_fused = point.recipe.kernels == "fused" and point.recipe.jit_backend == "eager"
        if is_fused and self.job.device == "cuda" and "cuda_graphs" not in self.fixed:
            return {"kernels": "fused", "fast": True} | self.without_extras(point)  # It adds a CUDA graph where it can.
        return point.recipe._asdict()

    def without_extras(self, point: Point) -> Json:
        """--fast goes by the whole card and not by the budget, and gathered blocks would hide what a trial needs."""
        off: Json = {}
        if could_keep_gathered(self.job):
            off["keep_gathered"] = 0
        if self.own.memory_budget and point.checkpointing and self.job.seq_length >= LONG_ROW_IN_A_GRAPH:
            off["keep_attention"] = False
        return {name: value for name, value in off.items() if name not in self.fixed}

    def grad_acc_steps(self, point: Point) -> int:
        global_batch = self.own.global_batch or 0
        return global_batch // (point.mbs * self.job.devices) or self.job.grad_acc_steps

    def given(self, point: Point, passes: int | None = None) -> Json:
        """A trial's options. It times about `passes` micro-batches, unless the steps are given."""
        given = self.fixed | self.recipe_options(point)
        given["gradient_checkpointing"] = bool(point.checkpointing) or None
        if 0 < point.checkpointing < 1:
            given["checkpoint_blocks"] = round(point.checkpointing * self.layers)
        given["mbs"] = point.mbs
        given["grad_acc_steps"] = self.grad_acc_steps(point)
        if passes and "max_steps" not in given:
            given.setdefault("skip_iters", WARMUP_STEPS)
            timed_steps = max(math.ceil(passes / given["grad_acc_steps"]), 2)
            given["max_steps"] = given["skip_iters"] + timed_steps
        return given

    def earlier_run(self, given: Json, repeat: int) -> stored.Run | None:
        """The folder's result of that trial, unless it is to be tried again."""
        configuration = self.folder.configurations.get(key_of(grid.tidy(given)))
        if configuration is None:
            return None
        run = self.folder.outcome(Trial(configuration, repeat))
        if run and run.failed and self.own.retry_failed:
            return None
        return run

    def run(self, given: Json, repeat: int, spare: int = 0) -> stored.Run | None:
        """From the folder if it is there. None if it would leave fewer than `spare` of --max-trials."""
        if run := self.earlier_run(given, repeat):
            return self.seen.setdefault(run.path, run)
        if self.own.max_trials and self.started + spare >= self.own.max_trials:
            self.capped = True
            return None
        varying = ("fast", *SEARCHED, "checkpoint_blocks", "check")
        trial = Trial(self.folder.add(given, self.checker.resolve(given), repeat, varying), repeat)
        trust.remember(self.folder.path, trust.code_in(given))
        self.folder.save()
        trials.run_all(self.folder, [trial], trials.Conditions(self.own.timeout, self.own.cold_caches))
        self.started += 1
        run = self.folder.outcome(trial)
        if run is None:  # Someone stopped it, and the search cannot go on without it.
            raise KeyboardInterrupt
        self.seen[run.path] = run
        return run

    def judge(self, run: stored.Run | None) -> Outcome:
        if run is None:
            return Outcome()
        if run.rate is None:
            return Outcome(too_big=run.status == "oom")
        after_check = run.config["check"] and run.config["device"] == "cpu"  # The host keeps what the check took.
        if after_check or memory_need(run) <= self.budget:
            return Outcome(run.rate)
        return Outcome(too_big=True)

    def screen(self, point: Point) -> Outcome:
        """A short trial, which leaves enough of --max-trials for one finalist."""
        return self.judge(self.run(self.given(point, SCREEN_PASSES), repeat=1, spare=self.own.repeats))

    def final_passes(self, point: Point) -> int:
        """Fewer of a larger micro-batch, so that finalists are timed for about equally long."""
        tokens = max(point.mbs * self.job.seq_length, FULL_TOKENS)
        return max(FINAL_PASSES * FULL_TOKENS // tokens, SCREEN_PASSES)

    def final_run(self, point: Point, number: int) -> stored.Run | None:
        """A finalist's first run has --check, so in the folder it is another configuration than the later ones."""
        given = self.given(point, self.final_passes(point))
        if number == 1:
            return self.run(given | {"check": True}, repeat=1)
        if given == self.given(point, SCREEN_PASSES):  # Its first repeat was the screen.
            return self.run(given, repeat=number)
        return self.run(given, repeat=number - 1)

    def affordable(self, finalists: list[Point]) -> list[Point]:
        """As many as --max-trials leaves room to repeat, and at least one."""
        if not self.own.max_trials:
            return finalists
        done = sum(len(self.finals.get(point, ())) for point in finalists)
        room = self.own.max_trials - self.started + done
        return finalists[: max(room // self.own.repeats, 1)]

    def repeat_finalists(self, finalists: list[Point], search: Search) -> list[Point] | None:
        """Those that have runs. None if one of them failed, which is then banned from the search."""
        for point, number in run_order(finalists, self.own.repeats):
            runs = self.finals.setdefault(point, [])
            if len(runs) >= number:
                continue
            run = self.final_run(point, number)
            if run is None:
                break
            runs.append(run)
            outcome = self.judge(run)
            if not outcome.rate:
                search.banned.add(point if outcome.too_big else point.recipe)
                return None
        return [point for point in finalists if self.finals.get(point)]

    def final_round(self, search: Search) -> list[Point]:
        """New runs, since the screen's fastest is also its luckiest. A finalist that fails one makes way for others."""
        while finalists := search.finalists():
            repeated = self.repeat_finalists(self.affordable(finalists), search)
            if repeated is not None:
                return repeated
        return []

    def speed(self, point: Point) -> float:
        return statistics.geometric_mean(run.rate or 0 for run in self.finals[point])
