"""Finds bad options before any trial starts, with the script's own tests. Nothing here takes GPU memory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loguru import logger

from peftbench.core.addon_loader import find_kernels
from peftbench.core.command_line import read_options
from peftbench.core.compile import thunder_settings
from peftbench.core.data.load import load_data
from peftbench.core.environment import new_report
from peftbench.core.errors import InputError, first_line
from peftbench.core.fast import choose_fast
from peftbench.core.file_flags import naming_the_file
from peftbench.core.flags import Affects, Json, as_flags
from peftbench.core.model.config import load_config
from peftbench.core.model.describe import draw_blueprint
from peftbench.core.options import Options, altered, flags_affecting
from peftbench.core.resolve import resolve_options
from peftbench.core.result import Report

from ..compare.labels import differing
from ..compare.rows import key_of
from . import grid

MODEL_OPTIONS = flags_affecting(Affects.MODEL)
# The model brings the tokenizer and the vocabulary.
DATA_OPTIONS = ("model", "trust_remote_code", *flags_affecting(Affects.DATA))
SHOWN = 5  # Kinds of fault.


@contextlib.contextmanager
def silencing_the_core() -> Iterator[None]:
    """Or what it logs about a run would come once for each configuration."""
    logger.disable("peftbench.core")
    try:
        yield
    finally:
        logger.enable("peftbench.core")


def quiet_report(options: Options) -> Report:
    """The trials give these warnings themselves."""
    return new_report(options, quiet=True)


def try_model(o: Options) -> None:
    draw_blueprint(o, quiet_report(o))


def try_data(o: Options) -> None:
    few = altered(o, max_steps=1, mbs=8, grad_acc_steps=1, devices=1, simulate_world_size=None, packing=False)
    config, _ = load_config(o)
    load_data(config, few, quiet_report(o))


@dataclass
class Checker:
    """`elsewhere` is for trials that run on other machines, whose GPUs and GPU packages this one may lack."""

    elsewhere: bool = False
    outcomes: dict[str, InputError | None] = field(default_factory=dict)

    def once(self, test: Callable[[Options], Any], o: Options, names: Sequence[str]) -> None:
        """Raise what `test` raises. It runs once for all the options that agree in `names`."""
        key = key_of(test.__name__, [getattr(o, name) for name in names])
        if key not in self.outcomes:
            self.outcomes[key] = None
            try:
                test(o)
            except InputError as error:
                self.outcomes[key] = error
            except Exception as error:  # It is no fault of the options, so the trial will be a row that shows it.
                logger.warning(f"{o.model} may fail: {type(error).__name__}: {first_line(error)}.")
        if fault := self.outcomes[key]:
            raise fault

    def check_inputs(self, options: Options, given: Json) -> None:
        self.once(try_model, options, MODEL_OPTIONS)
        if options.dataset:
            self.once(try_data, options, DATA_OPTIONS)
        if options.resume and not Path(options.resume).is_dir() and options.resume != options.save_dir:
            raise InputError(f"--resume {options.resume} is no folder. Name one that --save-dir wrote.")
        if self.elsewhere:
            return
        find_kernels(options.kernels, load=False)
        if options.thunder_executors and "thunder_executors" in given:
            self.once(thunder_settings, options, ("thunder_executors", "device"))

    def resolve(self, given: Json) -> Options:
        """The options as a run would have them. Raises InputError if it would refuse them."""
        flags = as_flags(grid.tidy(given))
        with silencing_the_core(), naming_the_file(given.get("config")):
            options = resolve_options(read_options(flags), any_gpu=self.elsewhere)
            self.check_inputs(options, given)
            return choose_fast(options, flags, any_gpu=self.elsewhere) if options.fast else options

    def resolve_all(self, points: Sequence[Json]) -> list[Options]:
        """Raises one InputError for all the points that cannot run."""
        jobs = []
        faults: dict[str, list[Json]] = {}
        for point in points:
            try:
                jobs.append(self.resolve(point))
            except InputError as error:
                faults.setdefault(str(error), []).append(point)
        if faults:
            raise InputError(faults_text(faults, points))
        return jobs


def faults_text(faults: dict[str, list[Json]], points: Sequence[Json]) -> str:
    """`faults` has, for each message, the points that gave it."""
    refused = sum(len(bad) for bad in faults.values())
    lines = [f"{refused} of {len(points)} configuration(s) cannot run, so none was started."]
    for message, bad in list(faults.items())[:SHOWN]:
        lines.append(f"  {message}")
        lines += [f"    {line}" for line in remedy(bad, points)]
    if len(faults) > SHOWN:
        lines.append(f"  And {len(faults) - SHOWN} more fault(s).")
    return "\n".join(lines)


def remedy(bad: list[Json], points: Sequence[Json]) -> list[str]:
    """The exclusion that takes out the bad points, or failing that the first of them."""
    if len(bad) == len(points):
        return []
    example = {name: bad[0].get(name) for name in differing(points)}
    varying_among_bad = differing(bad)
    common = {name: value for name, value in example.items() if name not in varying_among_bad}
    exclusion = {name: [value] for name, value in common.items()}
    takes_good_points = any(grid.excludes(exclusion, point) and point not in bad for point in points)
    if not common or takes_good_points:
        return [f"It goes for {len(bad)}, such as: {grid.as_pairs(example)}"]
    return [f"To leave out those {len(bad)}, add: --exclude {grid.as_pairs(common)}"]


# Released names.
def parsed(flags: Sequence[str]) -> Options:
    return read_options(flags)
