"""One stored result, read as a `Run`."""

import datetime
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peftbench.core.errors import InputError, first_line
from peftbench.core.flags import Json
from peftbench.core.options import FAST_EXTRAS, default_options
from peftbench.core.result import EXIT_STATUS

from .stored_values import ConfigFile, Energy, Epoch, config_file_of, costs_of, maybe, number, numbers

WRITERS = {
    "schema_version": "a run",
    "sweep_schema_version": "peftbench sweep",
    "plan_schema_version": "peftbench plan",
    "peers_schema_version": "peftbench peers",
    "compare_schema_version": "peftbench compare",
    "best_schema_version": "peftbench sweep --best",
    "benchmarks": "peftbench graphs or pytest-benchmark",
}
UNFINISHED = ("not_run", "interrupted")  # Neither a figure nor a failure.
LOSS_NOT_FINITE = "loss_not_finite"  # The code of a warning.
JOB_DIFFERS = "job_differs"  # Likewise. A run has one for each difference from its --config.
DAMAGE = (KeyError, TypeError, ValueError, AttributeError, OverflowError)


class ForeignFile(InputError):
    """Whole JSON of another kind."""


@dataclass(frozen=True)
class Run:
    """The parts of a result that are compared or drawn, each of a checked type."""

    path: Path
    config: Json
    status: str  # The result's; or timeout, crashed, untimed or not_run.
    error: str | None = None
    command: str = ""
    machine: Json = field(default_factory=dict)  # Empty if the run ended before it knew.
    software: dict[str, str] = field(default_factory=dict)
    parameters: tuple[float | None, ...] = ()
    rate: float | None = None
    interval: tuple[float, float] | None = None
    mfu: float | None = None
    steps: tuple[tuple[float, bool], ...] = ()  # Seconds, and whether it is warm-up.
    tokens_per_step: float = 0  # Of a rank.
    memory: dict[str, float | None] = field(default_factory=dict)
    components: dict[str, float] = field(default_factory=dict)
    compile_seconds: float = 0
    cached: bool = False
    splits: dict[str, dict[str, float]] = field(default_factory=dict)
    warnings: tuple[tuple[str, str], ...] = ()
    data_fingerprint: str = ""  # Empty for random tokens, and in a result of release 1.
    trainer: str = ""  # The name of the trainer in which BenchmarkCallback measured it. It then has no command.
    trainer_settings: Json = field(default_factory=dict)  # Those that `config` cannot hold.
    date: datetime.date | None = None  # Of its start, in UTC. A result of release 1 has none.
    epoch: Epoch | None = None
    energy: Energy | None = None
    price: float | None = None  # This and the next two are the run's flags.
    epochs: float | None = None
    peak_tflops: float | None = None
    config_file: ConfigFile | None = None
    slots_per_step: float = 0  # The tokens of a rank with their padding.
    fast_extras: tuple[str, ...] = ()  # The options on which --fast, and not the user, spent spare memory.

    @property
    def diverged(self) -> bool:
        return LOSS_NOT_FINITE in dict(self.warnings)

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", *UNFINISHED)


def read_json(path: Path, version_key: str) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged or not JSON ({error}). Remove it, or make it again.") from error
    keys = set(content) if isinstance(content, dict) else set()
    if version_key not in keys or not keys & {"config", "configurations"}:
        writer = next((WRITERS[key] for key in WRITERS if key in keys and key != version_key), "another program")
        raise ForeignFile(f"{path} is from {writer}, not from {WRITERS[version_key]}.")
    version = content[version_key]
    if version != 1:
        raise InputError(f"{path} has {version_key} {version!r}, and this release reads 1. Upgrade peftbench.")
    return content


def damaged(path: Path, error: Exception) -> InputError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
    return InputError(f"{path} is damaged ({cause}). Remove it, or make it again.")


def options_of(config: Json) -> Json:
    """With the defaults of flags that are newer than the file."""
    options = default_options() | config
    for name in ("devices", "mbs", "seq_length", "grad_acc_steps"):
        number(options, name, positive=True)
    for name, value in options.items():
        is_bad_list = isinstance(value, list) and not all(isinstance(item, str) for item in value)
        if is_bad_list or isinstance(value, dict):
            raise ValueError(f"its {name} is {value!r}")
    return options


def interval_of(throughput: Json) -> tuple[float, float] | None:
    low = maybe(throughput, "ci95_low")
    high = maybe(throughput, "ci95_high")
    return None if low is None or high is None else (low, high)


def compile_figures(result: Json) -> Json:
    if result.get("trainer"):  # What it compiles is in its warm-up.
        return {}
    in_check = maybe(result["check"] or {}, "compile_seconds") or 0  # The check compiles first, and warms the cache.
    in_run = number(result["compile"], "seconds")
    started_cold = (result.get("trial") or {}).get("cold_caches")  # A hit is then on the run's own work.
    return {
        "compile_seconds": max(in_run, in_check),
        "cached": bool(result["compile"].get("cache_hits")) and in_run >= in_check and not started_cold,
    }


def figures_of(result: Json, ranks: int) -> dict[str, Any]:
    """The fields of `Run` that only a run with a speed has."""
    throughput = result["throughput"]
    profile = result.get("profile") or {}
    tokens = [number(step, "tokens") for step in result["steps"] if not step["warmup"]]
    slots = [maybe(step, "slots") or step["tokens"] for step in result["steps"] if not step["warmup"]]
    if sum(tokens) <= 0:
        raise ValueError("it has a speed but no timed steps")
    peaks = ("peak_allocated_bytes", "peak_reserved_bytes", "setup_peak_bytes", "host_peak_bytes")
    return {
        "interval": interval_of(throughput),
        **compile_figures(result),
        **costs_of(result),
        "rate": number(throughput, "tokens_per_second_per_gpu", positive=True),
        "mfu": maybe(throughput, "mfu"),
        "steps": tuple((number(step, "seconds"), bool(step["warmup"])) for step in result["steps"]),
        "tokens_per_step": sum(tokens) / len(tokens) / ranks,
        "slots_per_step": sum(slots) / len(slots) / ranks,
        "parameters": (maybe(result["model"], "parameters_base"), maybe(result["model"], "parameters_trainable")),
        "memory": {key: maybe(result["memory"], key) for key in peaks},
        "components": numbers(result["memory"]["by_component"]),
        "splits": {key: numbers(profile[key]) for key in ("phases", "device") if profile.get(key)},
    }


def machine_of(environment: Json, device: str) -> Json:
    if not environment["device_name"]:
        return {}
    machine: Json = {"device_name": str(environment["device_name"])}
    if device == "cpu":
        machine["cpu_threads"] = maybe(environment, "cpu_threads")
    return machine


def software_of(environment: Json) -> dict[str, str]:
    """The packages' versions, and a short hash for each part of our own code."""
    software = {name: str(version) for name, version in environment["versions"].items() if version}
    for key, value in environment.items():
        if key.endswith("_sha256"):
            software[key.removesuffix("_sha256")] = str(value)[:8]
    return software


def status_and_error(result: Json) -> tuple[str, str | None]:
    error = None if result["error"] is None else str(result["error"])
    if result["status"] not in EXIT_STATUS:
        raise ValueError(f"its status is {result['status']!r}")
    status = str((result.get("trial") or result)["status"])  # Only a sweep can tell of a crash or a time-out.
    if status == "ok" and result["throughput"]["tokens_per_second_per_gpu"] is None:
        return "untimed", "It has no timed step."
    return status, error


def origin_of(result: Json) -> dict[str, Any]:
    """The fields of `Run` that say what took the steps, and on which data."""
    trainer = result.get("trainer")
    if not trainer:
        fingerprint = (result.get("data") or {}).get("fingerprint", "")
        return {"command": str(result["command"]), "data_fingerprint": str(fingerprint)}
    return {
        "trainer": str(trainer["name"]),
        "trainer_settings": {name: str(value) for name, value in trainer["settings"].items()},
        "data_fingerprint": str(trainer["batches_fingerprint"]),
    }


def warnings_of(result: Json) -> tuple[tuple[str, str], ...]:
    """The steps count too. JSON has null for NaN, but a trainer's null may also be a loss that it did not show."""
    warnings = [(str(warning["code"]), str(warning["message"])) for warning in result["warnings"]]
    unknown = 0 if result.get("trainer") else math.nan
    losses = [step.get("loss", 0) for step in result.get("steps") or ()]
    are_finite = all(math.isfinite(unknown if loss is None else loss) for loss in losses)
    if not are_finite and LOSS_NOT_FINITE not in dict(warnings):
        warnings.append((LOSS_NOT_FINITE, "The loss is not finite, and such values run at another speed."))
    return tuple(warnings)


def date_of(environment: Json) -> datetime.date | None:
    return datetime.date.fromisoformat(environment["date"]) if environment.get("date") else None


def read_run(path: Path) -> Run:
    result = read_json(path, "schema_version")
    try:
        config = options_of(result["config"])
        environment = result["environment"]
        status, error = status_and_error(result)
        figures = figures_of(result, config["devices"]) if status == "ok" else {}
        return Run(
            path,
            config,
            status,
            error,
            machine=machine_of(environment, config["device"]),
            software=software_of(environment),
            warnings=warnings_of(result),
            date=date_of(environment),
            config_file=config_file_of(result),
            fast_extras=tuple(name for name in FAST_EXTRAS if name in result.get("fast_extras", ())),
            **origin_of(result),
            **figures,
        )
    except DAMAGE as problem:
        raise damaged(path, problem) from problem
