"""Reads what runs and sweeps leave on disk."""

import functools
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peftbench.core.command_line import build_parser
from peftbench.core.errors import InputError, first_line
from peftbench.core.flags import Json
from peftbench.core.options import Options
from peftbench.core.result import EXIT_STATUS
from peftbench.core.validation import why_unwritable

MANIFEST = "sweep.json"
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

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", *UNFINISHED)


@functools.cache
def default_options() -> Json:
    return vars(build_parser().parse_args([]))


def read_json(path: Path, version_key: str) -> Json:
    try:
        found = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged or not JSON ({error}). Remove it, or make it again.") from error
    keys = list(found) if isinstance(found, dict) else []
    if version_key not in keys or not {"config", "configurations"} & set(keys):
        writer = next((WRITERS[key] for key in WRITERS if key in keys and key != version_key), "another program")
        raise ForeignFile(f"{path} is from {writer}, not from {WRITERS[version_key]}.")
    if (version := found[version_key]) != 1:
        raise InputError(f"{path} has {version_key} {version!r}, and this release reads 1. Upgrade peftbench.")
    return found


def damaged(path: Path, error: Exception) -> InputError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
    return InputError(f"{path} is damaged ({cause}). Remove it, or make it again.")


def number(source: Json, key: str, positive: bool = False) -> float:
    value = source[key]
    if type(value) not in (int, float) or not math.isfinite(value) or (positive and value <= 0):
        raise ValueError(f"its {key} is {value!r}")
    return value


def maybe(source: Json, key: str) -> float | None:
    return None if source.get(key) is None else number(source, key)


def numbers(source: Json) -> dict[str, float]:
    return {key: number(source, key) for key, value in source.items() if value is not None}


def options_of(config: Json) -> Json:
    """With the defaults of flags that are newer than the file."""
    found = default_options() | config
    for key in ("devices", "mbs", "seq_length", "grad_acc_steps"):
        number(found, key, positive=True)
    for key, value in found.items():
        if isinstance(value, dict) or (isinstance(value, list) and not all(isinstance(one, str) for one in value)):
            raise ValueError(f"its {key} is {value!r}")
    return found


def figures_of(result: Json, ranks: int) -> dict[str, Any]:
    speed, compiled, profile = result["throughput"], result["compile"], result.get("profile") or {}
    tokens = [number(step, "tokens") for step in result["steps"] if not step["warmup"]]
    if not sum(tokens) > 0:
        raise ValueError("it has a speed but no timed steps")
    low, high = maybe(speed, "ci95_low"), maybe(speed, "ci95_high")
    in_check = maybe(result["check"] or {}, "compile_seconds") or 0  # The check compiles first, and warms the cache.
    compiling = number(compiled, "seconds")
    cold = (result.get("trial") or {}).get("cold_caches")  # A hit is then on the run's own work.
    peaks = ("peak_allocated_bytes", "peak_reserved_bytes", "setup_peak_bytes", "host_peak_bytes")
    return {
        "rate": number(speed, "tokens_per_second_per_gpu", positive=True),
        "interval": None if low is None or high is None else (low, high),
        "mfu": maybe(speed, "mfu"),
        "steps": tuple((number(step, "seconds"), bool(step["warmup"])) for step in result["steps"]),
        "tokens_per_step": sum(tokens) / len(tokens) / ranks,
        "parameters": tuple(maybe(result["model"], f"parameters_{kind}") for kind in ("base", "trainable")),
        "memory": {key: maybe(result["memory"], key) for key in peaks},
        "components": numbers(result["memory"]["by_component"]),
        "compile_seconds": max(compiling, in_check),
        "cached": bool(compiled.get("cache_hits")) and compiling >= in_check and not cold,
        "splits": {key: numbers(profile[key]) for key in ("phases", "device") if profile.get(key)},
    }


def software_of(environment: Json) -> dict[str, str]:
    found = {name: str(version) for name, version in environment["versions"].items() if version}
    hashes = {key.removesuffix("_sha256"): value for key, value in environment.items() if key.endswith("_sha256")}
    return found | {name: str(value)[:8] for name, value in hashes.items()}


def read_run(path: Path) -> Run:
    result = read_json(path, "schema_version")
    try:
        config, environment, error = options_of(result["config"]), result["environment"], result["error"]
        if result["status"] not in EXIT_STATUS:
            raise ValueError(f"its status is {result['status']!r}")
        status = str((result.get("trial") or result)["status"])
        if status == "ok" and result["throughput"]["tokens_per_second_per_gpu"] is None:
            status, error = "untimed", "It has no timed step."
        machine: Json = {"device_name": str(environment["device_name"])} if environment["device_name"] else {}
        if machine and config["device"] == "cpu":
            machine["cpu_threads"] = maybe(environment, "cpu_threads")
        return Run(
            path, config, status, None if error is None else str(error), str(result["command"]), machine,
            software_of(environment), warnings=tuple((str(w["code"]), str(w["message"])) for w in result["warnings"]),
            **figures_of(result, config["devices"]) if status == "ok" else {},
        )  # fmt: skip
    except DAMAGE as problem:
        raise damaged(path, problem) from problem


def read_manifest(folder: Path) -> list[Json]:
    """A sweep's configurations. Each has a `name`, its `given` options, the resolved `config` and `repeats`."""
    found = read_json(folder / MANIFEST, "sweep_schema_version")
    try:
        for one in found["configurations"]:
            options_of(one["config"])
            repeats, plain = range(one["repeats"]), Path(one["name"]).name == one["name"]
            if not (plain and isinstance(one["given"], dict) and isinstance(one["command"], str) and repeats):
                raise ValueError(f"the entry {one['name']!r} is not as a sweep writes it")
    except DAMAGE as problem:
        raise damaged(folder / MANIFEST, problem) from problem
    return found["configurations"]


def result_path(folder: Path, name: str, repeat: int) -> Path:
    return folder / "results" / f"{name}.{repeat}.json"


def not_run(path: Path, configuration: Json) -> Run:
    return Run(path, options_of(configuration["config"]), "not_run", None, configuration["command"])


def is_sweep(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and (folder / "results").is_dir()


def places_in(folder: Path) -> Iterator[Path | Run]:
    """The files that may be results, and a sweep's trials that have none."""
    for home, inner, names in os.walk(folder):
        own = (MANIFEST, "best.json", "results", "logs", "slurm") if is_sweep(Path(home)) else ()
        for one in read_manifest(Path(home)) if own else ():
            for path in (result_path(Path(home), one["name"], n + 1) for n in range(one["repeats"])):
                yield path if path.exists() else not_run(path, one)
        inner[:], names = (
            [name for name in sorted(all_) if name[0] != "." and name not in own] for all_ in (inner, names)
        )
        yield from (Path(home, name) for name in names if re.search(r"(?<!\.trace)\.json$", name, re.IGNORECASE))


def read_all(argument: str, strict: bool, skipped: list[str]) -> list[Run]:
    """The runs in a file or under a folder. Of a folder's files, those that are no results are noted in `skipped`.

    If `strict`, that goes only for whole files of another kind.
    """
    if not argument or not Path(argument).exists():
        raise InputError(f"There is no file or folder {argument!r}. Name a result or a folder of results.")
    if (path := Path(argument)).name == MANIFEST and is_sweep(path.parent):
        path = path.parent
    if not path.is_dir():
        return [read_run(path)]
    runs, problems = [], []
    for place in places_in(path):
        try:
            runs.append(place if isinstance(place, Run) else read_run(place))
        except InputError as error:
            if strict and not isinstance(error, ForeignFile):
                raise
            problems.append(str(error))
    if not runs:
        raise InputError(" ".join([f"{argument} holds no result. A run writes one with --output.", *problems[:3]]))
    skipped += problems
    return runs


def require_output(output: str | None, inputs: Sequence[Path] = ()) -> None:
    """Refuse an --output that cannot be written, or that would replace a result."""
    if output in (None, "-"):
        return
    path = Path(str(output))
    reason = why_unwritable(Options(output=output, dataset=None, model=None, tokenizer=None))
    if not reason and path.is_file():
        with path.open("rb") as file:
            start = file.read(64)
        if b'"schema_version"' in start or b'"sweep_schema_version"' in start or path.resolve() in inputs:
            reason = "it holds a run's result or a sweep's settings"
    if reason:
        raise InputError(f"Cannot write --output {output}: {reason}. Choose another file.")
