"""The result of a run, as --output writes it. docs/reference defines each key.

A section that is not `total` has keys that a failed run, or a result of an earlier release, may lack.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypedDict

from loguru import logger

from .command_line import repeat_command
from .flags import Json
from .options import Options

EXIT_STATUS = {"ok": 0, "error": 1, "oom": 3, "check_failed": 4, "interrupted": 130}


class ModelSection(TypedDict, total=False):
    architecture: str
    layers: int
    vocabulary: int
    config_source: str
    parameters_base: int | None
    parameters_trainable: int | None
    parameters_fp8: int
    parameters_quantised: int
    expert_parameters_quantised: int
    four_bit_type: str
    weight_form: str | None
    flops_per_token: int | None
    adapted_layers: dict[str, int]
    adapter_ranks: dict[str, int]
    unadapted_parameters: dict[str, int]
    idle_parameters: dict[str, int]
    kernel_changes: list[str]


class ExpertLoadSection(TypedDict):
    """The tokens of a layer's busiest expert, over the mean of its experts."""

    median: float
    worst: float
    by_layer: list[float]


class DataSection(TypedDict):
    column: str
    tokenizer: str | None
    rows: int
    rows_skipped: int
    rows_truncated: int
    fingerprint: str


class StepRecord(TypedDict):
    """One step of all ranks together."""

    step: int
    warmup: bool
    seconds: float
    slots: int
    tokens: int
    targets: int
    loss: float
    grad_norm: float | None


class ThroughputSection(TypedDict, total=False):
    tokens_per_second_per_gpu: float | None
    ci95_low: float | None
    ci95_high: float | None
    tokens_per_second_total: float | None
    step_median_seconds: float
    step_p90_seconds: float
    model_flops_per_second_per_gpu: float | None
    mfu: float | None
    mfu_reason: str | None


class EpochSection(TypedDict, total=False):
    """One pass over the whole data set. Where that could not be counted, it ends at `reason`."""

    rows: int | None
    tokens: int | None
    estimated: bool | None
    hours: float | None
    cost: float | None
    reason: str | None
    slots: int
    sampled_rows: int | None
    sampled_from_start: bool
    timed_length_ratio: float
    total_hours: float  # Of --epochs.
    total_cost: float | None


class EnergySection(TypedDict):
    """Of all cards together."""

    joules_per_token: float | None
    mean_watts: float | None
    cards: int | None
    reason: str | None


class MemorySection(TypedDict, total=False):
    peak_allocated_bytes: int | None
    peak_reserved_bytes: int | None
    setup_peak_bytes: int | None
    host_peak_bytes: int | None
    offloaded_bytes: int | None
    by_component: dict[str, int | None]


class CompileSection(TypedDict, total=False):
    seconds: float | None
    graphs: int | None
    recompiles_while_timed: int | None
    cache_hits: int
    executors: list[str]
    fallbacks: list[str]


class TimingSection(TypedDict, total=False):
    setup_seconds: float | None
    timed_wall_seconds: float | None
    data_wait_seconds: float
    length_warmup_seconds: float
    save_seconds: float
    profile_seconds: float


class CheckSection(TypedDict):
    passed: bool
    loss_error: float
    loss_bound: float
    nf4: Json | None  # What the way of storing the frozen weights itself costs, as its add-on words it.
    fp8: Json | None
    gradient_error: float | None
    gradient_bound: float | None
    output_error: float | None
    output_bound: float | None
    worst_tensor: str
    layers: int
    seconds: float
    compile_seconds: float


class CollectiveRecord(TypedDict, total=False):
    ranks: int
    model_bytes: int
    probe_bytes: int
    seconds: float
    bus_bytes_per_second: float
    bytes_per_step: int


class LinkSection(TypedDict):
    nodes: int
    interconnect: str | None
    peer_access: bool | None
    collectives: dict[str, CollectiveRecord]
    bytes_per_step: int
    seconds_per_step: float
    share_of_step: float | None
    ranks: list[dict[str, float]]
    spread: dict[str, float] | None
    probe_seconds: float


class SimulationSection(TypedDict):
    world_size: int
    bytes_per_step: int
    communication_included: bool
    loss_meaningful: bool


class WarningRecord(TypedDict):
    code: str
    message: str


class DifferenceRecord(TypedDict):
    keys: list[str]
    reason: str


class ConfigFileSection(TypedDict):
    """What became of each key of --config."""

    path: str
    tool: str
    differs: bool
    used: list[str]
    no_bearing: list[str]
    not_reproduced: list[DifferenceRecord]
    overridden: list[str]  # Names in `Options`.


class Result(TypedDict):
    schema_version: int
    status: str  # A key of EXIT_STATUS.
    error: str | None
    failed_rank: int | None
    command: str
    config: Json  # The fields of `Options`.
    fast_extras: list[str]  # Those of FAST_EXTRAS that --fast chose, and the user did not.
    config_file: ConfigFileSection | None
    environment: Json  # Its keys depend on the add-ons that ran.
    model: ModelSection
    expert_load: ExpertLoadSection | None
    data: DataSection | None
    steps: list[StepRecord]
    throughput: ThroughputSection
    epoch: EpochSection | None
    energy: EnergySection | None
    memory: MemorySection
    compile: CompileSection
    timing: TimingSection
    check: CheckSection | None
    link: LinkSection | None
    simulation: SimulationSection | None
    profile: Json | None  # Most of its keys are the add-on's.
    resumed_from: str | None
    saved: list[str]
    warnings: list[WarningRecord]


def empty_result(options: Options, environment: Json) -> Result:
    """Every section, with null for all that is not known yet."""
    return {
        "schema_version": 1,
        "status": "ok",
        "error": None,
        "failed_rank": None,
        "command": repeat_command(options),
        "config": vars(options),
        "fast_extras": [],
        "config_file": None,
        "environment": environment,
        "model": {"parameters_base": None, "parameters_trainable": None, "flops_per_token": None},
        "expert_load": None,
        "data": None,
        "steps": [],
        "throughput": {
            "tokens_per_second_per_gpu": None,
            "ci95_low": None,
            "ci95_high": None,
            "tokens_per_second_total": None,
            "mfu": None,
        },
        "epoch": None,
        "energy": None,
        "memory": {
            "peak_allocated_bytes": None,
            "peak_reserved_bytes": None,
            "host_peak_bytes": None,
            "by_component": {},
        },
        "compile": {"seconds": None, "graphs": None, "recompiles_while_timed": None, "executors": [], "fallbacks": []},
        "timing": {"setup_seconds": None, "timed_wall_seconds": None},
        "check": None,
        "link": None,
        "simulation": None,
        "profile": None,
        "resumed_from": None,
        "saved": [],
        "warnings": [],
    }


def difference_warnings(account: ConfigFileSection | None) -> list[WarningRecord]:
    warnings = []
    for difference in account["not_reproduced"] if account else []:
        message = f"The job differs from the config file in {', '.join(difference['keys'])}: {difference['reason']}."
        warnings.append(WarningRecord(code="job_differs", message=message))
    return warnings


def timed_steps(steps: list[StepRecord]) -> list[StepRecord]:
    return [step for step in steps if not step["warmup"]]


@dataclass
class Report:
    """The result so far, which is written however the run ends, and the phase that the run is in."""

    result: Result
    phase: str = "set-up"
    passes: int = 0  # Of the steps on several ranks, for the watchdog.
    job: Json = field(default_factory=dict)  # What its checkpoints say of it.
    quiet: bool = False  # Whether warnings are only recorded.

    @property
    def options(self) -> Options:
        return Options(**self.result["config"])

    def warn(self, code: str, message: str) -> None:
        warning = WarningRecord(code=code, message=message)
        if warning in self.result["warnings"]:
            return
        self.result["warnings"].append(warning)
        if not self.quiet and not self.result["steps"]:  # Later ones are followed at once by the summary's list.
            logger.warning(message)

    def enter(self, phase: str) -> None:
        self.phase = phase
        logger.debug(f"Starting {phase}")

    def end(self, status: str, error: str) -> None:
        """Record that the run did not end well."""
        self.result["status"] = status
        self.result["error"] = error
