"""Names of earlier releases, for the programs that take them from benchmark_peft.py. Nothing of ours uses them."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from .addon_loader import load_addon
from .check.bounds import storage_cost
from .check.outcomes import Outcome, stock_outcome
from .compat.conversions import TensorSource
from .data.batches import Batch, Data
from .environment import new_report
from .errors import InputError
from .failures import KNOCK_ON_SECONDS
from .figures import record_rank_figures
from .flags import Json
from .hardware import GPUS
from .measure import take_steps
from .model.build import build_meta_model
from .model.config import Config, layer_count
from .model.describe import model_section
from .model.flops import Flops
from .model.storage import quantised
from .model.structure import is_adapter
from .model.weights import Plan
from .options import Options
from .parallel.sharding import FakeCollectives
from .parallel.world import World
from .prepare import prepare_job
from .result import ModelSection, Report, timed_steps
from .saving import resume_training
from .steps import Loop, Step
from .trainer import Trainer

Echo = FakeCollectives
Recipe = TensorSource
ECHO_SECONDS = KNOCK_ON_SECONDS
PEAK_TFLOPS = {
    re.escape(name): (gpu.bfloat16_tflops, gpu.float32_tflops)
    for gpu in GPUS.values()
    for name in (gpu.device_name, *gpu.same_rates)
}
Data.rehearsal = Data.warmup_batch  # type: ignore[attr-defined]

# The check takes these from the add-ons, which a lone copy cannot import.
NF4_LOSS_TOLERANCE = 0.25
FP8_LEEWAY = 16
FP8_TOLERANCE = 0.75
FP8_LAYERS = 2


def meta_model(config: Config, options: Options) -> Any:
    """The model with its adapters, on the meta device. It is converted for --fp8, and not yet for qlora."""
    model = build_meta_model(config, options)
    return quantised(model, options) if options.fp8 else model


def is_original(name: str) -> bool:
    """Whether the model had this tensor before LoRA and --fp8."""
    return not is_adapter(name) and not name.endswith(".weight_scale")


def describe_model(model: Any, flops: Flops | str, options: Options) -> ModelSection:
    weights = dict(model.named_parameters())
    section = model_section(model, flops, options)
    section["parameters_base"] = sum(weight.numel() for name, weight in weights.items() if is_original(name))
    section["parameters_fp8"] = sum(weight.numel() for weight in weights.values() if weight.element_size() == 1)
    return section


def prepare(options: Options, world: World, report: Report) -> tuple[Plan, Data, Flops | str]:
    job = prepare_job(options, world, report)
    return job.plan, job.data, job.flops


def train_step(
    trainer: Trainer, optimizer: Any, data: Data, world: World, bar: Any, step: int, graph: Any = None,
    fetch: Callable[[int], list[Batch]] | None = None,
) -> Step:  # fmt: skip
    done = Loop(trainer, data, world, optimizer, graph).step(step, fetch)
    bar.update()
    return done


def measure(trainer: Trainer, data: Data, world: World, report: Report) -> InputError | None:
    """Run and record the warm-up steps and the timed steps. A failed save is returned."""
    if resumed := report.result.get("resumed_from"):
        data = replace(data, resumed_from=Path(resumed))
    earlier_steps = report.result["steps"]
    measurement = take_steps(trainer, data, world, report)
    report.result["steps"] = earlier_steps + measurement.steps
    if timed_steps(measurement.steps):
        record_rank_figures(measurement, world, report.result)
    return measurement.failed_save


def restore(trainer: Trainer, optimizer: Any, world: World, report: Report) -> None:
    report.enter("resuming")
    resume_training(Path(str(report.result["resumed_from"])), trainer, optimizer, world)


def rounding_errors(plan: Plan, data: Data, world: World, rounded: Outcome) -> Json:
    """What NF4 itself costs."""
    unrounded = stock_outcome(plan, data, world, in_float32=True, rounded=False)
    storage = load_addon("quantise.storage", "--method qlora").STORAGE
    return storage_cost(storage, rounded, unrounded, layer_count(plan.config), new_report(plan.options))


def fp8_errors(chosen: Outcome, stock: Outcome, layers: int, report: Report) -> Json:
    """What FP8 itself costs, against stock bfloat16."""
    return storage_cost(load_addon("fp8.storage", "--fp8").STORAGE, chosen, stock, layers, report)
