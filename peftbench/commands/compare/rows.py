"""Groups repeats into rows, and finds what each row is measured against."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peftbench.core.errors import InputError
from peftbench.core.flags import Affects, Json
from peftbench.core.options import FAST_CHOICES, Options, flags_affecting

from .. import stored
from ..stored_run import Run
from .noise import Speeds

INCIDENTAL = flags_affecting(Affects.NOTHING)
LAYOUT = flags_affecting(Affects.LAYOUT)
MODEL = flags_affecting(Affects.SHAPE)
WORK = flags_affecting(Affects.WORK)
RECIPE = FAST_CHOICES  # What --fast chooses.
# A trainer's result does not name its data, and names its model's parts in its own way. Parameter counts show those.
UNLIKE_IN_A_TRAINER = (
    "dataset", "dataset_column", "dataset_config", "dataset_split", "tokenizer", "lora_targets", "modules_to_save",
)  # fmt: skip


def key_of(*values: Any) -> str:
    """1 and 1.0 are the same value, whether it was a default or typed."""
    return json.dumps(json.loads(json.dumps(values), parse_float=whole_if_it_is), sort_keys=True)


def whole_if_it_is(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value


def options_of(run: Run) -> Json:
    return {name: value for name, value in run.config.items() if name not in INCIDENTAL}


def job_of(options: Json, without: Sequence[str] = ()) -> str:
    """What was asked for. --fast is one job, whatever it expands to."""
    hidden = (*without, *RECIPE) if options["fast"] else without
    return key_of({name: value for name, value in options.items() if name not in hidden})


def job_in(run: Run, without: Sequence[str] = ()) -> str:
    """Its job, with the trainer that ran it."""
    not_asked_for = {name: getattr(Options, name) for name in run.fast_extras}
    job = job_of(options_of(run) | not_asked_for, without)
    return key_of(job, run.trainer, run.trainer_settings) if run.trainer else job


@dataclass(eq=False)
class Row:
    """Runs of one configuration, from one source, on one kind of machine, with the same software and data."""

    source: str
    runs: list[Run] = field(default_factory=list)
    in_first_argument: bool = False
    number: int = 0
    baseline: "Row | None" = None

    @functools.cached_property
    def good(self) -> list[Run]:
        return [run for run in self.runs if run.status == "ok"]

    @property
    def first(self) -> Run:
        return (self.good or self.runs)[0]

    @functools.cached_property
    def options(self) -> Json:
        return options_of(self.first)

    @functools.cached_property
    def job(self) -> str:
        return job_in(self.first)

    @functools.cached_property
    def speeds(self) -> Speeds:
        timed = sum(not warmup for _, warmup in self.first.steps)
        return Speeds([run.rate for run in self.good if run.rate], self.first.interval, timed)

    @property
    def diverged(self) -> bool:
        return any(run.diverged for run in self.good)

    def peak(self, key: str) -> float | None:
        """The largest of the repeats."""
        return max((run.memory[key] or 0 for run in self.good), default=0) or None

    def values(self, names: Sequence[str]) -> str:
        return key_of([self.options[name] for name in names])


def work_flags(rows: Sequence[Row]) -> Sequence[str]:
    """Those that decide what a token costs, and that can be compared among these rows."""
    if len({bool(row.first.trainer) for row in rows}) > 1:
        return [name for name in WORK if name not in UNLIKE_IN_A_TRAINER]
    return WORK


def group(sourced: Sequence[tuple[str, bool, Run]]) -> list[Row]:
    """Takes each run's source, and whether the first argument holds it. A failed run joins the runs of its job."""
    by_repeat: dict[str, Row] = {}
    by_job: dict[str, Row] = {}
    by_job_and_machine: dict[str, Row] = {}
    first_place: dict[Row, int] = {}
    has_no_speed = [run.status != "ok" for _, _, run in sourced]
    for place in sorted(range(len(sourced)), key=has_no_speed.__getitem__):  # Good runs first, to be joined.
        source, in_first_argument, run = sourced[place]
        options = options_of(run)
        job = key_of(source, job_in(run))
        job_and_machine = key_of(job, run.machine)
        if run.status == "ok":
            repeat = key_of(job, options, run.machine, run.software, run.parameters, run.data_fingerprint)
            row = by_repeat.setdefault(repeat, Row(source))
        elif run.machine:
            row = by_job_and_machine.get(job_and_machine, Row(source))
        else:
            row = by_job.get(job, Row(source))
        by_job.setdefault(job, row)
        by_job_and_machine.setdefault(job_and_machine, row)
        row.runs.append(run)
        row.in_first_argument |= in_first_argument
        first_place[row] = min(first_place.get(row, place), place)
    rows = sorted(first_place, key=first_place.__getitem__)
    for number, row in enumerate(rows, 1):
        row.number = number
    return rows


def rows_of(runs: Sequence[Run]) -> list[Row]:
    """For runs from one source, such as a sweep's."""
    return group([("", True, run) for run in runs])


def source_of(path: Path, is_gate_baseline: bool) -> str:
    """A folder is one source, and so are loose files in one folder."""
    if is_gate_baseline:
        return f"{path} (baseline)"
    return str(path if path.is_dir() else path.parent)


def gather(arguments: Sequence[str], gating: bool) -> tuple[list[Row], list[str]]:
    """The rows, and why some files were left out."""
    sourced = []
    skipped: list[str] = []
    originals: dict[Any, Path] = {}
    for place, argument in enumerate(arguments):
        is_first = place == 0
        runs = stored.read_all(argument, strict=gating, skipped=skipped)
        source = source_of(Path(argument), is_gate_baseline=gating and is_first)
        for run in runs:
            fingerprint = (source, run.steps or run.path.resolve())  # No two runs have the same step times.
            if fingerprint not in originals:
                originals[fingerprint] = run.path
                sourced.append((source, is_first, run))
            elif originals[fingerprint].resolve() != run.path.resolve():
                skipped.append(f"{run.path} is a copy of {originals[fingerprint]}, not a repeat.")
    rows = group(sourced)
    if gating:
        require_clear_sides(rows, Path(arguments[0]))
    return rows, skipped


def require_clear_sides(rows: list[Row], baseline: Path) -> None:
    if baseline.is_file() and any(row.source == str(baseline.parent) and len(row.runs) > 1 for row in rows):
        raise InputError(
            f"Only {baseline} is the baseline, and the files beside it may be its repeats or the runs to judge. "
            "Put each side in a folder of its own, and name the folders."
        )


def assign(rows: list[Row], candidates: list[Row], keys: Sequence[Callable[[Row], Any]]) -> None:
    """Give each row a baseline: the first candidate that is alike by the first of the keys by which any is."""
    first_by_key = [{key(candidate): candidate for candidate in reversed(candidates)} for key in keys]
    for row in rows:
        matches = (first.get(key(row)) for key, first in zip(keys, first_by_key, strict=True))
        row.baseline = next(filter(None, matches), None)


def any_row(_row: Row) -> None:
    """A key for `assign` by which all rows are alike."""


def assign_by_likeness(rows: list[Row], candidates: list[Row]) -> None:
    """By the closest likeness that leaves something to compare."""
    for names in (work_flags(rows), MODEL, ()):
        assign(rows, candidates, [functools.partial(Row.values, names=names)])
        if any(row.good and row.baseline not in (None, row) for row in rows):
            return


def choose_baselines(rows: list[Row], chosen: int | None, gating: bool) -> None:
    firsts = [row for row in rows if row.in_first_argument]
    others = [row for row in rows if not row.in_first_argument]
    candidates = [row for row in firsts if row.good]
    same_job = [lambda row: (row.job, key_of(row.first.machine)), lambda row: row.job]
    are_like_sweeps = len(firsts) > 1 and {row.job for row in candidates} & {row.job for row in others}
    if chosen is not None:
        if chosen > len(rows) or not rows[chosen - 1].good:
            raise InputError(f"--baseline {chosen} is no row with a speed. Run without it to see the rows.")
        assign(rows, [rows[chosen - 1]], [any_row])
    elif gating and len(firsts) == 1:
        assign(others, candidates, [any_row])
    elif gating or are_like_sweeps:
        assign(others, candidates, same_job)
    else:
        assign_by_likeness(rows, candidates or [row for row in rows if row.good])
    for row in rows:
        if row.baseline is row:
            row.baseline = None


def scaling_references(rows: list[Row]) -> dict[Row, Row]:
    """For each row of a job that ran on several numbers of ranks, that job on the fewest."""
    families: dict[str, list[Row]] = {}
    for row in rows:
        if row.good and not row.options["simulate_world_size"]:
            job = job_in(row.first, LAYOUT)
            saves_work = row.options["keep_attention"]  # --fast may have chosen it for only some numbers of ranks.
            key = key_of(row.source, job, saves_work, row.first.machine.get("device_name"))
            families.setdefault(key, []).append(row)
    references: dict[Row, Row] = {}
    for family in families.values():
        if len({row.options["devices"] for row in family}) > 1:
            reference = min(family, key=lambda row: (row.options["devices"], -row.speeds.mean))
            references |= dict.fromkeys(family, reference)
    return references
