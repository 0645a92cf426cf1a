"""Groups repeats into rows, and finds what each row is measured against."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peftbench.core.errors import InputError
from peftbench.core.flags import Json
from peftbench.core.options import FSDP2_OPTIONS, FUSED_RECIPE

from .. import stored
from ..stored import Run
from .noise import Speeds

# These leave the timed steps as they are.
INCIDENTAL = ("output", "verbose", "check", "profile", "report_to", "save_dir", "save_every", "stall_timeout")
RECIPE = (*FUSED_RECIPE, "cuda_graphs")  # What --fast chooses.
LAYOUT = ("devices", "strategy", "prefetch", "reduce_dtype", *FSDP2_OPTIONS)
MODEL = ("model", "fixed_num_hidden_layers")
WORK = (
    *MODEL, "method", "lora_rank", "lora_targets", "forward_only", "seq_length", "dataset", "dataset_column",
    "dataset_split", "tokenizer",
)  # fmt: skip


def key_of(*values: Any) -> str:
    """1 and 1.0 are the same value, whether it was a default or typed."""
    return json.dumps(json.loads(json.dumps(values), parse_float=whole_if_it_is), sort_keys=True)


def whole_if_it_is(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def options_of(run: Run) -> Json:
    return {name: value for name, value in run.config.items() if name not in INCIDENTAL}


def job_of(options: Json, without: Sequence[str] = ()) -> str:
    """What was asked for. --fast is one job, whatever it expands to."""
    hidden = (*without, *(RECIPE if options["fast"] else ()))
    return key_of({name: value for name, value in options.items() if name not in hidden})


@dataclass(eq=False)
class Row:
    """Runs of one configuration, from one source, on one kind of machine, with the same software."""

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
        return job_of(self.options)

    @functools.cached_property
    def speeds(self) -> Speeds:
        timed = sum(not warmup for _, warmup in self.first.steps)
        return Speeds([run.rate for run in self.good if run.rate], self.first.interval, timed)

    def values(self, names: Sequence[str]) -> str:
        return key_of([self.options[name] for name in names])


def group(sourced: Sequence[tuple[str, bool, Run]]) -> list[Row]:
    """Takes each run's source, and whether the first argument holds it. A failed run joins the runs of its job."""
    rows: dict[str, Row] = {}
    by_job: dict[Any, Row] = {}
    places: dict[Row, int] = {}
    for place, (source, first, run) in sorted(enumerate(sourced), key=lambda item: item[1][2].status != "ok"):
        job = (source, job_of(options_of(run)))
        if run.status == "ok":
            key = key_of(source, options_of(run), run.machine, run.software, run.parameters)
            row = rows.setdefault(key, Row(source))
        else:
            row = by_job.get((*job, key_of(run.machine)) if run.machine else job) or Row(source)
        by_job.setdefault(job, row)
        by_job.setdefault((*job, key_of(run.machine)), row)
        row.runs.append(run)
        row.in_first_argument |= first
        places[row] = min(places.get(row, place), place)
    ordered = sorted(places, key=places.__getitem__)
    for number, row in enumerate(ordered, 1):
        row.number = number
    return ordered


def gather(arguments: Sequence[str], gating: bool) -> tuple[list[Row], list[str]]:
    """The rows, and why some files were left out. A folder is one source, and so are loose files in one folder."""
    sourced, skipped, seen = [], list[str](), dict[Any, Path]()
    for place, argument in enumerate(arguments):
        runs, path = stored.read_all(argument, gating, skipped), Path(argument)
        source = str(path if path.is_dir() else path.parent)
        source = f"{path} (baseline)" if gating and place == 0 else source
        for run in runs:
            fingerprint = (source, run.steps or run.path.resolve())
            if fingerprint not in seen:
                seen[fingerprint] = run.path
                sourced.append((source, place == 0, run))
            elif seen[fingerprint].resolve() != run.path.resolve():
                skipped.append(f"{run.path} is a copy of {seen[fingerprint]}, not a repeat.")
    rows, first = group(sourced), Path(arguments[0])
    if gating and first.is_file() and any(row.source == str(first.parent) and len(row.runs) > 1 for row in rows):
        raise InputError(
            f"Only {first} is the baseline, and the files beside it may be its repeats or the runs to judge. "
            "Put each side in a folder of its own, and name the folders."
        )
    return rows, skipped


def assign(rows: list[Row], candidates: list[Row], keys: Sequence[Callable[[Row], Any]]) -> None:
    """Each row gets the first candidate that shares the first key that any does."""
    tables = [{key(one): one for one in reversed(candidates)} for key in keys]
    for row in rows:
        found = (table.get(key(row)) for key, table in zip(keys, tables, strict=True))
        row.baseline = next(filter(None, found), None)


def choose_baselines(rows: list[Row], chosen: int | None, gating: bool) -> None:
    firsts = [row for row in rows if row.in_first_argument]
    others, good = [row for row in rows if not row.in_first_argument], [row for row in firsts if row.good]
    same_job = [lambda row: (row.job, key_of(row.first.machine)), lambda row: row.job]
    if chosen is not None:
        if chosen > len(rows) or not rows[chosen - 1].good:
            raise InputError(f"--baseline {chosen} is no row with a speed. Run without it to see the rows.")
        assign(rows, [rows[chosen - 1]], [lambda _: None])
    elif gating:
        assign(others, good, [*same_job, *[lambda _: None] * (len(firsts) == 1)])
    elif len(firsts) > 1 and {row.job for row in good} & {row.job for row in others}:
        assign(others, good, same_job)
    else:
        for names in (WORK, MODEL, ()):  # The closest likeness that leaves something to compare.
            assign(rows, good or [row for row in rows if row.good], [functools.partial(Row.values, names=names)])
            if any(row.good and row.baseline not in (None, row) for row in rows):
                break
    for row in rows:
        row.baseline = None if row.baseline is row else row.baseline


def scaling_references(rows: list[Row]) -> dict[Row, Row]:
    """For each row of a job that ran on several numbers of ranks, that job on the fewest."""
    families: dict[str, list[Row]] = {}
    for row in rows:
        if row.good and not row.options["simulate_world_size"]:
            key = key_of(row.source, job_of(row.options, LAYOUT), row.first.machine.get("device_name"))
            families.setdefault(key, []).append(row)
    found: dict[Row, Row] = {}
    for family in families.values():
        if len({row.options["devices"] for row in family}) > 1:
            reference = min(family, key=lambda row: (row.options["devices"], -row.speeds.mean))
            found |= dict.fromkeys(family, reference)
    return found
