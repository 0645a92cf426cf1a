"""Finds bad options before any trial starts, with the script's own tests. Nothing here takes GPU memory."""

import contextlib
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loguru import logger

from peftbench.core.addon_loader import find_kernels
from peftbench.core.command_line import parse_options
from peftbench.core.compile import thunder_settings
from peftbench.core.data.load import load_data
from peftbench.core.environment import new_report
from peftbench.core.errors import InputError, first_line
from peftbench.core.flags import Json, as_flags
from peftbench.core.model.config import load_config
from peftbench.core.model.describe import draw_blueprint
from peftbench.core.options import Options, altered
from peftbench.core.resolve import choose_fast, resolve_options
from peftbench.core.result import Report

from ..compare.labels import differing
from ..compare.rows import key_of
from . import grid

MODEL_OPTIONS = (
    "model", "load_weights", "fixed_num_hidden_layers", "attn_implementation", "trust_remote_code", "dtype", "method",
    "lora_targets", "lora_dropout", "fp8", "packing", "seq_length",
)  # fmt: skip
DATA_OPTIONS = ("model", "dataset", "dataset_column", "dataset_split", "tokenizer")
SHOWN = 5  # Kinds of fault.


def parsed(flags: Sequence[str]) -> Options:
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            return parse_options(flags)
        except SystemExit as error:
            raise InputError(said.getvalue().removeprefix("Error: ").rpartition("\nSee --help")[0]) from error


def quiet_report(options: Options) -> Report:
    """The trials give these warnings themselves."""
    return new_report(options, quiet=True)


def try_model(o: Options) -> None:
    draw_blueprint(o, quiet_report(o))


def try_data(o: Options) -> None:
    few = altered(o, max_steps=1, mbs=8, grad_acc_steps=1, devices=1, simulate_world_size=None, packing=False)
    load_data(load_config(o)[0], few, quiet_report(o))


@dataclass
class Checker:
    """`elsewhere` is for trials that run on other machines, whose GPUs and GPU packages this one may lack."""

    elsewhere: bool = False
    outcomes: dict[str, InputError | None] = field(default_factory=dict)

    def once(self, test: Callable[[Options], Any], o: Options, names: Sequence[str]) -> None:
        if (key := key_of(test.__name__, [vars(o)[name] for name in names])) not in self.outcomes:
            self.outcomes[key] = None
            try:
                test(o)
            except InputError as error:
                self.outcomes[key] = error
            except Exception as error:  # It is no fault of the options, so the trial will be a row that shows it.
                logger.warning(f"{o.model} may fail: {type(error).__name__}: {first_line(error)}.")
        if fault := self.outcomes[key]:
            raise fault

    def resolve(self, given: Json) -> Options:
        """The options as a run would have them. Raises InputError if it would refuse them."""
        flags = as_flags(grid.tidy(given))
        logger.disable("peftbench.core")
        try:
            o = resolve_options(parsed(flags), any_gpu=self.elsewhere)
            self.once(try_model, o, MODEL_OPTIONS)
            if o.dataset:
                self.once(try_data, o, DATA_OPTIONS)
            if o.resume and not Path(o.resume).is_dir() and o.resume != o.save_dir:
                raise InputError(f"--resume {o.resume} is no folder. Name one that --save-dir wrote.")
            if not self.elsewhere:
                find_kernels(o.kernels, load=False)
                if o.thunder_executors and "thunder_executors" in given:
                    self.once(thunder_settings, o, ("thunder_executors", "device"))
            return choose_fast(o, flags, any_gpu=self.elsewhere) if o.fast else o
        finally:
            logger.enable("peftbench.core")

    def resolve_all(self, points: Sequence[Json]) -> list[Options]:
        found, faults = [], dict[str, list[Json]]()
        for point in points:
            try:
                found.append(self.resolve(point))
            except InputError as error:
                faults.setdefault(str(error), []).append(point)
        if not faults:
            return found
        lines = [f"{len(points) - len(found)} of {len(points)} configuration(s) cannot run, so none was started."]
        for message, bad in list(faults.items())[:SHOWN]:
            lines += [f"  {message}", *(f"    {line}" for line in remedy(bad, points))]
        raise InputError("\n".join(lines + [f"  And {len(faults) - SHOWN} more fault(s)."] * (len(faults) > SHOWN)))


def remedy(bad: list[Json], points: Sequence[Json]) -> list[str]:
    """The exclusion that takes out the bad points, or failing that the first of them."""
    if len(bad) == len(points):
        return []
    names = differing(points)
    common = {name: bad[0].get(name) for name in names if name not in differing(bad)}
    exclusion = {name: [value] for name, value in common.items()}
    if not common or any(grid.excludes(exclusion, point) and point not in bad for point in points):
        return [f"It goes for {len(bad)}, such as: {grid.as_pairs({name: bad[0].get(name) for name in names})}"]
    return [f"To leave out those {len(bad)}, add: --exclude {grid.as_pairs(common)}"]
