"""Finds the results in a folder, a sweep's included, and keeps them from being overwritten."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from peftbench.core.command_line import with_implied
from peftbench.core.errors import InputError
from peftbench.core.flags import Json
from peftbench.core.options import FAST_EXTRAS, Options, default_options
from peftbench.core.validation import why_unwritable

from .stored_run import (
    DAMAGE,
    UNFINISHED,
    WRITERS,
    ForeignFile,
    Run,
    damaged,
    figures_of,
    options_of,
    read_json,
    read_run,
    software_of,
)
from .stored_values import maybe, number, numbers

MANIFEST = "sweep.json"
SWEEP_ENTRIES = (MANIFEST, "best.json", "results", "logs", "slurm")  # What a sweep writes in its folder.


def check_configuration(entry: Json) -> None:
    """Raises one of DAMAGE."""
    options_of(entry["config"])
    has_repeats = len(range(entry["repeats"])) > 0  # `range` refuses all but whole numbers.
    is_file_name = Path(entry["name"]).name == entry["name"]
    if not (is_file_name and isinstance(entry["given"], dict) and isinstance(entry["command"], str) and has_repeats):
        raise ValueError(f"the entry {entry['name']!r} is not as a sweep writes it")


def read_manifest(folder: Path) -> list[Json]:
    """A sweep's configurations. Each has a `name`, its `given` options, the resolved `config` and `repeats`."""
    manifest = read_json(folder / MANIFEST, "sweep_schema_version")
    try:
        for entry in manifest["configurations"]:
            check_configuration(entry)
    except DAMAGE as problem:
        raise damaged(folder / MANIFEST, problem) from problem
    return manifest["configurations"]


def result_path(folder: Path, name: str, repeat: int) -> Path:
    return folder / "results" / f"{name}.{repeat}.json"


def interruption_mark(result: Path) -> Path:
    return result.parent.parent / "logs" / f"{result.stem}.interrupted"


def extras_of_trial(config: Json, given: Json) -> list[str]:
    """What its result would have as `fast_extras`."""
    return [name for name in FAST_EXTRAS if config.get(name) and name not in with_implied(given)]


def not_run(path: Path, configuration: Json) -> Run:
    status = "interrupted" if interruption_mark(path).exists() else "not_run"
    extras = tuple(extras_of_trial(configuration["config"], configuration["given"]))
    return Run(path, options_of(configuration["config"]), status, None, configuration["command"], fast_extras=extras)


def is_sweep(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and (folder / "results").is_dir()


def trials_in(folder: Path) -> Iterator[Path | Run]:
    for configuration in read_manifest(folder):
        for repeat in range(1, configuration["repeats"] + 1):
            path = result_path(folder, configuration["name"], repeat)
            yield path if path.exists() else not_run(path, configuration)


def visible(names: Sequence[str], without: Sequence[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith(".") and name not in without)


def places_in(folder: Path) -> Iterator[Path | Run]:
    """The files that may be results, and a sweep's trials that have none."""
    for parent, subfolders, files in os.walk(folder):
        covered: Sequence[str] = ()
        if is_sweep(Path(parent)):
            yield from trials_in(Path(parent))
            covered = SWEEP_ENTRIES
        subfolders[:] = visible(subfolders, without=covered)  # os.walk enters only these, in this order.
        for name in visible(files, without=covered):
            if name.lower().endswith(".json") and not name.lower().endswith(".trace.json"):
                yield Path(parent, name)


def read_all(argument: str, strict: bool, skipped: list[str]) -> list[Run]:
    """The runs in a file or under a folder. Of a folder's files, those that are no results are noted in `skipped`.

    If `strict`, that goes only for whole files of another kind.
    """
    if not argument or not Path(argument).exists():
        raise InputError(f"There is no file or folder {argument!r}. Name a result or a folder of results.")
    path = Path(argument)
    if path.name == MANIFEST and is_sweep(path.parent):
        path = path.parent
    if not path.is_dir():
        return [read_run(path)]
    runs = []
    problems = []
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


def holds_results(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(64)
    return b'"schema_version"' in start or b'"sweep_schema_version"' in start


def require_output(output: str | None, inputs: Sequence[Path] = ()) -> None:
    """Refuse an --output that cannot be written, or that would replace a result."""
    if output is None or output == "-":
        return
    path = Path(output)
    reason = why_unwritable(Options(output=output))
    if not reason and path.is_file() and (holds_results(path) or path.resolve() in inputs):
        reason = "it holds a run's result or a sweep's settings"
    if reason:
        raise InputError(f"Cannot write --output {output}: {reason}. Choose another file.")


# Released names.
__all__ = [
    "DAMAGE",
    "UNFINISHED",
    "WRITERS",
    "default_options",
    "figures_of",
    "maybe",
    "number",
    "numbers",
    "software_of",
]
