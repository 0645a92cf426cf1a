"""Every way to run a job on one kind of GPU, each with its memory and hours."""

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from loguru import logger

from peftbench.core.derived import averages_after_backward, could_keep_gathered, shard_count
from peftbench.core.environment import new_report
from peftbench.core.hardware import Gpu
from peftbench.core.model.describe import Blueprint, draw_blueprint
from peftbench.core.model.structure import delta_rule_layers, weight_groups
from peftbench.core.options import Options, altered
from peftbench.core.parallel.shards import tensor_bytes
from peftbench.core.parallel.traffic import count_traffic
from peftbench.core.text import recipe_text

from ..estimate import Estimate, new_estimate, traceable
from ..planner import Planner, card_of, links_of
from ..strategies import family, gpu_counts, takes_the_recipe
from .arithmetic import arithmetic_of
from .hours import HOST_RANGE, SPREADS, Range, around, step_seconds, uncalibrated_parts
from .recipes import Fixed, batch_sizes, differences, layouts_on, memory_savers
from .speed import Work, work_of
from .workload import Workload

CALIBRATED_KIND = "h100"
# Ways that differ only in these share their traces.
DERIVED = (
    "mbs",
    "grad_acc_steps",
    "var_seq_length",
    "cuda_graphs",
    "devices",
    "strategy",
    "shard_size",
    "keep_gathered",
)


@dataclass(frozen=True)
class Way:
    job: Options
    peak_bytes: int
    basis: str  # A key of SPREADS.
    tokens_per_step: float  # Of all ranks, without padding.
    step_seconds: Range | None  # None if the model's FLOPs are unknown.
    link_share: float = 0  # The link's time over that of the kernels.
    may_wait_for_host: bool = False  # Whether that widens the range.

    @property
    def token_seconds(self) -> float:
        """To rank by."""
        return self.step_seconds.middle / self.tokens_per_step if self.step_seconds else math.inf


def could_gain_by_offloading(found: list[Way], gpus: int) -> bool:
    """It may make the job fit, or allow the larger batch that a slow link needs."""
    on_as_many = [way for way in found if way.job.devices == gpus]
    return not found or (bool(on_as_many) and all(way.link_share > 1 for way in on_as_many))


def only_lean_fits(found: list[Way], gpus: int) -> bool:
    """Only then is attention in some of the blocks worth its trace, which takes every layer."""
    jobs = [way.job for way in found if way.job.devices == gpus]
    return bool(jobs) and all(job.gradient_checkpointing and not job.keep_attention for job in jobs)


class Model:
    """What is known of the model with its weights in one form. None of it depends on the kind of GPU."""

    def __init__(self, job: Options, blueprint: Blueprint | None = None) -> None:
        self.blueprint = blueprint or draw_blueprint(traceable(job)[0], new_report(job, quiet=True))
        self.arithmetic = arithmetic_of(self.blueprint)
        self.groups = weight_groups(self.blueprint.model)
        self.weight_bytes = sum(map(tensor_bytes, self.groups))
        self.has_linear_attention = bool(delta_rule_layers(self.blueprint.model))
        self.traces: dict[Any, dict[Any, Estimate]] = {}  # By recipe, and then by family.

    def traces_for(self, job: Options) -> dict[Any, Estimate]:
        recipe = traceable(job)[0]
        names = [name for name in differences(recipe, Options()) if name not in DERIVED]
        key = repr([(name, getattr(recipe, name)) for name in names])
        return self.traces.setdefault(key, {})


@dataclass
class Search:
    own: argparse.Namespace
    kind: str
    model: Model
    workload: Workload
    fixed: Fixed
    correction: float | None = None  # Of the kernels' time, from a run that the user measured on this card.
    gpu: Gpu = field(init=False)

    def __post_init__(self) -> None:
        self.gpu = card_of(self.own, self.kind)

    def ways(self, recipe: Options) -> list[Way]:
        """Simplest first. Too many GPUs, or an odd number of them, are tried only until a way fits."""
        found: list[Way] = []
        usual_counts = gpu_counts(self.own.most_gpus, self.own.gpus_per_node)
        for gpus in sorted({*range(1, self.own.gpus_per_node), 1, *usual_counts}):
            if found and (gpus > self.own.most_gpus or gpus not in usual_counts):
                continue
            for saver in memory_savers(recipe, self.fixed, self.model.blueprint.model):
                if saver.keep_attention_blocks != recipe.keep_attention_blocks and not only_lean_fits(found, gpus):
                    continue
                if saver.activation_offload != recipe.activation_offload and not could_gain_by_offloading(found, gpus):
                    break
                for layout in layouts_on(saver, self.fixed, gpus, self.own.gpus_per_node):
                    found += self.ways_of_layout(layout)
        return found

    def ways_of_layout(self, layout: Options) -> Iterator[Way]:
        planner = self.planner(layout)
        shard_bytes = 0 if layout.cpu_offload else self.model.weight_bytes // shard_count(layout)
        if not planner.fits(shard_bytes, layout) or not takes_the_recipe(layout, planner.model):
            return
        sizes = batch_sizes(layout, self.fixed)
        components_at = self.estimate(altered(layout, mbs=sizes[0])).peak_of(layout)
        for mbs in sizes:
            peak = sum(components_at(mbs).values())
            if not planner.fits(peak, layout):
                break
            job = altered(layout, mbs=mbs)
            if self.may_keep_gathered(job):
                job, peak = self.keeping_gathered(job, peak)
            yield self.timed(job, peak)

    def planner(self, job: Options) -> Planner:
        blueprint = self.model.blueprint
        memory_bytes = round(self.gpu.memory_gib * 2**30)
        links = links_of(self.own, self.gpu)
        return Planner(
            self.own, links, memory_bytes, None, blueprint.model, blueprint.config, self.model.traces_for(job)
        )

    def estimate(self, job: Options) -> Estimate:
        planner = self.planner(job)
        if family(job) not in planner.estimates:
            logger.info(f"Tracing {recipe_text(traceable(job)[0])}{', sharded' if job.strategy == 'fsdp2' else ''}.")
            planner.estimates[family(job)] = new_estimate(planner.model, planner.config, job, more_rows=1)
        return planner.estimate(job)

    def may_keep_gathered(self, job: Options) -> bool:
        is_open = job.keep_gathered == "auto" or "keep_gathered" not in self.fixed
        return is_open and could_keep_gathered(job)

    def keeping_gathered(self, job: Options, peak: int) -> tuple[Options, int]:
        """With the blocks that fit, and the peak that follows."""
        job = altered(job, keep_gathered=self.planner(job).blocks_that_fit(job, peak) or None)
        return job, peak + round(self.estimate(job).kept_by(job).sum())

    def work(self, job: Options) -> Work | None:
        if self.model.arithmetic is None:
            return None
        slots = job.mbs * self.workload.slots_a_row(job)
        counts = self.estimate(job).counts_at(slots / job.seq_length)
        return work_of(job, self.gpu, self.model.arithmetic, counts, slots, self.workload.attention_lengths(job))

    def basis(self, job: Options) -> str:
        if uncalibrated_parts(job, self.model.has_linear_attention):
            return "rough"
        if not self.correction and (self.kind != CALIBRATED_KIND or self.own.peak_tflops):
            return "datasheet"
        if job.activation_offload or job.var_seq_length:
            return "extrapolated"
        return "scaled" if self.correction else "calibrated"

    def timed(self, job: Options, peak: int) -> Way:
        tokens = job.devices * job.grad_acc_steps * job.mbs * self.workload.tokens_a_row(job)
        basis = self.basis(job)
        work = self.work(job)
        if work is None:
            return Way(job, peak, basis, tokens, None)
        link_seconds = links_of(self.own, self.gpu).seconds(count_traffic(self.model.groups, job), job)
        correction = self.correction or 1
        seconds = step_seconds(work, link_seconds, basis, correction, overlaps=not averages_after_backward(job))
        gpu_seconds = correction * work.gpu_seconds()
        may_wait = HOST_RANGE[1] * work.host_seconds > around(gpu_seconds, SPREADS[basis]).high
        return Way(job, peak, basis, tokens, seconds, link_seconds / gpu_seconds, may_wait)

    def allows(self, way: Way) -> bool:
        """For a way that was measured, perhaps on a card with more memory."""
        return way.job.devices <= self.own.most_gpus and way.peak_bytes <= self.planner(way.job).memory_bytes

    def is_traced(self, way: Way) -> bool:
        """Otherwise its batch is derived from two others."""
        return way.job.mbs in self.estimate(way.job).traced

    def trace(self, ways: list[Way]) -> None:
        for way in ways:
            self.estimate(way.job).add(way.job.mbs)
