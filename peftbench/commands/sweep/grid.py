"""From axes on the command line or in a TOML file to the options that each configuration is given."""

import argparse
import difflib
import functools
import itertools
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loguru import logger

from peftbench.core.command_line import build_parser
from peftbench.core.errors import InputError
from peftbench.core.flags import Json
from peftbench.core.options import FUSED_RECIPE

from .. import stored
from ..compare.rows import key_of

Axes = dict[str, list[Any]]
SWITCH = {"on": True, "true": True, "off": False, "false": False}
UNSET = "default"
LARGEST = 10_000  # Configurations.


@functools.cache
def script_flags() -> dict[str, argparse.Action]:
    actions = (action for action in build_parser()._actions if action.dest not in ("help", "output"))
    return {flag: action for action in actions for flag in action.option_strings}


def find_flag(name: str) -> argparse.Action:
    if action := script_flags().get(flag := "--" + name.lstrip("-").replace("_", "-")):
        return action
    close = "".join(f" Did you mean {one[2:]}?" for one in difflib.get_close_matches(flag, script_flags(), 1, 0.75))
    hint = close or " The sweep's own settings, such as repeats, go at the top of its file."
    raise InputError(f"{name!r} is no flag that a sweep can vary.{hint}")


def value_of(action: argparse.Action, given: Any) -> Any:
    """As the script would parse it. None leaves the flag out."""
    text, flag = ",".join(map(str, given)) if isinstance(given, list) else str(given), action.option_strings[0]
    if text.lower() == UNSET:
        return None
    if action.nargs == 0:
        if text.lower() not in SWITCH:
            raise InputError(f"{flag} takes on, off or both, not {text!r}. A sweep's file goes before the flags.")
        return SWITCH[text.lower()] or None
    try:
        if isinstance(given, (bool, dict)):
            raise argparse.ArgumentTypeError(f"{given!r} is not a number or a string")
        value = action.type(text)  # type: ignore[misc, operator]
        if action.choices and value not in action.choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(action.choices)}")
    except argparse.ArgumentTypeError as error:
        raise InputError(f"{flag}: {error}." + " Separate values with spaces." * ("," in text)) from error
    return "inductor" if (action.dest, value) == ("jit_backend", "torchjit") else value


def axes_of(table: Any) -> Axes:
    if not isinstance(table, dict):
        raise InputError("Write [flags] once, and [[case]] or [[exclude]] before each case or exclusion.")
    axes = {}
    for name, values in table.items():
        action = find_flag(name)
        if values == []:
            raise InputError(f"{name} has no values. Give one, or drop it.")
        axes[action.dest] = [value_of(action, one) for one in (values if isinstance(values, list) else [values])]
    return axes


def exclusion_of(pairs: Sequence[str]) -> Axes:
    table: Axes = {}
    for name, sign, value in (pair.partition("=") for pair in pairs):
        if not sign:
            raise InputError(f"--exclude takes NAME=VALUE pairs, such as jit-backend=thunder mbs=4, not {name!r}.")
        table.setdefault(name, []).append(value)
    return axes_of(table)


def effective(name: str, value: Any) -> Any:
    return stored.default_options()[name] if value is None else value


def tidy(given: Json) -> Json:
    """Without what changes nothing, so that one configuration has one spelling. Under --fast, a default is a choice."""
    chosen = (*FUSED_RECIPE, "compile_scope") if given.get("fast") else ()
    defaults = stored.default_options()
    return {
        name: value
        for name, value in given.items()
        if value is not None and (name in chosen or value != defaults[name])
    }


def excludes(exclusion: Axes, given: Json) -> bool:
    """--fast chooses its own recipe, so a default backend or loss does not stand for it."""

    def matches(name: str, value: Any) -> bool:
        if given.get("fast") and name in FUSED_RECIPE:
            return given.get(name) == value
        return effective(name, given.get(name)) == effective(name, value)

    return all(any(matches(name, value) for value in values) for name, values in exclusion.items())


def as_pairs(given: Json) -> str:
    """In the form that --exclude takes."""
    texts = {name: ",".join(value) if isinstance(value, list) else value for name, value in given.items()}
    spelled = {name: "on" if text is True else UNSET if text is None else text for name, text in texts.items()}
    return shlex.join(f"{name.replace('_', '-')}={text}" for name, text in spelled.items())


@dataclass
class Grid:
    flags: Axes = field(default_factory=dict)
    cases: list[Axes] = field(default_factory=list)  # Each is a grid of its own, on top of `flags`.
    exclusions: list[Axes] = field(default_factory=list)
    overrides: Axes = field(default_factory=dict)  # From the command line.

    def points(self) -> list[Json]:
        """Each has the axes of its case, with None for a flag that is left out."""
        tables = [self.flags | case | self.overrides for case in self.cases or [{}]]
        if (size := sum(math.prod(map(len, table.values())) for table in tables)) > LARGEST:
            raise InputError(f"The grid has {size:,} configurations, and a sweep takes {LARGEST:,}. Vary less.")
        points = [dict(zip(table, one, strict=True)) for table in tables for one in itertools.product(*table.values())]
        return list({key_of(tidy(point)): point for point in self.without_excluded(points)}.values())

    def without_excluded(self, points: list[Json]) -> list[Json]:
        for exclusion in self.exclusions:
            if not any(excludes(exclusion, point) for point in points):
                pairs = " ".join(as_pairs({name: one}) for name, values in exclusion.items() for one in values)
                logger.warning(f"The exclusion {pairs} matches no configuration.")
        kept = [point for point in points if not any(excludes(exclusion, point) for exclusion in self.exclusions)]
        if not kept:
            raise InputError("The exclusions leave no configuration. Drop one.")
        return kept


def read_file(path: str) -> tuple[Grid, Json]:
    """The file's grid, and its settings for the sweep itself."""
    try:
        import tomllib
    except ImportError:
        try:
            import tomli as tomllib  # type: ignore[no-redef]
        except ImportError as error:
            raise InputError("On Python 3.10, TOML needs tomli. Run: pip install tomli") from error
    try:
        if not (table := tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))):
            raise InputError("it is empty. Put the script's flags under [flags].")
        lists = [table.pop(key, []) for key in ("case", "exclude")]
        cases, exclusions = (list(map(axes_of, one if isinstance(one, list) else [None])) for one in lists)
        return Grid(axes_of(table.pop("flags", {})), cases, exclusions), table
    except OSError as error:
        raise InputError(f"Cannot read the sweep file {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from error
    except InputError as error:
        raise InputError(f"In {path}: {error}") from error
